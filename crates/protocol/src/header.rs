//! The header at the start of every slot, which says what the batch in it is and where it lies.

use std::ops::Range;

use ringfeed_array::{DType, FieldKind, Shape, Strides, index};
use serde::{Deserialize, Serialize};

use crate::codec;
use crate::form::Output;

/// Every slot and every column starts on a multiple of this: a cache line, and what JAX needs to
/// take an array without a copy.
pub const ALIGN: usize = 64;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Header {
    /// The lease's generation, which shows that the slot holds the batch that was announced.
    pub generation: u64,
    pub step: u64,
    pub last_chunk: bool,
    pub step_elements: Option<u64>,
    /// Real rows, and those together with the padding rows.
    pub count: usize,
    pub rows: usize,
    /// The sample in each real row; in a packed batch, in each segment.
    #[serde(with = "crate::codec::bulk")]
    pub indices: Vec<u64>,
    /// Which source of a mix each of those is from; empty for any other source.
    pub sources: Vec<u32>,
    /// One for each output.
    pub columns: Vec<Column>,
}

/// One output of a batch: a contiguous array.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Column {
    pub dtype: DType,
    /// A field of bytes has one axis, with the rows end to end.
    pub shape: Shape,
    pub strides: Strides,
    /// From the start of the slot.
    pub offset: usize,
    /// Each real row's shape before padding, one after another; empty if all have the same.
    #[serde(with = "crate::codec::bulk")]
    pub extents: Vec<usize>,
}

impl Column {
    /// Where the column lies in its slot, if it can be addressed.
    pub fn range(&self) -> Option<Range<usize>> {
        let len = index::byte_size(&self.shape, self.dtype).ok()?;
        Some(self.offset..self.offset.checked_add(len)?)
    }

    fn is_of(&self, Output { field, .. }: &Output) -> bool {
        let bytes_add_up = |total: usize| {
            self.extents.iter().try_fold(total, |left, &len| left.checked_sub(len)) == Some(0)
        };
        (field.kind == FieldKind::Array || matches!(self.shape[..], [all] if bytes_add_up(all)))
            && self.dtype == field.dtype
            && self.extents.len().is_multiple_of(field.shape.len())
            && self.offset.is_multiple_of(ALIGN)
            && index::contiguous_strides(&self.shape).is_ok_and(|strides| strides == self.strides)
    }
}

impl Header {
    /// Bytes that are enough for the header of any batch of `samples`; a multiple of [`ALIGN`].
    pub fn room(outputs: &[Output], samples: usize) -> usize {
        let column = |Output { field, .. }: &Output| {
            let extents = if field.is_fixed() { 0 } else { field.shape.len() * samples };
            36 + 16 * (2 + field.shape.len()) + 8 * extents
        };
        (66 + 12 * samples + outputs.iter().map(column).sum::<usize>()).next_multiple_of(ALIGN)
    }

    /// Returns false if `room` is too short.
    #[must_use]
    pub fn write(&self, mut room: &mut [u8]) -> bool {
        codec::encode(self, &mut room).is_ok()
    }

    /// The header of `slot`, if it describes `outputs` and every column lies inside the slot.
    pub fn read(slot: &[u8], outputs: &[Output]) -> Option<Header> {
        let header: Header = codec::decode::<_, { isize::MAX as usize }>(slot).ok()?;
        let is_sound = |(column, output): (&Column, &Output)| {
            column.is_of(output) && column.range().is_some_and(|at| at.end <= slot.len())
        };
        (header.count <= header.rows
            && header.columns.len() == outputs.len()
            && header.columns.iter().zip(outputs).all(is_sound))
        .then_some(header)
    }
}

#[cfg(test)]
mod tests {
    use ringfeed_array::{Field, Merge};

    use super::*;
    use crate::form::Role;

    fn example(rows: usize) -> (Vec<Output>, Header) {
        let field = Field::array("x", DType::I32, vec![None, Some(3)]);
        let fields = vec![Output { field, merge: Merge::First, role: Role::Field(0) }];
        let column = Column {
            dtype: DType::I32,
            shape: [rows, 2, 3][..].into(),
            strides: [6, 3, 1][..].into(),
            offset: Header::room(&fields, rows),
            extents: [2, 3].repeat(rows),
        };
        let header = Header {
            generation: 9,
            step: 1,
            last_chunk: true,
            step_elements: Some(4),
            count: rows,
            rows,
            indices: vec![5; rows],
            sources: vec![1; rows],
            columns: vec![column],
        };
        (fields, header)
    }

    #[test]
    fn a_header_fits_its_room_and_reads_back() {
        for rows in 1..40 {
            let (fields, header) = example(rows);
            let mut slot = vec![0; header.columns[0].range().unwrap().end];
            assert!(header.write(&mut slot[..Header::room(&fields, rows)]));
            assert_eq!(Header::read(&slot, &fields), Some(header));
        }
    }

    #[test]
    fn a_header_that_points_outside_its_slot_or_at_another_type_is_refused() {
        let faults: [fn(&mut Column); 6] = [
            |column| column.offset += ALIGN,
            |column| column.offset -= 1,
            |column| column.shape[1] = usize::MAX,
            |column| column.strides[0] = 1000,
            |column| column.dtype = DType::U8,
            |column| column.extents.truncate(1),
        ];
        for fault in faults {
            let (fields, mut header) = example(4);
            let mut slot = vec![0; header.columns[0].range().unwrap().end];
            fault(&mut header.columns[0]);
            assert!(header.write(&mut slot));
            assert_eq!(Header::read(&slot, &fields), None);
        }
    }
}
