//! Telling a signal to this process alone from one to its whole group or job.
//!
//! The command has had the second kind already, and many take a second signal as an order to quit
//! without saving. Nothing in a signal tells them apart, so an idle process stands in the group and
//! dies of whatever reaches it. It is `cat`, which a kill by ringfeed's name does not match. Without
//! it, or where it has died of an earlier signal, the command gets one too many and never too few.

use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::time::{Duration, Instant};

use nix::sys::signal::{SigSet, Signal, kill};
use nix::unistd::Pid;

use super::{PASSED_ON, spawn_masked};
use crate::support::pid_of;
use crate::support::signals::uncatch;

/// How long a sender that goes from process to process may take to reach them all.
pub const SPREAD: Duration = Duration::from_millis(50);

pub struct Witness {
    /// It ends when its input closes, so with this process at the latest.
    process: Option<Child>,
    /// What the one before died of, and when.
    death: Option<(Signal, Instant)>,
}

fn spawn() -> Option<Child> {
    let mut command = Command::new("cat");
    command.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null());
    let expose = || {
        // SIGQUIT would leave a core dump.
        PASSED_ON.into_iter().try_for_each(|signal| uncatch(signal, signal == Signal::SIGQUIT))?;
        Ok(SigSet::empty().thread_set_mask()?)
    };
    // SAFETY: the closure only makes system calls, and neither allocates nor locks.
    unsafe { command.pre_exec(expose) };
    spawn_masked(&mut command).ok()
}

fn cause(end: ExitStatus) -> Option<Signal> {
    Signal::try_from(end.signal()?).ok()
}

impl Witness {
    pub fn start() -> Witness {
        Witness { process: spawn(), death: None }
    }

    /// Takes note of a child that has been reaped.
    pub fn note(&mut self, pid: Pid, end: ExitStatus) {
        if self.process.take_if(|process| pid_of(process) == pid).is_some() {
            self.death = cause(end).map(|signal| (signal, Instant::now()));
            // One that ended by itself would do so again.
            self.process = self.death.and_then(|_| spawn());
        }
    }

    /// The signals that have just reached it. It is made to end, since however busy the machine is,
    /// a process that has been sent a fatal signal can then only report that.
    pub fn ask(&mut self) -> impl Iterator<Item = Signal> + use<> {
        let earlier = self.death.take().filter(|(_, time)| time.elapsed() < 5 * SPREAD);
        let end = std::mem::replace(&mut self.process, spawn()).and_then(|mut process| {
            let _ = kill(pid_of(&process), Signal::SIGCONT);
            process.wait().ok()
        });
        earlier.map(|(signal, _)| signal).into_iter().chain(end.and_then(cause))
    }
}

impl Drop for Witness {
    fn drop(&mut self) {
        if let Some(process) = &mut self.process {
            let _ = (process.kill(), process.wait());
        }
    }
}
