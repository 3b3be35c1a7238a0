//! The items of one stream that trainers still hold.

use std::collections::BTreeMap;

use ringfeed_protocol::message::{Delivery, Progress, Ready, StreamId};

/// An epoch, and a place in it. It decides all the items that follow.
pub type Position = (u64, Progress);

#[derive(Default)]
pub struct Feed {
    /// Of the next item that it will publish.
    pub head: Position,
    /// Whether an error has come between two batches in the head's epoch. That may have changed the
    /// batches after it, so only those who were told of it may read them.
    is_tainted: bool,
    items: BTreeMap<u64, Item>,
    published: u64,
    /// The items from this one up to the head are all there, and none is an error.
    first_whole: u64,
    /// How many items each trainer has.
    pub holders: BTreeMap<StreamId, usize>,
}

struct Item {
    /// Where it starts, if a reader may join there.
    from: Option<Position>,
    ready: Ready,
    holders: usize,
}

impl Feed {
    pub fn move_to(&mut self, head: Position) {
        (self.head, self.is_tainted, self.first_whole) = (head, false, self.published);
    }

    /// Returns the item's number. It must be lent to somebody at once.
    pub fn push(&mut self, ready: Ready) -> u64 {
        let (from, next) = ((!self.is_tainted).then_some(self.head), ready.next());
        self.is_tainted = !ready.ends_epoch && (self.is_tainted || next == self.head);
        // Its cause may have passed. Jobs that try again would otherwise keep it alive for each other.
        if matches!(ready.delivery, Delivery::Failed { .. }) {
            self.first_whole = self.published + 1;
        }
        self.items.insert(self.published, Item { from, ready, holders: 0 });
        (self.head, self.published) = (next, self.published + 1);
        self.published - 1
    }

    /// The numbers of the items between `at` and the head, if a reader can go on from there.
    pub fn since(&self, at: Position) -> Option<std::ops::Range<u64>> {
        if at == self.head && !self.is_tainted {
            return Some(self.published..self.published);
        }
        let whole = self.items.range(self.first_whole..);
        let mut earlier = whole.take_while(|(_, item)| item.from.is_none_or(|f| !is_before(at, f)));
        earlier.find(|(_, item)| item.from == Some(at)).map(|(&number, _)| number..self.published)
    }

    pub fn lend(&mut self, number: u64, to: StreamId) -> Option<&Ready> {
        let item = self.items.get_mut(&number)?;
        item.holders += 1;
        *self.holders.entry(to).or_default() += 1;
        Some(&item.ready)
    }

    pub fn item(&self, number: u64) -> Option<&Ready> {
        self.items.get(&number).map(|item| &item.ready)
    }

    /// Returns the item if nobody holds it any more.
    pub fn release(&mut self, number: u64, by: StreamId) -> Option<Ready> {
        let (item, count) = (self.items.get_mut(&number)?, self.holders.get_mut(&by)?);
        (item.holders, *count) = (item.holders - 1, *count - 1);
        if *count == 0 {
            self.holders.remove(&by);
        }
        if item.holders > 0 {
            return None;
        }
        self.first_whole = self.first_whole.max(number + 1);
        self.items.remove(&number).map(|item| item.ready)
    }
}

pub fn is_before(one: Position, other: Position) -> bool {
    (one.0, one.1.mark.step) < (other.0, other.1.mark.step)
}
