//! What a trainer, or a command such as `status`, and the coordinator say to each other.

use std::ffi::OsString;
use std::time::Duration;

use ringfeed_plan::{Dropped, Mark};
use serde::{Deserialize, Serialize};

use super::{Description, Failure, IndexId, Place, Reply, SegmentId, SlotId};
use crate::progress::Headway;
use crate::spec::Recipe;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum FromTrainer {
    /// A connection starts with one of these three, and has no other of them.
    Attach(Attach),
    Status,
    Stop,
    /// The trainer has finished with a slot.
    Release(Lease),
    /// Give up the batches that are under way, and go on from there.
    Seek {
        epoch: u64,
        from: Progress,
    },
    /// The trainer has seen this many batches in all, and is about to sleep until the next.
    Waiting {
        seen: u64,
    },
    /// For the worker in `seat` of a relay. Requests are numbered from 0.
    Request {
        seat: u32,
        #[serde(with = "crate::codec::bulk")]
        payload: Vec<u8>,
    },
    /// After `Attach`: the trainer has a terminal, on which it could show `Indexing`.
    Watch,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Attach {
    pub spec: SpecText,
    pub rank: u32,
    pub world_size: u32,
    /// The ranks of one job share the reading of an index.
    pub job: String,
    /// That of the trainer's GPU.
    pub numa_node: Option<u32>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum SpecText {
    /// The spec itself, and the folder at which its relative paths start.
    Json { text: String, base: OsString },
    /// A stream in the daemon's own config.
    Named(String),
    /// No spec: the trainer asks its own workers for each batch, usually `depth` at a time.
    Relay { depth: usize, hang_limit: Duration },
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum ToTrainer {
    /// Comes with the rings. The answer to `Attach` will come when the data has been indexed.
    Welcome,
    /// Comes with the index's descriptor. From that, the description and the spec, which is JSON,
    /// the trainer can plan an epoch for itself, to count its steps.
    Attached {
        description: Description,
        index: IndexId,
        spec: String,
    },
    Refused(Failure),
    /// The stream needs the trainer's own workers. Comes with their sponsor's socket. A relay has
    /// no recipe.
    Invited(Option<Box<Recipe>>),
    /// Comes with the segment's descriptor, before any batch in it. With `share`, that is read-only.
    Segment(SegmentId),
    /// No later batch is in this segment.
    Forget(SegmentId),
    Ready(Ready),
    /// About the request with this number.
    Answer(u64, Reply),
    /// Memory is short: copy the answers that are not due yet out of their slots. It counts as seen.
    Evacuate,
    /// A [`Status`](crate::status::Status) as JSON.
    Status(String),
    /// The daemon was told to stop, and no other is to be expected.
    Stopping,
    /// The connection ends, for this reason, but the trainer may attach again.
    Interrupted(String),
    /// Before `Attached`, to one watching trainer of a job: how far the index is. Any may be left out.
    Indexing(Headway),
}

/// One use of a slot. The generation goes up with each use.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Lease {
    pub slot: SlotId,
    pub generation: u64,
}

/// A place among an epoch's items. The default is its start.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Progress {
    pub mark: Mark,
    /// Of the step that follows the mark.
    pub chunks: u64,
}

/// Bad samples that were passed over, under `on_error = "skip"`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Skips {
    pub count: u64,
    /// Where every rank meets them, only the first counts them as failed.
    pub failed: u64,
    /// Each one's key and what is wrong with it, up to [`Skips::MAX_NAMED`].
    pub named: Vec<(String, String)>,
}

impl Skips {
    pub const MAX_NAMED: usize = 1 << 13;
}

/// The next item of an epoch. Whatever it is, its lease must be released.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Ready {
    pub lease: Lease,
    /// How many `Seek`s came before. An item from before the latest is of no use.
    pub seeks: u64,
    pub epoch: u64,
    pub ends_epoch: bool,
    /// This rank's share of the samples that were dropped since the item before.
    pub dropped: Dropped,
    pub skips: Skips,
    /// Where the epoch goes on, unless it ends.
    pub after: Progress,
    /// How many slots the ring has at present.
    pub slots: usize,
    pub delivery: Delivery,
}

impl Ready {
    /// The epoch of the item after it, and the place in that.
    pub fn next(&self) -> (u64, Progress) {
        match self.ends_epoch {
            true => (self.epoch.wrapping_add(1), Progress::default()),
            false => (self.epoch, self.after),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Delivery {
    /// A batch, how many samples start in it, how many elements it has, and how many of those are padding.
    Batch { slot: Place, samples: u64, elements: u64, padding: u64 },
    /// Why this many samples do not come, and the key of the one that is to blame.
    Failed { failure: Failure, samples: u64, key: Option<String> },
    /// No batch, but the end of an epoch or news of skips.
    Nothing,
}
