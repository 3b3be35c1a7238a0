//! Shuffling by blocks: first the blocks, then the samples within each run of a few of them. So a
//! source has only a few blocks in use at a time.

use std::ops::Range;
use std::sync::{Arc, Mutex, PoisonError};

use super::named_key;
use crate::views::Words;
use crate::{Permutation, Rank};

/// The most blocks in a source. Each pass takes time and memory in proportion to their number.
pub const MAX_BLOCKS: u64 = 1 << 22;

/// The blocks of one selection.
#[derive(Debug)]
pub struct Blocks {
    /// Places in the selection. None is empty, and no two overlap.
    ranges: Vec<Range<u64>>,
    /// Blocks in a run; at least 1.
    run: u64,
    len: u64,
    /// Only saves working the same pass out again.
    latest: Mutex<Option<Arc<Pass>>>,
}

/// The blocks in the order of one pass.
#[derive(Debug)]
struct Pass {
    key: u64,
    /// The first place of each block.
    firsts: Vec<u64>,
    /// The position at which each block would start if its samples stayed together, then the total.
    starts: Vec<u64>,
}

impl Blocks {
    /// The blocks that end at `ends`, which must not go down.
    pub fn new(ends: impl IntoIterator<Item = u64>, run: u64) -> Blocks {
        let mut start = 0;
        Blocks::of(ends.into_iter().map(|end| std::mem::replace(&mut start, end)..end), run)
    }

    fn of(ranges: impl Iterator<Item = Range<u64>>, run: u64) -> Blocks {
        let ranges: Vec<_> = ranges.filter(|range| !range.is_empty()).collect();
        let len = ranges.iter().map(|range| range.end - range.start).sum();
        Blocks { ranges, run: run.clamp(1, MAX_BLOCKS), len, latest: Mutex::default() }
    }

    pub fn len(&self) -> u64 {
        self.len
    }

    /// A rank's part. The blocks are dealt, and the hands are then laid end to end and cut into
    /// equal parts: a rank reads few blocks, and no sample is drawn more often than another.
    pub fn dealt(&self, rank: Rank) -> Blocks {
        let (index, world) = (u64::from(rank.index()), u64::from(rank.world_size()));
        let cut = |rank: u64| rank * (self.len / world) + rank.min(self.len % world);
        let (from, to) = (cut(index), cut(index + 1));
        let hands = 0..self.ranges.len().min(world as usize);
        let dealt = hands.flat_map(|hand| self.ranges[hand..].iter().step_by(world as usize));
        let mut end = 0;
        let own = dealt.map(|range| {
            let start = end;
            end += range.end - range.start;
            let place = |position: u64| range.start + (position.clamp(start, end) - start);
            place(from)..place(to)
        });
        Blocks::of(own, self.run)
    }

    fn pass(&self, key: u64) -> Arc<Pass> {
        let mut latest = self.latest.lock().unwrap_or_else(PoisonError::into_inner);
        latest.take_if(|pass| pass.key != key);
        Arc::clone(latest.get_or_insert_with(|| {
            let count = self.ranges.len() as u64;
            let (mut firsts, mut starts) = (Permutation::new(count, key).at(0..count), vec![0]);
            for block in &mut firsts {
                let range = &self.ranges[*block as usize];
                starts.push(starts[starts.len() - 1] + (range.end - range.start));
                *block = range.start;
            }
            Arc::new(Pass { key, firsts, starts })
        }))
    }

    /// Replaces `positions`, which ascend and are less than the length, by the places that stand
    /// there in the pass with this `key`.
    pub fn arrange(&self, key: u64, mut positions: &mut [u64]) {
        let (pass, run) = (self.pass(key), self.run as usize);
        let holder = |starts: &[u64], at: u64| starts.partition_point(|&start| start <= at) - 1;
        while let Some(&first) = positions.first() {
            let block = holder(&pass.starts, first) / run * run;
            let starts = &pass.starts[block..pass.starts.len().min(block + run + 1)];
            let (start, end) = (starts[0], starts[starts.len() - 1]);
            let (inside, rest) = positions.split_at_mut(positions.partition_point(|&at| at < end));
            inside.iter_mut().for_each(|position| *position -= start);
            Permutation::new(end - start, named_key("run", &[key, block as u64])).apply(inside);
            for position in inside {
                let within = holder(starts, start + *position);
                *position = pass.firsts[block + within] + (start + *position - starts[within]);
            }
            positions = rest;
        }
    }

    /// For blocks that were not dealt.
    pub fn write(blocks: Option<&Blocks>, out: &mut Vec<u8>) {
        let Some(Blocks { ranges, run, .. }) = blocks else { return Words::write(out, &[0, 0]) };
        Words::write(out, &[*run, ranges.len() as u64]);
        ranges.iter().for_each(|range| Words::write(out, &[range.end]));
    }

    /// The outer `None` if the words are not the blocks of `len` places.
    pub fn read(words: &mut Words, len: u64) -> Option<Option<Blocks>> {
        let [run, count] = words.take_array().filter(|[_, count]| *count <= MAX_BLOCKS)?;
        let table = words.take(count)?;
        let ends = || table.all().iter().map(|&end| u64::from_le_bytes(end));
        match run {
            0 => Some(None),
            _ => (ends().is_sorted() && ends().next_back().unwrap_or(0) == len)
                .then(|| Some(Blocks::new(ends(), run))),
        }
    }
}
