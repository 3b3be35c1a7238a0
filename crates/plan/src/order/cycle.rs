//! One source, read pass after pass.

use std::ops::Range;

use super::interleave::Turns;
use super::{Order, Pick, named_key};
use crate::{Permutation, Purpose, key};

/// Positions worked out at a time, few enough to stay in the first-level cache.
const BLOCK: u64 = 1024;

/// A member of an order, in one epoch. It is not empty.
pub struct Cycle<'a> {
    pub order: &'a Order,
    pub member: usize,
    pub epoch: u64,
}

impl Cycle<'_> {
    fn len(&self) -> u64 {
        self.order.members[self.member].len()
    }

    fn key(&self, name: &str, parts: [u64; 3]) -> u64 {
        let shard = self.order.shard.map_or(0, |rank| u64::from(rank) + 1);
        named_key(name, &[parts[0], parts[1], parts[2], self.member as u64, shard])
    }

    /// Cuts `draws` into blocks within passes. `arrange` takes a pass's number and some positions in it, and
    /// replaces those by places in the selection.
    fn draw(&self, draws: Range<u64>, arrange: impl Fn(u64, &mut [u64])) -> Vec<Pick> {
        let (member, len) = (&self.order.members[self.member], self.len());
        let mut picks = Vec::with_capacity(draws.size_hint().0);
        let (mut places, mut next) = (Vec::new(), draws.start);
        while next < draws.end {
            let (pass, from) = (next / len, next % len);
            let count = (len - from).min(draws.end - next).min(BLOCK);
            places.clear();
            places.extend(from..from + count);
            arrange(pass, &mut places);
            member.selection.pick(&mut places, member.first, pass, &mut picks);
            next += count;
        }
        picks
    }

    /// The samples at `positions` of a source that is not part of a mix, or is shuffled by blocks.
    pub fn passes(&self, positions: Range<u64>) -> Vec<Pick> {
        if let Some(blocks) = &self.order.members[self.member].blocks {
            let key = |pass| self.key("blocks", [self.order.seed.unwrap_or(0), self.epoch, pass]);
            return self.draw(positions, |pass, places| blocks.arrange(key(pass), places));
        }
        self.draw(positions, |pass, places| {
            let Some(seed) = self.order.seed else { return };
            let key = match (pass, self.order.shard) {
                (0, None) => key(Purpose::Shuffle, &[seed, self.epoch]),
                _ => self.key("pass", [seed, self.epoch, pass]),
            };
            Permutation::new(self.len(), key).apply(places);
        })
    }

    /// The samples for a source's turns in a mix.
    ///
    /// The source is a ring, in an order that is the same in all epochs, and each epoch starts
    /// where the one before ended. A pass is shuffled in two parts: what the epoch is due to read
    /// of it, and the rest. So a source with a small weight is read whole before any of it comes
    /// again, and no epoch repeats a sample while it has others left.
    ///
    /// That shuffle would tear blocks apart, so a source with blocks starts each epoch afresh.
    pub fn turns(&self, turns: Turns) -> Vec<Pick> {
        if self.order.members[self.member].blocks.is_some() {
            return self.passes(turns.wanted);
        }
        let len = self.len();
        let start = (turns.before % u128::from(len)) as u64;
        self.draw(turns.wanted, |pass, places| {
            if let Some(seed) = self.order.seed {
                let due = if pass == turns.due / len { turns.due % len } else { 0 };
                let key = |name| self.key(name, [seed, self.epoch, pass]);
                let (early, late) = places.split_at_mut(places.partition_point(|&at| at < due));
                Permutation::new(due, key("due")).apply(early);
                late.iter_mut().for_each(|place| *place -= due);
                Permutation::new(len - due, key("rest")).apply(late);
                late.iter_mut().for_each(|place| *place += due);
            }
            for place in places.iter_mut() {
                *place = place.checked_sub(len - start).unwrap_or_else(|| *place + start);
            }
            if let Some(seed) = self.order.seed {
                Permutation::new(len, self.key("ring", [seed, 0, 0])).apply(places);
            }
        })
    }
}
