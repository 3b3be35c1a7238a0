//! `ringfeed launch`, which a loader runs to get a daemon that owes nothing to the trainer.
//!
//! Its output is the log, and its standard input holds the lock that keeps other launchers away.
//! Loaders of other releases run it too, so its arguments must stay as they are.

use std::fs::{self, File};
use std::io;
use std::os::fd::AsFd;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::Stdio;
use std::time::Duration;

use nix::sched::{CpuSet, sched_setaffinity};
use nix::sys::signal::SigSet;
use nix::unistd::{Pid, setsid};
use ringfeed_protocol::VERSION;
use ringfeed_protocol::socket::{SocketPath, nobody_listens};

use crate::serve::seconds;
use crate::support::{Program, Result, memory};

/// Long enough to span the gap between a job's loaders, or between two tries of a script.
const IDLE: Duration = Duration::from_secs(60);

#[derive(clap::Args)]
pub struct Args {
    /// The protocol version of the loader
    version: u16,
    socket: PathBuf,
}

pub fn run(args: Args, program: &Program) -> Result {
    let result = launch(args, program);
    // If the trainer was killed, a child that it forked may still have the lock's descriptor.
    let _ = io::stdin().as_fd().try_clone_to_owned().and_then(|lock| File::from(lock).unlock());
    result
}

fn launch(Args { version, socket }: Args, program: &Program) -> Result {
    if version != VERSION {
        return Err(format!(
            "the loader speaks protocol version {version} and the `ringfeed` command version \
             {VERSION}; install the same release of both"
        )
        .into());
    }
    let socket = SocketPath::find(Some(socket))?;
    let idle = setting("RINGFEED_IDLE", seconds)?.unwrap_or(IDLE);
    let mut command = program.command("serve");
    command.arg("--socket").arg(socket.path()).arg(format!("--idle={}", idle.as_secs()));
    command.args(setting("RINGFEED_MEMORY", memory)?.map(|bytes| format!("--memory={bytes}")));
    command.arg("--trim-log").stdin(Stdio::null());
    shed_inheritance()?;
    // SAFETY: the closure makes one system call, and neither allocates nor locks.
    unsafe { command.pre_exec(|| Ok(setsid().map(drop)?)) };
    let mut daemon = command.spawn()?;
    while socket.connect().is_err_and(|error| nobody_listens(&error)) {
        match daemon.try_wait()? {
            // It has listened and left already, so the loader only has to try again.
            Some(end) if end.success() => break,
            Some(end) => return Err(format!("the daemon did not start ({end})").into()),
            None => std::thread::sleep(Duration::from_millis(2)),
        }
    }
    Ok(())
}

fn setting<T>(name: &str, parse: fn(&str) -> std::result::Result<T, String>) -> Result<Option<T>> {
    let text = std::env::var_os(name).filter(|text| !text.is_empty());
    let value = text.map(|text| parse(&text.to_string_lossy())).transpose();
    Ok(value.map_err(|why| format!("{name}: {why}"))?)
}

/// Undoes what the trainer has passed on to this process, which would pass it on to the daemon.
fn shed_inheritance() -> Result {
    // A pipe that stayed open would keep its reader waiting, and a GPU's device its memory.
    for entry in fs::read_dir("/proc/self/fd")? {
        if let Some(fd @ 3..) = entry?.file_name().to_str().and_then(|name| name.parse().ok()) {
            // SAFETY: the call sets a flag, and no descriptor is closed under its owner.
            unsafe { libc::fcntl(fd, libc::F_SETFD, libc::FD_CLOEXEC) };
        }
    }
    for signal in 1..=libc::SIGRTMAX() {
        // SAFETY: the default action runs no code of ours. Signals that cannot be set are refused.
        unsafe { libc::signal(signal, libc::SIG_DFL) };
    }
    SigSet::empty().thread_set_mask()?;
    // A rank is often pinned to a few cores, and the daemon serves all ranks. The kernel cuts this
    // set down to the cgroup's. Where the call is not allowed, the narrow set must do.
    let mut cores = CpuSet::new();
    (0..CpuSet::count()).try_for_each(|core| cores.set(core))?;
    let _ = sched_setaffinity(Pid::from_raw(0), &cores);
    Ok(())
}
