//! A batch that has been admitted and not yet published.

use std::collections::VecDeque;
use std::ops::Range;

use ringfeed_plan::BatchPlan;
use ringfeed_protocol::header::Column;
use ringfeed_protocol::message::{Failure, Lease, Place, StreamId};

use super::layout::{Job, Piece};
use super::rings::{Ring, Rings};
use super::{Command, Context};

pub struct Batch {
    pub serial: u64,
    pub lease: Lease,
    pub epoch: u64,
    pub step: u64,
    pub plan: BatchPlan,
    /// Rows that are neither loaded nor with a worker.
    pub todo: Vec<Part>,
    /// Tasks and jobs under way. While there are any, none of its memory may be freed.
    pub running: usize,
    /// The failure at the lowest row, so that the error does not depend on timing.
    pub failure: Option<(usize, Failure)>,
    pub slot: Option<(Place, Vec<Column>)>,
    /// What lies in the sample ring.
    pub pieces: Vec<Piece>,
}

/// Some rows of a batch.
#[derive(Clone, Debug)]
pub struct Part {
    pub rows: Range<usize>,
    /// Workers that died on these rows.
    pub deaths: u8,
    /// The heap that exactly these rows need, if a worker has found out.
    pub heap: Option<usize>,
}

impl Part {
    pub fn new(rows: Range<usize>) -> Part {
        Part { rows, deaths: 0, heap: None }
    }
}

/// What is remembered of a task while a worker has it.
#[derive(Clone, Debug)]
pub struct Ticket {
    pub stream: StreamId,
    /// How long it should take, in nanoseconds.
    pub estimate: u64,
    pub(super) batch: u64,
    pub(super) part: Part,
    /// Its place in the sample ring, on the windowed path.
    pub(super) room: Option<Place>,
}

pub fn find<'a>(
    batches: &'a mut VecDeque<Batch>,
    abandoned: &'a mut [Batch],
    serial: u64,
) -> Option<&'a mut Batch> {
    match batches.front().and_then(|first| serial.checked_sub(first.serial)) {
        Some(position) => batches.get_mut(position as usize),
        None => abandoned.iter_mut().find(|batch| batch.serial == serial),
    }
}

impl Batch {
    pub fn new(serial: u64, lease: Lease, epoch: u64, step: u64, plan: BatchPlan) -> Batch {
        let rows = 0..plan.samples.len();
        let todo = if rows.is_empty() { Vec::new() } else { vec![Part::new(rows)] };
        let (failure, slot, pieces) = Default::default();
        Batch { serial, lease, epoch, step, plan, todo, running: 0, failure, slot, pieces }
    }

    pub fn is_idle(&self) -> bool {
        self.todo.is_empty() && self.running == 0
    }

    pub fn start(&mut self, job: Job, cx: &mut Context<'_>) {
        self.running += 1;
        cx.commands.push(Command::Run(job));
    }

    /// Rows before `row` are still loaded, since one of them may fail too.
    pub fn fail(&mut self, row: usize, failure: Failure) {
        if self.failure.as_ref().is_none_or(|(first, _)| row < *first) {
            self.failure = Some((row, failure));
            self.todo.retain(|part| part.rows.start < row);
        }
    }

    pub fn redo(&mut self, part: Part) {
        if self.failure.as_ref().is_none_or(|(first, _)| part.rows.start < *first) {
            self.todo.push(part);
        }
    }

    /// Frees its place in the sample ring, to load those rows again later.
    pub fn unload(&mut self, rings: &mut Rings) {
        for piece in std::mem::take(&mut self.pieces) {
            rings.give(Ring::Samples, piece.room);
            self.redo(Part { heap: Some(piece.heap), ..Part::new(piece.rows) });
        }
    }

    pub fn free(&mut self, rings: &mut Rings) {
        self.unload(rings);
        if let Some((place, _)) = self.slot.take() {
            rings.give(Ring::Slots, place);
        }
    }
}
