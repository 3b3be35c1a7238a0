//! Ctrl-C, SIGTERM and SIGHUP as an error, for commands that have files and processes to clean up.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use nix::sys::signal::{SigHandler, Signal, signal};

use super::Result;

static INTERRUPTED: AtomicBool = AtomicBool::new(false);

extern "C" fn note(_: libc::c_int) {
    INTERRUPTED.store(true, Relaxed);
}

/// Runs `work`, which should call [`check`] often. An interrupt is reported as such, whatever else
/// it made fail.
pub fn catching(work: impl FnOnce() -> Result) -> Result {
    for caught in [Signal::SIGINT, Signal::SIGTERM] {
        // SAFETY: the handler only stores to an atomic.
        unsafe { signal(caught, SigHandler::Handler(note)) }?;
    }
    // SAFETY: as above. Under `nohup` the signal is ignored, and stays so.
    unsafe {
        if matches!(signal(Signal::SIGHUP, SigHandler::Handler(note))?, SigHandler::SigIgn) {
            signal(Signal::SIGHUP, SigHandler::SigIgn)?;
        }
    }
    let result = work();
    check().and(result)
}

pub fn check() -> Result {
    if INTERRUPTED.load(Relaxed) { Err("interrupted".into()) } else { Ok(()) }
}
