//! `ringfeed run`: a command and its daemon, from the start of one to the end of both.

mod keeper;
mod witness;

use std::ffi::OsString;
use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::{self, Path, PathBuf};
use std::process::{Child, Command, ExitStatus};
use std::time::Duration;

use nix::sys::signal::Signal::{self, *};
use nix::sys::signal::{SigSet, SigmaskHow, kill};
use nix::unistd::{Pid, getpgid, getpgrp};
use ringfeed_coordinator::parse_address;

use crate::support::signals::{Caught, Signals, die_of, uncatch};
use crate::support::{Program, Resources, Result, complain, pid_of, tie};
use keeper::Keeper;
use witness::{SPREAD, Witness};

const PASSED_ON: [Signal; 7] = [SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGALRM];
const POLL: Duration = Duration::from_millis(2);

#[derive(clap::Args)]
pub struct Args {
    /// A TOML file with a [daemon] table, and streams that trainers may ask for by name
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// The daemon's socket [default: a new one in /tmp]
    #[arg(long, value_name = "PATH")]
    socket: Option<PathBuf>,
    #[command(flatten)]
    resources: Resources,
    /// Serve Prometheus metrics on this IP address and port, such as 127.0.0.1:9477 [default: off]
    #[arg(long, value_name = "ADDRESS", value_parser = parse_address)]
    metrics: Option<SocketAddr>,
    /// The program and its arguments. It finds the daemon through RINGFEED_SOCKET
    #[arg(last = true, required = true)]
    command: Vec<OsString>,
}

/// Any child that has ended. A container's first process inherits orphans, and must reap them too.
fn reap() -> Option<(Pid, ExitStatus)> {
    let mut status = 0;
    // SAFETY: the call writes one integer. nix's would fail on a death by a real-time signal.
    let pid = unsafe { libc::waitpid(-1, &mut status, libc::WNOHANG) };
    (pid > 0).then(|| (Pid::from_raw(pid), ExitStatus::from_raw(status)))
}

/// Returns the command's exit code, or dies as it did.
pub fn run(args: Args, program: &Program) -> Result<u8> {
    let Args { config, socket, resources, metrics, command: words } = args;
    let mut flags = Vec::from_iter(resources.flags().map(OsString::from));
    flags.extend(
        config.map(|file| OsString::from_iter(["--config=".into(), file.into_os_string()])),
    );
    flags.extend(metrics.map(|address| format!("--metrics={address}").into()));
    // The command may change its working directory.
    let socket = socket.map(path::absolute).transpose()?;

    let signals = Signals::catch(PASSED_ON.into_iter().chain([SIGCHLD]))?;
    let mut daemon = Keeper::start(program, socket, flags)?;
    let end = match wait_for_daemon(&mut daemon, &signals)? {
        Some(end) => end,
        None => match spawn(&words, daemon.socket(), &signals) {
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
