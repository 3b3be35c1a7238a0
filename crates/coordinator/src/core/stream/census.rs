//! What loading made of each sample of a source: its fate and its shapes.

use std::collections::BTreeSet;
use std::ops::RangeInclusive;

use ringfeed_array::{Field, Shape, index};
use ringfeed_plan::Fate;
use ringfeed_protocol::message::Description;

/// The first word of a record. A sample that was not loaded has 0.
const KEPT: u32 = 1;
const FILTERED: u32 = 2;

pub struct Census {
    fields: Vec<Field>,
    /// Where each field's extents start in a record, unless its shape is fixed.
    starts: Vec<Option<usize>>,
    /// The words of a record; 0 where all samples that load are alike, and none is kept.
    width: usize,
    records: Vec<u32>,
    failed: BTreeSet<u64>,
}

impl Census {
    pub fn new(Description { len, fields, filters, .. }: &Description) -> Census {
        let mut width = 1;
        let starts = fields.iter().map(|field| {
            let start = (!field.is_fixed()).then_some(width)?;
            width += field.shape.len();
            Some(start)
        });
        let starts = starts.collect();
        let width = if width == 1 && !filters { 0 } else { width };
        let records = vec![0; *len as usize * width];
        Census { fields: fields.clone(), starts, width, records, failed: BTreeSet::new() }
    }

    pub fn tells_samples_apart(&self) -> bool {
        self.width > 0
    }

    /// Enters a worker's `Outcome::Loaded` for `samples`. `None` if that does not describe them.
    pub fn enter(
        &mut self,
        samples: &[u64],
        mut shapes: &[usize],
        skipped: &[usize],
    ) -> Option<()> {
        if self.width == 0 {
            return Some(());
        }
        let record = |sample: u64| sample as usize * self.width;
        samples.iter().for_each(|&sample| self.records[record(sample)] = KEPT);
        for &row in skipped {
            self.records[record(*samples.get(row)?)] = FILTERED;
        }
        for (field, start) in self.fields.iter().zip(&self.starts) {
            let Some(start) = start else { continue };
            for &sample in samples {
                let extents = &shapes.split_off(..1 + field.shape.len())?[1..];
                let words = self.records[record(sample) + start..].iter_mut();
                words.zip(extents).for_each(|(word, &n)| *word = n.try_into().unwrap_or(u32::MAX));
            }
        }
        Some(())
    }

    pub fn fail(&mut self, sample: u64) {
        self.failed.insert(sample);
    }

    pub fn fate(&self, sample: u64) -> Fate {
        match self.records.get(sample as usize * self.width) {
            _ if self.failed.contains(&sample) => Fate::Failed,
            None | Some(&KEPT) => Fate::Kept,
            Some(&FILTERED) => Fate::Filtered,
            Some(_) => Fate::Failed,
        }
    }

    /// For a sample that is kept.
    pub fn shape(&self, sample: u64, field: usize) -> Shape {
        let declared = &self.fields[field];
        let Some(start) = self.starts[field] else {
            return declared.fixed_shape().unwrap_or_default();
        };
        let words = &self.records[sample as usize * self.width + start..][..declared.shape.len()];
        words.iter().map(|&extent| extent as usize).collect()
    }

    /// The size of those of `samples` that are kept.
    pub fn bytes(&self, samples: impl Iterator<Item = u64>) -> usize {
        let fixed =
            self.fields.iter().filter_map(Field::fixed_bytes).fold(0, usize::saturating_add);
        let size = |sample| {
            let varying = (0..self.fields.len()).filter(|&at| self.starts[at].is_some());
            let sizes =
                varying.map(|at| index::byte_size(&self.shape(sample, at), self.fields[at].dtype));
            sizes.fold(fixed, |sum, size| sum.saturating_add(size.unwrap_or(usize::MAX)))
        };
        samples
            .filter(|&sample| self.fate(sample) == Fate::Kept)
            .map(size)
            .fold(0, usize::saturating_add)
    }

    /// The extents that kept samples have on an axis, if any is kept.
    pub fn extents(&self, field: usize, axis: usize) -> Option<RangeInclusive<usize>> {
        if let Some(fixed) = self.fields[field].shape[axis] {
            return Some(fixed..=fixed);
        }
        let word = self.starts[field]? + axis;
        let kept = self.records.chunks(self.width).filter(|record| record[0] == KEPT);
        let all = kept.map(|record| record[word] as usize);
        Some(all.clone().min()?..=all.max()?)
    }
}
