//! The header at the start of every slot, which says what the batch in it is and where it lies.

use std::ops::Range;

use ringfeed_array::{DType, Field, FieldKind, Shape, Strides, index};
use serde::{Deserialize, Serialize};

use crate::codec;

/// Every slot and every column starts on a multiple of this: a cache line, and what JAX needs to
/// take an array without a copy.
pub const ALIGN: usize = 64;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Header {
    /// The lease's generation, which shows that the slot holds the batch that was announced.
    pub generation: u64,
    /// Real rows and padding rows together.
    pub rows: usize,
    /// The sample in each real row.
    pub indices: Vec<u64>,
    /// One for each field.
    pub columns: Vec<Column>,
}

/// One field of a batch: a contiguous array.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Column {
    pub dtype: DType,
    /// Rows first. A field of bytes has one axis instead, with the rows end to end.
    pub shape: Shape,
    pub strides: Strides,
    /// From the start of the slot.
    pub offset: usize,
    /// Each real row's extent on its first axis; empty if the field's shape is fixed.
    pub lengths: Vec<u64>,
}

impl Column {
    /// Where the column lies in its slot, if it can be addressed.
    pub fn range(&self) -> Option<Range<usize>> {
        let len = index::byte_size(&self.shape, self.dtype).ok()?;
        Some(self.offset..self.offset.checked_add(len)?)
    }

    fn is_of(&self, field: &Field, header: &Header) -> bool {
        let shape_fits = match (field.kind, self.shape.split_first()) {
            (FieldKind::Array, Some((&rows, row))) => rows == header.rows && field.admits(row),
            (FieldKind::Bytes, Some((&total, []))) => {
                let mut lengths = self.lengths.iter();
                lengths.try_fold(total as u64, |left, &len| left.checked_sub(len)) == Some(0)
            }
            _ => false,
        };
        shape_fits
            && self.dtype == field.dtype
            && self.lengths.len() == if field.is_fixed() { 0 } else { header.indices.len() }
            && self.offset.is_multiple_of(ALIGN)
            && index::contiguous_strides(&self.shape).is_ok_and(|strides| strides == self.strides)
    }
}

impl Header {
    /// Bytes that are enough for the header of any batch of `rows` rows; a multiple of [`ALIGN`].
    pub fn room(fields: &[Field], rows: usize) -> usize {
        let per_row = 8 * (1 + fields.iter().filter(|field| !field.is_fixed()).count());
        let columns: usize = fields.iter().map(|field| 36 + 16 * (1 + field.shape.len())).sum();
        (32 + columns + per_row * rows).next_multiple_of(ALIGN)
    }

    /// Returns false if `room` is too short.
    #[must_use]
    pub fn write(&self, mut room: &mut [u8]) -> bool {
        codec::encode(self, &mut room).is_ok()
    }

    /// The header of `slot`, if it describes `fields` and every column lies inside the slot.
    pub fn read(slot: &[u8], fields: &[Field]) -> Option<Header> {
        let header: Header = codec::decode::<_, { isize::MAX as usize }>(slot).ok()?;
        let is_sound = |(column, field): (&Column, &Field)| {
            column.is_of(field, &header) && column.range().is_some_and(|at| at.end <= slot.len())
        };
        (header.indices.len() <= header.rows
            && header.columns.len() == fields.len()
            && header.columns.iter().zip(fields).all(is_sound))
        .then_some(header)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn example(rows: usize) -> (Vec<Field>, Header) {
        let fields = vec![Field::array("x", DType::I32, vec![None, Some(3)])];
        let column = Column {
            dtype: DType::I32,
            shape: [rows, 2, 3][..].into(),
            strides: [6, 3, 1][..].into(),
            offset: Header::room(&fields, rows),
            lengths: vec![2; rows],
        };
        (fields, Header { generation: 9, rows, indices: vec![5; rows], columns: vec![column] })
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
            |column| column.lengths.clear(),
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
