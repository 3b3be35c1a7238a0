//! The shapes of samples, known before they are loaded.
//!
//! The tables are the columns, each a little-endian `u32` for every sample, then a `u64` for every
//! sample if there are stand-ins, and then a bit for every sample if the ops drop any.

use std::ops::Range;
use std::sync::Arc;

use ringfeed_array::Field;
use serde::{Deserialize, Serialize};

use super::{Blob, Flaw, Section, StandIns};
use crate::codec;

const ENTRY: usize = size_of::<u32>();
const STAND_IN: usize = size_of::<u64>();

/// The most bytes that a layout may claim.
const MAX_LAYOUT: usize = 16 << 20;

/// The shapes of a source's samples after the ops, as its indexer finds them.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct LengthTable {
    /// Each has one extent for every sample.
    pub columns: Vec<Vec<u32>>,
    /// The axes of each field; `None` if its shape is fixed or only loading can tell it.
    pub fields: Vec<Option<Vec<Extent>>>,
    /// Whether the ops keep each sample, if they filter and that is known.
    pub kept: Option<Vec<bool>>,
    pub stand_ins: Option<StandIns>,
}

/// One axis of a field.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Extent {
    Fixed(usize),
    /// A position among the table's columns.
    Column(usize),
}

#[derive(Debug, Serialize, Deserialize)]
struct Layout {
    columns: usize,
    fields: Vec<Option<Vec<Extent>>>,
    filters: bool,
    /// `None` if there are no stand-ins.
    flaws: Option<Vec<Flaw>>,
}

impl Layout {
    /// The bytes that each sample has in the tables, without its bit.
    fn width(&self) -> Option<usize> {
        self.columns.checked_mul(ENTRY)?.checked_add(self.flaws.as_ref().map_or(0, |_| STAND_IN))
    }
}

impl LengthTable {
    /// Equal columns are kept once.
    pub fn add_column(&mut self, column: Vec<u32>) -> Extent {
        Extent::Column(self.columns.iter().position(|other| *other == column).unwrap_or_else(
            || {
                self.columns.push(column);
                self.columns.len() - 1
            },
        ))
    }

    pub(super) fn write_layout(&self, out: &mut Vec<u8>) {
        let (columns, filters) = (self.columns.len(), self.kept.is_some());
        let flaws = self.stand_ins.as_ref().map(|stand_ins| stand_ins.flaws.clone());
        codec::encode(&Layout { columns, fields: self.fields.clone(), filters, flaws }, out)
            .expect("numbers and lists can be written to memory");
    }

    pub(super) fn write_tables(&self, out: &mut Vec<u8>) {
        for column in &self.columns {
            out.extend(column.iter().flat_map(|extent| extent.to_le_bytes()));
        }
        if let Some(StandIns { values, .. }) = &self.stand_ins {
            out.extend(values.iter().flat_map(|value| value.to_le_bytes()));
        }
        let byte = |bits: &[bool]| bits.iter().rfold(0, |byte, &bit| byte << 1 | u8::from(bit));
        out.extend(self.kept.iter().flat_map(|kept| kept.chunks(8)).map(byte));
    }
}

/// A [`LengthTable`], read in place. A field is known by its position among those after the ops.
#[derive(Clone, Debug)]
pub struct Lengths {
    layout: Arc<Layout>,
    tables: Section,
    samples: usize,
    /// Where the bits start in the tables.
    bits: usize,
}

impl Lengths {
    pub(super) fn read(
        blob: Blob,
        layout: Range<usize>,
        tables: Range<usize>,
        samples: u64,
    ) -> Option<Lengths> {
        let layout: Layout = codec::decode::<_, MAX_LAYOUT>(&(*blob).as_ref()[layout]).ok()?;
        let samples = usize::try_from(samples).ok()?;
        let bits = layout.width()?.checked_mul(samples)?;
        let size = bits.checked_add(if layout.filters { samples.div_ceil(8) } else { 0 })?;
        let exists = |axis: &Extent| !matches!(*axis, Extent::Column(at) if at >= layout.columns);
        let is_shape =
            |axes: &Vec<Extent>| axes.len() <= Field::MAX_RANK && axes.iter().all(exists);
        let is_valid = size == tables.len() && layout.fields.iter().flatten().all(is_shape);
        let tables = Section { blob, range: tables };
        is_valid.then(|| Lengths { layout: Arc::new(layout), tables, samples, bits })
    }

    fn axes(&self, field: usize) -> Option<&[Extent]> {
        self.layout.fields.get(field)?.as_deref()
    }

    /// Whether the table has this field's shapes. It has none for a fixed field.
    pub fn knows(&self, field: usize) -> bool {
        self.axes(field).is_some()
    }

    /// Whether every shape that the table can give is one that its field may have.
    pub fn suits(&self, fields: &[Field]) -> bool {
        let agrees = |(axis, known): (&Extent, &Option<usize>)| {
            known.is_none_or(|known| *axis == Extent::Fixed(known))
        };
        fields.iter().enumerate().all(|(at, field)| {
            self.axes(at).is_none_or(|axes| {
                !field.is_fixed()
                    && axes.len() == field.shape.len()
                    && axes.iter().zip(&field.shape).all(agrees)
            })
        })
    }

    /// Whether the table says which samples the ops drop.
    pub fn filters(&self) -> bool {
        self.layout.filters
    }

    /// False only for a sample that the ops are known to drop.
    pub(crate) fn keeps(&self, sample: u64) -> bool {
        let bits = &self.tables.as_ref()[self.bits..];
        let byte = usize::try_from(sample / 8).ok().and_then(|byte| bits.get(byte));
        byte.is_none_or(|byte| byte >> (sample % 8) & 1 == 1)
    }

    /// The sample's value of `batch.length_field` in millionths, if it has one.
    pub fn stand_in(&self, sample: u64) -> Option<u64> {
        let all = &self.tables.as_ref()[self.layout.columns * ENTRY * self.samples..self.bits];
        let value = all.as_chunks().0.get(usize::try_from(sample).ok()?)?;
        Some(u64::from_le_bytes(*value)).filter(|&value| value != StandIns::NONE)
    }

    /// Why it has none, if it is among the first such samples.
    pub fn flaw(&self, sample: u64) -> Option<&Flaw> {
        let flaws = self.layout.flaws.as_ref()?;
        flaws.get(flaws.binary_search_by_key(&sample, |flaw| flaw.sample).ok()?)
    }

    /// Appends each sample's whole shape, or nothing for a field that the table does not know.
    /// The varying extents of a sample outside the source are 0.
    pub fn extents(&self, field: usize, samples: &[u64], out: &mut Vec<usize>) {
        let (axes, start) = (self.axes(field).unwrap_or_default(), out.len());
        let entries = self.tables.as_ref().as_chunks::<ENTRY>().0;
        out.resize(start + samples.len() * axes.len(), 0);
        for (axis, &extent) in axes.iter().enumerate() {
            let shapes = out[start..].chunks_exact_mut(axes.len());
            match extent {
                Extent::Fixed(extent) => shapes.for_each(|shape| shape[axis] = extent),
                Extent::Column(column) => {
                    let column = &entries[column * self.samples..][..self.samples];
                    for (shape, &sample) in shapes.zip(samples) {
                        let entry = usize::try_from(sample).ok().and_then(|at| column.get(at));
                        shape[axis] = entry.map_or(0, |&entry| u32::from_le_bytes(entry) as usize);
                    }
                }
            }
        }
    }
}
