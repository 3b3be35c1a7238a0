//! The daemon of one `run`, which is started again whenever it ends.

use std::ffi::OsString;
use std::os::unix::fs::FileTypeExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Stdio};
use std::time::{Duration, Instant};
use std::{env, fs, io};

use nix::sys::signal::{SigSet, Signal, kill};
use nix::unistd::{Pid, setsid};
use ringfeed_protocol::socket::{SocketPath, nobody_listens};
use ringfeed_protocol::status::State;
use ringfeed_shm::Page;

use super::{PASSED_ON, POLL, spawn_masked};
use crate::support::signals::uncatch;
use crate::support::{Program, Result, complain, control, pid_of};

/// The pause before a start doubles from the first to the last, while daemons end sooner than that.
const FIRST_PAUSE: Duration = Duration::from_millis(100);
const LAST_PAUSE: Duration = Duration::from_secs(5);
const STOP_WAIT: Duration = Duration::from_secs(10);

/// Stops the daemon when it is dropped. If this process is killed, the kernel does.
pub struct Keeper<'a> {
    program: &'a Program,
    socket: SocketPath,
    flags: Vec<OsString>,
    /// Until it has been reaped.
    process: Option<Child>,
    has_answered: bool,
    started: Instant,
    pause: Duration,
}

/// It has no folder of its own, which would stay if this process were killed. It is not under
/// TMPDIR, which is often too long, or XDG_RUNTIME_DIR, which goes when the user logs out.
fn new_socket() -> io::Result<PathBuf> {
    let mut names = tempfile::Builder::new();
    names.prefix("ringfeed-run-").suffix(".sock").rand_bytes(12).disable_cleanup(true);
    Ok(names.make_in("/tmp", |_| Ok(()))?.path().into())
}

impl<'a> Keeper<'a> {
    pub fn start(
        program: &'a Program,
        socket: Option<PathBuf>,
        flags: Vec<OsString>,
    ) -> Result<Keeper<'a>> {
        let mut keeper = Keeper {
            program,
            socket: SocketPath::find(Some(socket.map_or_else(new_socket, Ok)?))?,
            flags,
            process: None,
            has_answered: false,
            started: Instant::now(),
            pause: FIRST_PAUSE,
        };
        keeper.spawn()?;
        Ok(keeper)
    }

    pub fn socket(&self) -> &Path {
        self.socket.path()
    }

    fn spawn(&mut self) -> Result {
        let mut serve = self.program.child("serve");
        serve.arg("--socket").arg(self.socket()).args(&self.flags);
        serve.env("RINGFEED_LOG", env::var_os("RINGFEED_LOG").unwrap_or("warn".into()));
        // What is meant for the command must not end the daemon: a terminal's signals and the
        // group's miss it, and it and its workers ignore the warnings that a scheduler sends to all.
        let shelter = || {
            setsid()?;
            for signal in PASSED_ON {
                uncatch(signal, matches!(signal, Signal::SIGUSR1 | Signal::SIGUSR2))?;
            }
            Ok(SigSet::empty().thread_set_mask()?)
        };
        // SAFETY: the closure only makes system calls, and neither allocates nor locks.
        unsafe { serve.pre_exec(shelter) };
        self.started = Instant::now();
        let process = spawn_masked(serve.stdin(Stdio::null()).stdout(Stdio::null()));
        self.process = Some(process.map_err(|error| format!("cannot start the daemon: {error}"))?);
        Ok(())
    }

    /// Whether it is this daemon that answers on the socket, and not one that was there before.
    pub fn answers(&mut self) -> bool {
        let pid = self.process.as_ref().map(Child::id);
        self.has_answered = control::status(&self.socket)
            .is_ok_and(|(status, _)| status.state == State::Running && Some(status.pid) == pid);
        self.has_answered
    }

    /// Whether the child that has been reaped was the daemon.
    pub fn has_ended(&mut self, pid: Pid) -> bool {
        let was_it = self.process.take_if(|process| pid_of(process) == pid).is_some();
        if was_it && self.started.elapsed() > LAST_PAUSE {
            self.pause = FIRST_PAUSE;
        }
        was_it
    }

    /// Starts a daemon if there is none and it is time. Returns how soon to call again.
    pub fn revive(&mut self) -> Option<Duration> {
        if self.process.is_none() && self.started.elapsed() >= self.pause {
            self.pause = (2 * self.pause).min(LAST_PAUSE);
            self.spawn().unwrap_or_else(complain);
        }
        self.process.is_none().then(|| self.pause.saturating_sub(self.started.elapsed()))
    }

    /// Removes what a daemon leaves if it is killed.
    fn sweep(&self) {
        let is_socket = self.socket().symlink_metadata().is_ok_and(|it| it.file_type().is_socket());
        if is_socket && self.socket.connect().is_err_and(|error| nobody_listens(&error)) {
            // A new page replaces the dead one, and goes when it is dropped.
            let _ = (Page::create(self.socket.page_key()), fs::remove_file(self.socket()));
        }
    }
}

impl Drop for Keeper<'_> {
    fn drop(&mut self) {
        if let Some(process) = &mut self.process {
            let _ = [Signal::SIGTERM, Signal::SIGCONT].map(|signal| kill(pid_of(process), signal));
            let start = Instant::now();
            while matches!(process.try_wait(), Ok(None)) && start.elapsed() < STOP_WAIT {
                std::thread::sleep(POLL);
            }
            let _ = (process.kill(), process.wait());
        }
        if self.has_answered {
            self.sweep();
        }
    }
}
