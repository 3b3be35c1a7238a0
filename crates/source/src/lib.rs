//! The [`Source`] trait: anything that turns an index into a sample.

mod errand;
mod error;
mod rows;
pub mod sequential;

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

#[doc(hidden)]
pub use errand::{Cache, Errand};
pub use error::SampleError;
pub use ringfeed_array::{DType, Field, FieldKind};
pub use rows::Rows;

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

    /// Writes every field of sample `indices[row]` into row `row` of `rows`. Every index is less
    /// than [`len`](Source::len).
    ///
    /// An error is about the first sample of `indices` that cannot be loaded.
    fn get_into(&mut self, indices: &[u64], rows: &mut dyn Rows) -> Result<(), SampleError>;

    /// Every sample's extent on an `axis` of `field` that varies, if that is known without loading.
    /// Batches are then planned beforehand, and the samples are written straight into them.
    fn extents(&mut self, _field: usize, _axis: usize) -> Result<Option<Vec<u32>>, SampleError> {
        Ok(None)
    }

    /// The number of samples in each block, in order: the stretches that are cheap to read
    /// together, such as files. `shuffle_blocks` keeps a few in use at a time. A source that tells
    /// none is one block.
    fn blocks(&self) -> Vec<u64> {
        Vec::new()
    }

    /// The default of `shuffle_blocks`.
    #[doc(hidden)]
    fn shuffle_blocks(&self) -> u64 {
        0
    }

    /// Which of the samples that come soon it wants to [`expect`](Source::expect).
    #[doc(hidden)]
    fn lookahead(&self) -> Lookahead {
        Lookahead::default()
    }

    /// Some worker will probably be asked for these samples soon. It must return at once.
    #[doc(hidden)]
    fn expect(&mut self, _indices: &[u64]) {}

    /// This worker is about to be asked for the sample, and is waiting for a disk. It should set the
    /// kernel reading, and return.
    #[doc(hidden)]
    fn request(&mut self, _index: u64) {}

    /// The file that a sample is listed in, at which the paths in it start.
    #[doc(hidden)]
    fn origin(&self, _index: u64) -> Option<&Path> {
        None
    }

    /// Tells a source with random choices which epoch the next calls of `get_into` belong to.
    fn set_epoch(&mut self, _epoch: u64) {}

    /// Tells it also how often each of the next call's samples has come before in this epoch, so
    /// that a repeated sample gets other choices. An empty slice means never.
    #[doc(hidden)]
    fn set_occurrences(&mut self, _occurrences: &[u64]) {}

    /// It holds until the next call, and nothing of the one before may be kept.
    #[doc(hidden)]
    fn set_errand(&mut self, _errand: &Errand) {}

    /// Divides the time that it has had on a timed errand.
    #[doc(hidden)]
    fn stages(&mut self, total: Duration) -> Vec<(String, Duration)> {
        vec![("source".into(), total)]
    }

    /// Whether it may call [`Rows::skip`].
    fn filters(&self) -> bool {
        false
    }

    /// What users call the sample at `index`, such as its file's path.
    fn name(&self, index: u64) -> String {
        format!("sample {index}")
    }

    /// The names that the values of the field `label` stand for, if the source has classes.
    fn classes(&self) -> &[String] {
        &[]
    }

    /// What the user should know about the data, such as files that were passed over.
    fn warnings(&self) -> Vec<String> {
        Vec::new()
    }
}

/// What a source gains from knowing beforehand.
#[doc(hidden)]
#[derive(Clone, Copy, Debug, Default)]
pub struct Lookahead {
    /// Every sample, a few batches ahead.
    pub each: bool,
    /// A few samples of each block, a run of blocks ahead. This is a block's usual length, or 0.
    pub block_rows: u64,
}

/// What one worker found out about a source, such as a folder's listing. All workers map the same
/// copy, so they agree on what each index means.
pub type Index = Arc<dyn AsRef<[u8]> + Send + Sync>;

/// Feeds a digest what a source tells without loading: its length and its fields, in any order.
pub fn outward(source: &dyn Source, digest: &mut dyn FnMut(&[u8])) {
    digest(&source.len().to_le_bytes());
    let mut fields: Vec<_> = source.fields().iter().collect();
    fields.sort_by_key(|field| &field.name);
    for Field { name, dtype, shape, .. } in fields {
        digest(name.as_bytes());
        digest(dtype.name().as_bytes());
        shape
            .iter()
            .for_each(|extent| digest(&extent.map_or(u64::MAX, |n| n as u64).to_le_bytes()));
    }
}
