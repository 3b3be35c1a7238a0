//! Starting other processes: this program again, and the workers of a `python` op.

use std::ffi::OsString;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command};

use nix::sys::prctl;
use nix::sys::signal::{Signal, raise};
use nix::unistd::{Pid, getpid, getppid};
use ringfeed::internal::Invitation;
use ringfeed_coordinator::MANAGER_VARIABLES;

use super::{Result, signals};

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

pub fn pid_of(child: &Child) -> Pid {
    Pid::from_raw(child.id() as i32)
}
