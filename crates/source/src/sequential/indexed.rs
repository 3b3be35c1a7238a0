//! Sequential data as a source, whose blocks are its parts.
//!
//! The parts that were used last are held. Where that is too few, as when a view has shuffled the
//! samples, each part that must be read twice in one pass makes room for one more. So such reads
//! never outnumber the parts, whatever the order of the samples.

use std::collections::HashMap;

use super::{Records, Sequential, Spill, Stored, read};
use crate::{Field, Rows, SampleError, Source};

/// The default of `shuffle_blocks`.
const RUN: u64 = 8;

/// An epoch and an occurrence.
type Pass = (u64, u64);

/// A part's latest use.
#[derive(Clone, Copy)]
struct Use {
    time: u64,
    pass: Pass,
}

pub struct Indexed<S> {
    source: S,
    /// The index at which each part starts, and then the total.
    starts: Vec<u64>,
    uses: Vec<Option<Use>>,
    held: HashMap<usize, Stored>,
    most_held: usize,
    pub(super) spill: Spill,
    /// Counts the samples loaded.
    time: u64,
    epoch: u64,
    occurrences: Vec<u64>,
    record: Vec<u8>,
}

impl<S: Sequential> Indexed<S> {
    /// `counts` has what [`count`](super::count) found in each part, and `run` is the stream's
    /// `shuffle_blocks`, if it has chosen one.
    pub fn new(source: S, counts: &[u64], run: Option<u64>) -> Result<Indexed<S>, SampleError> {
        let (now, before) = (source.parts(), counts.len());
        if now != before {
            return Err(SampleError::io(format!(
                "there are {now} parts, but {before} were counted"
            )));
        }
        let mut starts = vec![0];
        counts.iter().for_each(|count| starts.push(starts[starts.len() - 1] + count));
        Ok(Indexed {
            source,
            starts,
            uses: vec![None; now],
            held: HashMap::new(),
            most_held: run.unwrap_or(RUN).max(1) as usize + 1,
            spill: Spill::default(),
            time: 0,
            epoch: 0,
            occurrences: Vec::new(),
            record: Vec::new(),
        })
    }

    /// The part that has `index`, and the record's position in it.
    fn locate(&self, index: u64) -> (usize, usize) {
        let part = self.starts.partition_point(|&start| start <= index) - 1;
        (part, (index - self.starts[part]) as usize)
    }

    /// Reads a part that is not held.
    fn hold(&mut self, part: usize, pass: Pass) -> Result<(), SampleError> {
        if self.uses[part].take().is_some_and(|last| last.pass == pass) {
            self.most_held += 1;
        }
        if self.held.len() >= self.most_held {
            let oldest = self.held.keys().min_by_key(|&&held| self.uses[held].map(|at| at.time));
            let stored = oldest.copied().and_then(|oldest| self.held.remove(&oldest));
            self.spill.release(stored.unwrap_or_default());
        }
        let mut stored = Stored::default();
        let outcome = self.store(part, &mut stored);
        match outcome {
            Ok(()) => drop(self.held.insert(part, stored)),
            Err(_) => self.spill.release(stored),
        }
        outcome
    }

    fn store(&mut self, part: usize, stored: &mut Stored) -> Result<(), SampleError> {
        let records = Records { count: 0, keep: Some((&mut self.spill, stored)) };
        // The part was whole when it was counted, and other workers may still hold it so.
        let now = read(&mut self.source, part, records)
            .map_err(|error| SampleError::io(error.to_string()))?;
        let before = self.starts[part + 1] - self.starts[part];
        if now != before {
            return Err(SampleError::io(format!(
                "{} has {now} records, but had {before} when it was counted; make a new loader",
                self.source.name(part)
            )));
        }
        self.spill.finish(stored)
    }
}

impl<S: Sequential> Source for Indexed<S> {
    fn fields(&self) -> &[Field] {
        self.source.fields()
    }

    fn len(&self) -> u64 {
        self.starts[self.starts.len() - 1]
    }

    fn get_into(&mut self, indices: &[u64], rows: &mut dyn Rows) -> Result<(), SampleError> {
        for (row, &index) in indices.iter().enumerate() {
            let (part, record) = self.locate(index);
            let pass = (self.epoch, self.occurrences.get(row).copied().unwrap_or(0));
            if !self.held.contains_key(&part) {
                self.hold(part, pass)?;
            }
            self.time += 1;
            self.uses[part] = Some(Use { time: self.time, pass });
            self.spill.get(&self.held[&part], record, &mut self.record)?;
            self.source.decode(&self.record, row, rows)?;
        }
        Ok(())
    }

    fn blocks(&self) -> Vec<u64> {
        self.starts.windows(2).map(|pair| pair[1] - pair[0]).collect()
    }

    fn shuffle_blocks(&self) -> u64 {
        RUN
    }

    fn set_epoch(&mut self, epoch: u64) {
        self.epoch = epoch;
    }

    fn set_occurrences(&mut self, occurrences: &[u64]) {
        occurrences.clone_into(&mut self.occurrences);
    }

    fn filters(&self) -> bool {
        self.source.filters()
    }

    fn name(&self, index: u64) -> String {
        let (part, record) = self.locate(index);
        format!("record {record} of {}", self.source.name(part))
    }

    fn classes(&self) -> &[String] {
        self.source.classes()
    }
}
