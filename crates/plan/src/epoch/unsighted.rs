//! An epoch of fixed batches that follows from the number of samples alone.

use std::collections::VecDeque;
use std::ops::Range;

use super::step::{chunk_rows, most_chunks};
use super::{BARREN, Windows};
use crate::{Candidate, Chunk, Content, Dropped, Fate, Item, Last, Mark, Rank, Rules};

/// Which positions each step takes.
#[derive(Clone, Copy, Debug)]
pub(super) struct Schedule {
    rank: Rank,
    pub from: Mark,
    size: u64,
    per_step: u64,
    /// The positions that are delivered, over all ranks.
    total: u64,
    /// The steps that this rank takes.
    pub steps: u64,
}

impl Schedule {
    pub fn new(rules: &Rules, len: u64, rank: Rank, from: Mark) -> Schedule {
        let (per_step, unread) = (rules.per_step(rank), len.saturating_sub(from.offset));
        let rest = match rules.steps_per_epoch {
            Some(steps) if len > 0 => steps.saturating_sub(from.step).saturating_mul(per_step),
            _ if rules.last == Last::Drop => unread - unread % per_step,
            _ => unread,
        };
        let total = from.offset.saturating_add(rest);
        let (whole, left_over) =
            ((total - from.offset) / per_step, (total - from.offset) % per_step);
        let takes_last = if rules.even { left_over > 0 } else { rank.portion(left_over) > 0 };
        let steps = from.step.saturating_add(whole + u64::from(takes_last));
        Schedule { rank, from, size: rank.portion(per_step), per_step, total, steps }
    }

    /// The positions that the steps before `step` take, over all ranks. Before the mark, that is
    /// known only for the start of its group of steps.
    fn before(&self, step: u64) -> u64 {
        let Some(since) = step.checked_sub(self.from.step) else {
            return self.from.offset.saturating_sub(self.from.elements);
        };
        self.from.offset.saturating_add(since.saturating_mul(self.per_step)).min(self.total)
    }

    fn dealt(&self, steps: Range<u64>) -> u64 {
        self.before(steps.end) - self.before(steps.start)
    }

    /// This rank's positions, if it takes `step`.
    pub fn positions(&self, step: u64) -> Option<Range<u64>> {
        (step < self.steps).then(|| {
            let (start, dealt) = (self.before(step), self.dealt(step..step + 1));
            let own = u64::from(self.rank.index()) * self.size;
            let share =
                if dealt == self.per_step { own..own + self.size } else { self.rank.share(dealt) };
            start + share.start..start + share.end
        })
    }

    pub fn items(&self, rules: &Rules) -> u64 {
        let chunks = |rows| most_chunks(rules, rows, self.rank) as u64;
        let rest = self.total - self.from.offset;
        let whole = self.from.step.saturating_add(rest / self.per_step);
        let last = (self.steps - whole) * chunks(rest % self.per_step);
        whole.saturating_mul(chunks(self.per_step)).saturating_add(last)
    }
}

#[derive(Debug)]
pub(super) struct Unsighted<T> {
    rules: Rules,
    schedule: Schedule,
    /// The next step to be fed.
    step: u64,
    /// This rank's share of what the epoch leaves out, which its last item reports.
    left_out: Dropped,
    items: VecDeque<Item<T>>,
}

impl<T> Unsighted<T> {
    pub fn new(rules: &Rules, len: u64, rank: Rank, from: Mark) -> Unsighted<T> {
        let schedule = Schedule::new(rules, len, rank, from);
        let share = rank.portion(len.saturating_sub(schedule.total));
        let left_out = match rules.steps_per_epoch {
            Some(_) => Dropped { unread: share, ..Dropped::default() },
            None => Dropped { remainder: share, ..Dropped::default() },
        };
        let mut items = VecDeque::new();
        if schedule.steps == from.step {
            let content = match rules.steps_per_epoch {
                Some(_) if len == 0 => Content::Refused { tag: None, why: BARREN.into() },
                _ => Content::Nothing,
            };
            items.push_back(Item { ends_epoch: true, ..Item::new(content, from.step, left_out) });
        }
        Unsighted { rules: rules.clone(), schedule, step: from.step, left_out, items }
    }

    pub fn windows(&self) -> Windows {
        Windows::own(self.schedule)
    }

    /// A sample that is not kept leaves its batch short, since no other rank knows of it.
    pub fn feed(&mut self, window: Vec<Candidate<T>>) {
        let (rules, schedule, step) = (&self.rules, &self.schedule, self.step);
        if step >= schedule.steps {
            return;
        }
        let planned = window.len();
        let mut dropped = Dropped::default();
        let mut samples = window.into_iter();
        let group = step - step % rules.accumulate;
        let step_elements = schedule.dealt(group..group.saturating_add(rules.accumulate));
        let offset = schedule.before(step + 1);
        let is_open = !(step + 1).is_multiple_of(rules.accumulate);
        let elements = if is_open { schedule.dealt(group..step + 1) } else { 0 };
        let mark = Mark { step: step + 1, offset, elements, dealt: offset, ..Mark::default() };
        let chunks = most_chunks(rules, schedule.dealt(step..step + 1), schedule.rank);
        for (at, rows) in chunk_rows(rules, planned, chunks).enumerate() {
            let mut kept = Vec::with_capacity(rows.min(samples.len()));
            for sample in samples.by_ref().take(rows) {
                match sample.fate {
                    Fate::Kept => kept.push(sample.tag),
                    Fate::Filtered => dropped.filtered += 1,
                    Fate::Failed => {}
                }
            }
            let last_chunk = at + 1 == chunks;
            let ends_epoch = last_chunk && step + 1 == schedule.steps;
            if ends_epoch {
                dropped += self.left_out;
            }
            let content = Content::Chunk(Chunk {
                count: kept.len(),
                samples: kept,
                segments: Vec::new(),
                rows,
                length: None,
                last_chunk,
                step_elements,
            });
            let item = Item::new(content, step, std::mem::take(&mut dropped));
            self.items.push_back(Item { ends_epoch, after: last_chunk.then_some(mark), ..item });
        }
        self.step += 1;
    }

    pub fn pop(&mut self) -> Option<Item<T>> {
        // A step in which this rank has no sample has no window to wait for.
        if self.items.is_empty() && self.schedule.positions(self.step)?.is_empty() {
            self.feed(Vec::new());
        }
        self.items.pop_front()
    }
}
