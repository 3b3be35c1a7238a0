//! Batches of a fixed size, dealt to ranks.
//!
//! An epoch is one list of batches, and each step hands the next `world_size` of them to the ranks
//! in order. What is too little for a whole step is spread evenly or dropped, never repeated.

use std::ops::Range;

use crate::{Permutation, Purpose, key};

/// What becomes of the samples that do not fill a last step.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Last {
    /// They make short batches.
    #[default]
    Keep,
    Drop,
    /// They make batches of the full size, with padding rows.
    Pad,
}

/// One trainer's place among those of a job.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Rank {
    index: u32,
    world_size: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("rank ({0}) must be less than world_size ({1})")]
pub struct RankError(u32, u32);

impl Rank {
    pub fn new(index: u32, world_size: u32) -> Result<Rank, RankError> {
        if index < world_size {
            Ok(Rank { index, world_size })
        } else {
            Err(RankError(index, world_size))
        }
    }

    pub fn index(self) -> u32 {
        self.index
    }

    pub fn world_size(self) -> u32 {
        self.world_size
    }

    /// This rank's part of `0..total`. Lower ranks take the remainder.
    fn share(self, total: u64) -> Range<u64> {
        let world_size = u64::from(self.world_size);
        let start = |rank: u64| rank * (total / world_size) + rank.min(total % world_size);
        start(self.index.into())..start(u64::from(self.index) + 1)
    }
}

/// The samples of one batch.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct BatchPlan {
    pub samples: Vec<u64>,
    /// At least 1, and at least as many as the samples; the other rows are padding.
    pub rows: usize,
}

/// One rank's batches, for every epoch.
#[derive(Clone, Debug)]
pub struct FixedPlan {
    /// Samples in the source.
    pub len: u64,
    /// Samples in a batch; not 0.
    pub size: u32,
    pub last: Last,
    /// Whether a rank with no sample left still takes the last step.
    pub even: bool,
    /// The seed, or `None` for source order.
    pub shuffle: Option<u64>,
    pub rank: Rank,
}

impl FixedPlan {
    fn per_step(&self) -> u64 {
        u64::from(self.size) * u64::from(self.rank.world_size)
    }

    /// This rank's part of what the whole steps leave over.
    fn remainder(&self) -> Range<u64> {
        self.rank.share(self.len % self.per_step())
    }

    /// Steps in an epoch on this rank.
    pub fn steps(&self) -> u64 {
        let left_over = !self.len.is_multiple_of(self.per_step());
        let takes_part = self.even || !self.remainder().is_empty();
        self.len / self.per_step() + u64::from(left_over && takes_part && self.last != Last::Drop)
    }

    /// The rows of this rank's largest batch.
    pub fn max_rows(&self) -> usize {
        let is_full = self.last == Last::Pad || self.len >= self.per_step();
        if is_full { self.size as usize } else { self.remainder().count().max(1) }
    }

    /// This rank's share of the samples that an epoch drops. The shares add up to the whole.
    pub fn dropped(&self) -> u64 {
        let share = self.remainder();
        if self.last == Last::Drop { share.end - share.start } else { 0 }
    }

    /// The batch at `step` of `epoch`, or `None` past the epoch's end.
    pub fn batch(&self, epoch: u64, step: u64) -> Option<BatchPlan> {
        if step >= self.steps() {
            return None;
        }
        let start = step * self.per_step();
        let share = self.rank.share(self.per_step().min(self.len - start));
        let positions = start + share.start..start + share.end;
        let samples = match self.shuffle {
            Some(seed) => {
                Permutation::new(self.len, key(Purpose::Shuffle, &[seed, epoch])).at(positions)
            }
            None => positions.collect(),
        };
        let rows = if self.last == Last::Pad { self.size as usize } else { samples.len().max(1) };
        Some(BatchPlan { samples, rows })
    }
}
