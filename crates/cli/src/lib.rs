//! The `ringfeed` command. The binary and the Python wheel both call [`main`].

mod bench;
mod check;
mod demo;
mod launch;
mod peek;
mod run;
mod serve;
mod status;
mod stop;
mod support;
mod team;
mod top;
mod worker;

use std::ffi::OsString;

use clap::Parser;

pub use support::{HirePython, Workers};
use support::{Program, complain, log::logging};

/// A data-loader daemon for training nodes.
///
/// RINGFEED_LOG sets how much is logged: error, warn, info (the default) or debug.
#[derive(Parser)]
#[command(name = "ringfeed", version)]
enum Command {
    /// Run a daemon and two trainers on images that it makes, or on yours
    Demo(demo::Args),
    /// Run the daemon in the foreground
    Serve(serve::Args),
    /// Run a command, with a daemon for as long as it runs
    Run(run::Args),
    /// Show what a daemon is doing
    Status(status::Args),
    /// Watch a daemon: who waits for data, and why
    Top(top::Args),
    /// Stop a daemon, and wait until it is gone
    Stop(stop::Args),
    /// Validate a job and read all its data: bad files, steps, padding and memory
    Check(check::Args),
    /// Show any one batch of a job, as a trainer gets it
    Peek(peek::Args),
    /// Measure a job's rate on this machine, and the time in each stage
    Bench(bench::Args),
    #[command(hide = true)]
    Worker(worker::Args),
    #[command(hide = true)]
    Launch(launch::Args),
    #[command(hide = true)]
    DemoTrainer(demo::trainer::Args),
}

/// Runs the command with `args`, and returns its exit code. `program` is how to run it again.
pub fn main(args: Vec<OsString>, program: Vec<OsString>) -> u8 {
    run(args, Program { words: program, python: None })
}

/// The same in a process that can start the workers of a `python` op.
pub fn main_in_python(args: Vec<OsString>, program: Vec<OsString>, hire: HirePython) -> u8 {
    run(args, Program { words: program, python: Some(hire) })
}

fn run(args: Vec<OsString>, program: Program) -> u8 {
    let command = match Command::try_parse_from(["ringfeed".into()].into_iter().chain(args)) {
        Ok(command) => command,
        Err(usage) => {
            let _ = usage.print();
            return usage.exit_code() as u8;
        }
    };
    let result = match command {
        Command::Demo(args) => demo::run(args, &program),
        Command::Serve(args) => logging(args.trim_log, || serve::run(args, &program)),
        Command::Run(args) => return run::run(args, &program).unwrap_or_else(fail),
        Command::Status(args) => status::run(args),
        Command::Top(args) => return top::run(args).unwrap_or_else(fail),
        Command::Stop(args) => stop::run(args),
        Command::Check(args) => check::run(args, &program),
        Command::Peek(args) => peek::run(args, &program),
        Command::Bench(args) => bench::run(args, &program),
        Command::Worker(args) => logging(false, || worker::run(args)),
        Command::Launch(args) => launch::run(args, &program),
        Command::DemoTrainer(args) => demo::trainer::run(args),
    };
    result.map_or_else(fail, |()| 0)
}

fn fail(error: Box<dyn std::error::Error>) -> u8 {
    complain(error);
    1
}
