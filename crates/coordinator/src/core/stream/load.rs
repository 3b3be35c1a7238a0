//! Samples that workers are loading together: one batch, or a window from which batches are planned.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;
use std::rc::Rc;

use ringfeed_plan::Pick;
use ringfeed_protocol::message::{Failure, Place, StreamId};

use super::batch::Batch;
use super::fault::Fault;
use super::layout::{Held, Piece};
use crate::core::caches::Pass;

pub struct Load {
    pub serial: u64,
    pub epoch: u64,
    pub picks: Vec<Pick>,
    /// `None` for a window.
    pub batch: Option<Batch>,
    /// Rows that are neither loaded nor with a worker.
    pub todo: Vec<Part>,
    /// Tasks under way. While there are any, none of its memory may be freed.
    pub running: usize,
    /// By first row.
    pub faults: BTreeMap<usize, Fault>,
    /// The first row that costs a batch all its rows.
    fatal: Option<usize>,
    /// Whether it failed as a whole, for lack of memory.
    pub given_up: bool,
    /// What lies in the sample ring, by first row.
    pub pieces: BTreeMap<usize, Rc<Piece>>,
}

/// Some rows of a load.
#[derive(Clone, Debug)]
pub struct Part {
    pub rows: Range<usize>,
    /// Whether they must be loaded one at a time, to find the bad one.
    pub singly: bool,
    /// Workers that died on these rows.
    pub deaths: u8,
    /// The heap that exactly these rows need, if a worker has found out.
    pub heap: Option<usize>,
}

impl Part {
    pub fn new(rows: Range<usize>) -> Part {
        Part { rows, singly: false, deaths: 0, heap: None }
    }
}

/// What is remembered of a task while a worker has it.
#[derive(Clone, Debug)]
pub struct Ticket {
    pub stream: StreamId,
    /// How long it should take, in nanoseconds.
    pub estimate: u64,
    /// Keeps its span of a cache from being freed.
    pub pass: Option<Pass>,
    pub(super) load: u64,
    pub(super) part: Part,
    /// Its place in the sample ring, on the windowed path.
    pub(super) room: Option<Place>,
    pub(super) may_skip: bool,
}

pub fn find<'a>(
    loads: &'a mut VecDeque<Load>,
    abandoned: &'a mut [Load],
    serial: u64,
) -> Option<&'a mut Load> {
    match loads.front().and_then(|first| serial.checked_sub(first.serial)) {
        Some(position) => loads.get_mut(position as usize),
        None => abandoned.iter_mut().find(|load| load.serial == serial),
    }
}

impl Load {
    pub fn new(serial: u64, epoch: u64, picks: Vec<Pick>, batch: Option<Batch>) -> Load {
        let todo = if picks.is_empty() { Vec::new() } else { vec![Part::new(0..picks.len())] };
        let (faults, fatal, pieces) = Default::default();
        Load {
            serial,
            epoch,
            picks,
            batch,
            todo,
            running: 0,
            faults,
            fatal,
            given_up: false,
            pieces,
        }
    }

    pub fn is_idle(&self) -> bool {
        self.todo.is_empty() && self.running == 0
    }

    /// A batch is lost with its first bad sample, unless that is skipped; rows before it are still
    /// loaded, so that the error does not depend on timing. A window loses its bad samples alone.
    pub fn fail(&mut self, part: Part, fault: Fault) {
        let row = part.rows.start;
        if part.rows.len() > 1 && (self.batch.is_none() || fault.key.is_some()) {
            return self.redo(Part { singly: true, ..part });
        }
        if self.batch.is_some() && !fault.is_skipped {
            self.todo.retain(|other| other.rows.start < row);
            self.fatal = Some(self.fatal.map_or(row, |first| first.min(row)));
        }
        self.faults.insert(row, fault.costing(part.rows.len() as u64));
    }

    /// Fails rows without loading them, last row first. No task may have been given out.
    pub fn rule_out(&mut self, faults: impl Iterator<Item = (usize, Fault)>) {
        for (row, fault) in faults {
            let end = self.todo.pop().map_or(0, |first| first.rows.end);
            let around = [row + 1..end, 0..row].into_iter().filter(|rows| !rows.is_empty());
            self.todo.extend(around.map(Part::new));
            self.fail(Part::new(row..row + 1), fault);
        }
    }

    /// Why its batch is lost, if it is.
    pub fn take_fatal(&mut self) -> Option<Fault> {
        self.faults.remove(&self.fatal?)
    }

    /// Fails every row. No task may be under way.
    pub fn give_up(&mut self, failure: Failure) {
        self.faults = [(0, Fault::new(failure, None).costing(self.picks.len() as u64))].into();
        self.fatal = Some(0);
        self.given_up = true;
        self.todo.clear();
        self.pieces.clear();
    }

    pub fn redo(&mut self, part: Part) {
        if self.fatal.is_none_or(|first| part.rows.start < first) {
            self.todo.push(part);
        }
    }

    /// Frees its place in the sample ring, to load those rows again later.
    pub fn unload(&mut self) {
        for (start, piece) in std::mem::take(&mut self.pieces) {
            self.redo(Part {
                heap: Some(piece.heap),
                ..Part::new(start..start + piece.skipped.len())
            });
        }
    }

    /// Each row's place in the sample ring; `None` if it failed.
    pub fn held(&self) -> Vec<Option<Held>> {
        let mut all = Vec::with_capacity(self.picks.len());
        for (&start, piece) in &self.pieces {
            all.resize(start, None);
            all.extend(
                (0..piece.skipped.len()).map(|row| Some(Held { piece: Rc::clone(piece), row })),
            );
        }
        all.resize(self.picks.len(), None);
        all
    }
}
