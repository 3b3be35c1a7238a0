//! What a worker tells a source about the task at hand, beyond its samples.

use std::rc::Rc;

#[derive(Clone, Default)]
pub struct Errand {
    /// Whether [`Source::stages`](crate::Source::stages) will be asked afterwards.
    pub is_timed: bool,
    pub cache: Option<Rc<dyn Cache>>,
}

/// Records of samples, which all workers share.
pub trait Cache {
    /// Looks for a sample's record, and counts that as a hit or a miss.
    fn find(&self, sample: u64) -> Option<usize>;

    /// The bytes of a record that was found. They start on a multiple of 8.
    fn record(&self, found: usize) -> &[u8];

    /// Whether another record like the latest would fit.
    fn has_room(&self) -> bool;

    /// Keeps a record if it fits. Each part is padded to a multiple of 8.
    fn put(&self, sample: u64, parts: &[&[u8]]);
}
