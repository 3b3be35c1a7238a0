//! The `ringfeed` binary.

use std::process::ExitCode;

fn main() -> ExitCode {
    let program = std::env::current_exe().unwrap_or("/proc/self/exe".into());
    ringfeed_cli::main(std::env::args_os().skip(1).collect(), vec![program.into()]).into()
}
