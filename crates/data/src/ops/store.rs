//! Where each value of a chain is written: the caller's rows, or scratch memory.

use ringfeed_array::{Field, Shape, index};
use ringfeed_source::{Rows, SampleError};

use crate::buffer::Buffer;

/// The place of one value, for the samples that are being loaded.
pub struct Store {
    field: Field,
    /// The size of a sample, if the shape is fixed.
    pub fixed_bytes: Option<usize>,
    /// The caller's field that this value goes straight into, when nothing else needs it.
    pub direct: Option<usize>,
    /// The shape of each sample in `scratch`.
    pub shape: Shape,
    len: usize,
    scratch: Buffer,
}

impl Store {
    pub fn new(field: Field, direct: Option<usize>) -> Store {
        let (fixed_bytes, shape) = (field.fixed_bytes(), field.fixed_shape().unwrap_or_default());
        Store { field, fixed_bytes, direct, shape, len: 0, scratch: Buffer::default() }
    }

    /// The samples in scratch memory.
    pub fn bytes(&self) -> &[u8] {
        &self.scratch.all()[..self.len]
    }

    pub fn trim(&mut self) {
        self.len = 0;
        self.scratch.trim();
    }

    /// Scratch memory for `count` samples of `shape`.
    fn room(&mut self, count: usize, shape: &[usize]) -> Result<&mut [u8], SampleError> {
        let Field { name, dtype, .. } = &self.field;
        let bytes = index::byte_size(shape, *dtype).ok().filter(|_| self.field.admits(shape));
        let Some(bytes) = bytes else {
            return Err(SampleError::new(format!("field \"{name}\" cannot have shape {shape:?}")));
        };
        (self.shape, self.len) = (shape.into(), count * bytes);
        Ok(self.scratch.room(self.len))
    }
}

/// Some of the caller's rows.
pub struct Part<'a> {
    /// `None` sends everything to scratch memory.
    pub rows: Option<&'a mut dyn Rows>,
    pub first: usize,
    pub count: usize,
}

impl Part<'_> {
    pub fn reborrow(&mut self) -> Part<'_> {
        let rows = self.rows.as_mut().map(|rows| &mut **rows as &mut dyn Rows);
        Part { rows, first: self.first, count: self.count }
    }
}

/// Where a step writes its result.
pub struct Output<'a> {
    pub store: &'a mut Store,
    pub part: Part<'a>,
}

impl<'a> Output<'a> {
    /// Room for all the samples at hand, one after another, each of `shape`. It holds stale bytes.
    pub fn room(self, shape: &[usize]) -> Result<&'a mut [u8], SampleError> {
        let Part { rows, first, count } = self.part;
        match (rows.zip(self.store.direct), self.store.fixed_bytes) {
            (Some((rows, field)), Some(bytes)) => {
                Ok(&mut rows.column(field)[first * bytes..][..count * bytes])
            }
            (Some((rows, field)), None) => rows.row(first, field, shape),
            (None, _) => self.store.room(count, shape),
        }
    }
}

/// The rows that the source fills.
pub struct SourceRows<'a> {
    pub stores: &'a mut [Store],
    pub part: Part<'a>,
}

impl Rows for SourceRows<'_> {
    fn column(&mut self, field: usize) -> &mut [u8] {
        let store = &mut self.stores[field];
        let shape = store.field.fixed_shape().expect("only a field of fixed shape has a column");
        let output = Output { store, part: self.part.reborrow() };
        output.room(&shape).expect("a field admits its own shape")
    }

    fn row(&mut self, row: usize, field: usize, shape: &[usize]) -> Result<&mut [u8], SampleError> {
        let store = &mut self.stores[field];
        if let (Some(rows), Some(field)) = (&mut self.part.rows, store.direct) {
            return rows.row(self.part.first + row, field, shape);
        }
        let all = store.room(self.part.count, shape)?;
        let bytes = all.len() / self.part.count;
        Ok(&mut all[row * bytes..][..bytes])
    }
}
