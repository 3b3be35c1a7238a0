//! What the coordinator and a worker say to each other.

use std::ops::Range;

use ringfeed_array::Scalar;
use serde::{Deserialize, Serialize};

use super::{Description, Failure, IndexId, Place, SegmentId, StreamId};
use crate::progress::Headway;
use crate::spec::Recipe;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum ToWorker {
    /// The first message; comes with the rings.
    Welcome,
    /// Find out what the recipe's source holds, and answer with `Indexed`.
    Index(IndexId, Box<Recipe>),
    /// Comes with the index's descriptor, before anything else about the stream.
    Open(StreamId, IndexId, Box<Recipe>),
    /// Answer with `Described`.
    Describe(StreamId),
    /// Comes with the segment's descriptor, before any task in it.
    Segment(SegmentId),
    /// Answer with `Done`. Tasks are done in the order given.
    Load(Task),
    /// No task that is not done, and no later one, is in this segment.
    Forget(SegmentId),
    /// The same, of a stream.
    Close(StreamId),
    /// A trainer's request, perhaps with room for the answer. Requests are done in the order given.
    Request {
        #[serde(with = "crate::codec::bulk")]
        payload: Vec<u8>,
        room: Option<Place>,
    },
    /// The answer to `Need`. With no room the request has failed, and gets no `Answered`. With
    /// `recall`, the requests that are waiting lose theirs.
    Room { room: Option<Place>, recall: bool },
    /// Answer with `Named`. Only `check` and `peek` ask this, of workers that they direct themselves.
    Name(StreamId, Vec<u64>),
    /// Comes with a cache's descriptor, before any task that uses it. `Forget` ends it.
    Cache(SegmentId),
}

/// A group of samples, and where to write them. The ranges are the worker's alone until it answers.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Task {
    pub stream: StreamId,
    pub epoch: u64,
    #[serde(with = "crate::codec::bulk")]
    pub samples: Vec<u64>,
    /// How often each has come before in this epoch; empty if none has.
    pub occurrences: Vec<u64>,
    /// Samples that will probably be in later tasks, of any worker.
    pub expected: Vec<u64>,
    pub segment: SegmentId,
    /// For each field with a fixed shape, where its rows go, one after another. Empty for others.
    pub columns: Vec<Range<usize>>,
    /// Room for the rows of the other fields.
    pub heap: Range<usize>,
    pub target: Target,
    pub cache: Option<CacheSpan>,
    /// Whether to answer with `Timed` too.
    pub is_timed: bool,
}

/// The part of a cache that a task may use: it reads no record that starts before `records`, and adds
/// none that ends after.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct CacheSpan {
    pub segment: SegmentId,
    pub records: Range<usize>,
}

impl CacheSpan {
    /// The bytes before the first record, for a source of so many samples.
    pub fn table_bytes(samples: u64) -> usize {
        ringfeed_shm::Shelf::table_bytes(samples)
    }
}

/// What a task made of its cache.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct CacheNews {
    pub segment: SegmentId,
    /// Where the records end now.
    pub end: usize,
    /// The bytes that it added, or had no room for.
    pub wanted: usize,
    pub hits: u32,
    pub misses: u32,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Target {
    /// The worker lays rows out in the heap as it likes, and says where. With `may_skip`, it may
    /// leave samples out.
    Ring { may_skip: bool },
    /// The heap is a slot, of which only these cells are the worker's. For each field whose shape
    /// varies, and in it for each row: the cell's start in the heap, its end, and the extents that
    /// the row must have. The row starts its cell, and the field's pad value fills the rest.
    Slot {
        #[serde(with = "crate::codec::bulk")]
        cells: Vec<usize>,
        pads: Vec<Scalar>,
    },
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum FromWorker {
    /// The worker has started, and has this pid.
    Hello(u32),
    /// On success, comes with the index's descriptor.
    Indexed(IndexId, Result<(), Failure>),
    Described(StreamId, Result<Description, Failure>),
    /// About the oldest task that was not done.
    Done(Done),
    /// The oldest request takes long, but the worker does not hang.
    Alive,
    /// The oldest request needs this many bytes. The worker gives up the room that it had for it.
    Need(usize),
    /// The oldest request's answer is in the first `len` bytes of its room.
    Answered {
        len: usize,
        samples: u32,
        nanos: u64,
    },
    /// How far an index is, a few times a second until `Indexed`.
    Indexing(IndexId, Headway),
    /// What users call each of the samples; nothing if the stream is not open.
    Named(Vec<String>),
    /// Before `Done`, for a task with a cache.
    Cached(CacheNews),
    /// After `Done`: each stage's name and its nanoseconds.
    Timed(StreamId, Vec<(String, u64)>),
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Done {
    /// How long the task took.
    pub nanos: u64,
    pub outcome: Outcome,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Outcome {
    /// For each field whose shape varies, and in it for each row: the row's offset from the start
    /// of the heap, then its extents. That is empty for a slot. Skipped rows have no valid entry.
    Loaded {
        #[serde(with = "crate::codec::bulk")]
        shapes: Vec<usize>,
        skipped: Vec<usize>,
    },
    /// The heap is too small; this many bytes are enough.
    Overflow(usize),
    /// One of the samples cannot be loaded. `key` is the first one's name. A fault that is
    /// `in_data` comes at every try.
    Bad { failure: Failure, key: String, in_data: bool },
    /// The task cannot be done, whatever its samples.
    Failed(Failure),
}
