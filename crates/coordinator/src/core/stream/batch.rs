//! One item of the plan, from when it is planned until it is published.

use std::collections::{BTreeMap, BTreeSet};

use ringfeed_plan::{Chunk, Pick, Rules};
use ringfeed_protocol::message::{Failure, Lease, Place};

use super::fault::{self, Fault};
use super::layout::{Arranged, Held};
use super::planner::{Heading, Planned, Yield};

pub struct Batch {
    pub lease: Lease,
    pub heading: Heading,
    /// `None` if there is nothing to load: a notice of a failure, or of an epoch's end.
    pub chunk: Option<Chunk<Pick>>,
    /// Why it does not come.
    pub failure: Option<Fault>,
    /// Its samples, while they are in the sample ring.
    pub held: Vec<Held>,
    pub arranged: Option<Arranged>,
    pub slot: Option<Place>,
    /// The collation that is writing to its slot. Until that is done, none of its memory may be freed.
    pub collation: Option<u64>,
}

impl Batch {
    pub fn new(lease: Lease, planned: Planned) -> Batch {
        let Planned { heading, content } = planned;
        let (chunk, held, failure) = match content {
            Yield::Chunk(chunk, held) => (Some(chunk), held, None),
            Yield::Failed(fault) => (None, Vec::new(), Some(fault)),
            Yield::Nothing => (None, Vec::new(), None),
        };
        Batch { lease, heading, chunk, failure, held, arranged: None, slot: None, collation: None }
    }

    pub fn fail(&mut self, failure: Failure) {
        self.blame(Fault::new(failure, None));
    }

    pub fn blame(&mut self, fault: Fault) {
        self.failure = Some(fault.costing(self.chunk.take().as_ref().map_or(0, sample_count)));
        self.held.clear();
    }

    /// Takes out the samples that have a fault, which is known by its row in `picks`. The batch must
    /// then be laid out again.
    pub fn skip(&mut self, picks: &[Pick], faults: BTreeMap<usize, Fault>, rules: &Rules) {
        let Some(chunk) = &mut self.chunk else { return };
        let id = |pick: &Pick| (pick.sample, pick.occurrence);
        let bad: BTreeMap<_, _> =
            faults.into_iter().map(|(row, why)| (id(&picks[row]), why)).collect();
        // A split sample is reported where it starts.
        let starts = |at: usize| chunk.segments.get(at).is_none_or(|segment| segment.from == 0);
        let own = chunk.samples.iter().enumerate().filter(|&(at, _)| starts(at));
        let notices = own.filter_map(|(_, pick)| Some(bad.get(&id(pick))?.clone().into_notice()));
        fault::add(&mut self.heading.skips, notices, true);
        chunk.remove(rules, |pick| bad.contains_key(&id(pick)));
        self.arranged = None;
    }

    /// Takes out the samples that the ops have dropped. Each of its samples must be held.
    pub fn thin(&mut self, rules: &Rules) {
        let Some(chunk) = &mut self.chunk else { return };
        let is_dropped = |held: &Held| held.piece.skipped[held.row];
        let id = |pick: &Pick| (pick.sample, pick.occurrence);
        let dropped = chunk.samples.iter().zip(&self.held).filter(|(_, held)| is_dropped(held));
        let dropped: BTreeSet<_> = dropped.map(|(pick, _)| id(pick)).collect();
        if !dropped.is_empty() {
            chunk.remove(rules, |pick| dropped.contains(&id(pick)));
            self.held.retain(|held| !is_dropped(held));
            self.heading.dropped.filtered += dropped.len() as u64;
            self.arranged = None;
        }
    }
}

/// How many samples a chunk has. One that is split over rows counts where it starts.
pub fn sample_count(chunk: &Chunk<Pick>) -> u64 {
    (chunk.samples.len() - chunk.segments.iter().filter(|segment| segment.from > 0).count()) as u64
}
