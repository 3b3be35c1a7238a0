//! Where each value of a chain is written: the caller's rows, or scratch memory. One from a cache
//! is read where it lies.

use std::ops::Range;
use std::rc::Rc;

use ringfeed_array::{Field, Shape, index};
use ringfeed_source::{Cache, Rows, SampleError};

use crate::buffer::Buffer;

/// One sample in scratch memory, of a value whose shape varies.
#[derive(Clone, Default)]
struct Cell {
    bytes: Range<usize>,
    shape: Shape,
}

/// One sample's value in a record of a cache.
pub struct Lent {
    pub cache: Rc<dyn Cache>,
    pub found: usize,
    pub bytes: Range<usize>,
    pub shape: Shape,
}

/// The place of one value, for the samples that are being loaded.
pub struct Store {
    pub field: Field,
    /// The size of a sample, if the shape is fixed.
    pub fixed_bytes: Option<usize>,
    /// The caller's field that this value goes straight into, when nothing else needs it but an op
    /// that works on it there.
    pub direct: Option<usize>,
    pub fixed_shape: Shape,
    cells: Vec<Cell>,
    /// The bytes that the cells take.
    pub used: usize,
    scratch: Buffer,
    pub lent: Option<Lent>,
}

impl Store {
    pub fn new(field: Field, direct: Option<usize>) -> Store {
        let (fixed_bytes, fixed_shape) =
            (field.fixed_bytes(), field.fixed_shape().unwrap_or_default());
        let (cells, used, scratch, lent) = Default::default();
        Store { field, fixed_bytes, direct, fixed_shape, cells, used, scratch, lent }
    }

    /// The bytes of `count` samples in scratch memory, and the shape of each. There are several
    /// only if the shape is fixed.
    pub fn get(&self, first: usize, count: usize) -> (&[u8], &[usize]) {
        if let Some(Lent { cache, found, bytes, shape }) = &self.lent {
            return (&cache.record(*found)[bytes.clone()], shape);
        }
        match self.fixed_bytes {
            Some(size) => (&self.scratch.all()[first * size..][..count * size], &self.fixed_shape),
            None => {
                (&self.scratch.all()[self.cells[first].bytes.clone()], &self.cells[first].shape)
            }
        }
    }

    pub fn trim(&mut self) {
        self.scratch.trim();
    }

    /// Forgets the samples, to take `count` others.
    pub fn reset(&mut self, count: usize) {
        self.used = 0;
        if self.fixed_bytes.is_none() && self.cells.len() < count {
            self.cells.resize(count, Cell::default());
        }
    }

    /// Scratch memory for `rows` among `count` samples, each of `shape`.
    fn room(
        &mut self,
        rows: Range<usize>,
        count: usize,
        shape: &[usize],
    ) -> Result<&mut [u8], SampleError> {
        let Field { name, dtype, .. } = &self.field;
        let size = index::byte_size(shape, *dtype).ok().filter(|_| self.field.admits(shape));
        let Some(size) = size else {
            return Err(SampleError::new(format!("field \"{name}\" cannot have shape {shape:?}")));
        };
        if self.fixed_bytes.is_some() {
            return Ok(&mut self.scratch.room(count * size)[rows.start * size..rows.end * size]);
        }
        // Every size is a multiple of the dtype's, so each cell is aligned.
        let start = self.used;
        self.used += size;
        self.cells[rows.start] = Cell { bytes: start..self.used, shape: Shape::from_slice(shape) };
        Ok(self.scratch.room_after(start, size))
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
            (None, _) => {
                self.store.reset(count);
                self.store.room(0..count, count, shape)
            }
        }
    }
}

/// The rows that the source fills.
pub struct SourceRows<'a> {
    pub stores: &'a mut [Store],
    pub part: Part<'a>,
    /// For each row, whether the source has left its sample out.
    pub skipped: &'a mut [bool],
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
        store.room(row..row + 1, self.part.count, shape)
    }

    fn skip(&mut self, row: usize) -> Result<(), SampleError> {
        self.skipped[row] = true;
        Ok(())
    }
}
