//! One cache's memory, and its account with the budget.
//!
//! It is a sparse file: a table, and records that workers append. A task may read the records above
//! a floor and append up to a limit. To give memory back, later tasks get a narrower span, and what
//! lies outside is freed once the earlier tasks are done.

use std::ops::Range;
use std::rc::Rc;

use ringfeed_protocol::message::{CacheSpan, SegmentId};

use super::CacheChore;
use crate::core::Command;
use crate::core::budget::{Budget, PAGE};

/// Every task that uses a span has a copy of the span's own.
pub type Pass = Rc<()>;

pub struct Stock {
    pub segment: SegmentId,
    table: usize,
    /// Like `end` and `room`, in bytes from the first record. Both ends are on pages.
    span: Range<usize>,
    /// Of the records, as far as workers have told. One that is killed may leave a few untold.
    end: usize,
    /// The file has no more, however much is evicted.
    room: usize,
    pass: Pass,
    /// The span before, while tasks may use it.
    earlier: Option<(Range<usize>, Pass)>,
}

impl Stock {
    /// `table` bytes of the budget must be free.
    pub fn new(table: usize, budget: &mut Budget, commands: &mut Vec<Command>) -> Stock {
        let (segment, room) =
            (budget.spend(table), (budget.total().min(1 << 42) / PAGE) * PAGE * 2);
        budget.cached += table;
        commands.push(Command::Cache(segment, CacheChore::Make(table + room)));
        Stock { segment, table, span: 0..0, end: 0, room, pass: Rc::new(()), earlier: None }
    }

    /// What the budget has given it.
    pub fn bytes(&self) -> usize {
        self.table + self.earlier.as_ref().map_or(&self.span, |(span, _)| span).len()
    }

    pub fn is_shrinking(&self) -> bool {
        self.earlier.is_some()
    }

    pub fn is_unused(&self) -> bool {
        Rc::strong_count(&self.pass) == 1 && self.earlier.is_none()
    }

    pub fn is_empty(&self) -> bool {
        self.span.is_empty()
    }

    pub fn lend(&self) -> (CacheSpan, Pass) {
        (CacheSpan { segment: self.segment, records: self.span.clone() }, Rc::clone(&self.pass))
    }

    pub fn told(&mut self, end: usize) {
        let most = self.earlier.as_ref().map_or(self.span.end, |(span, _)| span.end);
        self.end = self.end.max(end.min(most));
    }

    fn filled(&self) -> usize {
        self.end.next_multiple_of(PAGE).max(self.span.start)
    }

    /// How much it lacks for `headroom` bytes of further records, within a size of `most`.
    pub fn lacks(&self, headroom: usize, most: usize) -> usize {
        let full = self.span.start.saturating_add(most.saturating_sub(self.table)).min(self.room);
        let wanted = self.filled().saturating_add(headroom).min(full) / PAGE * PAGE;
        if self.is_shrinking() { 0 } else { wanted.saturating_sub(self.span.end) }
    }

    pub fn grow(&mut self, bytes: usize, budget: &mut Budget) {
        self.span.end += bytes;
        budget.cache(bytes);
    }

    /// Gives up all the room that has no records, and the oldest records if that is under `bytes`.
    pub fn shrink(&mut self, bytes: usize) {
        let end = self.filled().min(self.span.end);
        let more = bytes.saturating_sub(self.span.end - end).next_multiple_of(PAGE);
        let narrower = self.span.start.saturating_add(more).min(end)..end;
        if self.earlier.is_none() && narrower != self.span {
            let span = std::mem::replace(&mut self.span, narrower);
            self.earlier = Some((span, std::mem::take(&mut self.pass)));
        }
    }

    /// Frees what was given up, if no task can use it any more.
    pub fn settle(&mut self, budget: &mut Budget, commands: &mut Vec<Command>) {
        let Some((span, _)) = self.earlier.take_if(|(_, pass)| Rc::strong_count(pass) == 1) else {
            return;
        };
        self.span.end = self.span.end.max(self.filled());
        budget.uncache(span.len() - self.span.len());
        if span.start < self.span.start {
            let evicted = self.table + span.start..self.table + self.span.start;
            commands.push(Command::Cache(self.segment, CacheChore::Evict(evicted)));
        }
    }

    /// No task may be using it.
    pub fn free(self, budget: &mut Budget, commands: &mut Vec<Command>) {
        budget.uncache(self.bytes());
        commands.push(Command::Cache(self.segment, CacheChore::Free));
    }
}
