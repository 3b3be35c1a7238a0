//! Rows that keep nothing but shapes, for loading samples to see what comes of it.

use ringfeed_array::index::byte_size;
use ringfeed_source::{Field, Rows, SampleError, Source};

use crate::buffer::Buffer;

pub struct Probe {
    fields: Vec<Field>,
    /// Where each field's axes start in a row of `shapes`, and then the width of a row.
    starts: Vec<usize>,
    shapes: Vec<usize>,
    skipped: Vec<bool>,
    /// Every field of every row is written over the one before.
    scratch: Buffer,
}

impl Probe {
    pub fn new(fields: &[Field]) -> Probe {
        let mut starts = vec![0];
        fields.iter().for_each(|field| starts.push(starts[starts.len() - 1] + field.shape.len()));
        let (shapes, skipped, scratch) = Default::default();
        Probe { fields: fields.into(), starts, shapes, skipped, scratch }
    }

    pub fn load(&mut self, source: &mut dyn Source, indices: &[u64]) -> Result<(), SampleError> {
        self.shapes.resize(indices.len() * self.width(), 0);
        self.skipped.clear();
        self.skipped.resize(indices.len(), false);
        let outcome = source.get_into(indices, self);
        self.scratch.trim();
        outcome
    }

    pub fn is_kept(&self, row: usize) -> bool {
        !self.skipped[row]
    }

    /// For a row that is kept, and an axis that varies.
    pub fn extent(&self, row: usize, field: usize, axis: usize) -> usize {
        self.shapes[row * self.width() + self.starts[field] + axis]
    }

    fn width(&self) -> usize {
        self.starts[self.fields.len()]
    }
}

/// The size of a row of `field`, unless that cannot have this `shape`.
#[inline]
pub fn row_bytes(field: &Field, shape: &[usize]) -> Result<usize, SampleError> {
    byte_size(shape, field.dtype).ok().filter(|_| field.admits(shape)).ok_or_else(|| {
        SampleError::new(format!("field \"{}\" cannot have shape {shape:?}", field.name))
    })
}

impl Rows for Probe {
    fn column(&mut self, field: usize) -> &mut [u8] {
        let bytes = self.fields[field].fixed_bytes().expect("only a fixed field has a column");
        self.scratch.room(bytes * self.skipped.len())
    }

    fn row(&mut self, row: usize, field: usize, shape: &[usize]) -> Result<&mut [u8], SampleError> {
        let (start, field) = (row * self.width() + self.starts[field], &self.fields[field]);
        let bytes = row_bytes(field, shape)?;
        self.shapes[start..][..shape.len()].copy_from_slice(shape);
        Ok(self.scratch.room(bytes))
    }

    fn skip(&mut self, row: usize) -> Result<(), SampleError> {
        self.skipped[row] = true;
        Ok(())
    }
}
