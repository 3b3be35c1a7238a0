//! Reading arrays of integers whose dtype does not matter, such as offsets and sizes.

use ringfeed_array::DType;
use ringfeed_source::SampleError;

use super::column::{Column, Span};
use super::{Array, Header};
use crate::buffer::Buffer;
use crate::sources::gate::Gate;

/// The rows that a scan holds at a time, which stay in the processor's cache.
const SCAN_ROWS: usize = 16 << 10;

pub struct Integers {
    column: Column,
    bytes: Buffer,
    wide: Vec<i128>,
}

impl Integers {
    /// The array's dtype is an integer.
    pub fn open(array: &Array, gate: &Gate) -> Result<Integers, SampleError> {
        let column = Column::open(array.parts.clone(), gate)?;
        Ok(Integers { column, bytes: Buffer::default(), wide: Vec::new() })
    }

    /// The elements of `spans`, end to end.
    pub fn read(&mut self, spans: &[Span]) -> Result<&[i128], SampleError> {
        let Header { dtype, row_bytes, .. } = self.column.parts()[0].header;
        let len = spans.iter().map(|span| span.len * row_bytes).sum();
        let mut left = self.bytes.room::<u8>(len);
        self.column.read_spans(spans, |position, stored| {
            let out = left.split_off_mut(..spans[position].len * row_bytes);
            stored.copy_to(out.expect("there is room for every span"));
            Ok(())
        })?;
        self.wide.clear();
        macro_rules! widen {
            ($type:ty) => {{
                let narrow = &self.bytes.all::<$type>()[..len / dtype.size()];
                self.wide.extend(narrow.iter().map(|&n| i128::from(n)))
            }};
        }
        match dtype {
            DType::U8 => widen!(u8),
            DType::U16 => widen!(u16),
            DType::U32 => widen!(u32),
            DType::U64 => widen!(u64),
            DType::I8 => widen!(i8),
            DType::I16 => widen!(i16),
            DType::I32 => widen!(i32),
            _ => widen!(i64),
        }
        Ok(&self.wide)
    }

    /// Hands all rows of one file to `take`, some at a time, with the number of the first.
    pub fn scan(
        &mut self,
        part: usize,
        mut take: impl FnMut(usize, &[i128]) -> Result<(), SampleError>,
    ) -> Result<(), SampleError> {
        let rows = self.column.parts()[part].header.rows as usize;
        (0..rows).step_by(SCAN_ROWS).try_for_each(|row| {
            take(row, self.read(&[Span { part, row, len: SCAN_ROWS.min(rows - row) }])?)
        })
    }
}
