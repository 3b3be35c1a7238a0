//! The [`Source`] trait: anything that turns an index into a sample.

#![forbid(unsafe_code)]

use std::sync::Arc;

pub use ringfeed_array::{DType, Field, FieldKind};

/// Samples that can be read by index.
///
/// Every worker opens a source of its own, and they must all give the same bytes for the same
/// index and epoch, however the indices are grouped.
pub trait Source {
    /// The parts of each sample. [`Rows`] knows a field by its position here.
    fn fields(&self) -> &[Field];

    /// The number of samples.
    fn len(&self) -> u64;

    fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Writes every field of sample `indices[row]` into row `row` of `rows`. The rows hold stale
    /// bytes, so all of each must be written. Every index is less than [`len`](Source::len).
    ///
    /// An error is about the first sample of `indices` that cannot be loaded.
    fn get_into(&mut self, indices: &[u64], rows: &mut dyn Rows) -> Result<(), SampleError>;

    /// Tells a source with random choices which epoch the next calls of `get_into` belong to.
    fn set_epoch(&mut self, _epoch: u64) {}

    /// Tells it also how often each of the next call's samples has come before in this epoch, so
    /// that a repeated sample gets other choices. An empty slice means never.
    fn set_occurrences(&mut self, _occurrences: &[u64]) {}

    /// Whether it may call [`Rows::skip`].
    fn filters(&self) -> bool {
        false
    }

    /// What users call the sample at `index`, such as its file's path.
    fn name(&self, index: u64) -> String {
        format!("sample {index}")
    }

    /// The names that the labels stand for, if the source has classes.
    fn classes(&self) -> &[String] {
        &[]
    }

    /// What the user should know about the data, such as files that were passed over.
    fn warnings(&self) -> Vec<String> {
        Vec::new()
    }
}

/// Where a [`Source`] writes a group of samples. Each buffer is aligned for its field's dtype.
pub trait Rows {
    /// All rows of a field with a fixed shape, one after another.
    ///
    /// # Panics
    /// If the field's shape varies.
    fn column(&mut self, field: usize) -> &mut [u8];

    /// One row of any field, as a contiguous array of `shape`. Ask once for each row. A shape that
    /// the field does not admit is an error.
    fn row(&mut self, row: usize, field: usize, shape: &[usize]) -> Result<&mut [u8], SampleError>;

    /// Whether anything will look at a field. If not, a source may save itself the writing.
    fn wants(&self, _field: usize) -> bool {
        true
    }

    /// Leaves a row's sample out of the stream. Its fields need not be written.
    fn skip(&mut self, _row: usize) -> Result<(), SampleError> {
        Err(SampleError::new("a sample was filtered out where every one must be kept"))
    }
}

/// Why a sample cannot be loaded. The message names the sample.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{message}")]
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

/// What one worker found out about a source, such as a folder's listing. All workers map the same
/// copy, so they agree on what each index means.
pub type Index = Arc<dyn AsRef<[u8]> + Send + Sync>;
