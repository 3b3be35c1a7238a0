//! What the subcommands share.

pub mod control;
pub mod interrupt;
pub mod log;
mod scratch;
pub mod signals;

use std::ffi::OsString;
use std::io::{self, Write};
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::Command;

use nix::sys::prctl;
use nix::sys::signal::{Signal, raise};
use nix::unistd::{getpid, getppid};
use ringfeed::internal::{Bar, FieldKind, Invitation};
use ringfeed_coordinator::{MANAGER_VARIABLES, MAX_WORKERS, check_memory};
use ringfeed_protocol::spec::parse_size;
use ringfeed_protocol::{printable, progress};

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

impl Resources {
    /// The same, for `serve`.
    pub fn flags(&self) -> impl Iterator<Item = String> {
        let workers = self.workers.map(|count| format!("--workers={count}"));
        workers.into_iter().chain(self.memory.map(|bytes| format!("--memory={bytes}")))
    }
}

pub fn memory(text: &str) -> std::result::Result<u64, String> {
    parse_size(text).and_then(check_memory)
}

/// Workers with the user's own code. They end when this is dropped.
pub type Workers = Box<dyn std::fmt::Debug + Send + Sync>;

/// Starts the workers of a stream that has a `python` op.
pub type HirePython = fn(Invitation) -> std::result::Result<Workers, String>;

pub const NO_PYTHON: &str =
    "the op \"python\" needs the Python package's command, which is `python -m ringfeed`";

pub struct Program {
    /// What runs this program: the binary, or Python and a script.
    pub words: Vec<OsString>,
    pub python: Option<HirePython>,
}

impl Program {
    pub fn hire_python(&self, invitation: Invitation) -> Result<Workers> {
        Ok(self.python.ok_or(NO_PYTHON)?(invitation)?)
    }

    pub fn words(&self, subcommand: &str) -> Vec<OsString> {
        self.words.iter().cloned().chain([subcommand.into()]).collect()
    }

    pub fn command(&self, subcommand: &str) -> Command {
        let mut command = Command::new(&self.words[0]);
        command.args(&self.words[1..]).arg(subcommand);
        // This process may be part of a service, whose manager would take a daemon's news for its own.
        for name in MANAGER_VARIABLES {
            command.env_remove(name);
        }
        command
    }

    /// A child process that is told to stop if this one dies.
    pub fn child(&self, subcommand: &str) -> Command {
        let mut command = self.command(subcommand);
        tie(&mut command);
        command
    }
}

/// Has the process that `command` starts get SIGTERM if this thread ends first.
pub fn tie(command: &mut Command) {
    let parent = getpid();
    let tie = move || {
        // Until the exec, this process's own handler would swallow the signal.
        signals::uncatch(Signal::SIGTERM, false)?;
        prctl::set_pdeathsig(Signal::SIGTERM)?;
        if getppid() != parent {
            raise(Signal::SIGTERM)?;
        }
        Ok(())
    };
    // SAFETY: the closure only makes system calls, and neither allocates nor locks.
    unsafe { command.pre_exec(tie) };
}

/// Prints a line to standard error, in one write, since others may be writing there too.
pub fn complain(text: impl std::fmt::Display) {
    let line = format!("ringfeed: {}\n", printable(&text.to_string()));
    let _ = io::stderr().write_all(line.as_bytes());
}

/// Prints a line. A reader that has gone, such as `head`, is no error.
pub fn say(text: impl std::fmt::Display) -> Result {
    match writeln!(io::stdout(), "{text}") {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => Err(error.into()),
        _ => Ok(()),
    }
}

/// Does `work`, and shows its meters on a terminal if it takes long.
pub fn with_bar<T>(what: &str, work: impl FnOnce() -> T) -> T {
    let mut bar = Bar::start();
    progress::watch(what, |headway| bar.show(headway), work)
}

/// For a field that is no array.
pub fn kind_name(kind: FieldKind) -> &'static str {
    match kind {
        FieldKind::Text => "text",
        FieldKind::Json => "JSON",
        _ => "bytes",
    }
}
