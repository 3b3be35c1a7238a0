//! The exceptions.

use pyo3::prelude::*;
use pyo3::{create_exception, exceptions::PyException};

create_exception!(ringfeed, Error, PyException, "The base of ringfeed's errors.");
create_exception!(ringfeed, SpecError, Error, "The spec is wrong, or its data cannot be opened.");
create_exception!(ringfeed, SampleError, Error, "A sample cannot be loaded.");
create_exception!(
    ringfeed,
    DaemonError,
    Error,
    "The daemon cannot be reached, has ended, or has too little memory for a batch."
);

pub fn raise(error: ringfeed::Error) -> PyErr {
    match error {
        ringfeed::Error::Spec(why) => SpecError::new_err(why),
        ringfeed::Error::Sample(why) => SampleError::new_err(why),
        ringfeed::Error::Daemon(why) => DaemonError::new_err(why),
        ringfeed::Error::Raised(_, payload) => Python::attach(|py| {
            let unpack = |module: Bound<'_, PyModule>| {
                module.call_method1("unpack", (payload,)).map(PyErr::from_value)
            };
            py.import("ringfeed._raised").and_then(unpack).unwrap_or_else(|error| error)
        }),
        other => Error::new_err(other.to_string()),
    }
}
