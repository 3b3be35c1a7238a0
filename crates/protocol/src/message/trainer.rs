//! What a trainer, or a command such as `status`, and the coordinator say to each other.

use std::ffi::OsString;

use serde::{Deserialize, Serialize};

use super::{Description, Failure, Place, SegmentId, SlotId};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum FromTrainer {
    /// A connection starts with one of these three, and has no other of them.
    Attach(Attach),
    Status,
    Stop,
    /// The trainer has finished with a slot.
    Release(Lease),
    /// Give up the batches that are under way, and go on from here.
    Seek {
        epoch: u64,
        step: u64,
    },
    /// The trainer has seen this many batches in all, and is about to sleep until the next.
    Waiting {
        seen: u64,
    },
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Attach {
    pub spec: SpecText,
    pub rank: u32,
    pub world_size: u32,
    /// The ranks of one job share the reading of an index.
    pub job: String,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum SpecText {
    /// The spec itself, and the folder at which its relative paths start.
    Json { text: String, base: OsString },
    /// A stream in the daemon's own config.
    Named(String),
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum ToTrainer {
    /// Comes with the rings. The answer to `Attach` will come when the data has been indexed.
    Welcome,
    /// `steps` and `dropped` are this rank's, in each epoch.
    Attached {
        description: Description,
        steps: u64,
        dropped: u64,
    },
    Refused(Failure),
    /// Comes with the segment's descriptor, before any batch in it.
    Segment(SegmentId),
    /// No later batch is in this segment.
    Forget(SegmentId),
    Ready(Ready),
    /// A [`Status`](crate::status::Status) as JSON.
    Status(String),
    Stopping,
}

/// One use of a slot. The generation goes up with each use.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Lease {
    pub slot: SlotId,
    pub generation: u64,
}

/// The next batch, or why there is none at this step. Either way, the lease must be released.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Ready {
    pub lease: Lease,
    /// How many `Seek`s came before. A batch from before the latest is of no use.
    pub seeks: u64,
    pub epoch: u64,
    pub step: u64,
    /// Samples planned for this step.
    pub count: usize,
    /// How many slots the ring has at present.
    pub slots: usize,
    pub slot: Result<Place, Failure>,
}
