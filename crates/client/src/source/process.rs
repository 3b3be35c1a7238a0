//! One running copy of the user's program, as its trainer sees it.

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Child, Command};
use std::time::Instant;

use nix::errno::Errno;
use nix::fcntl::{FcntlArg, FdFlag, fcntl};
use nix::sys::prctl;
use nix::sys::signal::{SigSet, Signal, killpg};
use nix::sys::wait::{Id, WaitPidFlag, WaitStatus, waitid};
use nix::unistd::{Pid, getppid};
use ringfeed_shm::descriptor::pidfd;

use super::greeting::{self, Greeting};
use super::keys::Keys;

/// Dropping it kills and reaps the process.
pub struct Process {
    /// `None` once it has been reaped.
    child: Option<Child>,
    pid: Pid,
    /// Readable once it has ended. Old kernels and some sandboxes have none.
    pidfd: Option<OwnedFd>,
    pub greeting: Greeting,
    pub started: Instant,
}

impl Process {
    /// The kernel kills the process when the calling thread ends.
    pub fn start(keys: &Keys, socket: OwnedFd) -> io::Result<Process> {
        let (greeting, pipe) = Greeting::new()?;
        let mut command = Command::new(keys.program());
        command.args(&keys.words[1..]).current_dir(&keys.folder).stdin(socket);
        command.env(greeting::VARIABLE, pipe.as_raw_fd().to_string());
        // A group of its own keeps Ctrl-C from it, and lets a script be killed with its children.
        command.process_group(0);
        let trainer = Pid::this();
        let prepare = move || {
            prctl::set_pdeathsig(Signal::SIGKILL)?;
            if getppid() != trainer {
                return Err(Errno::ESRCH.into());
            }
            fcntl(&pipe, FcntlArg::F_SETFD(FdFlag::empty()))?;
            Ok(SigSet::empty().thread_set_mask()?)
        };
        // SAFETY: `prepare` only makes system calls, so it needs no lock that another thread held.
        let child = unsafe { command.pre_exec(prepare) }.spawn()?;
        let pid = Pid::from_raw(child.id() as i32);
        let (pidfd, started) = (pidfd(pid.as_raw()).ok(), Instant::now());
        Ok(Process { child: Some(child), pid, pidfd, greeting, started })
    }

    /// Readable once it has ended.
    pub fn watch(&self) -> Option<BorrowedFd<'_>> {
        self.pidfd.as_ref().map(AsFd::as_fd)
    }

    /// If it has ended: reaps it, and says how it ended.
    pub fn reap(&mut self) -> Option<String> {
        (self.peek() != Ok(WaitStatus::StillAlive)).then(|| self.end()).flatten()
    }

    fn peek(&self) -> nix::Result<WaitStatus> {
        let flags = WaitPidFlag::WEXITED | WaitPidFlag::WNOHANG | WaitPidFlag::WNOWAIT;
        waitid(Id::Pid(self.pid), flags)
    }

    pub fn kill(&mut self) {
        // Where the trainer ignores SIGCHLD, the id may be another process's by now.
        if self.peek() != Err(Errno::ECHILD)
            && let Some(child) = &mut self.child
        {
            let _ = killpg(self.pid, Signal::SIGKILL);
            let _ = child.kill();
        }
    }

    fn end(&mut self) -> Option<String> {
        self.kill();
        Some(match self.child.take()?.wait().map(|status| (status.code(), status.signal())) {
            Ok((Some(code), _)) => format!("ended with exit code {code}"),
            Ok((_, Some(number))) => match Signal::try_from(number) {
                Ok(signal) => format!("was killed by {signal}"),
                Err(_) => format!("was killed by signal {number}"),
            },
            _ => "ended".into(),
        })
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.end();
    }
}
