//! What goes into an epoch's plan, and what comes out.

use std::ops::{AddAssign, Range};

use ringfeed_array::Shape;
use serde::{Deserialize, Serialize};

use crate::{Last, Mark, Rank, Rules};

/// The sample at one position of the order. The plan hands `tag` back and never looks at it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Candidate<T> {
    pub tag: T,
    /// The key field's shape. It is empty where there is no key, and the sample then counts 1.
    pub shape: Shape,
    pub fate: Fate,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fate {
    Kept,
    Filtered,
    /// Passed over and not counted: whoever loaded it reports it.
    Failed,
}

/// One turn of a trainer's loop.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Item<T> {
    pub content: Content<T>,
    pub step: u64,
    pub ends_epoch: bool,
    /// This rank's share of what was dropped since the item before. The shares add up over ranks.
    pub dropped: Dropped,
    /// The failed samples that the plan has passed since the item before, numbered in the order in
    /// which it was fed them. Only a sighted plan tells.
    pub failed: Range<u64>,
    /// Set on a step's last chunk: where the epoch goes on.
    pub after: Option<Mark>,
}

impl<T> Item<T> {
    pub(crate) fn new(content: Content<T>, step: u64, dropped: Dropped) -> Item<T> {
        Item { content, step, ends_epoch: false, dropped, failed: 0..0, after: None }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Content<T> {
    Chunk(Chunk<T>),
    /// The epoch ends here, on every rank. With a tag, `why` reads on after "sample 7 ".
    Refused {
        tag: Option<T>,
        why: String,
    },
    /// The place of what the caller has [interjected](crate::Epoch::interject).
    Interjection,
    /// Ends an epoch in which this rank has no batch.
    Nothing,
}

/// A batch, or with `sizes` a part of one.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Chunk<T> {
    /// When packed, one for each segment, row by row.
    pub samples: Vec<T>,
    /// Empty unless packed.
    pub segments: Vec<Segment>,
    /// Real rows.
    pub count: usize,
    /// With the padding rows; at least 1.
    pub rows: usize,
    /// With `pad_to`, what the key's first axis is padded to.
    pub length: Option<usize>,
    pub last_chunk: bool,
    pub step_elements: u64,
}

impl<T> Chunk<T> {
    /// Takes samples out. The rest move up, and where `rules` fix the shape, padding rows follow.
    pub fn remove(&mut self, rules: &Rules, is_bad: impl Fn(&T) -> bool) {
        let mut samples = self.samples.iter();
        self.segments.retain(|_| !samples.next().is_some_and(&is_bad));
        self.samples.retain(|sample| !is_bad(sample));
        self.count = if self.segments.is_empty() { self.samples.len() } else { 0 };
        for row in self.segments.chunk_by_mut(|a, b| a.row == b.row) {
            row.iter_mut().for_each(|segment| segment.row = self.count);
            self.count += 1;
        }
        if rules.chunks.is_none() && rules.last != Last::Pad {
            self.rows = self.count.max(1);
        }
    }
}

/// A stretch of a sample in a packed row. It starts where the row's previous segment ends.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Segment {
    pub row: usize,
    /// Where it starts in the sample.
    pub from: usize,
    pub len: usize,
}

/// Samples that were not delivered, by reason. A split sample counts with its first piece.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Dropped {
    /// Too few for a last step, under `last = "drop"`.
    pub remainder: u64,
    /// In no batch that reached `min_elements`, under `last = "drop"`.
    pub below_minimum: u64,
    pub outlier: u64,
    pub filtered: u64,
    /// Of the first pass over the source, and not reached when the epoch ended.
    pub unread: u64,
}

impl Dropped {
    pub fn total(&self) -> u64 {
        [self.remainder, self.below_minimum, self.outlier, self.filtered, self.unread]
            .into_iter()
            .fold(0, u64::saturating_add)
    }

    fn zip(self, other: Dropped, both: impl Fn(u64, u64) -> u64) -> Dropped {
        Dropped {
            remainder: both(self.remainder, other.remainder),
            below_minimum: both(self.below_minimum, other.below_minimum),
            outlier: both(self.outlier, other.outlier),
            filtered: both(self.filtered, other.filtered),
            unread: both(self.unread, other.unread),
        }
    }

    /// `rank`'s share of what the job's totals gained from `before` to these. It depends on the gain
    /// alone, since a rank that has resumed counts its totals from its mark.
    pub(crate) fn share_since(self, before: Dropped, rank: Rank) -> Dropped {
        if self == before {
            return Dropped::default();
        }
        self.zip(before, |now, before| rank.portion(now - before))
    }
}

impl AddAssign for Dropped {
    fn add_assign(&mut self, other: Dropped) {
        *self = self.zip(other, u64::saturating_add);
    }
}
