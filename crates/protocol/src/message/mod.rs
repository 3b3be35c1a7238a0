//! The messages between the coordinator and its peers, and the names that they share.

mod crew;
mod trainer;
mod worker;

use std::ops::Range;

use ringfeed_array::Field;
use serde::{Deserialize, Serialize};

pub use crew::{Ending, FromSponsor, MAX_REQUEST_BYTES, MAX_REQUESTS, MAX_SEATS, Reply, ToSponsor};
pub use trainer::{
    Attach, Delivery, FromTrainer, Lease, Progress, Ready, Skips, SpecText, ToTrainer,
};
pub use worker::{CacheNews, CacheSpan, Done, FromWorker, Outcome, Target, Task, ToWorker};

use crate::spec::SpecError;

macro_rules! ids {
    ($($(#[$doc:meta])* $name:ident,)*) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
        pub struct $name(pub u64);
    )*};
}

ids! {
    /// One trainer's stream of batches. Never reused.
    StreamId,
    /// Never reused.
    SegmentId,
    /// One reading of a source's index. Never reused.
    IndexId,
    /// A place in a stream's slot table.
    SlotId,
}

/// A range of bytes in a segment.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Place {
    pub segment: SegmentId,
    pub offset: usize,
    pub len: usize,
}

impl Place {
    pub fn range(&self) -> Range<usize> {
        self.offset..self.offset.saturating_add(self.len)
    }
}

/// What a worker learns by opening a recipe.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Description {
    pub len: u64,
    pub fields: Vec<Field>,
    /// Whether the ops may leave samples out.
    pub filters: bool,
    pub classes: Vec<String>,
    /// Things that the user should know, such as files that were passed over.
    pub warnings: Vec<String>,
    /// Whether workers want to hear beforehand of every sample, and the usual length of a block if
    /// they want to hear of blocks.
    pub lookahead: (bool, u64),
}

/// Why a trainer does not get a stream or a batch.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
pub enum Failure {
    #[error("{0}")]
    Spec(SpecError),
    #[error("{0}")]
    Sample(String),
    #[error("{0}")]
    Daemon(String),
    /// An exception in the user's code, packed so that only the trainer can read it.
    #[error("{0}")]
    Raised(String, #[serde(with = "crate::codec::bulk")] Vec<u8>),
}
