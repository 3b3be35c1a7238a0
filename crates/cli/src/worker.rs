//! `ringfeed worker`, which the daemon starts with a socket for its standard input.

use std::os::fd::AsFd;

use nix::sys::prctl;
use nix::sys::signal::{SigSet, Signal};
use ringfeed_worker::Sources;

use crate::support::Result;

pub fn run() -> Result {
    // The daemon blocks some signals, and the mask is inherited.
    SigSet::empty().thread_set_mask()?;
    // An idle worker sees the daemon's socket close; this ends a busy or a stuck one.
    prctl::set_pdeathsig(Signal::SIGKILL)?;
    // A batch process that wakes does not preempt others, so the coordinator and the trainers, which
    // run briefly and are waited for, go first. Where it is not allowed, the default will do.
    // SAFETY: the call only reads the parameters, for which all zeros are valid.
    unsafe { libc::sched_setscheduler(0, libc::SCHED_BATCH, &std::mem::zeroed()) };
    let socket = std::io::stdin().as_fd().try_clone_to_owned()?;
    let sources = Sources { index: ringfeed_data::index, open: ringfeed_data::open };
    ringfeed_worker::run(socket.into(), sources).map_err(|error| format!("worker: {error}").into())
}
