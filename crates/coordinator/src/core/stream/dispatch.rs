//! Cutting a stream's batches into tasks, and taking the workers' answers.

use ringfeed_plan::Group;
use ringfeed_protocol::header::ALIGN;
use ringfeed_protocol::message::{Done, Failure, Outcome, Place, Task};

use super::batch::{self, Batch, Part, Ticket};
use super::rings::{Denied, Ring};
use super::{Context, Stream};

/// A sample is given up when this many workers have died on it.
pub const MAX_DEATHS: u8 = 3;

pub enum Next {
    Task(Task, Ticket),
    /// There is no task until something happens.
    Nothing,
    /// There is no task yet, but the stream has changed and must be advanced.
    Changed,
}

impl Stream {
    /// The next group of the earliest batch that has one.
    pub fn next_task(&mut self, cx: &mut Context<'_>) -> Next {
        let Some(first) = self.batches.front().map(|batch| batch.serial) else {
            return Next::Nothing;
        };
        let from = self.first_with_work.saturating_sub(first) as usize;
        let eligible = if self.rings.is_tight() { 1 } else { self.batches.len() };
        let found = (from..eligible).find_map(|at| Some((at, self.batches[at].todo.last()?)));
        let Some((position, part)) = found else { return Next::Nothing };
        self.first_with_work = first + position as u64;

        let batch = &self.batches[position];
        let limit = match part {
            // One at a time, to find the sample that kills.
            Part { deaths: 1.., .. } => 1,
            Part { heap: Some(_), .. } => cx.max_group,
            _ => self.cost.group_size(batch.plan.samples.len(), cx.workers).min(cx.max_group),
        };
        let samples = Group::take(&batch.plan.samples[part.rows.clone()], limit).into_samples();
        let rows = part.rows.start..part.rows.start + samples.len();
        let known_heap = part.heap.filter(|_| rows == part.rows);
        let part = Part { rows, deaths: part.deaths, heap: known_heap };

        let (segment, columns, heap, room) = match &batch.slot {
            Some((slot, columns)) => {
                (slot.segment, self.layout.in_slot(*slot, columns, &part.rows), 0..0, None)
            }
            None => match self.take_room(position, &part, cx) {
                Ok(room) => {
                    let (columns, end) = self.layout.in_ring(room.offset, samples.len());
                    (room.segment, columns, end..room.range().end, Some(room))
                }
                Err(true) => return Next::Changed,
                Err(false) => return Next::Nothing,
            },
        };
        let batch = &mut self.batches[position];
        if let Some(rest) = batch.todo.pop().filter(|whole| whole.rows != part.rows) {
            batch.todo.push(Part { rows: part.rows.end..rest.rows.end, heap: None, ..rest });
        }
        batch.running += 1;
        let estimate = self.cost.nanos(samples.len());
        self.used_nanos = self.used_nanos.saturating_add(estimate);
        let task = Task { stream: self.id, epoch: batch.epoch, samples, segment, columns, heap };
        Next::Task(task, Ticket { stream: self.id, estimate, batch: batch.serial, part, room })
    }

    /// Room in the sample ring for `part`. A ring that has none grows by a whole window at least,
    /// as far as the samples so far tell its size. An error says whether the stream changed.
    fn take_room(
        &mut self,
        position: usize,
        part: &Part,
        cx: &mut Context<'_>,
    ) -> Result<Place, bool> {
        let count = part.rows.len();
        // With no heap a worker only measures, which costs a second load but wastes no memory.
        let guess = if self.rings.is_tight() { 0 } else { self.cost.heap(count) };
        let heap = part.heap.unwrap_or(guess).next_multiple_of(ALIGN);
        let len = (self.layout.in_ring(0, count).1 + heap).max(ALIGN);
        let groups = self.rows.div_ceil(count);
        let (depth, awaited) = (self.depth(cx), self.is_awaited(position));
        let taken = self.rings.take_among(Ring::Samples, len, groups, depth, awaited, cx);
        taken.map_err(|denied| self.squeeze(denied, len, cx))
    }

    /// Answers a denial of `len` bytes to the first window. It first gives up everything loaded, to
    /// load that window alone and at its exact size; if that was done, the window fails. Returns
    /// whether anything changed.
    pub(super) fn squeeze(&mut self, denied: Denied, len: usize, cx: &mut Context<'_>) -> bool {
        if matches!(denied, Denied::Wait) {
            return false;
        }
        let is_running = self.batches.iter().any(|batch| batch.running > 0);
        if !self.rings.is_squeezed() {
            self.rings.tighten();
            if is_running {
                return false;
            }
            self.batches.iter_mut().for_each(|batch| batch.unload(&mut self.rings));
            self.first_with_work = 0;
            self.rings.squeeze(cx);
        } else if is_running {
            // Groups that are only being measured hold memory too.
            return false;
        } else if let Some(batch) = self.batches.front_mut() {
            let loaded: usize = batch.pieces.iter().map(|piece| piece.room.len).sum();
            batch.fail(0, denied.into_failure(loaded.saturating_add(len), cx));
            batch.todo.clear();
        }
        true
    }

    /// Takes a worker's answer, and returns how many samples it loaded.
    pub fn done(&mut self, ticket: Ticket, done: Done) -> Result<usize, &'static str> {
        let Done { nanos, outcome } = done;
        let count = ticket.part.rows.len();
        let loaded = match (outcome, ticket.room) {
            (Outcome::Loaded(_), None) => self.settle(&ticket, None).map_or(0, |_| count),
            (Outcome::Loaded(shapes), Some(room)) => {
                let piece = self.layout.piece(ticket.part.rows.clone(), room, &shapes);
                let piece = piece.ok_or("it described samples that do not fit their room")?;
                let unused = room.len - piece.room.len;
                let unused = Place { offset: piece.room.range().end, len: unused, ..room };
                self.cost.saw_heap(count, piece.heap, piece.largest());
                if let Some(batch) = self.settle(&ticket, Some(unused)) {
                    batch.pieces.push(piece);
                }
                count
            }
            (Outcome::Overflow(heap), Some(room)) => {
                let heap = heap.min(super::layout::HUGE);
                if self.layout.in_ring(0, count).1 + heap <= room.len {
                    return Err("it asked for room that it had");
                }
                if let Some(batch) = self.settle(&ticket, Some(room)) {
                    batch.redo(Part { heap: Some(heap), ..ticket.part.clone() });
                }
                self.first_with_work = 0;
                0
            }
            (Outcome::Overflow(_), None) => return Err("it asked for room in a slot"),
            (Outcome::Failed(failure), room) => {
                if let Some(batch) = self.settle(&ticket, room) {
                    batch.fail(ticket.part.rows.start, failure);
                }
                0
            }
        };
        self.cost.saw_time(count, nanos);
        self.used_nanos = self.used_nanos.saturating_add(nanos).saturating_sub(ticket.estimate);
        self.load_nanos = self.load_nanos.saturating_add(nanos);
        self.samples_loaded += loaded as u64;
        Ok(loaded)
    }

    /// Takes back the task of a worker that has exited; with `blame`, while it was on this task.
    pub fn lost(&mut self, ticket: Ticket, blame: Option<&str>) {
        self.first_with_work = 0;
        let Some(batch) = self.settle(&ticket, ticket.room) else { return };
        let deaths = ticket.part.deaths + u8::from(blame.is_some());
        let row = ticket.part.rows.start;
        match blame {
            Some(how) if deaths >= MAX_DEATHS => {
                let sample = batch.plan.samples[row];
                let why = format!("{deaths} workers died loading sample {sample}; the last {how}");
                batch.fail(row, Failure::Sample(why));
            }
            _ => batch.redo(Part { deaths, ..ticket.part }),
        }
    }

    /// Ends a task, freeing `unused` in the sample ring, and returns its batch.
    fn settle(&mut self, ticket: &Ticket, unused: Option<Place>) -> Option<&mut Batch> {
        unused.into_iter().for_each(|room| self.rings.give(Ring::Samples, room));
        let batch = batch::find(&mut self.batches, &mut self.abandoned, ticket.batch)?;
        batch.running -= 1;
        Some(batch)
    }
}
