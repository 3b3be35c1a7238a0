//! A trainer's place in its job, and its share of anything that is dealt out.

use std::ops::Range;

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
    /// The only rank of a job of one.
    pub const ALONE: Rank = Rank { index: 0, world_size: 1 };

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

    /// The rank `turns` places further round.
    pub(crate) fn turned(self, turns: u64) -> Rank {
        let world_size = u64::from(self.world_size);
        Rank { index: ((u64::from(self.index) + turns % world_size) % world_size) as u32, ..self }
    }

    /// This rank's part of `0..total`. Lower ranks take the remainder.
    pub(crate) fn share(self, total: u64) -> Range<u64> {
        let world_size = u64::from(self.world_size);
        let start = |rank: u64| rank * (total / world_size) + rank.min(total % world_size);
        start(self.index.into())..start(u64::from(self.index) + 1)
    }

    /// The length of [`share`](Rank::share). It never falls as `total` grows.
    pub(crate) fn portion(self, total: u64) -> u64 {
        let share = self.share(total);
        share.end - share.start
    }
}
