//! The exceptions.

use pyo3::{PyErr, create_exception, exceptions::PyException};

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
        other => Error::new_err(other.to_string()),
    }
}
