//! The Rust loader, made safe for Python's threads and signals.

use std::ops::ControlFlow;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use parking_lot::{FairMutex, Mutex};
use pyo3::prelude::*;
use pyo3::types::{IntoPyDict, PyDict, PyTuple};
use ringfeed::internal::{Approach, Invitation, Patience};
use ringfeed::{Batch, Loader};

use crate::arrays::{Form, Schema};
use crate::errors::{DaemonError, Error, SpecError, raise};
use crate::op;
use crate::patience::patiently;

/// A spec, with what JSON cannot carry of a dict's `python` ops.
#[pyclass(frozen, module = "ringfeed._native")]
pub struct Spec(ringfeed::Spec, Option<Py<PyDict>>);

#[pymethods]
impl Spec {
    #[staticmethod]
    fn from_json(text: &str, given: Py<PyDict>) -> PyResult<Spec> {
        let value: serde_json::Value =
            serde_json::from_str(text).map_err(|error| SpecError::new_err(error.to_string()))?;
        Ok(Spec(ringfeed::Spec::from_value(&value).map_err(raise)?, Some(given)))
    }

    #[staticmethod]
    fn from_file(path: PathBuf, stream: Option<&str>) -> PyResult<Spec> {
        Ok(Spec(ringfeed::Spec::from_file(path, stream).map_err(raise)?, None))
    }

    #[staticmethod]
    fn named(name: &str) -> Spec {
        Spec(ringfeed::Spec::named(name), None)
    }
}

#[pyclass(frozen, module = "ringfeed._native")]
pub struct Stream {
    /// No Python code runs while it is locked, so a signal handler may use the loader too. The lock
    /// is fair, or a thread that waits for a batch would take it again before any other could.
    loader: FairMutex<Loader>,
    /// The workers of a `python` op. They end after the loader, when this is closed or collected.
    crew: Option<Py<PyAny>>,
    /// Held by the thread that is looking for the next daemon.
    attaching: Mutex<()>,
    pid: u32,
    schema: Schema,
}

/// Attaches, and starts the workers of a `python` op if there is one and `crew` is not there yet.
/// The outer error is Python's, and says more than the inner one would.
fn attach<T: Send>(
    py: Python<'_>,
    (crew, given): (&mut Option<Py<PyAny>>, &Option<Py<PyDict>>),
    is_wanted: impl Fn() -> bool + Sync,
    connect: impl FnOnce(
        &mut Patience<'_>,
        &mut dyn FnMut(Invitation) -> Result<(), ringfeed::Error>,
    ) -> T
    + Send,
) -> PyResult<T> {
    let mut hired = Ok(());
    let outcome = patiently(py, is_wanted, |patience| {
        connect(patience, &mut |invitation| {
            hired = Python::attach(|py| op::hire(py, crew, given, invitation));
            hired.as_ref().copied().map_err(|_| ringfeed::Error::Daemon(String::new()))
        })
    })?;
    hired.map(|()| outcome)
}

fn log(py: Python<'_>, warnings: Vec<String>) -> PyResult<()> {
    warnings.into_iter().try_for_each(|warning| {
        let logger = py.import("logging")?.call_method1("getLogger", ("ringfeed",))?;
        logger.call_method1("warning", ("%s", warning)).map(drop)
    })
}

impl Stream {
    /// Finds the next daemon. The loader is not locked meanwhile, so a signal handler can save it.
    fn attach_again(&self, py: Python<'_>, approach: &Approach) -> PyResult<()> {
        let Some(_attaching) = self.attaching.try_lock() else {
            py.detach(|| std::thread::sleep(Patience::INTERVAL));
            return Ok(());
        };
        let is_wanted = || self.loader.lock().approach().is_some();
        if !py.detach(is_wanted) {
            return Ok(());
        }
        let (start, mut crew) = (Instant::now(), self.crew.as_ref().map(|crew| crew.clone_ref(py)));
        let found = attach(py, (&mut crew, &None), is_wanted, |patience, hire| {
            approach.attach(patience, hire)
        })?;
        self.with(py, |loader| loader.go_on(found, start.elapsed()))?.map_err(raise)
    }

    fn with<T: Send>(
        &self,
        py: Python<'_>,
        act: impl FnOnce(&mut Loader) -> T + Send,
    ) -> PyResult<T> {
        match self.loader.try_lock() {
            Some(mut loader) => Ok(act(&mut loader)),
            None => self.detached(py, act),
        }
    }

    /// The same without the GIL.
    fn detached<T: Send>(
        &self,
        py: Python<'_>,
        act: impl FnOnce(&mut Loader) -> T + Send,
    ) -> PyResult<T> {
        // A forked child lacks the thread that would unlock it.
        if self.pid != std::process::id() && self.loader.is_locked() {
            return Err(DaemonError::new_err("a loader cannot be used in a forked child"));
        }
        Ok(py.detach(|| act(&mut self.loader.lock())))
    }
}

/// One loop over a stream.
#[pyclass(frozen, module = "ringfeed._native")]
pub struct Loop {
    number: u64,
    /// Whether it has had all its batches, so that a newer loop takes nothing from it.
    is_over: AtomicBool,
}

impl Loop {
    /// Breaks with the next batch, or with `None` at the end, if that comes within `limit`.
    fn poll(&self, loader: &mut Loader, limit: Duration) -> PyResult<ControlFlow<Option<Batch>>> {
        let is_latest = loader.loop_number() == self.number;
        if !self.is_over.load(Relaxed) {
            if !is_latest {
                return Err(Error::new_err("this loop was ended by set_epoch or by a newer loop"));
            }
            let next = loader.poll(Some(limit));
            self.is_over.store(!loader.is_in_epoch(), Relaxed);
            match next.map_err(raise)? {
                None if loader.is_in_epoch() => return Ok(ControlFlow::Continue(())),
                None => {}
                next => return Ok(ControlFlow::Break(next)),
            }
        }
        if is_latest {
            loader.end_loop();
        }
        Ok(ControlFlow::Break(None))
    }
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
        form: Form,
    ) -> PyResult<Stream> {
        let timeout = Duration::try_from_secs_f64(timeout).unwrap_or(Duration::MAX);
        let mut builder = Loader::builder(spec.0.clone()).timeout(timeout).gpu(form.gpu);
        if let Some((rank, world_size)) = rank {
            builder = builder.rank(rank, world_size);
        }
        builder = job.into_iter().fold(builder, ringfeed::Builder::job);
        builder = socket.into_iter().fold(builder, ringfeed::Builder::socket);
        let mut crew = None;
        let connected = attach(
            py,
            (&mut crew, &spec.1),
            || true,
            |patience, hire| builder.connect_with(patience, hire),
        )?;
        let mut loader = connected.map_err(raise)?;
        log(py, loader.warnings())?;
        Ok(Stream {
            schema: Schema::new(py, loader.outputs(), form)?,
            loader: FairMutex::new(loader),
            crew,
            attaching: Mutex::new(()),
            pid: std::process::id(),
        })
    }

    /// Starts the next epoch.
    fn start(&self, py: Python<'_>) -> PyResult<Loop> {
        self.with(py, |loader| {
            loader.start_epoch();
            Loop { number: loader.loop_number(), is_over: AtomicBool::new(false) }
        })
    }

    /// The arguments for the next `Batch` of a loop, or `None` at its end.
    fn next<'py>(&self, py: Python<'py>, this: &Loop) -> PyResult<Option<Bound<'py, PyTuple>>> {
        let poll = |loader: &mut Loader, limit| {
            (this.poll(loader, limit), loader.warnings(), loader.approach())
        };
        // A batch that is ready is not worth releasing the GIL for, and getting it back can be slow.
        let mut polled = self.with(py, |loader| poll(loader, Duration::ZERO))?;
        loop {
            let (next, warnings, approach) = polled;
            log(py, warnings)?;
            if let ControlFlow::Break(next) = next? {
                return next.map(|batch| self.schema.convert(py, batch, false)).transpose();
            }
            py.check_signals()?;
            if let Some(approach) = approach {
                self.attach_again(py, &approach).inspect_err(|_| {
                    this.is_over.store(
                        !self.with(py, |loader| loader.is_in_epoch()).unwrap_or(false),
                        Relaxed,
                    );
                })?;
            }
            polled = self.detached(py, |loader| poll(loader, Patience::INTERVAL))?;
        }
    }

    /// What `next` will return, less its nested fields, if that is a batch and has come. The loop
    /// does not move.
    fn peek<'py>(&self, py: Python<'py>, this: &Loop) -> PyResult<Option<Bound<'py, PyTuple>>> {
        let peek =
            |loader: &mut Loader| (loader.loop_number() == this.number).then(|| loader.peek());
        self.with(py, peek)?.flatten().map(|batch| self.schema.convert(py, batch, true)).transpose()
    }

    fn set_epoch(&self, py: Python<'_>, epoch: u64) -> PyResult<()> {
        self.with(py, |loader| loader.set_epoch(epoch))
    }

    fn epoch(&self, py: Python<'_>) -> PyResult<u64> {
        self.with(py, |loader| loader.epoch())
    }

    /// The steps and the batches of `epoch`, which may take planning all of it.
    fn count(&self, py: Python<'_>, epoch: u64) -> PyResult<(Option<u64>, Option<u64>)> {
        self.detached(py, |loader| (loader.steps(epoch), loader.batches(epoch)))
    }

    fn classes(&self, py: Python<'_>) -> PyResult<Vec<String>> {
        self.with(py, |loader| loader.classes().to_vec())
    }

    /// As `set_epoch`, except that a loop which has started goes on.
    fn follow_epoch(&self, py: Python<'_>, epoch: u64) -> PyResult<()> {
        self.with(py, |loader| (!loader.is_in_epoch()).then(|| loader.set_epoch(epoch))).map(drop)
    }

    /// As JSON. With `is_ahead`, the latest batch of a loop has not been used yet.
    fn state(&self, py: Python<'_>, is_ahead: bool) -> PyResult<String> {
        let state = |loader: &mut Loader| {
            if is_ahead { loader.state_behind() } else { loader.state_dict() }
        };
        Ok(serde_json::json!(self.with(py, state)?).to_string())
    }

    fn load_state(&self, py: Python<'_>, state: &str, strict: bool) -> PyResult<()> {
        let state =
            serde_json::from_str::<serde_json::Value>(state).and_then(serde_json::from_value);
        let state = state.map_err(|error| SpecError::new_err(error.to_string()))?;
        self.with(py, |loader| loader.load_state_dict(&state, strict))?.map_err(raise)?;
        log(py, self.with(py, Loader::warnings)?)
    }

    fn rank(&self, py: Python<'_>) -> PyResult<(u32, u32, String)> {
        self.with(py, |loader| {
            let (rank, world_size, from) = loader.rank();
            (rank, world_size, from.into())
        })
    }

    fn stats<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        let keys = |loader: &Loader| Vec::from_iter(loader.failed_keys().map(String::from));
        let (stats, keys) = self.with(py, |loader| (loader.stats(), keys(loader)))?;
        let dict = PyDict::new(py);
        dict.set_item("delivered", stats.delivered)?;
        dict.set_item("dropped", stats.dropped)?;
        let by = stats.dropped_by;
        let reasons = [
            ("remainder", by.remainder),
            ("below_minimum", by.below_minimum),
            ("outlier", by.outlier),
            ("filtered", by.filtered),
            ("unread", by.unread),
        ];
        dict.set_item("dropped_by", reasons.into_py_dict(py)?)?;
        dict.set_item("padding_share", stats.padding_share())?;
        dict.set_item("failed", stats.failed)?;
        dict.set_item("failed_keys", keys)?;
        dict.set_item("copied_batches", stats.copied_batches)?;
        dict.set_item("wait_seconds", stats.wait.as_secs_f64())?;
        Ok(dict)
    }

    fn close(&self, py: Python<'_>) -> PyResult<()> {
        self.with(py, Loader::close)?;
        self.crew.iter().try_for_each(|crew| crew.call_method0(py, "close").map(drop))
    }
}
