//! Moving batches along: from the plan to the workers, into their slots, and to the trainer.
//!
//! Batches pass each of these points in step order. For slots that matters most: a later batch
//! could otherwise take the memory that an earlier one needs.

use std::collections::BTreeMap;

use ringfeed_plan::{Batching, Chunk, Pick};
use ringfeed_protocol::header::{Column, Header};
use ringfeed_protocol::message::{Delivery, Failure, Ready};
use ringfeed_protocol::spec::MAX_PREFETCH;

use super::batch::{Batch, sample_count};
use super::fault::Fault;
use super::layout::Collation;
use super::load::Load;
use super::planner::Heading;
use super::rings::{Denied, Ring, SMALL_RING};
use super::{Command, Context, Life, Path, Stream};

/// The default depth: one slot in use, one about to be released, and two being filled.
const MIN_DEPTH: usize = 4;
/// Small batches get a deeper ring, up to this, so that one wake-up serves many of them.
const MAX_DEPTH: usize = 128;

/// Windows that are loaded ahead of the one that is being batched, unless a window is one step.
const WINDOWS_AHEAD: usize = 2;

/// A stream lets the event loop turn once it has planned this many samples.
const SAMPLES_PER_TURN: usize = 1 << 15;

/// A chunk's samples without repeats, and which of those each is. Segments repeat a split sample.
fn distinct(chunk: &Chunk<Pick>) -> (Vec<Pick>, Vec<usize>) {
    let (mut picks, mut known) = (Vec::new(), BTreeMap::new());
    let rows = chunk.samples.iter().map(|pick| {
        *known.entry((pick.sample, pick.occurrence)).or_insert_with(|| {
            picks.push(*pick);
            picks.len() - 1
        })
    });
    let rows = rows.collect();
    (picks, rows)
}

impl Stream {
    pub(super) fn flow(&mut self, cx: &mut Context<'_>) -> Life {
        let mut fuel = SAMPLES_PER_TURN;
        while self.reap()
            || self.publish(cx)
            || self.place(cx)
            || self.collect(cx)
            || self.admit(&mut fuel, cx)
            || self.read_ahead(cx)
        {}
        if let Some((epoch, position)) = self.planner.reached.take() {
            self.scout.reached(&self.planner.planning.order, epoch, position);
        }
        if fuel == 0 { Life::Busy } else { Life::GoesOn }
    }

    pub(super) fn depth(&self, cx: &Context<'_>) -> usize {
        let for_wake_ups = SMALL_RING.checked_div(self.slot_size.usual()).unwrap_or(0);
        let for_workers = 2 * cx.workers / self.batch_samples.max(1);
        self.prefetch.unwrap_or(for_wake_ups.max(for_workers).clamp(MIN_DEPTH, MAX_DEPTH))
    }

    /// Whether the trainer has run out, and nothing that is loaded is on its way to it.
    pub(super) fn is_starved(&self) -> bool {
        self.seen == self.published
            && self.finishing.is_empty()
            && self.abandoned.is_empty()
            && self.abandoned_batches.is_empty()
    }

    /// Takes the next item from the plan. Like the steps after it, returns whether it did anything.
    fn admit(&mut self, fuel: &mut usize, cx: &mut Context<'_>) -> bool {
        if self.path == Path::ByWindow
            && self.loads.front().is_some_and(|load| load.batch.is_some())
        {
            return false;
        }
        let is_next =
            self.unplaced.is_none() && (self.path == Path::ByWindow || self.loads.is_empty());
        // Leases never block the trainer that holds them: it gets a slot beyond the ring's depth.
        let limit = if is_next && self.is_starved() { 2 * MAX_PREFETCH } else { self.depth(cx) };
        let is_full = match &self.paced {
            Some(paced) => self.slots.filling() + paced.outbox.len() >= paced.pace.room,
            None => self.slots.in_use() >= limit,
        };
        if is_full || (self.unplaced.is_some() && self.path != Path::ByBatch) {
            return false;
        }
        let Some(planned) = self.planner.pop(fuel) else {
            let is_due = |load: &mut Load| load.is_idle() && load.epoch == self.planner.epoch;
            let is_hungry = self.path == Path::ByWindow && *fuel > 0;
            let window = if is_hungry { self.loads.pop_front_if(is_due) } else { None };
            let Some(window) = window else { return false };
            self.planner.feed(window, &self.layout);
            self.rings.relax();
            return true;
        };
        let mut batch = Batch::new(self.slots.reserve(), planned);
        if let Some(chunk) = &batch.chunk {
            self.batch_samples = chunk.samples.len();
        }
        match self.path {
            Path::ByBatch => self.start_loading(batch),
            Path::Planned | Path::ByWindow => {
                while batch.heading.ends_epoch
                    && self.path == Path::ByWindow
                    && let Some(unread) =
                        self.loads.pop_front_if(|load| load.epoch == batch.heading.epoch)
                {
                    self.abandoned.push(unread);
                }
                self.arrange(&mut batch);
                self.unplaced = Some(batch);
            }
        }
        true
    }

    /// How many loads there are at the most.
    pub(super) fn loads_ahead(&self, cx: &Context<'_>) -> usize {
        let is_counted = matches!(self.planner.planning.rules.batching, Batching::Fixed { .. });
        if self.path == Path::ByWindow && !is_counted { WINDOWS_AHEAD } else { self.depth(cx) }
    }

    fn read_ahead(&mut self, cx: &Context<'_>) -> bool {
        if self.path != Path::ByWindow
            || self.loads.len() >= self.loads_ahead(cx)
            || self.is_asleep()
        {
            return false;
        }
        let Some((epoch, picks)) = self.planner.next_window() else { return false };
        self.scout.loading(&picks);
        self.loads.push_back(Load::new(self.serial, epoch, picks, None));
        self.serial += 1;
        true
    }

    fn load_of(&self, serial: u64, batch: Batch) -> Load {
        let picks = match &batch.chunk {
            Some(chunk) if self.layout.cuts_samples() => distinct(chunk).0,
            Some(chunk) => chunk.samples.clone(),
            None => Vec::new(),
        };
        let faults = self.planner.without_lengths(&picks, self.skips);
        let mut load = Load::new(serial, batch.heading.epoch, picks, Some(batch));
        load.rule_out(faults.into_iter().rev());
        load
    }

    fn start_loading(&mut self, batch: Batch) {
        let load = self.load_of(self.serial, batch);
        self.scout.loading(&load.picks);
        self.loads.push_back(load);
        self.serial += 1;
    }

    /// Sends the batch that waits for a slot back to the workers, ahead of every other load. No
    /// load may be abandoned, since one could have the serial number that this takes.
    pub(super) fn reload_unplaced(&mut self) {
        if let Some(mut batch) = self.unplaced.take() {
            batch.held.clear();
            let serial = self.loads.front().map_or(self.serial, |next| next.serial) - 1;
            self.loads.push_front(self.load_of(serial, batch));
            self.first_with_work = 0;
        }
    }

    /// Lays a batch out, by the length table on the planned path and by its samples otherwise.
    fn arrange(&self, batch: &mut Batch) {
        let Some(chunk) = &batch.chunk else { return };
        let planned = self.layout.look_up(self.planner.planning.lengths.as_ref(), &chunk.samples);
        let shapes = match self.path {
            Path::Planned => Ok(planned),
            Path::ByBatch | Path::ByWindow => {
                let loaded = self.layout.shapes_of(&batch.held);
                self.layout.confirm_plan(&chunk.samples, &planned, &loaded).map(|()| loaded)
            }
        };
        let arranged = shapes.and_then(|shapes| {
            self.layout.confirm_reload(&chunk.samples, batch.arranged.as_ref(), &shapes)?;
            self.layout.arrange(chunk, shapes)
        });
        match arranged {
            Ok(mut arranged) => {
                let is_empty = |column: &Column| column.shape.contains(&0);
                if self.path == Path::Planned && self.skips && arranged.columns.iter().any(is_empty)
                {
                    arranged.len = arranged.len.max(self.len_if_all_skipped(chunk));
                }
                batch.arranged = Some(arranged);
            }
            Err(failure) => batch.fail(failure),
        }
    }

    /// With no sample left a batch has a padding row, which is longer than an empty sample.
    fn len_if_all_skipped(&self, chunk: &Chunk<Pick>) -> usize {
        let mut chunk = chunk.clone();
        chunk.remove(&self.planner.planning.rules, |_| true);
        self.layout.arrange(&chunk, self.layout.look_up(None, &[])).map_or(0, |laid| laid.len)
    }

    /// Takes the first batch back from the workers, if they have finished with it.
    fn collect(&mut self, cx: &mut Context<'_>) -> bool {
        let has_room = self.path == Path::Planned || self.unplaced.is_none();
        let is_due = |load: &mut Load| has_room && load.is_idle() && load.batch.is_some();
        let Some(mut load) = self.loads.pop_front_if(is_due) else { return false };
        let Some(mut batch) = load.batch.take() else { return false };
        if let Some(fault) = load.take_fatal() {
            batch.blame(fault);
        }
        if let Some(chunk) = batch.chunk.as_ref().filter(|_| self.path != Path::Planned) {
            let held = load.held();
            batch.held = match self.layout.cuts_samples() {
                true => distinct(chunk).1.into_iter().filter_map(|row| held[row].clone()).collect(),
                false => held.into_iter().flatten().collect(),
            };
        }
        let has_gaps = batch.chunk.is_some() && !load.faults.is_empty();
        let room = batch.arranged.as_ref().map_or(0, |laid| laid.len);
        if has_gaps {
            batch.skip(&load.picks, load.faults, &self.planner.planning.rules);
        }
        if self.path == Path::Planned {
            if has_gaps {
                self.refill(load.serial, batch, room)
            } else {
                self.finish(batch, cx)
            }
            return true;
        }
        if self.planner.planning.thins_batches {
            batch.thin(&self.planner.planning.rules);
        }
        self.arrange(&mut batch);
        self.unplaced = Some(batch);
        true
    }

    /// Has the workers fill a slot again, since the rows after a skipped one have moved.
    fn refill(&mut self, serial: u64, mut batch: Batch, room: usize) {
        self.arrange(&mut batch);
        // What its slot has beyond the `room` that it asked for is luck, so that does not count.
        if batch.arranged.as_ref().is_some_and(|laid| laid.len > room) {
            batch.fail(Failure::Sample("a batch of skipped samples does not fit its slot".into()));
        }
        self.loads.push_front(self.load_of(serial, batch));
        self.first_with_work = 0;
    }

    /// Gives the next batch its slot.
    fn place(&mut self, cx: &mut Context<'_>) -> bool {
        let Some(batch) = &self.unplaced else { return false };
        if batch.held.iter().any(|held| held.piece.is_evicted()) {
            return self.abandoned.is_empty().then(|| self.reload_unplaced()).is_some();
        }
        let mut slot = Ok(None);
        if let Some(len) = batch.chunk.as_ref().and(batch.arranged.as_ref()).map(|laid| laid.len) {
            let awaited =
                self.is_starved() && (self.path != Path::Planned || self.loads.is_empty());
            let usual = if self.rings.is_tight() {
                len
            } else {
                self.slot_size.for_batch(len, self.layout.is_fixed())
            };
            let depth =
                self.prefetch.unwrap_or(self.depth(cx).max((SMALL_RING / usual).min(MAX_DEPTH)));
            slot = match self.rings.take(Ring::Slots, usual, usual, depth, awaited, cx) {
                Ok(place) => {
                    self.slot_size.saw(len, place.len);
                    Ok(Some(place))
                }
                Err(Denied::Wait) => return false,
                Err(_) if usual > len => {
                    self.rings.tighten();
                    return true;
                }
                Err(_) if self.path != Path::Planned && !self.rings.is_squeezed() => {
                    return self.squeeze(cx);
                }
                Err(denied) => Err(denied.into_failure(len.saturating_add(self.rings.bytes()), cx)),
            };
        }
        let Some(mut batch) = self.unplaced.take() else { return false };
        match slot {
            Ok(slot) => batch.slot = slot,
            Err(failure) => batch.fail(failure),
        }
        match self.path {
            Path::Planned => {
                // It has all the memory that it needs.
                self.rings.relax();
                self.start_loading(batch);
            }
            Path::ByBatch | Path::ByWindow => self.finish(batch, cx),
        }
        true
    }

    /// Has a helper thread write whatever the slot still lacks.
    fn finish(&mut self, mut batch: Batch, cx: &mut Context<'_>) {
        if let (Some(chunk), Some(arranged), Some(slot)) =
            (&batch.chunk, &batch.arranged, batch.slot)
        {
            let held = (self.path != Path::Planned).then_some(&batch.held[..]);
            let fills = self.layout.fills(slot, chunk, arranged, held);
            if !fills.is_empty() {
                let collation = Collation { stream: self.id, batch: self.collations, fills };
                batch.collation = Some(self.collations);
                self.collations += 1;
                cx.commands.push(Command::Run(collation));
            }
        }
        self.finishing.push_back(batch);
    }

    /// Hands the first batch to the trainer, if it is finished.
    fn publish(&mut self, cx: &mut Context<'_>) -> bool {
        let Some(batch) = self.finishing.pop_front_if(|batch| batch.collation.is_none()) else {
            return false;
        };
        let lease = batch.lease;
        let Heading { epoch, step, ends_epoch, dropped, skips, after } = batch.heading;
        let (mut header, mut leased) = (None, None);
        let delivery = if let (Some(chunk), Some(arranged), Some(slot)) =
            (batch.chunk, batch.arranged, batch.slot)
        {
            let (order, samples) = (&self.planner.planning.order, chunk.samples.iter());
            let (sources, indices) = match order.is_mix() {
                true => samples.map(|pick| order.locate(pick.sample)).unzip(),
                false => (Vec::new(), samples.map(|pick| pick.sample).collect()),
            };
            let (elements, padding, samples) =
                (arranged.elements, arranged.padding, sample_count(&chunk));
            self.totals.elements = self.totals.elements.saturating_add(elements);
            self.totals.padding = self.totals.padding.saturating_add(padding);
            leased = Some(slot);
            header = Some(Header {
                generation: lease.generation,
                step,
                last_chunk: chunk.last_chunk,
                step_elements: (!self.shard_by_rank).then_some(chunk.step_elements),
                count: chunk.count,
                rows: chunk.rows,
                indices,
                sources,
                columns: arranged.columns,
            });
            Delivery::Batch { slot, samples, elements, padding }
        } else {
            batch.slot.into_iter().for_each(|place| self.rings.give(Ring::Slots, place));
            batch.failure.map_or(Delivery::Nothing, Fault::into_delivery)
        };
        self.slots.hand_over(lease, leased);
        self.published += 1;
        self.totals.dropped += dropped;
        self.faults.count(&skips, &delivery);
        self.rings.relax();
        let (slots, _) = self.ring_size(cx);
        self.ring_slots = slots;
        let ready = Ready {
            lease,
            seeks: self.seeks,
            epoch,
            ends_epoch,
            dropped,
            skips,
            after,
            slots,
            delivery,
        };
        match &mut self.paced {
            Some(paced) => paced.outbox.push((ready, header)),
            None => cx.commands.push(Command::Publish(self.id, ready, header)),
        }
        true
    }
}
