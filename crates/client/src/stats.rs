//! What a loader's loops have met so far.

use std::time::Duration;

use ringfeed_plan::Dropped;

/// Counts of what the loops have reached. Prefetched batches are not counted.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Stats {
    /// Samples in the batches that were handed out.
    pub delivered: u64,
    /// This rank's share of the samples that the spec left out. The ranks' shares add up.
    pub dropped: u64,
    /// The same, by reason.
    pub dropped_by: DroppedBy,
    /// Samples that were skipped, or lost to an error with the others of their batch.
    pub failed: u64,
    /// Batches that were copied out of their slots, because held batches had most of the ring.
    pub copied_batches: u64,
    /// Time spent waiting for the daemon's batches.
    pub wait: Duration,
    pub(crate) elements: u64,
    pub(crate) padding: u64,
}

/// Samples that were left out, by reason.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct DroppedBy {
    /// Too few for a last step, under `last = "drop"`.
    pub remainder: u64,
    /// In no group that reached `min_elements`, under `last = "drop"`.
    pub below_minimum: u64,
    /// Over `max_elements` alone, under `outliers = "drop"`.
    pub outlier: u64,
    /// By the op `filter`.
    pub filtered: u64,
    /// Not reached within `steps_per_epoch`.
    pub unread: u64,
}

impl Stats {
    /// The part of the key field's elements, or with no key of all arrays', that was padding.
    pub fn padding_share(&self) -> f64 {
        self.padding as f64 / self.elements.max(1) as f64
    }

    pub(crate) fn count_dropped(&mut self, dropped: Dropped) {
        let by = &mut self.dropped_by;
        by.remainder += dropped.remainder;
        by.below_minimum += dropped.below_minimum;
        by.outlier += dropped.outlier;
        by.filtered += dropped.filtered;
        by.unread += dropped.unread;
        self.dropped += dropped.total();
    }
}
