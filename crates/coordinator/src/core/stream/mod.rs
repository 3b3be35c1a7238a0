//! One trainer's stream: its batches, from the plan to their release.
//!
//! A batch is admitted in step order, cut into groups for the workers, and published in step order.
//! On the planned path it gets its slot when it is admitted, and workers fill the slot. On the
//! windowed path workers fill the sample ring; the batch then gets a slot, and is collated into it.

mod batch;
mod cost;
mod dispatch;
mod layout;
mod rings;
mod slots;

use std::collections::VecDeque;

use ringfeed_array::Field;
use ringfeed_plan::{FixedPlan, Rank};
use ringfeed_protocol::header::{ALIGN, Header};
use ringfeed_protocol::message::{
    Description, Failure, FromTrainer, Ready, SegmentId, StreamId, ToTrainer,
};
use ringfeed_protocol::spec::{MAX_PREFETCH, StreamSpec};
use ringfeed_protocol::{human_size, status};

use super::Command;
use super::budget::{Budget, PAGE};
use batch::Batch;
pub use batch::Ticket;
use cost::Cost;
pub use cost::GROUP_NANOS;
pub use dispatch::{MAX_DEATHS, Next};
use layout::Layout;
pub use layout::{Fill, Job};
use rings::{Denied, Ring, Rings, SMALL_RING};
use slots::Slots;

/// The default depth: one slot in use, one about to be released, and two being filled.
const MIN_DEPTH: usize = 4;
/// Small batches get a deeper ring, up to this, so that one wake-up serves many of them.
const MAX_DEPTH: usize = 128;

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
    Over,
}

pub struct Stream {
    id: StreamId,
    plan: FixedPlan,
    layout: Layout,
    windowed: bool,
    prefetch: Option<usize>,
    /// The rows of a full batch, and the size of the latest slot.
    rows: usize,
    slot_len: usize,
    /// The epoch and the step of the next batch to admit.
    cursor: (u64, u64),
    /// Admitted and not published, in step order, with consecutive serial numbers.
    batches: VecDeque<Batch>,
    admitted: u64,
    /// No batch with a lower serial number has a group to give out.
    first_with_work: u64,
    /// No longer wanted, but a worker or a job still writes to their memory.
    abandoned: Vec<Batch>,
    slots: Slots,
    rings: Rings,
    cost: Cost,
    seeks: u64,
    published: u64,
    /// How many of the published batches the trainer had seen when it last ran out.
    seen: u64,
    closed: bool,
    /// The workers' time that it has had, for fair shares; tasks under way count at their estimate.
    pub used_nanos: u64,
    samples_loaded: u64,
    load_nanos: u64,
    collate_nanos: u64,
}

impl Stream {
    pub fn new(
        id: StreamId,
        spec: &StreamSpec,
        rank: Rank,
        description: &Description,
        budget: &Budget,
    ) -> Result<Stream, Failure> {
        let layout = Layout::new(spec, &description.fields)?;
        let plan = spec.plan(description.len, rank);
        let rows = plan.max_rows();
        let windowed = spec.on_load || !description.fields.iter().all(Field::is_fixed);
        let slot_len = layout.least_slot(rows);
        // A window is in the sample ring and in its slot at once.
        let needed = slot_len.next_multiple_of(PAGE).saturating_mul(1 + usize::from(windowed));
        if needed > budget.total() && plan.steps() > 0 {
            return Err(rings::too_large(
                needed,
                format!("is {}", human_size(budget.total() as u64)),
            ));
        }
        Ok(Stream {
            id,
            plan,
            layout,
            windowed,
            prefetch: spec.prefetch,
            rows,
            slot_len,
            cursor: (0, 0),
            batches: VecDeque::new(),
            admitted: 0,
            first_with_work: 0,
            abandoned: Vec::new(),
            slots: Slots::default(),
            rings: Rings::new(id, rank.world_size()),
            cost: Cost::default(),
            seeks: 0,
            published: 0,
            seen: 0,
            closed: false,
            used_nanos: 0,
            samples_loaded: 0,
            load_nanos: 0,
            collate_nanos: 0,
        })
    }

    pub fn attached(&self, mut description: Description) -> ToTrainer {
        let (steps, len) = (self.plan.steps(), self.plan.len);
        if steps == 0 {
            description.warnings.push(format!("this rank gets no batch from the {len} samples"));
        }
        ToTrainer::Attached { description, steps, dropped: self.plan.dropped() }
    }

    pub fn heed(&mut self, message: FromTrainer, cx: &mut Context<'_>) -> Result<(), &'static str> {
        match message {
            FromTrainer::Release(lease) => {
                if let Some(place) = self.slots.release(lease)? {
                    self.rings.give(Ring::Slots, place);
                    self.rings.shrink_to_share(self.slot_len, cx);
                }
            }
            FromTrainer::Seek { epoch, step } => {
                if step >= self.plan.steps() {
                    return Err("it asked for a step past the epoch's end");
                }
                self.abandoned.extend(self.batches.drain(..));
                (self.cursor, self.seeks) = ((epoch, step), self.seeks + 1);
            }
            FromTrainer::Waiting { seen } => self.seen = seen,
            _ => return Err("it attached twice"),
        }
        Ok(())
    }

    pub fn close(&mut self, cx: &mut Context<'_>) {
        cx.budget.closing += usize::from(!self.closed);
        self.closed = true;
        self.abandoned.extend(self.batches.drain(..));
    }

    pub fn grown(&mut self, segment: SegmentId, result: Result<(), String>, cx: &mut Context<'_>) {
        self.rings.grown(segment, result, cx);
    }

    pub fn job_done(&mut self, serial: u64, nanos: u64) {
        self.collate_nanos += nanos;
        if let Some(batch) = batch::find(&mut self.batches, &mut self.abandoned, serial) {
            batch.running -= 1;
            batch.pieces.drain(..).for_each(|piece| self.rings.give(Ring::Samples, piece.room));
        }
    }

    /// Does all that can be done without a worker.
    pub fn advance(&mut self, cx: &mut Context<'_>) -> Life {
        for mut batch in self.abandoned.extract_if(.., |batch| batch.running == 0) {
            batch.free(&mut self.rings);
            self.slots.cancel(batch.lease);
        }
        if !self.closed {
            while self.publish(cx) || self.collate(cx) || self.admit(cx) {}
        } else if self.abandoned.is_empty() && !self.rings.is_growing() {
            self.slots.held().for_each(|place| self.rings.give(Ring::Slots, place));
            self.rings.trim_all(cx);
            cx.budget.streams -= 1;
            cx.budget.closing -= 1;
            return Life::Over;
        }
        Life::GoesOn
    }

    fn depth(&self, cx: &Context<'_>) -> usize {
        let for_wake_ups = if self.cost.knows_sizes(&self.layout) { SMALL_RING } else { 0 };
        let for_workers = 2 * cx.workers / self.rows;
        let default = (for_wake_ups / self.slot_len).max(for_workers).clamp(MIN_DEPTH, MAX_DEPTH);
        self.prefetch.unwrap_or(default)
    }

    /// Whether the trainer can do nothing until it has the batch at `position` in `batches`.
    fn is_awaited(&self, position: usize) -> bool {
        position == 0 && self.seen == self.published && self.abandoned.is_empty()
    }

    /// Starts on the batch at the cursor. Like the two after it, returns whether it did anything.
    fn admit(&mut self, cx: &mut Context<'_>) -> bool {
        let (depth, awaited) = (self.depth(cx), self.is_awaited(self.batches.len()));
        // Leases never block the trainer that holds them: it gets a slot beyond the ring's depth.
        let limit = if awaited { 2 * MAX_PREFETCH } else { depth };
        if self.slots.in_use() >= limit || self.plan.steps() == 0 {
            return false;
        }
        // Even a short batch takes a full slot, which the next batch can then reuse.
        let place = match self.windowed {
            true => None,
            false => match self.rings.take(Ring::Slots, self.slot_len, depth, awaited, cx) {
                Err(Denied::Wait) => return false,
                taken => Some(taken),
            },
        };
        let (epoch, step) = self.cursor;
        let Some(plan) = self.plan.batch(epoch, step) else { return false };
        let is_last = step + 1 == self.plan.steps();
        self.cursor = if is_last { (epoch.wrapping_add(1), 0) } else { (epoch, step + 1) };
        let mut batch = Batch::new(self.admitted, self.slots.reserve(), epoch, step, plan);
        self.admitted += 1;
        match place {
            Some(Ok(place)) => {
                let columns = self.layout.columns(batch.plan.rows, &[]).0;
                let count = batch.plan.samples.len();
                if count < batch.plan.rows {
                    let fills = self.layout.padding(place, &columns, count);
                    batch.start(Job { stream: self.id, batch: batch.serial, fills }, cx);
                }
                batch.slot = Some((place, columns));
            }
            Some(Err(denied)) => batch.fail(0, denied.into_failure(self.slot_len, cx)),
            None => {}
        }
        self.batches.push_back(batch);
        true
    }

    /// Gives the first window without a slot one, if it is loaded. Slots go out in step order, or
    /// later windows could take the memory that an earlier one needs.
    fn collate(&mut self, cx: &mut Context<'_>) -> bool {
        let lacks_slot = |batch: &Batch| batch.slot.is_none() && batch.failure.is_none();
        if !self.windowed {
            return false;
        }
        let Some(position) = self.batches.iter().position(lacks_slot) else { return false };
        let (awaited, batch) = (self.is_awaited(position), &mut self.batches[position]);
        if !batch.is_idle() {
            return false;
        }
        batch.pieces.sort_unstable_by_key(|piece| piece.rows.start);
        let (columns, len) = self.layout.columns(batch.plan.rows, &batch.pieces);
        // Slots as large as the largest of late can be reused for most batches.
        let usual = len.max((self.slot_len - self.slot_len / 32).next_multiple_of(ALIGN));
        let len = if self.rings.is_tight() { len } else { usual };
        match self.rings.take(Ring::Slots, len, self.depth(cx), awaited, cx) {
            Ok(place) => {
                self.slot_len = len;
                let batch = &mut self.batches[position];
                let fills = self.layout.collation(place, &columns, &batch.pieces);
                batch.start(Job { stream: self.id, batch: batch.serial, fills }, cx);
                batch.slot = Some((place, columns));
                true
            }
            Err(denied) => self.squeeze(denied, len, cx),
        }
    }

    /// Hands the first batch to the trainer, if it is finished.
    fn publish(&mut self, cx: &mut Context<'_>) -> bool {
        let is_finished = |batch: &mut Batch| {
            batch.is_idle() && (batch.slot.is_some() || batch.failure.is_some())
        };
        let Some(mut batch) = self.batches.pop_front_if(is_finished) else { return false };
        let (lease, epoch, step, count) =
            (batch.lease, batch.epoch, batch.step, batch.plan.samples.len());
        let (slot, header) = match (batch.failure.take(), batch.slot.take()) {
            (None, Some((place, columns))) => {
                let (rows, indices) = (batch.plan.rows, batch.plan.samples);
                (Ok(place), Some(Header { generation: lease.generation, rows, indices, columns }))
            }
            (failure, slot) => {
                batch.slot = slot;
                batch.free(&mut self.rings);
                (Err(failure.expect("a finished batch has a slot or a failure").1), None)
            }
        };
        self.slots.hand_over(lease, slot.as_ref().ok().copied());
        self.published += 1;
        self.rings.relax();
        let per_batch = self.slot_len * (1 + usize::from(self.windowed));
        let slots = (self.rings.share(self.slot_len, cx) / per_batch).clamp(1, self.depth(cx));
        let ready = Ready { lease, seeks: self.seeks, epoch, step, count, slots, slot };
        cx.commands.push(Command::Publish(self.id, ready, header));
        true
    }

    pub fn report(&self, status: &mut status::Trainer) {
        status.path = if self.windowed { "windowed" } else { "planned" }.into();
        (status.epoch, status.step) =
            self.batches.front().map_or(self.cursor, |batch| (batch.epoch, batch.step));
        status.slots_filling = self.batches.len() + self.abandoned.len();
        status.slots_ready = self.slots.in_use() - status.slots_filling;
        status.used_bytes = self.rings.bytes() as u64;
        status.samples_loaded = self.samples_loaded;
        status.load_seconds = self.load_nanos as f64 / 1e9;
        status.collate_seconds = self.collate_nanos as f64 / 1e9;
    }
}
