//! Packing: a window's samples fill rows of one length, longest first, each where it fits best.

use std::collections::BinaryHeap;

use super::sort::ascending;
use super::turns::Turns;
use super::{Ledger, Member, Occasion, Refusal, cost};
use crate::{Candidate, Overlong, Packing};

/// The most rows that one sample may be split into. A window's rows then cannot overflow.
const MAX_PIECES: usize = u32::MAX as usize;

/// The whole rows that are cut from one sample. They are only made as they are drawn.
#[derive(Debug)]
struct Run<T> {
    /// Let go with the last row.
    tag: Option<T>,
    first_row: u64,
    undrawn: usize,
}

/// Rows are numbered with those of the runs first.
#[derive(Debug)]
pub(crate) struct Packer<T> {
    packing: Packing,
    runs: Vec<Run<T>>,
    run_rows: u64,
    pieces: Vec<Option<Member<T>>>,
    /// Indices into `pieces`, row by row, and where each row starts and the last one ends.
    listed: Vec<u32>,
    bounds: Vec<usize>,
    turns: Turns,
}

impl<T: Clone> Packer<T> {
    pub fn new(packing: Packing) -> Packer<T> {
        Packer {
            packing,
            runs: Vec::new(),
            run_rows: 0,
            pieces: Vec::new(),
            listed: Vec::new(),
            bounds: Vec::new(),
            turns: Turns::default(),
        }
    }

    pub fn feed(
        &mut self,
        window: Vec<Candidate<T>>,
        occasion: Occasion,
        ledger: &mut Ledger,
    ) -> Result<(), Refusal<T>> {
        let row = self.packing.length;
        self.runs.clear();
        self.run_rows = 0;
        self.pieces.clear();
        // The room that each piece would leave in an empty row, so that the longest sort first.
        let mut gaps = Vec::with_capacity(window.len());
        for Candidate { tag, shape, fate } in window {
            if !ledger.admits(fate) {
                continue;
            }
            let whole = cost::length(&shape);
            let (from, length) = match self.packing.overlong {
                _ if whole <= row => (0, whole),
                Overlong::Truncate => (0, row),
                Overlong::Split if whole / row <= MAX_PIECES => {
                    let (rows, rest) = (whole / row, whole % row);
                    let first_row = self.run_rows;
                    self.runs.push(Run { tag: Some(tag.clone()), first_row, undrawn: rows });
                    self.run_rows += rows as u64;
                    if rest == 0 {
                        continue;
                    }
                    (whole - rest, rest)
                }
                Overlong::Split => {
                    let why = format!(
                        "has length {whole}, which is more than {MAX_PIECES} rows of batch.pack \
                         ({row}); raise that, or add a truncate op"
                    );
                    return Err(ledger.refuse(tag, why));
                }
                Overlong::Error => {
                    let why = format!(
                        "has length {whole}, more than batch.pack ({row}); raise that, or set \
                         batch.overlong to \"split\" or \"truncate\""
                    );
                    return Err(ledger.refuse(tag, why));
                }
            };
            gaps.push((row - length) as u64);
            self.pieces.push(Some(Member { tag, elements: length as u64, from, length }));
        }

        let longest_first = ascending(&gaps);
        let lengths = longest_first.iter().map(|&piece| row as u64 - gaps[piece as usize]);
        let (rows, counts) = best_fit(lengths, row as u64);
        self.listed = ascending(&rows).into_iter().map(|at| longest_first[at as usize]).collect();
        self.bounds = vec![0];
        self.bounds.extend(counts.iter().scan(0, |end, count| {
            *end += count;
            Some(*end)
        }));
        self.turns = Turns::new(self.run_rows + counts.len() as u64, occasion.shuffle);
        Ok(())
    }

    pub fn draw(&mut self, out: &mut Vec<Member<T>>) -> bool {
        let Some(turn) = self.turns.next() else { return false };
        if let Some(row) = turn.checked_sub(self.run_rows) {
            let row = &self.listed[self.bounds[row as usize]..self.bounds[row as usize + 1]];
            out.extend(row.iter().filter_map(|&piece| self.pieces[piece as usize].take()));
        } else {
            let at = self.runs.partition_point(|run| run.first_row <= turn) - 1;
            let (run, length) = (&mut self.runs[at], self.packing.length);
            run.undrawn -= 1;
            let tag = if run.undrawn == 0 { run.tag.take() } else { run.tag.clone() };
            let from = (turn - run.first_row) as usize * length;
            out.extend(tag.map(|tag| Member { tag, elements: length as u64, from, length }));
        }
        true
    }
}

/// The row of each of `lengths`, which descend, and how many each row has. A length goes to the
/// row with the least room that holds it, and to the earliest of several.
///
/// Rows that hold the current length are a stack, with the best on top: putting a piece there keeps
/// it the best. The others wait in a heap, and have less room than any row of the stack, so they go
/// on top as the lengths fall. Both hold `room << 32 | row`.
fn best_fit(lengths: impl ExactSizeIterator<Item = u64>, capacity: u64) -> (Vec<u64>, Vec<usize>) {
    let (mut rows, mut counts) = (Vec::with_capacity(lengths.len()), Vec::new());
    let (mut roomy, mut tight) = (Vec::<u64>::new(), BinaryHeap::<u64>::new());
    for length in lengths {
        let needed = length << 32;
        while tight.peek().is_some_and(|&row| row >= needed) {
            roomy.extend(tight.pop());
        }
        let best = roomy.pop().unwrap_or_else(|| {
            counts.push(0);
            capacity << 32 | (counts.len() as u64 - 1)
        });
        let (row, after) = (u64::from(best as u32), best - needed);
        rows.push(row);
        counts[row as usize] += 1;
        if after >= needed { roomy.push(after) } else { tight.push(after) }
    }
    (rows, counts)
}
