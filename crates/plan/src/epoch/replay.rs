//! The way back to a mark where windows are sorted: they are planned again from one into which
//! nothing was carried, and the units that were dealt before are passed over.

use crate::form::Member;
use crate::{Digest, Mark};

/// Why a resumed epoch ends at once.
pub const ASTRAY: &str = "the samples just before the saved position no longer make the batches that \
                          they made, so some would be lost or repeated; see that the data and the \
                          ops are unchanged, or load the state with strict=False";

/// The units since the latest window into which nothing was carried.
#[derive(Debug, Default)]
pub struct Trail {
    offset: u64,
    left_out: u64,
    units: u64,
    digest: Digest,
}

impl Trail {
    pub fn start(offset: u64, left_out: u64) -> Trail {
        Trail { offset, left_out, ..Trail::default() }
    }

    pub fn add<T>(&mut self, unit: &[Member<T>]) {
        self.units += 1;
        self.digest.word((unit.len() as u64) << 32 ^ unit.last().map_or(0, |last| last.elements));
    }

    /// `mark`, with the way to it.
    pub fn lead_to(&self, mark: Mark) -> Mark {
        let Trail { offset, left_out, units, digest } = *self;
        Mark { offset, left_out, units, check: Some(digest.0 as u32), ..mark }
    }

    pub fn has_reached(&self, mark: &Mark) -> bool {
        self.units == mark.units
    }

    pub fn agrees_with(&self, mark: &Mark) -> bool {
        mark.check.is_none() || self.lead_to(*mark) == *mark
    }
}
