//! A place between two steps of an epoch.

use serde::{Deserialize, Serialize};

/// Far from overflow, and further than any epoch gets.
const FARTHEST: u64 = 1 << 62;

/// All that a plan needs to go on. It is the same on every rank and holds at any world size, since
/// the list of units does. The default is an epoch's start.
///
/// Users store marks, so the names and the meanings of the fields never change.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Mark {
    /// The next step.
    pub step: u64,
    /// The position of the next sample. Where windows are sorted, it is instead the start of the
    /// latest window into which nothing was carried.
    pub offset: u64,
    /// The dynamic batches or packed rows that were dealt from there on.
    pub units: u64,
    /// A digest of their sizes, to tell if planning them again gives others.
    pub check: Option<u32>,
    /// Of the steps so far in an unfinished group of `accumulate`.
    pub elements: u64,
    /// The samples that were dealt, over all ranks.
    pub dealt: u64,
    /// The samples before `offset`, in the first pass, that were dropped or failed.
    pub left_out: u64,
}

impl Mark {
    /// Whether a plan can start from it. Any mark that a plan made is.
    pub fn is_in_range(&self) -> bool {
        [self.step, self.offset, self.units, self.dealt, self.left_out]
            .iter()
            .all(|&n| n < FARTHEST)
    }
}
