//! Dynamic batches: a window is sorted by size and cut into groups within a budget.

use std::ops::Range;

use super::cost::{Merged, elements};
use super::sort::ascending;
use super::turns::Turns;
use super::{Ledger, Member, Occasion, Refusal, beyond_pad_to};
use crate::stand_in::from_millionths;
use crate::{Candidate, Dynamic, Last, Outliers, Rules};

/// Nothing is carried past this many windows, which bounds the memory and the cost of a resume.
const SETTLE_EVERY: u64 = 8;

#[cold]
fn over_budget(rules: &Rules, cost: u64, most: u64) -> String {
    let (takes, most) = match rules.stand_in {
        true => (format!("has the length {}", from_millionths(cost)), from_millionths(most)),
        false => (format!("takes {cost} elements alone"), most.to_string()),
    };
    format!(
        "{takes}, more than batch.max_elements ({most}); raise that, or set batch.outliers to \
         \"keep\" or \"drop\""
    )
}

#[derive(Debug)]
pub(crate) struct Grouper<T> {
    budget: Dynamic,
    /// Windows fed in this pass over the source.
    windows: u64,
    carried: Vec<Candidate<T>>,
    /// The window's samples and then those carried into it, until each is drawn or dropped.
    pool: Vec<Option<Candidate<T>>>,
    /// Indices into `pool`. Each of `batches` is a range of them.
    listed: Vec<u32>,
    batches: Vec<Range<usize>>,
    turns: Turns,
}

impl<T> Grouper<T> {
    pub fn new(budget: Dynamic, offset: u64) -> Grouper<T> {
        Grouper {
            budget,
            windows: offset / u64::from(budget.window),
            carried: Vec::new(),
            pool: Vec::new(),
            listed: Vec::new(),
            batches: Vec::new(),
            turns: Turns::default(),
        }
    }

    pub fn carries(&self) -> bool {
        !self.carried.is_empty()
    }

    pub fn feed(
        &mut self,
        window: Vec<Candidate<T>>,
        occasion: Occasion,
        rules: &Rules,
        ledger: &mut Ledger,
    ) -> Result<(), Refusal<T>> {
        // A copy into the old buffer is cheaper than keeping the window's: the allocator would
        // return the old one's pages, and the next window would fault them in again.
        self.pool.clear();
        self.pool.extend(window.into_iter().map(Some));
        self.pool.extend(self.carried.drain(..).map(Some));
        self.listed.clear();
        self.batches.clear();
        self.windows = if occasion.ends_pass { 0 } else { self.windows + 1 };

        let (within, outliers) = self.sift(rules, ledger)?;
        let left = self.group(&within, self.budget.min_elements, rules);
        let take = |&index: &u32| self.pool[index as usize].take();
        if !self.windows.is_multiple_of(SETTLE_EVERY) {
            self.carried = left.iter().filter_map(take).collect();
        } else if rules.last == Last::Drop {
            ledger.dropped.below_minimum += left.iter().filter_map(take).count() as u64;
        } else {
            self.group(&left, None, rules);
        }
        let start = self.listed.len();
        self.batches.extend((start..start + outliers.len()).map(|at| at..at + 1));
        self.listed.extend(outliers);
        self.turns = Turns::new(self.batches.len() as u64, occasion.shuffle);
        Ok(())
    }

    /// The samples that are within the budget, sorted, and the outliers that are kept.
    fn sift(
        &mut self,
        rules: &Rules,
        ledger: &mut Ledger,
    ) -> Result<(Vec<u32>, Vec<u32>), Refusal<T>> {
        let Dynamic { max_elements, outliers: policy, .. } = self.budget;
        let mut within = Vec::with_capacity(self.pool.len());
        let mut sizes = Vec::with_capacity(self.pool.len());
        let mut outliers = Vec::new();
        let mut alone = Merged::new(rules);
        for (index, place) in self.pool.iter_mut().enumerate() {
            let Some(sample) = place.as_ref().filter(|sample| ledger.admits(sample.fate)) else {
                *place = None;
                continue;
            };
            let shape = &sample.shape[..];
            alone.clear();
            let cost = alone.add(shape);
            let is_outlier = cost > max_elements;
            let refused = match policy {
                Outliers::Drop if is_outlier => {
                    ledger.dropped.outlier += 1;
                    *place = None;
                    continue;
                }
                Outliers::Error if is_outlier => Some(over_budget(rules, cost, max_elements)),
                _ => beyond_pad_to(rules, shape),
            };
            if let Some(why) = refused {
                let sample = place.take().expect("it was just looked at");
                return Err(ledger.refuse(sample.tag, why));
            } else if is_outlier {
                outliers.push(index as u32);
            } else {
                within.push(index as u32);
                sizes.push(elements(shape));
            }
        }
        let sorted = ascending(&sizes).into_iter().map(|at| within[at as usize]).collect();
        Ok((sorted, outliers))
    }

    /// Lists the batches that `sorted` makes, and returns the samples that are in none, sorted.
    fn group(&mut self, sorted: &[u32], minimum: Option<u64>, rules: &Rules) -> Vec<u32> {
        let Dynamic { max_elements, max_samples, .. } = self.budget;
        let offset = self.listed.len();
        self.listed.extend_from_slice(sorted);
        let mut emit = |start, end| self.batches.push(offset + start..offset + end);
        let mut left = Vec::new();
        let mut merged = Merged::new(rules);
        let mut start = 0;
        for (at, &index) in sorted.iter().enumerate() {
            let shape = self.pool[index as usize].as_ref().map_or(&[][..], |sample| &sample.shape);
            let mut cost = merged.add(shape);
            if cost > max_elements && minimum.is_none() {
                emit(start, at);
                start = at;
                merged.clear();
                cost = merged.add(shape);
            }
            let end = at + 1;
            if cost > max_elements {
                left.extend_from_slice(&sorted[start..end]);
            } else if minimum.is_some_and(|min| cost >= min) || end - start >= max_samples as usize
            {
                emit(start, end);
            } else {
                continue;
            }
            start = end;
            merged.clear();
        }
        if minimum.is_some() {
            left.extend_from_slice(&sorted[start..]);
        } else if start < sorted.len() {
            emit(start, sorted.len());
        }
        left
    }

    pub fn draw(&mut self, out: &mut Vec<Member<T>>) -> bool {
        let Some(turn) = self.turns.next() else { return false };
        let batch = &self.listed[self.batches[turn as usize].clone()];
        let samples = batch.iter().filter_map(|&index| self.pool[index as usize].take());
        out.extend(samples.map(Member::whole));
        true
    }
}
