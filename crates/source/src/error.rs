//! The error of a source.

use std::error::Error;
use std::fmt;

/// Why a source cannot be opened, or a sample cannot be loaded.
///
/// `?` makes one of any [`Error`], of a `Box<dyn Error>` and of a string. To allow that, it does not
/// implement `Error` itself.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SampleError {
    message: String,
    raised: Option<Vec<u8>>,
}

impl SampleError {
    pub fn new(message: impl Into<String>) -> SampleError {
        SampleError { message: message.into(), raised: None }
    }

    /// An exception in the user's code, packed so that the trainer can raise it again.
    #[doc(hidden)]
    pub fn raised(message: impl Into<String>, payload: Vec<u8>) -> SampleError {
        SampleError { message: message.into(), raised: Some(payload) }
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
        SampleError::new(message)
    }
}
