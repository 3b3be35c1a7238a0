//! The Rust loader, made safe for Python's threads and signals.

use std::path::PathBuf;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use pyo3::prelude::*;
use pyo3::sync::MutexExt;
use pyo3::types::{PyDict, PyTuple};
use ringfeed::Loader;
use ringfeed::internal::Patience;

use crate::arrays::Schema;
use crate::errors::{Error, SpecError, raise};

#[pyclass(frozen, module = "ringfeed._native")]
pub struct Spec(ringfeed::Spec);

#[pymethods]
impl Spec {
    #[staticmethod]
    fn from_json(text: &str) -> PyResult<Spec> {
        let value: serde_json::Value =
            serde_json::from_str(text).map_err(|error| SpecError::new_err(error.to_string()))?;
        ringfeed::Spec::from_value(&value).map(Spec).map_err(raise)
    }

    #[staticmethod]
    fn from_file(path: PathBuf, stream: Option<&str>) -> PyResult<Spec> {
        ringfeed::Spec::from_file(path, stream).map(Spec).map_err(raise)
    }

    #[staticmethod]
    fn named(name: &str) -> Spec {
        Spec(ringfeed::Spec::named(name))
    }
}

/// No Python code runs while the lock is held, so a signal handler may use the loader too.
#[pyclass(frozen, module = "ringfeed._native")]
pub struct Stream {
    loader: Mutex<Loader>,
    schema: Schema,
}

impl Stream {
    fn lock(&self, py: Python<'_>) -> MutexGuard<'_, Loader> {
        self.loader.lock_py_attached(py).unwrap_or_else(PoisonError::into_inner)
    }
}

/// The next batch of loop `number`, if it comes within `limit`.
fn poll(loader: &mut Loader, number: u64, limit: Duration) -> PyResult<Option<ringfeed::Batch>> {
    if loader.loop_number() != number || !loader.is_in_epoch() {
        return Err(Error::new_err("this loop was ended by set_epoch or by a newer loop"));
    }
    loader.poll(Some(limit)).map_err(raise)
}

#[pymethods]
impl Stream {
    #[new]
    fn new(
        py: Python<'_>,
        spec: &Spec,
        rank: Option<(u32, u32)>,
        job: Option<String>,
        socket: Option<PathBuf>,
        timeout: f64,
    ) -> PyResult<Stream> {
        let timeout = Duration::try_from_secs_f64(timeout).unwrap_or(Duration::MAX);
        let mut builder = Loader::builder(spec.0.clone()).timeout(timeout);
        if let Some((rank, world_size)) = rank {
            builder = builder.rank(rank, world_size);
        }
        builder = job.into_iter().fold(builder, ringfeed::Builder::job);
        builder = socket.into_iter().fold(builder, ringfeed::Builder::socket);
        let mut signalled = Ok(());
        let connected = py.detach(|| {
            builder.connect_with(&mut Patience::asking(&mut || {
                signalled = Python::attach(|py| py.check_signals());
                signalled.is_ok()
            }))
        });
        signalled?;
        let loader = connected.map_err(raise)?;
        Ok(Stream { schema: Schema::new(py, loader.fields())?, loader: Mutex::new(loader) })
    }

    /// Starts the next epoch, and returns the number of its loop.
    fn start(&self, py: Python<'_>) -> u64 {
        let mut loader = self.lock(py);
        loader.start_epoch();
        loader.loop_number()
    }

    fn is_in_epoch(&self, py: Python<'_>) -> bool {
        self.lock(py).is_in_epoch()
    }

    /// The arguments for the next `Batch` of loop `number`, which must have one.
    fn next<'py>(&self, py: Python<'py>, number: u64) -> PyResult<Bound<'py, PyTuple>> {
        // A batch that is ready is not worth releasing the GIL for, and getting it back can be slow.
        let mut batch = poll(&mut self.lock(py), number, Duration::ZERO)?;
        loop {
            if let Some(batch) = batch {
                return self.schema.convert(py, batch);
            }
            py.check_signals()?;
            batch = py.detach(|| {
                let mut loader = self.loader.lock().unwrap_or_else(PoisonError::into_inner);
                poll(&mut loader, number, Patience::INTERVAL)
            })?;
        }
    }

    fn set_epoch(&self, py: Python<'_>, epoch: u64) {
        self.lock(py).set_epoch(epoch);
    }

    fn epoch(&self, py: Python<'_>) -> u64 {
        self.lock(py).epoch()
    }

    fn steps(&self, py: Python<'_>, epoch: u64) -> Option<u64> {
        self.lock(py).steps(epoch)
    }

    fn classes(&self, py: Python<'_>) -> Vec<String> {
        self.lock(py).classes().to_vec()
    }

    fn warnings(&self, py: Python<'_>) -> Vec<String> {
        self.lock(py).warnings().to_vec()
    }

    fn rank(&self, py: Python<'_>) -> (u32, u32, String) {
        let loader = self.lock(py);
        let (rank, world_size, from) = loader.rank();
        (rank, world_size, from.into())
    }

    fn stats<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        let stats = self.lock(py).stats();
        let dict = PyDict::new(py);
        dict.set_item("delivered", stats.delivered)?;
        dict.set_item("dropped", stats.dropped)?;
        dict.set_item("failed", stats.failed)?;
        dict.set_item("copied_batches", stats.copied_batches)?;
        dict.set_item("wait_seconds", stats.wait.as_secs_f64())?;
        Ok(dict)
    }

    fn close(&self, py: Python<'_>) {
        self.lock(py).close();
    }
}
