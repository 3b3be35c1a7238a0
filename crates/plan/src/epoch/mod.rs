//! One rank's view of one epoch: a state machine that is fed windows of samples and gives items.
//!
//! An epoch is one list of batches, and each step hands the next `world_size` of them to the ranks
//! in order. What is too little for a whole step is spread evenly or dropped, never repeated.

mod outbox;
mod replay;
mod sighted;
mod step;
mod unsighted;
mod windows;

use self::sighted::Sighted;
use self::unsighted::{Schedule, Unsighted};
pub use self::windows::Windows;
use crate::{Batching, Candidate, Item, Mark, Rank, Rules};

/// Why an epoch of `steps_per_epoch` steps ends early.
const BARREN: &str = "a whole pass over the source gives no batch, so steps_per_epoch cannot be \
                      reached; see that it has samples and that not all are filtered or dropped";

#[derive(Debug)]
pub struct Epoch<T: Clone>(View<T>);

#[derive(Debug)]
enum View<T> {
    Sighted(Box<Sighted<T>>),
    Unsighted(Box<Unsighted<T>>),
}

impl<T: Clone> Epoch<T> {
    /// The plan for an order of `len` samples.
    ///
    /// `sighted` says that batches or `step_elements` depend on shapes or filters, so every rank is
    /// fed every window; rules that need shapes imply it. Otherwise the plan asks for this rank's
    /// positions alone, at a cost that depends on neither the world size nor the position.
    pub fn new(rules: &Rules, len: u64, epoch: u64, rank: Rank, sighted: bool) -> Epoch<T> {
        Epoch::resume(rules, len, epoch, rank, sighted, Mark::default())
    }

    /// The same from `mark` on, which must be [in range](Mark::is_in_range). It is fed at most
    /// eight windows that come before the mark, and none if batches have a fixed size.
    pub fn resume(
        rules: &Rules,
        len: u64,
        epoch: u64,
        rank: Rank,
        sighted: bool,
        mark: Mark,
    ) -> Epoch<T> {
        let is_fixed = matches!(rules.batching, Batching::Fixed { .. });
        Epoch(if sighted || !is_fixed || !rules.pad_to.is_empty() {
            View::Sighted(Box::new(Sighted::new(rules, len, epoch, rank, mark)))
        } else {
            View::Unsighted(Box::new(Unsighted::new(rules, len, rank, mark)))
        })
    }

    /// The positions to feed, from the first window on. No window is empty, and none
    /// depends on what is fed, so they can be loaded ahead.
    pub fn windows(&self) -> Windows {
        match &self.0 {
            View::Sighted(epoch) => epoch.windows(),
            View::Unsighted(epoch) => epoch.windows(),
        }
    }

    /// Takes the next window, whole. Call it only when [`pop`](Epoch::pop) gave `None`.
    pub fn feed(&mut self, window: Vec<Candidate<T>>) {
        match &mut self.0 {
            View::Sighted(epoch) => epoch.feed(window),
            View::Unsighted(epoch) => epoch.feed(window),
        }
    }

    /// Keeps a place among a sighted epoch's items, ahead of those of the next window. The newest
    /// item is held back until another follows, so the caller's own news would overtake it.
    ///
    /// Returns false, and keeps none, if the window is one from before the mark and what there is to
    /// say `is_repeatable`, so that it was said then.
    pub fn interject(&mut self, is_repeatable: bool) -> bool {
        if let View::Sighted(epoch) = &mut self.0 { epoch.interject(is_repeatable) } else { false }
    }

    /// Goes part of the way to the mark, or returns false if the windows so far lead no further.
    /// [`pop`](Epoch::pop) goes all the way at once, which takes long among huge split samples.
    pub fn catch_up(&mut self) -> bool {
        if let View::Sighted(epoch) = &mut self.0 { epoch.catch_up() } else { false }
    }

    /// The next item, or `None` until more is fed. Exactly one item has `ends_epoch`, and nothing
    /// follows it.
    pub fn pop(&mut self) -> Option<Item<T>> {
        match &mut self.0 {
            View::Sighted(epoch) => epoch.pop(),
            View::Unsighted(epoch) => epoch.pop(),
        }
    }
}

/// The chunks that `rank` gets in an epoch that is not sighted, with those before `mark`.
pub fn unsighted_items(rules: &Rules, len: u64, rank: Rank, mark: Mark) -> u64 {
    Schedule::new(rules, len, rank, mark).items(rules)
}

/// The same for its steps.
pub fn unsighted_steps(rules: &Rules, len: u64, rank: Rank, mark: Mark) -> u64 {
    Schedule::new(rules, len, rank, mark).steps
}
