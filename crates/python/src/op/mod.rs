//! The `python` op: hiring the trainer's workers, and being the interpreter of their pipelines.

mod values;

use std::collections::HashMap;
use std::io;
use std::os::fd::{IntoRawFd, RawFd};
use std::os::unix::net::UnixStream;

use pyo3::prelude::*;
use pyo3::types::{PyDict, PyString};
use ringfeed::internal::Invitation;
use ringfeed_data::python::{self, Call, Interpreter, Take};
use ringfeed_source::SampleError;
use ringfeed_worker::Sources;

use self::values::{Converter, Trouble};
use crate::errors::DaemonError;
use crate::sponsor::own;

/// Has `crew` serve `invitation`, and makes it first if there is none. `given` is from `_spec.to_json`.
pub fn hire(
    py: Python<'_>,
    crew: &mut Option<Py<PyAny>>,
    given: &Option<Py<PyDict>>,
    invitation: Invitation,
) -> PyResult<()> {
    let crew = match crew {
        Some(crew) => crew,
        None => {
            // With a wrong key, one worker is hired to refuse the spec, as it would for any op.
            let ops = python::keys(&invitation.recipe).unwrap_or_default();
            let workers = if ops.is_empty() { 1 } else { python::workers(&ops) };
            let ops = ops.iter().map(|op| (op.position, op.function, op.args.as_deref()));
            let make = py.import("ringfeed._python_op")?.getattr("crew")?;
            crew.insert(make.call1((given, workers, Vec::from_iter(ops)))?.unbind())
        }
    };
    crew.call_method1(py, "serve", (invitation.link.into_raw_fd(),)).map(drop)
}

/// Works for the daemon on `socket`, which this takes over, until the daemon closes it.
#[pyfunction]
pub fn run_ops(
    py: Python<'_>,
    socket: RawFd,
    functions: HashMap<usize, Py<PyAny>>,
    progress: Py<PyAny>,
) -> PyResult<()> {
    let socket = UnixStream::from(own(socket));
    python::install(Box::new(Host {
        functions,
        progress,
        converter: Converter::new(py)?,
        seed_all: py.import("ringfeed._seeding")?.getattr("seed_all")?.unbind(),
    }));
    let sources = Sources { index: python::index, open: python::open };
    py.detach(|| ringfeed_worker::run_for_one(socket, sources))
        .map_err(|error| DaemonError::new_err(format!("worker: {error}")))
}

struct Host {
    /// Each a `_python_op.Function`.
    functions: HashMap<usize, Py<PyAny>>,
    progress: Py<PyAny>,
    converter: Converter,
    seed_all: Py<PyAny>,
}

impl Host {
    fn run(&self, py: Python<'_>, call: &Call<'_>, take: Take<'_>) -> Result<bool, Trouble> {
        let argument = match call.input {
            Some(at) => self.converter.to_python(py, call.fields[at])?,
            None => {
                let sample = PyDict::new(py);
                for &field in call.fields {
                    sample.set_item(&field.0.name, self.converter.to_python(py, field)?)?;
                }
                sample.into_any()
            }
        };
        if let Some(seed) = call.seed {
            self.seed_all.call1(py, (seed,))?;
        }
        let function = self.functions[&call.position].bind(py);
        let returned = function.call_method1(pyo3::intern!(py, "call"), (argument,))?;
        if returned.is_none() {
            return Ok(false);
        }
        if let Some(name) = call.output {
            return self.converter.give(call, name, &returned, take).map(|()| true);
        }
        let sample = match returned.cast_exact::<PyDict>() {
            Ok(dict) => dict.items(),
            Err(_) => match returned.cast::<pyo3::types::PyMapping>() {
                Ok(mapping) => mapping.items()?,
                Err(_) => {
                    let found = returned.get_type().name()?;
                    return Err(format!(
                        "fn returned a value of type {found}; return a dict, or None"
                    )
                    .into());
                }
            },
        };
        if sample.is_empty() {
            return Err("fn returned an empty dict; return None to drop a sample"
                .to_owned()
                .into());
        }
        for item in sample {
            let (key, value): (Bound<'_, PyAny>, Bound<'_, PyAny>) = item.extract()?;
            let name = key.cast::<PyString>().ok().and_then(|name| name.to_str().ok());
            let name = name.filter(|name| !name.is_empty()).ok_or_else(|| {
                format!("fn returned the key {key:?}; name each field with a string")
            })?;
            self.converter.give(call, name, &value, take)?;
        }
        Ok(true)
    }
}

/// `error` in a form that the trainer raises again.
fn pack(py: Python<'_>, error: PyErr, doing: &str) -> SampleError {
    let message = format!("{error}, while {doing}");
    let pack = |module: Bound<'_, PyModule>| {
        let error = error.into_value(py);
        let made = match module.call_method1("is_chance", (&error,))?.is_truthy()? {
            true => SampleError::io(&message),
            false => SampleError::new(&message),
        };
        Ok(made.raised(module.call_method1("pack", (error, doing))?.extract()?))
    };
    py.import("ringfeed._raised").and_then(pack).unwrap_or_else(|_| SampleError::io(message))
}

impl Interpreter for Host {
    fn check(&self, position: usize) -> Result<(), String> {
        let function = self.functions.get(&position).ok_or("the trainer has no such function")?;
        let problem = Python::attach(|py| function.getattr(py, "problem")?.extract(py));
        problem.unwrap_or_else(|error: PyErr| Some(error.to_string())).map_or(Ok(()), Err)
    }

    fn fingerprint(&self, position: usize) -> Result<String, String> {
        Python::attach(|py| self.functions[&position].call_method0(py, "fingerprint")?.extract(py))
            .map_err(|error: PyErr| format!("its args cannot be pickled ({error})"))
    }

    fn call(&self, call: &Call<'_>, take: Take<'_>) -> Result<bool, SampleError> {
        Python::attach(|py| {
            self.run(py, call, take).map_err(|trouble| match trouble {
                Trouble::Raised(error) => pack(py, error, &call.doing()),
                Trouble::Returned(why) => call.refuse(why),
                Trouble::Taken(error) => error,
            })
        })
    }

    fn working_on(&self, sample: Option<u64>) {
        let word = sample.map_or(-1, |sample| sample as i64);
        // Without the word, the daemon finds the sample by trying each alone.
        Python::attach(|py| drop(self.progress.bind(py).set_item(0, word)));
    }

    fn fork(&self) -> io::Result<i32> {
        Python::attach(|py| Ok(py.import("os")?.call_method0("fork")?.extract()?))
    }
}
