//! Items that are planned, held until their `step_elements` and `ends_epoch` are known.

use std::collections::VecDeque;

use crate::{Content, Dropped, Item, Rank};

#[derive(Debug)]
pub(super) struct Outbox<T> {
    rank: Rank,
    items: VecDeque<Item<T>>,
    /// How many of the first items have their `step_elements`. The others are in the open group.
    summed: usize,
    /// The elements of the open group of steps so far.
    elements: u64,
    /// The job's totals as of the newest item.
    reported: Dropped,
    /// Whether the newest item may yet prove to be the last.
    hold_newest: bool,
}

impl<T> Outbox<T> {
    /// With `knows_end`, the last item is known for what it is as soon as it is made.
    pub fn new(rank: Rank, knows_end: bool) -> Outbox<T> {
        Outbox {
            rank,
            items: VecDeque::new(),
            summed: 0,
            elements: 0,
            reported: Dropped::default(),
            hold_newest: !knows_end,
        }
    }

    fn news(&mut self, totals: Dropped) -> Dropped {
        totals.share_since(std::mem::replace(&mut self.reported, totals), self.rank)
    }

    /// `totals` is all that the job has dropped in this epoch so far.
    pub fn push(&mut self, content: Content<T>, step: u64, totals: Dropped) {
        let dropped = self.news(totals);
        self.items.push_back(Item { content, step, ends_epoch: false, dropped });
    }

    /// Puts an interjection after the items that are complete. It does not wait for the open group,
    /// which may never fill.
    pub fn interject(&mut self, step: u64) {
        let step = self.items.get(self.summed).map_or(step, |next| next.step);
        let (content, dropped) = (Content::Interjection, Dropped::default());
        self.items.insert(self.summed, Item { content, step, ends_epoch: false, dropped });
        self.summed += 1;
    }

    pub fn add_elements(&mut self, elements: u64) {
        self.elements = self.elements.saturating_add(elements);
    }

    /// Ends a group of `accumulate` steps.
    pub fn close_group(&mut self) {
        for item in self.items.range_mut(self.summed..) {
            if let Content::Chunk(chunk) = &mut item.content {
                chunk.step_elements = self.elements;
            }
        }
        (self.summed, self.elements) = (self.items.len(), 0);
    }

    /// Makes the newest item the epoch's last.
    pub fn end(&mut self, totals: Dropped) {
        if self.items.is_empty() {
            self.push(Content::Nothing, 0, totals);
        }
        self.close_group();
        self.hold_newest = false;
        let dropped = self.news(totals);
        if let Some(last) = self.items.back_mut() {
            last.ends_epoch = true;
            last.dropped += dropped;
        }
    }

    pub fn pop(&mut self) -> Option<Item<T>> {
        if self.summed == 0 || self.hold_newest && self.items.len() == 1 {
            return None;
        }
        self.summed -= 1;
        self.items.pop_front()
    }
}
