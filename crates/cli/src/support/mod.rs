//! What the subcommands share.

pub mod control;
pub mod interrupt;
pub mod log;
mod scratch;

use std::ffi::OsString;
use std::io::{self, Write};
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::Command;

use nix::sys::prctl;
use nix::sys::signal::{SigHandler, Signal, raise, signal};
use nix::unistd::{getpid, getppid};
use ringfeed_coordinator::{MAX_WORKERS, check_memory};
use ringfeed_protocol::spec::parse_size;

pub use scratch::ScratchDaemon;

pub type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error>>;

#[derive(clap::Args)]
pub struct SocketArg {
    /// The daemon's socket [default: $RINGFEED_SOCKET, else one for this user]
    #[arg(long, value_name = "PATH")]
    pub socket: Option<PathBuf>,
}

#[derive(clap::Args, Default)]
pub struct Resources {
    /// Worker processes [default: one for each core]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..=MAX_WORKERS as i64))]
    pub workers: Option<u16>,
    /// The budget for shared memory, such as 4GiB [default: a quarter of the RAM or the cgroup's limit]
    #[arg(long, value_name = "SIZE", value_parser = memory)]
    pub memory: Option<u64>,
}

pub fn memory(text: &str) -> std::result::Result<u64, String> {
    parse_size(text).and_then(check_memory)
}

/// The words that run this program: the binary, or Python and a script.
pub struct Program(pub Vec<OsString>);

impl Program {
    pub fn words(&self, subcommand: &str) -> Vec<OsString> {
        self.0.iter().cloned().chain([subcommand.into()]).collect()
    }

    pub fn command(&self, subcommand: &str) -> Command {
        let mut command = Command::new(&self.0[0]);
        command.args(&self.0[1..]).arg(subcommand);
        command
    }

    /// A child process that is told to stop if this one dies.
    pub fn child(&self, subcommand: &str) -> Command {
        let mut command = self.command(subcommand);
        let parent = getpid();
        let tie = move || {
            // Until the exec, this process's own handler would swallow the signal.
            // SAFETY: the default action runs no code of ours.
            unsafe { signal(Signal::SIGTERM, SigHandler::SigDfl) }?;
            prctl::set_pdeathsig(Signal::SIGTERM)?;
            if getppid() != parent {
                raise(Signal::SIGTERM)?;
            }
            Ok(())
        };
        // SAFETY: the closure only makes system calls, and neither allocates nor locks.
        unsafe { command.pre_exec(tie) };
        command
    }
}

/// Prints a line. A reader that has gone, such as `head`, is no error.
pub fn say(text: impl std::fmt::Display) -> Result {
    match writeln!(io::stdout(), "{text}") {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => Err(error.into()),
        _ => Ok(()),
    }
}
