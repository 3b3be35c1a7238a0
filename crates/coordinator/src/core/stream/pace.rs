//! A stream with `share = true`, which is a feed: it has no trainer of its own, and whoever reads it
//! sets its pace.

use ringfeed_protocol::header::Header;
use ringfeed_protocol::message::{Lease, Progress, Ready, SegmentId};

use super::{Context, Path, Stream};

/// What a feed's readers want of it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Pace {
    /// How many batches may be under way.
    pub room: usize,
    /// Whether a reader has run out.
    pub is_awaited: bool,
    /// Whether another reader is yet to release some of its slots.
    pub is_lent: bool,
    /// Trainers that read it no longer, and still have slots of it.
    pub lodgers: usize,
    /// Whether it is to catch up with another feed.
    pub is_trailing: bool,
}

#[derive(Default)]
pub struct Paced {
    pub pace: Pace,
    /// Whether it has had room since it was last moved. Until then it loads no window.
    pub is_awake: bool,
    /// Published, and not handed to the readers yet.
    pub outbox: Vec<(Ready, Option<Header>)>,
}

/// A trailing feed gets this many times its fair part of the workers.
const FAVOUR: u64 = 4;

impl Stream {
    /// Returns whether that is news.
    pub fn set_pace(&mut self, pace: Pace) -> bool {
        let Some(paced) = &mut self.paced else { return false };
        let is_news = paced.pace != pace || (pace.room > 0 && !paced.is_awake);
        (paced.pace, paced.is_awake) = (pace, paced.is_awake || pace.room > 0);
        (self.rings.is_lent, self.rings.lodgers) = (pace.is_lent, pace.lodgers);
        self.seen = if pace.is_awaited { self.published } else { u64::MAX };
        is_news
    }

    pub(super) fn is_asleep(&self) -> bool {
        self.paced.as_ref().is_some_and(|paced| !paced.is_awake)
    }

    /// What `nanos` of the workers' time count for in their fair sharing.
    pub(super) fn charge(&self, nanos: u64) -> u64 {
        let is_trailing = self.paced.as_ref().is_some_and(|paced| paced.pace.is_trailing);
        if is_trailing { nanos / FAVOUR } else { nanos }
    }

    pub fn take_published(&mut self) -> Vec<(Ready, Option<Header>)> {
        self.paced.as_mut().map(|paced| std::mem::take(&mut paced.outbox)).unwrap_or_default()
    }

    /// The slots of a full ring, and how many one trainer's part of the budget holds.
    pub fn ring_size(&self, cx: &Context<'_>) -> (usize, usize) {
        let slot_len = self.slot_size.usual().max(1);
        let per_batch = slot_len * if self.path == Path::Planned { 1 } else { 2 };
        let fit = (self.rings.share(slot_len, cx) / per_batch).max(1);
        (self.depth(cx).min(fit), fit)
    }

    /// How much it has begun on, which is lost if it is moved.
    pub fn under_way(&self) -> usize {
        self.loads.len() + self.finishing.len()
    }

    /// Whether it waits for the memory that its readers have.
    pub fn is_stuck(&self) -> bool {
        self.rings.is_stuck
    }

    pub fn move_to(&mut self, (epoch, from): (u64, Progress)) {
        self.abandon(epoch, from);
    }

    /// Frees a slot that no trainer holds any more.
    pub fn take_back(&mut self, lease: Lease, cx: &mut Context<'_>) {
        let released = self.release(lease, cx);
        debug_assert!(released.is_ok(), "each item is taken back once");
    }

    /// Puts no further batch into `segment`, since a trainer that has left may still be reading it.
    pub fn retire(&mut self, segment: SegmentId) {
        self.rings.retire(segment);
    }
}
