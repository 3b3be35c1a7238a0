//! One item of the plan, from when it is planned until it is published.

use ringfeed_plan::{Chunk, Dropped, Pick};
use ringfeed_protocol::message::{Failure, Lease, Place};

use super::layout::{Arranged, Held};
use super::planner::{Planned, Yield};

pub struct Batch {
    pub lease: Lease,
    pub epoch: u64,
    pub step: u64,
    pub ends_epoch: bool,
    pub dropped: Dropped,
    /// `None` if there is nothing to load: a notice of a failure, or of an epoch's end.
    pub chunk: Option<Chunk<Pick>>,
    /// Why it does not come, and how many samples that costs.
    pub failure: Option<(Failure, u64)>,
    /// Its samples, while they are in the sample ring.
    pub held: Vec<Held>,
    pub arranged: Option<Arranged>,
    pub slot: Option<Place>,
    /// The job that is writing to its slot. Until that is done, none of its memory may be freed.
    pub job: Option<u64>,
}

impl Batch {
    pub fn new(lease: Lease, planned: Planned) -> Batch {
        let Planned { epoch, step, ends_epoch, dropped, content } = planned;
        let (chunk, held, failure) = match content {
            Yield::Chunk(chunk, held) => (Some(chunk), held, None),
            Yield::Failed(failure, samples) => (None, Vec::new(), Some((failure, samples))),
            Yield::Nothing => (None, Vec::new(), None),
        };
        let (arranged, slot, job) = Default::default();
        Batch { lease, epoch, step, ends_epoch, dropped, chunk, failure, held, arranged, slot, job }
    }

    pub fn fail(&mut self, failure: Failure) {
        self.failure = Some((failure, self.chunk.take().as_ref().map_or(0, sample_count)));
        self.held.clear();
    }
}

/// How many samples a chunk has. One that is split over rows counts where it starts.
pub fn sample_count(chunk: &Chunk<Pick>) -> u64 {
    (chunk.samples.len() - chunk.segments.iter().filter(|segment| segment.from > 0).count()) as u64
}
