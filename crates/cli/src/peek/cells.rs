//! Finding one sample's part of a batch's arrays, whatever their dtype and layout.

use std::fmt::Display;
use std::ops::Range;

use ringfeed::half::{bf16, f16};
use ringfeed::ndarray::{ArrayD, Axis, Slice};
use ringfeed::{Batch, DType, Element};
use ringfeed_array::Merge;
use ringfeed_protocol::form::Output;

use crate::support::Result;

/// The elements that are kept as text, which unlike a float holds any int64.
pub const FIRST: usize = 16;

/// A block of an array: a range on each axis, and the batch's axis if the block is to lose it.
pub struct Cell {
    ranges: Vec<Range<usize>>,
    rows: Option<Axis>,
}

pub struct Numbers {
    pub values: ArrayD<f64>,
    pub first: Vec<String>,
}

impl Cell {
    /// The real part of a row of output `at`, or with `is_padded` all of it.
    pub fn of_row(batch: &Batch, at: usize, output: &Output, row: usize, is_padded: bool) -> Cell {
        let (column, rank) = (&batch.header().columns[at], output.field.shape.len());
        let extent = |row: usize, axis: usize| match column.extents.get(row * rank + axis) {
            Some(&extent) => extent,
            None => output.field.shape[axis].unwrap_or_default(),
        };
        let first = usize::from(output.merge == Merge::First);
        let end = |axis| if is_padded { column.shape[first + axis] } else { extent(row, axis) };
        let mut ranges = Vec::from_iter((0..rank).map(|axis| 0..end(axis)));
        let rows = match output.merge {
            Merge::First => Some(0),
            Merge::Last => Some(rank),
            Merge::Concat(axis) => {
                let start = (0..row).map(|earlier| extent(earlier, axis)).sum();
                ranges[axis] = start..start + extent(row, axis);
                None
            }
        };
        rows.into_iter().for_each(|axis| ranges.insert(axis, row..row + 1));
        Cell { ranges, rows: rows.map(Axis) }
    }

    /// A stretch of a packed row.
    pub fn of_segment(row: usize, elements: Range<usize>) -> Cell {
        Cell { ranges: vec![row..row + 1, elements], rows: Some(Axis(0)) }
    }

    pub fn shape(&self) -> Vec<usize> {
        let own = self.ranges.iter().enumerate().filter(|(axis, _)| self.rows != Some(Axis(*axis)));
        own.map(|(_, range)| range.len()).collect()
    }

    pub fn read(&self, batch: &Batch, output: &Output) -> Result<Numbers> {
        let name = &output.field.name;
        match output.field.dtype {
            DType::Bool => self.typed::<bool>(batch, name, f64::from),
            DType::U8 => self.typed::<u8>(batch, name, f64::from),
            DType::U16 => self.typed::<u16>(batch, name, f64::from),
            DType::U32 => self.typed::<u32>(batch, name, f64::from),
            DType::U64 => self.typed::<u64>(batch, name, |value| value as f64),
            DType::I8 => self.typed::<i8>(batch, name, f64::from),
            DType::I16 => self.typed::<i16>(batch, name, f64::from),
            DType::I32 => self.typed::<i32>(batch, name, f64::from),
            DType::I64 => self.typed::<i64>(batch, name, |value| value as f64),
            DType::F16 => self.typed::<f16>(batch, name, f64::from),
            DType::BF16 => self.typed::<bf16>(batch, name, f64::from),
            DType::F32 => self.typed::<f32>(batch, name, f64::from),
            _ => self.typed::<f64>(batch, name, f64::from),
        }
    }

    fn typed<T: Element + Display>(
        &self,
        batch: &Batch,
        name: &str,
        float: fn(T) -> f64,
    ) -> Result<Numbers> {
        let mut view = batch.array::<T>(name)?;
        view.slice_each_axis_inplace(|axis| Slice::from(self.ranges[axis.axis.index()].clone()));
        let view = self.rows.into_iter().fold(view, |view, axis| view.remove_axis(axis));
        let first = view.iter().take(FIRST).map(T::to_string).collect();
        Ok(Numbers { values: view.mapv(float), first })
    }
}

/// The bytes of output `at`.
pub fn bytes(batch: &Batch, at: usize) -> &[u8] {
    // SAFETY: a column is valid for this many bytes while its batch lives, and nothing writes to it.
    let read = |raw: ringfeed::internal::RawColumn<'_>| unsafe {
        std::slice::from_raw_parts(raw.data, raw.len)
    };
    batch.raw_columns().nth(at).map_or(&[], read)
}

/// The least and the greatest of the values that are finite, if any is.
pub fn span<'a>(values: impl IntoIterator<Item = &'a f64>) -> Option<(f64, f64)> {
    let finite = values.into_iter().filter(|value| value.is_finite()).map(|&value| (value, value));
    finite.reduce(|(low, high), (value, _)| (low.min(value), high.max(value)))
}
