//! Cutting a stream's loads into tasks, and taking the workers' answers.

use std::rc::Rc;

use ringfeed_plan::Group;
use ringfeed_protocol::header::ALIGN;
use ringfeed_protocol::message::{Done, Failure, Outcome, Place, Target, Task};

use super::fault::Fault;
use super::layout::{HUGE, name};
use super::load::{self, Load, Part, Ticket};
use super::rings::{Denied, Ring};
use super::{Context, Path, Stream};

/// A sample is given up when this many workers have died on it.
pub const MAX_DEATHS: u8 = 3;

#[expect(clippy::large_enum_variant, reason = "it is taken apart at once, and is mostly a task")]
pub enum Next {
    Task(Task, Ticket),
    /// There is no task until something happens.
    Nothing,
    /// There is no task yet, but the stream has changed and must be advanced.
    Changed,
}

impl Stream {
    /// The next group of the earliest load that has one.
    pub fn next_task(&mut self, cx: &mut Context<'_>) -> Next {
        let Some(first) = self.loads.front().map(|load| load.serial) else { return Next::Nothing };
        let from = self.first_with_work.saturating_sub(first) as usize;
        let eligible = match self.rings.is_tight() {
            true => usize::from(self.unplaced.is_none()),
            false => self.loads.len(),
        };
        let found = (from..eligible).find_map(|at| Some((at, self.loads[at].todo.last()?)));
        let Some((position, part)) = found else { return Next::Nothing };
        self.first_with_work = first + position as u64;

        let load = &self.loads[position];
        let limit = match part {
            Part { singly: true, .. } => 1,
            Part { heap: Some(_), .. } => cx.max_group,
            _ => self.cost.group_size(load.picks.len(), cx.workers).min(cx.max_group),
        };
        let picks = &load.picks[part.rows.clone()];
        let samples = Group::take(picks.iter().map(|pick| pick.sample), limit).into_samples();
        let mut occurrences = Vec::new();
        if picks[..samples.len()].iter().any(|pick| pick.occurrence > 0) {
            occurrences.extend(picks[..samples.len()].iter().map(|pick| pick.occurrence));
        }
        let rows = part.rows.start..part.rows.start + samples.len();
        let part = Part { heap: part.heap.filter(|_| rows == part.rows), rows, ..*part };

        let may_skip = load.batch.is_none() || self.planner.planning.thins_batches;
        let placed = load.batch.as_ref().and_then(|batch| batch.slot.zip(batch.arranged.as_ref()));
        let (segment, columns, heap, target, room) = match placed {
            Some((slot, arranged)) => {
                let (columns, target) = self.layout.in_slot(slot, arranged, &part.rows);
                (slot.segment, columns, slot.range(), target, None)
            }
            None => match self.take_room(position, &part, cx) {
                Ok(room) => {
                    let (columns, end) = self.layout.in_ring(room.offset, samples.len());
                    let target = Target::Ring { may_skip };
                    (room.segment, columns, end..room.range().end, target, Some(room))
                }
                Err(true) => return Next::Changed,
                Err(false) => return Next::Nothing,
            },
        };
        let load = &mut self.loads[position];
        if let Some(rest) = load.todo.pop().filter(|whole| whole.rows != part.rows) {
            load.todo.push(Part { rows: part.rows.end..rest.rows.end, heap: None, ..rest });
        }
        load.running += 1;
        let (serial, is_timed) = (load.serial, self.stages.is_due(self.totals.load_nanos));
        let (stream, epoch, estimate) = (self.id, load.epoch, self.cost.nanos(samples.len()));
        self.used_nanos = self.used_nanos.saturating_add(self.charge(estimate));
        let expected = self.scout.take(cx.workers);
        let task = Task {
            stream,
            epoch,
            samples,
            occurrences,
            expected,
            segment,
            columns,
            heap,
            target,
            cache: None,
            is_timed,
        };
        Next::Task(
            task,
            Ticket { stream, estimate, pass: None, load: serial, part, room, may_skip },
        )
    }

    /// Room in the sample ring for `part`. A ring that has none grows by a whole load at least, as
    /// far as the samples so far tell its size. An error says whether the stream changed.
    fn take_room(
        &mut self,
        position: usize,
        part: &Part,
        cx: &mut Context<'_>,
    ) -> Result<Place, bool> {
        let size = |count: usize, heap: usize| {
            (self.layout.in_ring(0, count).1 + heap.next_multiple_of(ALIGN)).max(ALIGN)
        };
        let (count, all) = (part.rows.len(), self.loads[position].picks.len());
        // With no heap a worker only measures, which costs a second load but wastes no memory.
        let guess = if self.rings.is_tight() { 0 } else { self.cost.heap(count) };
        let len = size(count, part.heap.unwrap_or(guess));
        let whole = size(all, self.cost.heap(all)).max(len);
        let depth = self.loads_ahead(cx) + usize::from(self.path == Path::ByWindow);
        let awaited = position == 0 && self.unplaced.is_none() && self.is_starved();
        match self.rings.take(Ring::Samples, len, whole, depth, awaited, cx) {
            Ok(room) => Ok(room),
            Err(Denied::Wait) => Err(false),
            Err(_) if !self.rings.is_squeezed() => Err(self.squeeze(cx)),
            // Groups that are only being measured hold memory too.
            Err(_) if self.loads[0].running > 0 => Err(false),
            Err(denied) => {
                let heaps = self.loads[0].todo.iter().filter_map(|part| part.heap);
                let needed = heaps
                    .fold(0, usize::saturating_add)
                    .max(len)
                    .saturating_add(self.rings.bytes());
                let failure = denied.into_failure(needed, cx);
                self.loads[0].give_up(failure);
                Err(true)
            }
        }
    }

    /// When what the trainer waits for does not fit: gives up everything loaded,
    /// so that it can have another try, alone and at its exact size. Returns false if tasks
    /// must end first.
    pub(super) fn squeeze(&mut self, cx: &mut Context<'_>) -> bool {
        self.rings.tighten();
        if self.loads.iter().any(|load| load.running > 0) {
            return false;
        }
        self.loads.iter_mut().for_each(Load::unload);
        self.planner.evict();
        self.reload_unplaced();
        self.first_with_work = 0;
        self.rings.squeeze(cx);
        true
    }

    /// Takes a worker's answer, and returns how many samples it loaded.
    pub fn done(&mut self, ticket: Ticket, done: Done) -> Result<usize, &'static str> {
        let Done { nanos, outcome } = done;
        let count = ticket.part.rows.len();
        let loaded = match (outcome, ticket.room) {
            (Outcome::Loaded { .. }, None) => self.settle(&ticket, None).map_or(0, |_| count),
            (Outcome::Loaded { skipped, .. }, _) if !skipped.is_empty() && !ticket.may_skip => {
                return Err("it skipped a sample that must be kept");
            }
            (Outcome::Loaded { shapes, skipped }, Some(room)) => {
                let piece = self.layout.piece(count, room, shapes, &skipped, self.rings.returned());
                let piece = piece.ok_or("it described samples that do not fit their room")?;
                let unused = room.len - piece.room.len;
                let unused = Place { offset: piece.room.range().end, len: unused, ..room };
                self.cost.saw_heap(count, piece.heap, piece.largest);
                if let Some(load) = self.settle(&ticket, Some(unused)) {
                    load.pieces.insert(ticket.part.rows.start, Rc::new(piece));
                }
                count
            }
            (Outcome::Overflow(heap), Some(room)) => {
                let heap = heap.min(HUGE);
                if self.layout.in_ring(0, count).1 + heap <= room.len {
                    return Err("it asked for room that it had");
                }
                if let Some(load) = self.settle(&ticket, Some(room)) {
                    load.redo(Part { heap: Some(heap), ..ticket.part.clone() });
                }
                0
            }
            (Outcome::Overflow(_), None) => return Err("it asked for room in a slot"),
            (Outcome::Failed(failure), room) => {
                if let Some(load) = self.settle(&ticket, room) {
                    load.fail(ticket.part.clone(), Fault::new(failure, None));
                }
                0
            }
            (Outcome::Bad { failure, key, in_data }, room) => {
                let (is_in_data, is_skipped) = (in_data, in_data && self.skips);
                let fault = Fault { is_in_data, is_skipped, ..Fault::new(failure, Some(&key)) };
                if let Some(load) = self.settle(&ticket, room) {
                    load.fail(ticket.part.clone(), fault);
                }
                0
            }
        };
        if loaded == 0 {
            self.first_with_work = 0;
        }
        self.cost.saw_time(count, nanos);
        let (spent, estimate) = (self.charge(nanos), self.charge(ticket.estimate));
        self.used_nanos = self.used_nanos.saturating_add(spent).saturating_sub(estimate);
        self.totals.load_nanos = self.totals.load_nanos.saturating_add(nanos);
        self.totals.samples_loaded += loaded as u64;
        Ok(loaded)
    }

    /// Takes back the task of a worker that has exited; with `blame`, while it was on this task.
    pub fn lost(&mut self, ticket: Ticket, blame: Option<&str>) {
        self.first_with_work = 0;
        let order = self.planner.planning.order.clone();
        let Some(load) = self.settle(&ticket, ticket.room) else { return };
        let deaths = ticket.part.deaths + u8::from(blame.is_some());
        match blame {
            Some(how) if deaths >= MAX_DEATHS => {
                let sample = name(&order, load.picks[ticket.part.rows.start]);
                let why = format!("{deaths} workers died loading {sample}; the last {how}");
                load.fail(ticket.part, Fault::new(Failure::Sample(why), Some(&sample)));
            }
            _ => {
                load.redo(Part { deaths, singly: ticket.part.singly || deaths > 0, ..ticket.part })
            }
        }
    }

    /// Ends a task, freeing `unused` in the sample ring, and returns its load.
    fn settle(&mut self, ticket: &Ticket, unused: Option<Place>) -> Option<&mut Load> {
        unused.into_iter().for_each(|room| self.rings.give(Ring::Samples, room));
        let load = load::find(&mut self.loads, &mut self.abandoned, ticket.load)?;
        load.running -= 1;
        Some(load)
    }
}
