//! One step: the units of all ranks, and the chunks that one rank gets of them.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::iter;

use crate::form::Member;
use crate::rules::padded;
use crate::{Batching, Chunk, Last, Rank, Rules, Segment};

/// The most chunks that any rank has when `rows` are spread evenly.
pub(super) fn most_chunks(rules: &Rules, rows: u64, rank: Rank) -> usize {
    rules.chunks.as_ref().map_or(1, |chunks| {
        let world_size = u64::from(rank.world_size());
        let count = |rows: u64| chunks.count(rows as usize);
        count(rows / world_size).max(count(rows.div_ceil(world_size)))
    })
}

/// The rows of each chunk for `count` real rows, with empty chunks after them up to `chunks`.
pub(super) fn chunk_rows(
    rules: &Rules,
    count: usize,
    chunks: usize,
) -> impl Iterator<Item = usize> + use<> {
    let (cut, rest) = match (&rules.chunks, rules.batching.size()) {
        (Some(chunks), _) => (chunks.cut(count), chunks.smallest()),
        (None, Some(size)) if rules.last == Last::Pad => (Vec::new(), size as usize),
        (None, _) => (Vec::new(), count.max(1)),
    };
    cut.into_iter().chain(iter::repeat(rest)).take(chunks)
}

/// The units gathered for the next step.
#[derive(Debug)]
pub(super) struct Step<T> {
    pub members: Vec<Member<T>>,
    /// Where each unit starts in `members`, and where the last one ends.
    bounds: Vec<usize>,
}

impl<T> Step<T> {
    pub fn new() -> Step<T> {
        Step { members: Vec::new(), bounds: vec![0] }
    }

    pub fn units(&self) -> u64 {
        self.bounds.len() as u64 - 1
    }

    /// Makes a unit of the members that were added since the last one.
    pub fn close_unit(&mut self) {
        self.bounds.push(self.members.len());
    }

    /// A split sample counts with its first piece.
    pub fn samples(&self) -> u64 {
        self.members.iter().filter(|member| member.from == 0).count() as u64
    }

    pub fn elements(&self) -> u64 {
        self.members.iter().fold(0, |sum, member| sum.saturating_add(member.elements))
    }

    /// Halves the first of the largest units, again and again, until there are `wanted` or all are
    /// single samples. The larger half comes first.
    pub fn halve(&mut self, wanted: u64) {
        let mut units: BinaryHeap<_> =
            self.bounds.windows(2).map(|unit| (unit[1] - unit[0], Reverse(unit[0]))).collect();
        while self.units() < wanted
            && let Some((len @ 2.., Reverse(start))) = units.pop()
        {
            let middle = start + len.div_ceil(2);
            self.bounds.push(middle);
            units.extend([(middle - start, Reverse(start)), (len / 2, Reverse(middle))]);
        }
        self.bounds.sort_unstable();
    }

    /// Gives `emit` each chunk of `rank`, without its `step_elements`, and leaves the step empty.
    pub fn deal(&mut self, rules: &Rules, rank: Rank, mut emit: impl FnMut(Chunk<T>)) {
        let own = rank.share(self.units());
        let bounds = &self.bounds[own.start as usize..=own.end as usize];
        let (start, end) = (bounds[0], bounds[bounds.len() - 1]);
        let (mut count, chunks) = match (&rules.batching, &rules.chunks) {
            (Batching::Dynamic(_), Some(chunks)) => {
                let each = self.bounds.windows(2).map(|unit| chunks.count(unit[1] - unit[0]));
                (end - start, each.max().unwrap_or(1))
            }
            (Batching::Dynamic(_), None) => (end - start, 1),
            _ => (bounds.len() - 1, most_chunks(rules, self.units(), rank)),
        };
        let chunks = if count > 0 || rules.even { chunks } else { 0 };
        let mut row_lens = bounds.windows(2).map(|unit| unit[1] - unit[0]);
        let mut members = self.members.drain(start..end);
        for (at, rows) in chunk_rows(rules, count, chunks).enumerate() {
            let real = rows.min(count);
            count -= real;
            let (mut samples, mut segments, mut longest) = (Vec::new(), Vec::new(), 0);
            if let Batching::Packed(_) = rules.batching {
                let total = row_lens.clone().take(real).sum();
                samples.reserve_exact(total);
                segments.reserve_exact(total);
                for (row, len) in row_lens.by_ref().take(real).enumerate() {
                    for Member { tag, from, length, .. } in members.by_ref().take(len) {
                        samples.push(tag);
                        segments.push(Segment { row, from, len: length });
                    }
                }
            } else {
                samples.extend(members.by_ref().take(real).map(|member| {
                    longest = longest.max(member.length);
                    member.tag
                }));
            }
            emit(Chunk {
                samples,
                segments,
                count: real,
                rows,
                length: padded(&rules.pad_to, longest),
                last_chunk: at + 1 == chunks,
                step_elements: 0,
            });
        }
        drop(members);
        self.members.clear();
        self.bounds.truncate(1);
    }
}
