//! What can go wrong.

use ringfeed_protocol::message::Failure;
use ringfeed_protocol::printable;
use ringfeed_protocol::spec::{Origin, SpecError};

/// Every message says what went wrong and where, and has no control characters.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The spec is wrong, the data that it names cannot be opened, or a state is from others.
    #[error("{0}")]
    Spec(String),
    /// A sample cannot be loaded, so its batch is missing. The loader can go on with the next.
    #[error("{0}")]
    Sample(String),
    /// The daemon cannot be reached, has ended, or has too little memory for a batch.
    #[error("{0}")]
    Daemon(String),
    /// A batch has no such field, or the field has another type.
    #[error("{0}")]
    Field(String),
    /// An exception in the user's Python code, packed. No Rust trainer meets one.
    #[doc(hidden)]
    #[error("{0}")]
    Raised(String, Vec<u8>),
}

impl Error {
    pub(crate) fn of(failure: Failure, origin: Option<&Origin>) -> Error {
        match failure {
            Failure::Raised(message, raised)
            | Failure::Spec(SpecError { message, raised: Some(raised), .. }) => {
                Error::Raised(printable(&message), raised)
            }
            Failure::Spec(error) => Error::Spec(match origin {
                Some(origin) => origin.locate(&error),
                None => printable(&error.to_string()),
            }),
            Failure::Sample(why) => Error::Sample(printable(&why)),
            Failure::Daemon(why) => Error::Daemon(printable(&why)),
        }
    }
}
