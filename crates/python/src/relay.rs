//! The trainer's end of a drop-in: requests out, and their answers kept until they are wanted.

use std::os::fd::{IntoRawFd, RawFd};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use numpy::{PyArray1, dtype};
use parking_lot::FairMutex;
use pyo3::prelude::*;
use pyo3::types::PyBytes;
use ringfeed::Builder;
use ringfeed::internal::{Answer, Parcel, Patience, Relay as Inner};

use crate::arrays::copied_up_to;
use crate::errors::{DaemonError, raise};
use crate::patience::patiently;
use crate::{ndarray, parcel, rings};

/// The base of every view of a parcel. Its slot returns to the ring when the last view dies.
#[pyclass(frozen, module = "ringfeed._native")]
struct ParcelLease {
    parcel: Parcel,
    _counted: Arc<()>,
}

#[pyclass(frozen, module = "ringfeed._native")]
pub struct Relay {
    /// No Python code runs while it is locked.
    inner: FairMutex<Inner>,
    pid: u32,
    /// Each lease has a clone.
    leases: Arc<()>,
}

impl Relay {
    fn with<T: Send>(
        &self,
        py: Python<'_>,
        waits: bool,
        act: impl FnOnce(&mut Inner) -> T + Send,
    ) -> PyResult<T> {
        // A forked child lacks the thread that may have locked it.
        if self.pid != std::process::id() {
            return Err(DaemonError::new_err(
                "a loop cannot go on in a forked child; start one there",
            ));
        }
        Ok(match self.inner.try_lock().filter(|_| !waits) {
            Some(mut inner) => act(&mut inner),
            None => py.detach(|| act(&mut self.inner.lock())),
        })
    }
}

type Contents<'py> = (Bound<'py, PyBytes>, Vec<Bound<'py, PyAny>>);

#[derive(IntoPyObject)]
enum Taken<'py> {
    Parcel(Contents<'py>),
    Lost(Lost),
}

/// The worker ended before it answered. `how` is `None` if it had not reached this request.
#[pyclass(frozen, get_all, module = "ringfeed._native")]
pub struct Lost {
    how: Option<String>,
    at: Option<u64>,
}

#[pymethods]
impl Relay {
    /// Returns it with the descriptor for its crew.
    #[staticmethod]
    fn connect(
        py: Python<'_>,
        depth: usize,
        hang_seconds: f64,
        rank: Option<(u32, u32)>,
        socket: Option<PathBuf>,
        gpu: Option<u32>,
    ) -> PyResult<(Relay, RawFd)> {
        let hang_limit = Duration::try_from_secs_f64(hang_seconds).unwrap_or(Duration::MAX);
        let mut builder = Builder::for_relay(depth, hang_limit).gpu(gpu);
        builder = socket.into_iter().fold(builder, Builder::socket);
        builder = rank.into_iter().fold(builder, |builder, (rank, size)| builder.rank(rank, size));
        let connected = patiently(py, || true, |patience| builder.connect_relay(patience))?;
        let (relay, link) = connected.map_err(raise)?;
        let inner = FairMutex::new(relay);
        Ok((Relay { inner, pid: std::process::id(), leases: Arc::new(()) }, link.into_raw_fd()))
    }

    /// If the daemon was lost: waits for the next, and returns the new descriptor for the crew.
    /// No request so far will be answered, and numbers start again.
    fn reconnect(&self, py: Python<'_>) -> PyResult<Option<RawFd>> {
        let Some(successor) = self.with(py, false, |relay| relay.successor())? else {
            return Ok(None);
        };
        let is_wanted = || self.inner.lock().is_lost();
        let (found, link) =
            patiently(py, is_wanted, |patience| successor.attach(patience))?.map_err(raise)?;
        let replaced = self.with(py, false, |relay| relay.is_lost().then(|| *relay = found))?;
        Ok(replaced.map(|()| link.into_raw_fd()))
    }

    fn request(&self, py: Python<'_>, seat: u32, payload: &[u8]) -> PyResult<u64> {
        self.with(py, false, |relay| relay.request(seat, payload.to_vec()))?.map_err(raise)
    }

    /// Waits until request `number`, or with none any, has been answered, and returns which.
    /// `None` if `timeout` has passed first.
    fn wait(&self, py: Python<'_>, number: Option<u64>, timeout: f64) -> PyResult<Option<u64>> {
        let start = Instant::now();
        let timeout = Duration::try_from_secs_f64(timeout).unwrap_or(Duration::MAX);
        let mut limit = Duration::ZERO;
        loop {
            let found = self.with(py, !limit.is_zero(), |relay| relay.poll(number, limit))?;
            let found = found.map_err(raise)?;
            if found.is_some() {
                return Ok(found);
            }
            py.check_signals()?;
            let Some(left) = timeout.checked_sub(start.elapsed()) else { return Ok(None) };
            limit = left.min(Patience::INTERVAL);
        }
    }

    /// The answer that `wait` has found: a pickle and its buffers, or `Lost`.
    fn take<'py>(&self, py: Python<'py>, number: u64) -> PyResult<Taken<'py>> {
        match self.with(py, false, |relay| relay.take(number))? {
            Some(Answer::Parcel(parcel)) => self.lease(py, parcel).map(Taken::Parcel),
            Some(Answer::Copy(bytes)) => open(py, &bytes, None).map(Taken::Parcel),
            Some(Answer::Lost(end)) => {
                let (how, at) = end.map_or((None, None), |end| (Some(end.how), end.at));
                Ok(Taken::Lost(Lost { how, at }))
            }
            Some(Answer::Failed(error)) => Err(raise(error)),
            None => Err(DaemonError::new_err("the loader is closed")),
        }
    }

    /// Throws away the answer to request `number`, or with none to all requests so far.
    fn forget(&self, py: Python<'_>, number: Option<u64>) -> PyResult<()> {
        self.with(py, false, |relay| relay.forget(number))
    }

    fn close(&self, py: Python<'_>) {
        // In a forked child there is nothing to close.
        let _ = self.with(py, false, Inner::close);
    }
}

impl Relay {
    fn lease<'py>(&self, py: Python<'py>, parcel: Parcel) -> PyResult<Contents<'py>> {
        if Arc::strong_count(&self.leases) > parcel.spare {
            return open(py, parcel.bytes(), None);
        }
        rings::note(py, &parcel.segment);
        let lease = Bound::new(py, ParcelLease { parcel, _counted: Arc::clone(&self.leases) })?;
        open(py, lease.get().parcel.bytes(), Some(&lease))
    }
}

/// Buffers are views if `bytes` are those of `lease`, and else copies.
fn open<'py>(
    py: Python<'py>,
    bytes: &[u8],
    lease: Option<&Bound<'py, ParcelLease>>,
) -> PyResult<Contents<'py>> {
    let broken = || DaemonError::new_err("a worker's answer is malformed");
    let (pickle, buffers) = parcel::read(bytes).ok_or_else(broken)?;
    let small = copied_up_to(buffers.iter().map(|at| at.len()).max().unwrap_or(0));
    let buffer = |at: std::ops::Range<usize>| match lease.filter(|_| at.len() > small) {
        Some(lease) => {
            let start = lease.get().parcel.start().wrapping_add(at.start);
            // SAFETY: the range is inside the parcel, which the lease keeps mapped and unchanged.
            unsafe {
                ndarray::new(&dtype::<u8>(py), &[at.len()], Some((start, lease.clone().into_any())))
            }
        }
        None => Ok(PyArray1::from_slice(py, &bytes[at]).into_any()),
    };
    Ok((
        PyBytes::new(py, &bytes[pickle]),
        buffers.into_iter().map(buffer).collect::<PyResult<_>>()?,
    ))
}
