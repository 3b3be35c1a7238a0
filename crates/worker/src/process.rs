//! What every process does that was started to be a worker.

use std::io;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;

use nix::libc;
use nix::sys::prctl;
use nix::sys::signal::{SigSet, Signal};

/// Makes this process a worker, and returns its socket, which it was given as its standard input.
pub fn enlist() -> io::Result<UnixStream> {
    // The daemon blocks some signals, and the mask is inherited.
    SigSet::empty().thread_set_mask()?;
    // An idle worker sees the daemon's socket close; this ends a busy or a stuck one.
    prctl::set_pdeathsig(Signal::SIGKILL)?;
    // A batch process that wakes does not preempt others, so the coordinator and the trainers, which
    // run briefly and are waited for, go first. Where it is not allowed, the default will do.
    // SAFETY: the call only reads the parameters, for which all zeros are valid.
    unsafe { libc::sched_setscheduler(0, libc::SCHED_BATCH, &std::mem::zeroed()) };
    Ok(io::stdin().as_fd().try_clone_to_owned()?.into())
}
