//! Items that are planned, held until their `step_elements` and `ends_epoch` are known.

use std::collections::VecDeque;

use crate::form::Ledger;
use crate::stand_in::PARTS;
use crate::{Content, Dropped, Item, Mark, Rank, Rules};

#[derive(Debug)]
pub(super) struct Outbox<T> {
    rank: Rank,
    items: VecDeque<Item<T>>,
    /// How many of the first items have their `step_elements`. The others are in the open group.
    summed: usize,
    /// The elements of the open group of steps so far.
    pub elements: u64,
    /// Whether those are millionths, which `step_elements` rounds up to whole units.
    stand_in: bool,
    /// The job's totals as of the newest item.
    pub reported: Ledger,
    /// This rank's share of their drops, as far as no item has it yet.
    share: Dropped,
    /// Whether the newest item may yet prove to be the last.
    hold_newest: bool,
}

impl<T> Outbox<T> {
    pub fn new(rules: &Rules, rank: Rank, elements: u64) -> Outbox<T> {
        Outbox {
            rank,
            items: VecDeque::new(),
            summed: 0,
            elements,
            stand_in: rules.stand_in,
            reported: Ledger::default(),
            share: Dropped::default(),
            // With a count of steps, the last item is known for what it is as soon as it is made.
            hold_newest: rules.steps_per_epoch.is_none(),
        }
    }

    /// Takes this rank's share of the latest drops. Every rank must do so at the same points and with
    /// the same `turn`, which says who gets the remainder.
    pub fn share_out(&mut self, totals: Dropped, turn: u64) {
        let before = std::mem::replace(&mut self.reported.dropped, totals);
        self.share += totals.share_since(before, self.rank.turned(turn));
    }

    /// Adds to the newest item what has been left out since it was last told.
    fn report(&mut self, totals: Ledger) {
        let before = std::mem::replace(&mut self.reported.failed, totals.failed);
        if let Some(item) = self.items.back_mut() {
            item.dropped += std::mem::take(&mut self.share);
            let start = if item.failed.is_empty() { before } else { item.failed.start };
            item.failed = start..totals.failed;
        }
    }

    /// `totals` is all that the job has left out so far.
    pub fn push(&mut self, content: Content<T>, step: u64, totals: Ledger) {
        self.items.push_back(Item::new(content, step, Dropped::default()));
        self.report(totals);
    }

    /// Says where the epoch goes on after the newest item.
    pub fn mark(&mut self, after: Mark) {
        self.items.back_mut().into_iter().for_each(|item| item.after = Some(after));
    }

    /// Puts an interjection after the items that are complete. It does not wait for the open group,
    /// which may never fill.
    pub fn interject(&mut self, step: u64) {
        let step = self.items.get(self.summed).map_or(step, |next| next.step);
        self.items.insert(self.summed, Item::new(Content::Interjection, step, Dropped::default()));
        self.summed += 1;
    }

    pub fn add_elements(&mut self, elements: u64) {
        self.elements = self.elements.saturating_add(elements);
    }

    /// Ends a group of `accumulate` steps.
    pub fn close_group(&mut self) {
        let elements = if self.stand_in { self.elements.div_ceil(PARTS) } else { self.elements };
        for item in self.items.range_mut(self.summed..) {
            if let Content::Chunk(chunk) = &mut item.content {
                chunk.step_elements = elements;
            }
        }
        (self.summed, self.elements) = (self.items.len(), 0);
    }

    /// Makes the newest item the epoch's last.
    pub fn end(&mut self, step: u64, totals: Ledger) {
        self.share_out(totals.dropped, 0);
        if self.items.is_empty() {
            self.push(Content::Nothing, step, totals);
        }
        self.close_group();
        self.hold_newest = false;
        self.report(totals);
        self.items.back_mut().into_iter().for_each(|last| last.ends_epoch = true);
    }

    pub fn pop(&mut self) -> Option<Item<T>> {
        if self.summed == 0 || self.hold_newest && self.items.len() == 1 {
            return None;
        }
        self.summed -= 1;
        self.items.pop_front()
    }
}
