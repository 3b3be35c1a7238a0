//! Index views: parts of a source, chosen without copying any data.
//!
//! Each view applies to what the one before it left. Those that look at a field take `labels`: one
//! for each selected sample, equal within a class. Their results must be the same in every release.

mod classes;
mod selection;
#[cfg(test)]
mod tests;
mod words;

use std::ops::Range;

pub use self::selection::Selection;
use self::selection::Step;
pub(crate) use self::words::Words;
use crate::Rank;
use crate::order::named_key;

/// The most samples that a view may list one by one. The list alone then takes 2 GiB.
pub const MAX_LISTED: u64 = 1 << 28;

/// A view would have to list this many samples.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("this view would list {0} samples, and the limit is {MAX_LISTED}")]
pub struct TooMany(pub u64);

/// One side of a split or a fold.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Part {
    /// The first samples of a split, or all but a fold's block.
    Training,
    Validation,
}

/// Python's `round(len * fraction)`, within `0..=len`.
fn rounded(len: u64, fraction: f64) -> u64 {
    ((len as f64 * fraction).round_ties_even() as u64).min(len)
}

impl Selection {
    /// The same samples in an order that only `seed` and their number decide.
    pub fn shuffled(self, seed: u64) -> Selection {
        self.then(Step::Shuffle { key: named_key("view", &[seed]) }).expect("any length will do")
    }

    /// `None` if `places` runs backwards or past the end.
    pub fn range(self, places: Range<u64>) -> Option<Selection> {
        self.then(Step::Keep { start: places.start, end: places.end })
    }

    /// The samples at `places`, in that order. `None` if one lies past the end.
    pub fn indices(&self, places: Vec<u64>) -> Option<Selection> {
        places.iter().all(|&place| place < self.len()).then(|| self.listed(places))
    }

    /// The samples whose entry in `keep` is true.
    pub fn filter(&self, keep: impl IntoIterator<Item = bool>) -> Selection {
        let kept = (0..self.len()).zip(keep).filter_map(|(place, keep)| keep.then_some(place));
        self.listed(kept.collect())
    }

    /// The first `round(len * fraction)` samples, or the others.
    pub fn split(self, fraction: f64, part: Part) -> Selection {
        let block = rounded(self.len(), fraction)..self.len();
        self.hold_out(block, part)
    }

    /// Block `index` of `k`, or the others. The first `len % k` blocks are one longer.
    ///
    /// # Panics
    /// If `index` is not less than `k`.
    pub fn fold(self, k: u64, index: u64, part: Part) -> Selection {
        assert!(index < k, "there is no fold {index} among {k}");
        let start = |block: u64| block * (self.len() / k) + block.min(self.len() % k);
        let block = start(index)..start(index + 1);
        self.hold_out(block, part)
    }

    fn hold_out(self, Range { start, end }: Range<u64>, part: Part) -> Selection {
        let step = match part {
            Part::Training => Step::Remove { start, end },
            Part::Validation => Step::Keep { start, end },
        };
        self.then(step).expect("the block lies inside")
    }

    /// A rank's part. It is dealt, not cut, because sources are often sorted by class.
    pub(crate) fn dealt(self, rank: Rank) -> Selection {
        let step = Step::Every { first: rank.index().into(), stride: rank.world_size().into() };
        self.then(step).expect("a world has at least one rank")
    }
}
