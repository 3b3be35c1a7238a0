//! The error of a source.

use std::error::Error;
use std::{fmt, io};

/// Why a source cannot be opened, or a sample cannot be loaded.
///
/// `?` makes one of any [`Error`], of a `Box<dyn Error>` and of a string. To allow that, it does not
/// implement `Error` itself.
///
/// An error is a fault in the data, which `on_error = "skip"` may pass over, unless it is made by
/// [`io`](SampleError::io) or from an error that has one of the system's among its causes.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SampleError {
    message: String,
    raised: Option<Vec<u8>>,
    is_io: bool,
}

impl SampleError {
    pub fn new(message: impl Into<String>) -> SampleError {
        SampleError { message: message.into(), raised: None, is_io: false }
    }

    /// An error that another try or another node may not meet, such as a failed read or a lost
    /// connection. The sample is tried again, and is never skipped.
    pub fn io(message: impl Into<String>) -> SampleError {
        SampleError { is_io: true, ..SampleError::new(message) }
    }

    #[doc(hidden)]
    pub fn is_io(&self) -> bool {
        self.is_io
    }

    /// The same error in other words.
    #[doc(hidden)]
    pub fn reworded(self, words: impl FnOnce(&str) -> String) -> SampleError {
        SampleError { message: words(&self.message), ..self }
    }

    /// Adds an exception in the user's code, packed so that the trainer can raise it again.
    #[doc(hidden)]
    pub fn raised(self, payload: Vec<u8>) -> SampleError {
        SampleError { raised: Some(payload), ..self }
    }

    #[doc(hidden)]
    pub fn into_parts(self) -> (String, Option<Vec<u8>>) {
        (self.message, self.raised)
    }
}

impl fmt::Display for SampleError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl<E: Into<Box<dyn Error>>> From<E> for SampleError {
    /// Only text reaches the trainer, so the causes are spelt out.
    fn from(error: E) -> SampleError {
        let error: Box<dyn Error> = error.into();
        let mut message = error.to_string();
        for cause in std::iter::successors(error.source(), |&cause| cause.source()) {
            let cause = cause.to_string();
            if !message.ends_with(&cause) {
                message = format!("{message}: {cause}");
            }
        }
        let mut all = std::iter::successors(Some(&*error), |&error| error.source());
        let is_io = all.any(|error| error.downcast_ref().is_some_and(is_the_systems));
        SampleError { is_io, ..SampleError::new(message) }
    }
}

/// Decoders use `io::Error` too, for data that is damaged or ends early.
fn is_the_systems(error: &io::Error) -> bool {
    use io::ErrorKind::{InvalidData, InvalidInput, Other, UnexpectedEof};
    !matches!(error.kind(), InvalidData | InvalidInput | Other | UnexpectedEof)
}
