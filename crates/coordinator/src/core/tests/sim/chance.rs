//! Where a schedule's choices come from.

use std::ops::RangeInclusive;

use ringfeed_plan::{Purpose, key};

pub struct Chance {
    seed: u64,
    draws: u64,
}

impl Chance {
    pub fn new(seed: u64) -> Chance {
        Chance { seed, draws: 0 }
    }

    pub fn word(&mut self) -> u64 {
        self.draws += 1;
        key(Purpose::Op, &[self.seed, self.draws])
    }

    pub fn within(&mut self, range: RangeInclusive<usize>) -> usize {
        range.start() + self.word() as usize % (range.end() - range.start() + 1)
    }

    pub fn one_in(&mut self, count: usize) -> bool {
        self.within(1..=count) == 1
    }

    pub fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.within(0..=choices.len() - 1)]
    }

    pub fn among<T>(&mut self, choices: impl Iterator<Item = T>) -> Option<T> {
        let mut all: Vec<T> = choices.collect();
        Some(all.swap_remove(self.within(0..=all.len().checked_sub(1)?)))
    }
}
