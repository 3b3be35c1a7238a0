//! The rules by which samples become batches, as a spec sets them.

use crate::{Chunks, Rank};

/// The most positions that a window may have.
pub const MAX_WINDOW: u32 = 1 << 24;

/// Everything about a stream that shapes its plan. Counts are at least 1.
#[derive(Clone, Debug, PartialEq)]
pub struct Rules {
    pub batching: Batching,
    pub last: Last,
    /// Whether a rank with no sample left still takes the last step.
    pub even: bool,
    /// The seed, or `None` for source order.
    pub shuffle: Option<u64>,
    pub steps_per_epoch: Option<u64>,
    /// Steps whose elements are summed in `step_elements`.
    pub accumulate: u64,
    /// The axis along which the key field is concatenated, if it is not stacked.
    pub concat: Option<usize>,
    pub chunks: Option<Chunks>,
    /// The lengths that the key's first axis may have, ascending; empty for any.
    pub pad_to: Vec<usize>,
    /// Whether each sample has one length that stands in for its shape. Those and the budget are
    /// then in millionths.
    pub stand_in: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Batching {
    Fixed { size: u32 },
    Dynamic(Dynamic),
    Packed(Packing),
}

/// Batches within a budget of the key's elements, padding included.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Dynamic {
    pub max_elements: u64,
    pub min_elements: Option<u64>,
    pub max_samples: u32,
    pub window: u32,
    pub outliers: Outliers,
}

/// Batches of `size` rows, each filled with up to `length` elements of whole samples.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Packing {
    /// Less than 2^32.
    pub length: usize,
    pub size: u32,
    pub window: u32,
    pub overlong: Overlong,
}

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

/// What becomes of a sample that exceeds the budget alone.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outliers {
    /// It is a batch of its own.
    Keep,
    Drop,
    Error,
}

/// What becomes of a sample that is longer than a packed row.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Overlong {
    Error,
    /// It is cut into whole rows and a rest, which is packed like a sample.
    Split,
    Truncate,
}

impl Batching {
    /// The rows of a full batch, where they are fixed.
    pub fn size(&self) -> Option<u32> {
        match *self {
            Batching::Fixed { size } | Batching::Packed(Packing { size, .. }) => Some(size),
            Batching::Dynamic(_) => None,
        }
    }
}

impl Rules {
    /// `batching`, with every other rule at its default.
    pub fn of(batching: Batching) -> Rules {
        Rules {
            batching,
            last: Last::Keep,
            even: true,
            shuffle: None,
            steps_per_epoch: None,
            accumulate: 1,
            concat: None,
            chunks: None,
            pad_to: Vec::new(),
            stand_in: false,
        }
    }

    /// What a whole step deals out over all ranks: rows, or else dynamic batches.
    pub(crate) fn per_step(&self, rank: Rank) -> u64 {
        u64::from(self.batching.size().unwrap_or(1)) * u64::from(rank.world_size())
    }
}

/// The least of `pad_to` that holds `length`.
pub(crate) fn padded(pad_to: &[usize], length: usize) -> Option<usize> {
    pad_to.get(pad_to.partition_point(|&allowed| allowed < length)).copied()
}
