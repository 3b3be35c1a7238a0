//! Waiting for a daemon without the GIL, while Python's signal handlers run.

use pyo3::prelude::*;
use ringfeed::internal::Patience;

/// Runs `wait` for as long as `is_wanted`. The outer error is a signal handler's.
pub fn patiently<T: Send>(
    py: Python<'_>,
    is_wanted: impl Fn() -> bool + Sync,
    wait: impl FnOnce(&mut Patience<'_>) -> T + Send,
) -> PyResult<T> {
    let mut signalled = Ok(());
    let outcome = py.detach(|| {
        wait(&mut Patience::asking(&mut || {
            signalled = Python::attach(|py| py.check_signals());
            signalled.is_ok() && is_wanted()
        }))
    });
    signalled.map(|()| outcome)
}
