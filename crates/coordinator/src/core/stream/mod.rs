//! One trainer's stream: its batches, from the plan to their release.

mod batch;
mod census;
mod cost;
mod dispatch;
mod fault;
mod flow;
mod forecast;
mod layout;
mod load;
mod pace;
mod planner;
mod relay;
mod rings;
mod scout;
mod slots;
mod stages;

use std::collections::VecDeque;
use std::time::Duration;

use ringfeed_plan::{Dropped, Rank};
use ringfeed_protocol::message::{
    Description, Failure, FromTrainer, Lease, Progress, SegmentId, StreamId,
};
use ringfeed_protocol::outline::Outline;
use ringfeed_protocol::planning::{Planning, Sight};
use ringfeed_protocol::spec::{Key, StreamSpec};
use ringfeed_protocol::status;

use super::Command;
use super::budget::{Budget, PAGE};
use batch::Batch;
pub use census::Census;
pub use cost::GROUP_NANOS;
use cost::{Cost, SlotSize};
pub use dispatch::{MAX_DEATHS, Next};
use fault::Faults;
pub use forecast::{Forecast, Forecaster};
use layout::Layout;
pub use layout::{Collation, Fill, Ramp};
use load::Load;
pub use load::Ticket;
pub use pace::Pace;
use pace::Paced;
use planner::{Planner, Yield};
pub use relay::Relay;
use rings::{Ring, Rings};
use scout::Scout;
use slots::Slots;
use stages::Stages;

/// What a stream may use of the rest of the core.
pub struct Context<'a> {
    pub budget: &'a mut Budget,
    pub commands: &'a mut Vec<Command>,
    pub workers: usize,
    pub max_group: usize,
}

#[derive(PartialEq, Eq)]
pub enum Life {
    GoesOn,
    /// It has more planning to do, once the others have had a turn.
    Busy,
    Over,
}

/// Frees the memory of a closed stream, to which nothing writes any more.
fn wind_up(rings: &mut Rings, slots: &Slots, cx: &mut Context<'_>) -> Life {
    if rings.is_growing() {
        return Life::GoesOn;
    }
    slots.held().for_each(|place| rings.give(Ring::Slots, place));
    rings.trim_all(cx);
    cx.budget.streams -= 1;
    cx.budget.closing -= 1;
    Life::Over
}

/// How samples reach a slot.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Path {
    /// A batch is planned and gets its slot, and workers write into that.
    Planned,
    /// A batch is planned, loaded into the sample ring, and collated into a slot.
    ByBatch,
    /// A window is loaded into the sample ring, and the batches planned from it are collated.
    ByWindow,
}

pub struct Stream {
    id: StreamId,
    pub path: Path,
    planner: Planner,
    scout: Scout,
    layout: Layout,
    prefetch: Option<usize>,
    pub hang_limit: Duration,
    /// `on_error = "skip"`.
    skips: bool,
    shard_by_rank: bool,
    /// What the workers have or will get, in order, with consecutive serial numbers.
    loads: VecDeque<Load>,
    /// The serial number of the next load, and the number of the next collation.
    serial: u64,
    collations: u64,
    /// No load with a lower serial number has a group to give out.
    first_with_work: u64,
    /// The next batch to get a slot, if it is waiting for memory.
    unplaced: Option<Batch>,
    /// Loaded and not published, in order.
    finishing: VecDeque<Batch>,
    /// No longer wanted, but a worker or a collation may still write to their memory.
    abandoned: Vec<Load>,
    abandoned_batches: Vec<Batch>,
    slots: Slots,
    rings: Rings,
    cost: Cost,
    slot_size: SlotSize,
    /// Samples in the latest batch.
    batch_samples: usize,
    /// The slots of a full ring, as the trainer was last told.
    ring_slots: usize,
    seeks: u64,
    published: u64,
    /// How many of the published batches the trainer had seen when it last ran out.
    seen: u64,
    /// Set if it is shared.
    paced: Option<Paced>,
    closed: bool,
    /// The workers' time that it has had, for fair shares; tasks under way count at their estimate.
    pub used_nanos: u64,
    totals: Totals,
    stages: Stages,
    faults: Faults,
}

/// For the status.
#[derive(Default)]
struct Totals {
    samples_loaded: u64,
    load_nanos: u64,
    collate_nanos: u64,
    elements: u64,
    padding: u64,
    dropped: Dropped,
}

impl Stream {
    /// Adds to the description's warnings what the user should know about the plan.
    pub fn new(
        id: StreamId,
        spec: &StreamSpec,
        rank: Rank,
        description: &mut Description,
        outline: Outline,
        budget: &Budget,
    ) -> Result<Stream, Failure> {
        let layout = Layout::new(spec, &description.fields, outline.order.clone())?;
        if outline.lengths.as_ref().is_some_and(|table| !table.suits(&description.fields)) {
            let why = "its fields have other shapes than when it was indexed; a source must have \
                       the same fields whenever it is opened";
            return Err(Failure::Spec(Key::of(&["source"]).error(why)));
        }
        let planning = Planning::new(spec, description, layout.key, outline, rank);
        let path = match planning.sight {
            Sight::OnLoad => Path::ByWindow,
            _ if spec.on_load || planning.thins_batches => Path::ByBatch,
            _ if layout.suits_slots(planning.lengths.as_ref()) => Path::Planned,
            _ => Path::ByBatch,
        };
        if spec.shard_by_rank && planning.order.is_empty() {
            let why =
                "this rank's part of the source is empty; use fewer ranks, or shard = \"batch\"";
            return Err(Failure::Spec(Key::of(&["shard"]).error(why)));
        }
        if path == Path::ByWindow && planning.rank.world_size() > 1 {
            description.warnings.push(
                "only loading tells which batch a sample joins, so every rank loads every sample; \
                 a length index, source.sizes or shard = \"rank\" would save that work"
                    .into(),
            );
        }
        if planning.sight == Sight::Blind {
            let (len, mut fuel) = (planning.order.len(), usize::MAX);
            match Planner::new(planning.clone()).pop(&mut fuel).map(|first| first.content) {
                Some(Yield::Chunk(chunk, _)) => {
                    // A collated batch is in the sample ring and in its slot at once.
                    let copies = if path == Path::Planned { 1 } else { 2 };
                    let needed = layout.least_slot(&chunk).next_multiple_of(PAGE) * copies;
                    if needed > budget.total() {
                        return Err(rings::too_large(needed, budget.total() as u64, 0));
                    }
                }
                _ => description
                    .warnings
                    .push(format!("this rank gets no batch from the {len} samples")),
            }
        }
        Ok(Stream {
            id,
            path,
            planner: Planner::new(planning),
            scout: Scout::new(description, spec.recipe.shuffle_blocks()),
            layout,
            prefetch: spec.prefetch,
            hang_limit: spec.hang_limit,
            skips: spec.max_skips.is_some(),
            shard_by_rank: spec.shard_by_rank,
            loads: VecDeque::new(),
            serial: 0,
            collations: 0,
            first_with_work: 0,
            unplaced: None,
            finishing: VecDeque::new(),
            abandoned: Vec::new(),
            abandoned_batches: Vec::new(),
            slots: Slots::default(),
            rings: Rings::new(id, rank.world_size()),
            cost: Cost::default(),
            slot_size: SlotSize::default(),
            batch_samples: usize::MAX,
            ring_slots: 0,
            seeks: 0,
            published: 0,
            seen: 0,
            paced: spec.recipe.is_shared().then(Paced::default),
            closed: false,
            used_nanos: 0,
            totals: Totals::default(),
            stages: Stages::default(),
            faults: Faults::default(),
        })
    }

    pub fn heed(&mut self, message: FromTrainer, cx: &mut Context<'_>) -> Result<(), &'static str> {
        match message {
            FromTrainer::Release(lease) => self.release(lease, cx)?,
            FromTrainer::Seek { from, .. } if !from.mark.is_in_range() => {
                return Err("it asked for a position that is out of range");
            }
            FromTrainer::Seek { epoch, from } => {
                self.abandon(epoch, from);
                self.seeks += 1;
            }
            FromTrainer::Waiting { seen } => self.seen = seen,
            FromTrainer::Request { .. } => return Err("it made a request of a stream with a spec"),
            _ => return Err("it attached twice"),
        }
        Ok(())
    }

    fn release(&mut self, lease: Lease, cx: &mut Context<'_>) -> Result<(), &'static str> {
        if let Some(place) = self.slots.release(lease)? {
            self.rings.give(Ring::Slots, place);
            self.rings.shrink_to_share(self.slot_size.usual(), cx);
        }
        Ok(())
    }

    pub fn close(&mut self, cx: &mut Context<'_>) {
        cx.budget.closing += usize::from(!self.closed);
        self.closed = true;
        self.abandon(0, Progress::default());
    }

    /// Gives up all that is under way, and plans `epoch` from there on.
    fn abandon(&mut self, epoch: u64, from: Progress) {
        self.abandoned.extend(self.loads.drain(..));
        self.abandoned_batches.extend(self.finishing.drain(..).chain(self.unplaced.take()));
        self.planner.seek(epoch, from);
        self.scout.reset();
        self.paced.iter_mut().for_each(|paced| *paced = Paced::default());
        self.rings.is_stuck = false;
    }

    pub fn timed(&mut self, times: Vec<(String, u64)>) {
        self.stages.told(times, self.totals.load_nanos);
    }

    pub fn grown(&mut self, segment: SegmentId, result: Result<(), String>, cx: &mut Context<'_>) {
        self.rings.grown(segment, result, cx);
    }

    pub fn collated(&mut self, collation: u64, nanos: u64) {
        self.totals.collate_nanos += nanos;
        let mut batches = self.finishing.iter_mut().chain(&mut self.abandoned_batches);
        if let Some(batch) = batches.find(|batch| batch.collation == Some(collation)) {
            batch.collation = None;
            batch.held.clear();
        }
    }

    /// Frees what was abandoned and is no longer written to. Returns whether there was any.
    fn reap(&mut self) -> bool {
        let before = self.abandoned.len() + self.abandoned_batches.len();
        let idle = self.abandoned.extract_if(.., |load| load.running == 0);
        self.abandoned_batches.extend(idle.filter_map(|load| load.batch));
        for batch in self.abandoned_batches.extract_if(.., |batch| batch.collation.is_none()) {
            batch.slot.into_iter().for_each(|place| self.rings.give(Ring::Slots, place));
            self.slots.cancel(batch.lease);
        }
        self.abandoned.len() + self.abandoned_batches.len() < before
    }

    /// Whether its trainer has next to nothing in hand.
    pub fn is_behind(&self) -> bool {
        self.slots.handed() <= 1 || self.seen == self.published
    }

    /// Does all that can be done without a worker.
    pub fn advance(&mut self, cx: &mut Context<'_>) -> Life {
        if !self.closed {
            let life = self.flow(cx);
            if self.is_asleep() {
                self.rings.trim_all(cx);
            } else if self.paced.is_some() {
                self.rings.free_retired(cx);
            }
            return life;
        }
        self.reap();
        if !self.abandoned.is_empty() || !self.abandoned_batches.is_empty() {
            return Life::GoesOn;
        }
        wind_up(&mut self.rings, &self.slots, cx)
    }

    /// The part of the status that is about the batches, for a trainer that reads this stream.
    pub fn report_batches(&self, status: &mut status::Trainer) {
        let Totals { elements, padding, dropped, .. } = self.totals;
        let loading = self.loads.front().and_then(|load| load.batch.as_ref());
        let next = match self.path {
            Path::Planned => self.finishing.front().or(loading).or(self.unplaced.as_ref()),
            _ => self.finishing.front().or(self.unplaced.as_ref()).or(loading),
        };
        status.path = if self.path == Path::Planned { "planned" } else { "windowed" }.into();
        (status.epoch, status.step) = match next {
            Some(Batch { heading, .. }) => (heading.epoch, heading.step),
            None => (self.planner.epoch, self.planner.step),
        };
        (status.slots, status.slots_ready) = (self.ring_slots, self.slots.handed());
        (status.slots_filling, status.dropped_by) = (self.slots.filling(), dropped);
        status.failed = self.faults.samples;
        status.failed_keys = self.faults.latest.iter().cloned().collect();
        status.padding_share = padding as f64 / elements.max(1) as f64;
    }

    /// The part that is about what it has cost, for the trainer that brought it.
    pub fn report_costs(&self, status: &mut status::Trainer) {
        let Totals { samples_loaded, load_nanos, collate_nanos, .. } = self.totals;
        (status.used_bytes, status.samples_loaded) = (self.rings.bytes() as u64, samples_loaded);
        status.stages = self.stages.status();
        status.load_seconds = load_nanos as f64 / 1e9;
        status.collate_seconds = collate_nanos as f64 / 1e9;
    }
}
