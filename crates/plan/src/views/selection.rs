//! What the views leave of a source, and how a place in it leads to a sample.

use std::ops::Range;

use super::{MAX_LISTED, TooMany, Words};
use crate::{Permutation, Pick};

/// The most steps that a stored selection may have. Each costs time at every position.
const MAX_STEPS: u64 = 1024;

/// Some of a source's samples, in some order, perhaps with repeats.
///
/// It is the whole source or a list, and then steps that are only arithmetic. So it takes memory
/// only for views that must name their samples one by one.
#[derive(Clone, Debug)]
pub struct Selection {
    source_len: u64,
    list: Option<List>,
    /// Each with the length of what it applies to.
    steps: Vec<(Step, u64)>,
    len: u64,
}

#[derive(Clone, Debug)]
struct List {
    samples: Words,
    /// How often each entry's sample stands earlier in the list. Empty if none is there twice.
    copies: Words,
    /// More than any of `copies`.
    max_copies: u64,
}

#[derive(Clone, Copy, Debug)]
pub(super) enum Step {
    Keep { start: u64, end: u64 },
    Remove { start: u64, end: u64 },
    Every { first: u64, stride: u64 },
    Shuffle { key: u64 },
}

impl Step {
    /// What it leaves of `len` samples, if it fits them.
    fn leaves(self, len: u64) -> Option<u64> {
        let span = |start: u64, end: u64| end.checked_sub(start).filter(|_| end <= len);
        match self {
            Step::Keep { start, end } => span(start, end),
            Step::Remove { start, end } => span(start, end).map(|removed| len - removed),
            Step::Every { first, stride } => {
                (stride > 0).then(|| len.saturating_sub(first).div_ceil(stride))
            }
            Step::Shuffle { .. } => Some(len),
        }
    }

    /// Turns places in its result into places among the `len` samples before it.
    fn undo(self, len: u64, places: &mut [u64]) {
        match self {
            Step::Keep { start, .. } => places.iter_mut().for_each(|place| *place += start),
            Step::Remove { start, end } => {
                places.iter_mut().filter(|place| **place >= start).for_each(|at| *at += end - start)
            }
            Step::Every { first, stride } => {
                places.iter_mut().for_each(|place| *place = first + *place * stride)
            }
            Step::Shuffle { key } => Permutation::new(len, key).apply(places),
        }
    }
}

impl Selection {
    /// Every sample of a source, in order.
    pub fn all(len: u64) -> Selection {
        Selection { source_len: len, list: None, steps: Vec::new(), len }
    }

    pub fn len(&self) -> u64 {
        self.len
    }

    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    pub fn source_len(&self) -> u64 {
        self.source_len
    }

    /// The source's indices of the samples at `places`, as far as there are any.
    pub fn samples(&self, places: Range<u64>) -> Vec<u64> {
        let mut places: Vec<_> = (places.start..places.end.min(self.len)).collect();
        self.resolve(&mut places);
        places
    }

    /// The same samples in the source's order.
    pub fn ascending(&self) -> Result<Selection, TooMany> {
        let is_sorted =
            |list: &List| list.samples.all().is_sorted_by_key(|&at| u64::from_le_bytes(at));
        let is_shuffled = self.steps.iter().any(|(step, _)| matches!(step, Step::Shuffle { .. }));
        if !is_shuffled && self.list.iter().all(is_sorted) {
            return Ok(self.clone());
        }
        if self.len > MAX_LISTED {
            return Err(TooMany(self.len));
        }
        let mut samples = self.samples(0..self.len);
        samples.sort_unstable();
        Ok(Selection::all(self.source_len).listed(samples))
    }

    /// How many of an [`ascending`](Selection::ascending) selection are less than `sample`.
    pub(crate) fn places_before(&self, sample: u64) -> u64 {
        let (mut low, mut high) = (0, self.len);
        while low < high {
            let middle = low.midpoint(high);
            let mut found = [middle];
            self.resolve(&mut found);
            (low, high) = if found[0] < sample { (middle + 1, high) } else { (low, middle) };
        }
        low
    }

    /// `None` if the step reaches outside the selection.
    pub(super) fn then(mut self, step: Step) -> Option<Selection> {
        self.steps.push((step, self.len));
        Some(Selection { len: step.leaves(self.len)?, ..self })
    }

    /// The samples at `places`, which must all lie inside the selection, as a list.
    pub(super) fn listed(&self, mut places: Vec<u64>) -> Selection {
        self.resolve(&mut places);
        let copies = number_copies(&places);
        let max_copies = copies.iter().max().map_or(1, |most| most + 1);
        let list = List { samples: Words::of(&places), copies: Words::of(&copies), max_copies };
        Selection { list: Some(list), len: places.len() as u64, ..Selection::all(self.source_len) }
    }

    fn undo_steps(&self, places: &mut [u64]) {
        self.steps.iter().rev().for_each(|&(step, len)| step.undo(len, places));
    }

    /// Looks up a list's entry. One that is damaged still gives a sample of the source, because
    /// checking them all when they are read would take time that grows with the data.
    fn entry(&self, samples: &[[u8; 8]], place: u64) -> u64 {
        u64::from_le_bytes(samples[place as usize]).min(self.source_len - 1)
    }

    fn resolve(&self, places: &mut [u64]) {
        self.undo_steps(places);
        if let Some(samples) = self.list.as_ref().map(|list| list.samples.all()) {
            places.iter_mut().for_each(|place| *place = self.entry(samples, *place));
        }
    }

    /// Appends the picks for `places` in pass `pass`, with `first` added to every index.
    pub(crate) fn pick(&self, places: &mut [u64], first: u64, pass: u64, out: &mut Vec<Pick>) {
        self.undo_steps(places);
        let Some(list) = &self.list else {
            return out
                .extend(places.iter().map(|at| Pick { sample: first + at, occurrence: pass }));
        };
        let (samples, copies) = (list.samples.all(), list.copies.all());
        out.extend(places.iter().map(|&place| {
            let copy = copies.get(place as usize).map_or(0, |&copy| u64::from_le_bytes(copy));
            let occurrence = pass.wrapping_mul(list.max_copies).wrapping_add(copy);
            Pick { sample: first + self.entry(samples, place), occurrence }
        }));
    }

    pub(crate) fn write(&self, out: &mut Vec<u8>) {
        let max_copies = self.list.as_ref().map_or(0, |list| list.max_copies);
        Words::write(out, &[self.source_len, max_copies, self.steps.len() as u64]);
        for table in self.list.iter().flat_map(|list| [list.samples.all(), list.copies.all()]) {
            Words::write(out, &[table.len() as u64]);
            out.extend_from_slice(table.as_flattened());
        }
        for &(step, _) in &self.steps {
            let words = match step {
                Step::Keep { start, end } => [0, start, end],
                Step::Remove { start, end } => [1, start, end],
                Step::Every { first, stride } => [2, first, stride],
                Step::Shuffle { key } => [3, key, 0],
            };
            Words::write(out, &words);
        }
    }

    pub(crate) fn read(words: &mut Words) -> Option<Selection> {
        let [source_len, max_copies, steps] = words.take_array()?;
        let mut selection = Selection::all(source_len);
        if max_copies > 0 {
            let mut table = || words.take_array().and_then(|[len]| words.take(len));
            let list = List { samples: table()?, copies: table()?, max_copies };
            selection.len = list.samples.all().len() as u64;
            selection.list = Some(list);
        }
        if steps > MAX_STEPS || (source_len == 0 && !selection.is_empty()) {
            return None;
        }
        (0..steps).try_fold(selection, |selection, _| {
            selection.then(match words.take_array()? {
                [0, start, end] => Step::Keep { start, end },
                [1, start, end] => Step::Remove { start, end },
                [2, first, stride] => Step::Every { first, stride },
                [3, key, _] => Step::Shuffle { key },
                _ => return None,
            })
        })
    }
}

/// How often each of `samples` stands earlier among them, or nothing if none does.
fn number_copies(samples: &[u64]) -> Vec<u64> {
    if samples.is_sorted_by(|a, b| a < b) {
        return Vec::new();
    }
    let mut sorted: Vec<_> = samples.iter().copied().zip(0usize..).collect();
    sorted.sort_unstable();
    let mut copies = Vec::new();
    for same in sorted.chunk_by(|a, b| a.0 == b.0).filter(|same| same.len() > 1) {
        copies.resize(samples.len(), 0);
        same.iter().zip(0..).for_each(|(&(_, place), copy)| copies[place] = copy);
    }
    copies
}
