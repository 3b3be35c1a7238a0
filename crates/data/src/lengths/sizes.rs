//! The `sizes` of a source, and of the sources inside it: the key field's shape in each sample.

use ringfeed_array::Field;
use ringfeed_protocol::outline::{Extent, LengthTable};
use ringfeed_protocol::spec::{Key, SpecError, Table};
use ringfeed_source::{Index, SampleError, Source};

use crate::ops::Origin;
use crate::sources::gate::Gate;
use crate::sources::npy::{Array, Integers};
use crate::sources::{members, open_table};

/// The value of one `sizes` key.
struct Claim {
    key: Key,
    array: Array,
    gate: Gate,
    /// The index of its first sample in the whole source.
    start: u64,
}

/// In ascending order of their starts. A joined source's own overlaps those of its sources.
#[derive(Default)]
pub struct Sizes(Vec<Claim>);

impl Sizes {
    /// Reads the files' headers, and refuses what cannot be the sizes of their source.
    pub fn find(source: &Table, index: &Index, gate: &Gate) -> Result<Sizes, SpecError> {
        let mut sizes = Sizes::default();
        sizes.gather(source, index, gate, 0)?;
        Ok(sizes)
    }

    /// Returns the source's length.
    fn gather(
        &mut self,
        source: &Table,
        index: &Index,
        gate: &Gate,
        start: u64,
    ) -> Result<u64, SpecError> {
        let len = open_table(source, index.clone(), gate)?.len();
        self.add(source, gate, start, len)?;
        let mut next = start;
        for (member, index) in members(source, index)? {
            next += self.gather(&member, &index, gate, next)?;
        }
        Ok(len)
    }

    /// Adds the sizes of one source, whose `len` samples begin at `start`, if it has the key.
    pub fn add(
        &mut self,
        source: &Table,
        gate: &Gate,
        start: u64,
        len: u64,
    ) -> Result<(), SpecError> {
        if let Some(entry) = source.get("sizes") {
            let array = Array::read("sizes", &entry, gate)?;
            let first = &array.parts[0];
            if !first.header.dtype.is_integer() || first.header.row_shape.len() > 1 {
                let needed = "sizes are integers of shape (samples,) or (samples, axes)";
                return Err(entry.error(format!("{}, but {needed}", first.describe())));
            }
            if array.rows != len {
                return Err(entry.error(format!(
                    "there are {} sizes in {}, but the source has {len} samples; write one for each",
                    array.rows,
                    array.files()
                )));
            }
            self.0.push(Claim { key: entry.key, array, gate: gate.clone(), start });
        }
        Ok(())
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn refuse_without_key(&self) -> Result<(), SpecError> {
        let why = "it is not clear which field these are the sizes of; name it with batch.key";
        self.0.first().map_or(Ok(()), |claim| Err(claim.key.error(why)))
    }

    pub fn check_rank(&self, field: &Field) -> Result<(), SpecError> {
        let rank = field.shape.len();
        self.0.iter().find(|claim| claim.rank() != rank).map_or(Ok(()), |claim| {
            Err(claim.key.error(format!(
                "{} gives shapes of rank {}, but \"{}\" has rank {rank}; save an array of shape \
                 ({}, {rank})",
                claim.array.files(),
                claim.rank(),
                field.name,
                claim.array.rows,
            )))
        })
    }

    /// Each sample's extent on `axis`, if all of the `len` samples have sizes.
    pub fn column(&self, axis: usize, len: u64) -> Result<Option<Vec<u32>>, SpecError> {
        let mut column: Vec<u32> = Vec::with_capacity(len as usize);
        for claim in &self.0 {
            claim.scan(axis, |sample, extent| {
                if sample == column.len() {
                    column.push(extent);
                }
                match column.get(sample).filter(|&&other| other != extent) {
                    Some(other) => Err(format!("but the sizes of the joined source say {other}")),
                    None => Ok(()),
                }
            })?;
        }
        Ok((column.len() as u64 == len).then_some(column))
    }

    /// Refuses a size on `axis` that, cut to `cap`, differs from what `actual` knows of its sample.
    pub fn check(
        &self,
        field: &Field,
        axis: usize,
        cap: usize,
        actual: impl Fn(usize) -> Option<usize>,
        source: &dyn Source,
    ) -> Result<(), SpecError> {
        self.0.iter().try_for_each(|claim| {
            claim.scan(axis, |sample, extent| match actual(sample) {
                Some(actual) if actual != cap.min(extent as usize) => Err(format!(
                    "but \"{}\" of {} has {actual}",
                    field.name,
                    source.name(sample as u64)
                )),
                _ => Ok(()),
            })
        })
    }

    /// Refuses sizes that differ from those `measured` for the key, which is field `position`.
    pub fn compare(
        &self,
        (key, origin): &(Field, Origin),
        measured: &LengthTable,
        position: usize,
        source: &dyn Source,
    ) -> Result<(), SpecError> {
        let is_kept = |sample: usize| measured.kept.as_ref().is_none_or(|kept| kept[sample]);
        for (axis, extent) in measured.fields[position].iter().flatten().enumerate() {
            if let Extent::Column(column) = *extent {
                let column = &measured.columns[column];
                let actual = |sample| is_kept(sample).then(|| column[sample] as usize);
                let cap = if axis == 0 { origin.cap } else { usize::MAX };
                self.check(key, axis, cap, actual, source)?;
            }
        }
        Ok(())
    }
}

impl Claim {
    fn rank(&self) -> usize {
        self.array.parts[0].header.row_shape.first().copied().unwrap_or(1)
    }

    /// Hands `take` each sample's index and its extent on `axis`. It may say what is wrong.
    fn scan(
        &self,
        axis: usize,
        mut take: impl FnMut(usize, u32) -> Result<(), String>,
    ) -> Result<(), SpecError> {
        let mut reader =
            Integers::open(&self.array, &self.gate).map_err(|error| self.key.error(error))?;
        let mut start = self.start as usize;
        for (position, part) in self.array.parts.iter().enumerate() {
            let scanned = reader.scan(position, |first, some| {
                for (row, &size) in (first..).zip(some[axis..].iter().step_by(self.rank())) {
                    let extent = u32::try_from(size)
                        .map_err(|_| format!("but a size is from 0 to {}", u32::MAX));
                    extent.and_then(|extent| take(start + row, extent)).map_err(|why| {
                        SampleError::new(format!(
                            "row {row} of {} says {size} for axis {axis}, {why}; write the sizes \
                             again from the data",
                            part.object
                        ))
                    })?;
                }
                Ok(())
            });
            scanned.map_err(|error| self.key.error(error))?;
            start += part.header.rows as usize;
        }
        Ok(())
    }
}
