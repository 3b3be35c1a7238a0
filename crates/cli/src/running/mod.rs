//! A command and its daemon, from the start of one to the end of both.

mod keeper;
mod witness;

use std::ffi::OsString;
use std::io::{self, ErrorKind};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus};
use std::time::Duration;

use nix::sys::signal::Signal::{self, *};
use nix::sys::signal::{SigSet, SigmaskHow, kill};
use nix::unistd::{Pid, getpgid, getpgrp};

use crate::support::signals::{Caught, Signals, die_of, uncatch};
use crate::support::{Program, Result, complain, tie};
use keeper::Keeper;
use witness::{SPREAD, Witness};

const PASSED_ON: [Signal; 7] = [SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGALRM];
const POLL: Duration = Duration::from_millis(2);

fn pid_of(child: &Child) -> Pid {
    Pid::from_raw(child.id() as i32)
}

/// Any child that has ended. A container's first process inherits orphans, and must reap them too.
fn reap() -> Option<(Pid, ExitStatus)> {
    let mut status = 0;
    // SAFETY: the call writes one integer. nix's would fail on a death by a real-time signal.
    let pid = unsafe { libc::waitpid(-1, &mut status, libc::WNOHANG) };
    (pid > 0).then(|| (Pid::from_raw(pid), ExitStatus::from_raw(status)))
}

/// Runs `words` with a daemon that has `flags`, and returns the exit code or dies as they did.
pub fn supervise(
    program: &Program,
    socket: Option<PathBuf>,
    flags: Vec<OsString>,
    words: &[OsString],
) -> Result<u8> {
    let signals = Signals::catch(PASSED_ON.into_iter().chain([SIGCHLD]))?;
    let mut daemon = Keeper::start(program, socket, flags)?;
    let end = match wait_for_daemon(&mut daemon, &signals)? {
        Some(end) => end,
        None => match spawn(words, daemon.socket(), &signals) {
            Ok(command) => accompany(pid_of(&command), &mut daemon, &signals)?,
            Err(error) => {
                complain(format_args!("cannot run {}: {error}", words[0].display()));
                return Ok(if error.kind() == ErrorKind::NotFound { 127 } else { 126 });
            }
        },
    };
    drop(daemon);
    Ok(end.signal().map_or(end.code().unwrap_or(1) as u8, die_of))
}

/// Returns when the daemon answers, or with how to end if the command is not to start.
fn wait_for_daemon(daemon: &mut Keeper<'_>, signals: &Signals) -> Result<Option<ExitStatus>> {
    loop {
        let answers = daemon.answers();
        let is_fatal = |signal: &Signal| *signal != SIGCHLD && !signals.ignored.contains(*signal);
        if let Some(signal) = signals.take().iter().map(|caught| caught.signal).find(is_fatal) {
            return Ok(Some(ExitStatus::from_raw(signal as i32)));
        }
        while let Some((pid, end)) = reap() {
            if daemon.has_ended(pid) {
                // With this code, it has said why.
                return match end.code() {
                    Some(1) => Ok(Some(end)),
                    _ => Err(format!("the daemon did not start ({end})").into()),
                };
            }
        }
        if answers {
            return Ok(None);
        }
        signals.wait(Some(POLL), None)?;
    }
}

/// Starts the command as if nothing stood between it and this process's parent: in the same process
/// group, with the same signals ignored and blocked.
fn spawn(words: &[OsString], socket: &Path, signals: &Signals) -> io::Result<Child> {
    let mut command = Command::new(&words[0]);
    tie(command.args(&words[1..]).env("RINGFEED_SOCKET", socket));
    let (ignored, blocked) = (signals.ignored, signals.blocked);
    let restore = move || {
        for signal in PASSED_ON.into_iter().chain([SIGCHLD]) {
            uncatch(signal, ignored.contains(signal))?;
        }
        // Python has ignored this one for itself.
        uncatch(SIGXFSZ, false)?;
        Ok(blocked.thread_set_mask()?)
    };
    // SAFETY: the closure only makes system calls, and neither allocates nor locks.
    unsafe { command.pre_exec(restore) };
    spawn_masked(&mut command)
}

/// Until its `pre_exec` has run, a child has this process's handlers, which must not get its signals.
fn spawn_masked(command: &mut Command) -> io::Result<Child> {
    let mask = SigSet::from_iter(PASSED_ON).thread_swap_mask(SigmaskHow::SIG_BLOCK)?;
    let child = command.spawn();
    mask.thread_set_mask()?;
    child
}

/// Passes on signals and keeps a daemon running, until the command ends.
fn accompany(command: Pid, daemon: &mut Keeper<'_>, signals: &Signals) -> Result<ExitStatus> {
    let mut witness = Witness::start();
    loop {
        let mut caught = signals.take();
        caught.retain(|caught| caught.signal != SIGCHLD);
        if !caught.is_empty() {
            std::thread::sleep(SPREAD);
            caught.extend(signals.take());
            pass_on(&caught, command, &mut witness);
        }
        while let Some((pid, end)) = reap() {
            if pid == command {
                return Ok(end);
            }
            witness.note(pid, end);
            if daemon.has_ended(pid) {
                complain(format_args!("the daemon has ended ({end}); starting another"));
            }
        }
        signals.wait(daemon.revive(), None)?;
    }
}

/// Sends the command those signals that it has not had from their sender.
fn pass_on(caught: &[Caught], command: Pid, witness: &mut Witness) {
    let mut had = SigSet::from_iter([SIGCHLD]);
    let seen = witness.ask();
    if getpgid(Some(command)) == Ok(getpgrp()) {
        // A terminal's keys reach its whole foreground group.
        let keys = caught.iter().filter(|c| c.from_kernel && matches!(c.signal, SIGINT | SIGQUIT));
        had.extend(keys.map(|key| key.signal).chain(seen));
    }
    for &Caught { signal, .. } in caught {
        if !had.contains(signal) {
            had.add(signal);
            let _ = kill(command, signal);
        }
    }
}
