//! The one memory budget that all rings and caches draw on.
//!
//! The batch that a trainer is waiting for may have whatever is free. Prefetching may have less, so
//! that trainers who attach later, or the other ranks of a job, still find room. To a ring, what
//! caches have is as good as free.

use ringfeed_protocol::message::SegmentId;

/// Memory is spent in pages.
pub const PAGE: usize = 4096;

/// However large a job, this is how many of its ranks are expected on one node.
const RANKS_PER_NODE: usize = 8;

pub struct Budget {
    total: usize,
    used: usize,
    /// The part of `used` that caches have, and how much of that a ring is waiting for.
    pub cached: usize,
    pub wanted: usize,
    segments_made: u64,
    /// Streams in all, and those of them that have been closed and will soon free their memory.
    pub streams: usize,
    pub closing: usize,
}

impl Budget {
    pub fn new(total: u64) -> Budget {
        // The cap keeps every sum of sizes far from overflow.
        let total = total.min(1 << 60) as usize;
        Budget { total, used: 0, cached: 0, wanted: 0, segments_made: 0, streams: 0, closing: 0 }
    }

    pub fn total(&self) -> usize {
        self.total
    }

    pub fn used(&self) -> usize {
        self.used
    }

    /// Whole pages that nobody has.
    pub fn free(&self) -> usize {
        (self.total - self.used) / PAGE * PAGE
    }

    /// What a ring can have, once the caches have given way.
    pub fn available(&self) -> usize {
        self.free() + self.cached
    }

    /// What a cache can have. The rest is for trainers that come later.
    pub fn spare(&self) -> usize {
        self.free().saturating_sub(self.total / 8) / PAGE * PAGE
    }

    /// The most that a stream which has `own` bytes, and batches of `batch` bytes, should prefetch
    /// into: an equal part, and never so much that one more stream like it could not start. A
    /// shared one has the `parts` of several trainers.
    pub fn share(&self, own: usize, batch: usize, world_size: u32, parts: usize) -> usize {
        let claimants = self.streams.max((world_size as usize).min(RANKS_PER_NODE));
        let spare = self.available().saturating_sub(batch.max(self.total / 8));
        (self.total / claimants * parts.min(claimants)).min(own + spare) / PAGE * PAGE
    }

    /// Spends `len` bytes, which must be free, on a new segment.
    pub fn spend(&mut self, len: usize) -> SegmentId {
        debug_assert!(len <= self.free());
        self.used += len;
        self.segments_made += 1;
        SegmentId(self.segments_made)
    }

    pub fn refund(&mut self, len: usize) {
        self.used -= len;
    }

    /// Gives a cache `len` more bytes, which must be free.
    pub fn cache(&mut self, len: usize) {
        (self.used, self.cached) = (self.used + len, self.cached + len);
    }

    pub fn uncache(&mut self, len: usize) {
        (self.used, self.cached) = (self.used - len, self.cached - len);
    }
}
