//! Telling workers which samples come soon, so that they fetch and decode ahead. It cannot change a
//! byte: a hint that is wrong or lost only costs time.

use std::collections::VecDeque;

use ringfeed_plan::{Order, Pick};
use ringfeed_protocol::message::Description;

/// Hints for each block, on average. Of a shuffled run of blocks, one in 3,000 gets none.
const PER_BLOCK: u64 = 8;

/// The least that is looked ahead, in blocks and in samples.
const MIN_BLOCKS: u64 = 2;
const MIN_SAMPLES: u64 = 1024;

/// What is assumed of a source that chooses `shuffle_blocks` itself.
const USUAL_RUN: u64 = 8;

/// The most hints that wait for a task, and the most that are made at a time for blocks.
const MAX_WAITING: usize = 1 << 14;
const MAX_PROBES: u64 = 1 << 10;

pub struct Scout {
    /// Whether the source wants to hear of every sample.
    each: bool,
    /// How far ahead of the plan it wants to hear of blocks, and at what spacing; 0 for not at all.
    horizon: u64,
    stride: u64,
    /// The next position to look at. Those past the order's end stand for the next epoch's.
    next: Option<(u64, u64)>,
    waiting: VecDeque<u64>,
}

impl Scout {
    /// `run` is the key `shuffle_blocks`.
    pub fn new(description: &Description, run: Option<u64>) -> Scout {
        let (each, rows) = description.lookahead;
        let blocks = run.unwrap_or(USUAL_RUN).max(MIN_BLOCKS);
        let horizon = blocks.saturating_mul(rows).max(MIN_SAMPLES).min(description.len);
        Scout {
            each,
            horizon: if rows == 0 { 0 } else { horizon.min(1 << 60) },
            stride: (rows / PER_BLOCK).clamp(1, 1 << 60),
            next: None,
            waiting: VecDeque::new(),
        }
    }

    pub fn reset(&mut self) {
        self.next = None;
        self.waiting.clear();
    }

    /// These samples are about to be given to workers.
    pub fn loading(&mut self, picks: &[Pick]) {
        if self.each {
            self.add(picks);
        }
    }

    /// The plan has read `epoch` up to `position`.
    pub fn reached(&mut self, order: &Order, epoch: u64, position: u64) {
        let len = order.len();
        if self.horizon == 0 || len == 0 {
            return;
        }
        let looked = match self.next {
            Some((own, next)) if own == epoch => next,
            Some((own, next)) if own.wrapping_add(1) == epoch => next.saturating_sub(len),
            _ => 0,
        };
        let mut next = looked.max(position);
        for _ in 0..MAX_PROBES {
            if next >= position.saturating_add(self.horizon) {
                break;
            }
            // A plan that reads past the end has `steps_per_epoch`, and stays in its epoch.
            let is_next = next >= len && position <= len;
            let (epoch, at) =
                if is_next { (epoch.wrapping_add(1), next - len) } else { (epoch, next) };
            self.add(&order.at(epoch, at..at.saturating_add(1)));
            next = next.saturating_add(self.stride);
        }
        self.next = Some((epoch, next));
    }

    fn add(&mut self, picks: &[Pick]) {
        let room = MAX_WAITING - self.waiting.len();
        self.waiting.extend(picks.iter().take(room).map(|pick| pick.sample));
    }

    /// One task's share of the hints.
    pub fn take(&mut self, workers: usize) -> Vec<u64> {
        self.waiting.drain(..self.waiting.len().div_ceil(workers)).collect()
    }
}

#[test]
fn nearly_every_block_is_named_before_it_is_read() {
    let order = Order::of(64_000).in_blocks(&[1000; 64], 8).unwrap().shuffled(Some(3));
    let (fields, classes, warnings) = Default::default();
    let lookahead = (false, 1000);
    let description =
        Description { len: 64_000, fields, filters: false, classes, warnings, lookahead };
    let mut scout = Scout::new(&description, None);
    let (mut named, mut surprises, mut hints) = (VecDeque::new(), 0, 0);
    for (epoch, start) in (0..2).flat_map(|epoch| (0..640).map(move |step| (epoch, 100 * step))) {
        scout.reached(&order, epoch, start + 100);
        let taken = scout.take(1);
        hints += taken.len();
        named.extend(taken.iter().map(|sample| sample / 1000));
        named.drain(..named.len().saturating_sub(3 * 64));
        let picks = order.at(epoch, start..start + 100);
        surprises += usize::from(picks.iter().any(|pick| !named.contains(&(pick.sample / 1000))));
    }
    assert_eq!(surprises, 0);
    assert!(hints <= (2 * 64 + 9) * 8, "{hints}");
}
