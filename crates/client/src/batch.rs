//! A batch, and views of its fields.

use std::ops::Range;
use std::sync::Arc;

use ndarray::{ArrayViewD, IxDyn};
use ringfeed_array::{DType, Element, Field, FieldKind};
use ringfeed_protocol::header::{ALIGN, Column, Header};
use ringfeed_protocol::message::Place;
use ringfeed_protocol::printable;
use ringfeed_shm::Segment;

use crate::Error;
use crate::lease::Hold;

/// One step's samples. It never changes, and its slot returns to the ring when it is dropped.
#[derive(Debug)]
pub struct Batch {
    header: Header,
    fields: Arc<[Field]>,
    epoch: u64,
    step: u64,
    /// The slot's first byte, which `memory` keeps alive. Every column lies inside the slot.
    start: *mut u8,
    _memory: Memory,
}

#[derive(Debug)]
#[expect(dead_code, reason = "the fields are there to be dropped")]
enum Memory {
    Slot(Arc<Segment>, Hold),
    Copy(Vec<Block>),
}

#[derive(Clone, Copy, Debug)]
#[repr(C, align(64))]
struct Block([u8; ALIGN]);

// SAFETY: `start` points into memory that the batch owns or leases, whichever thread has it.
unsafe impl Send for Batch {}
// SAFETY: no method writes through `start`.
unsafe impl Sync for Batch {}

/// A field as the Python package needs it.
pub struct RawColumn<'a> {
    pub column: &'a Column,
    /// Valid for reading and writing `len` bytes while the batch lives.
    pub data: *mut u8,
    pub len: usize,
}

fn extent(column: &Column) -> Range<usize> {
    column.range().expect("the header was checked when it was read")
}

impl Batch {
    /// `None` if the slot does not hold a batch of `fields`.
    pub(crate) fn in_slot(
        segment: Arc<Segment>,
        place: Place,
        hold: Hold,
        fields: &Arc<[Field]>,
        epoch: u64,
        step: u64,
    ) -> Option<Batch> {
        let start = segment.pointer(&place.range()).filter(|at| at.addr().is_multiple_of(ALIGN))?;
        // SAFETY: the daemon does not write to a slot between publishing it and its release.
        let header = Header::read(unsafe { segment.bytes(place.range()) }?, fields)?;
        let fields = Arc::clone(fields);
        Some(Batch { header, fields, epoch, step, start, _memory: Memory::Slot(segment, hold) })
    }

    /// The same batch in memory of its own, with its slot released.
    pub(crate) fn into_copy(self) -> Batch {
        let len = self.header.columns.iter().map(|column| extent(column).end).max().unwrap_or(0);
        let mut copy = Vec::<Block>::with_capacity(len.div_ceil(ALIGN));
        let start = copy.as_mut_ptr().cast::<u8>();
        // SAFETY: the slot has `len` bytes, since every column lies in it, and so has the new
        // allocation. The vector stays empty: it only owns the memory, and never reads it.
        unsafe { start.copy_from_nonoverlapping(self.start, len) };
        Batch { start, _memory: Memory::Copy(copy), ..self }
    }

    pub(crate) fn generation(&self) -> u64 {
        self.header.generation
    }

    /// The number of real rows. Padding rows come after them.
    pub fn count(&self) -> usize {
        self.header.indices.len()
    }

    /// One bool for each row: false for padding.
    pub fn mask(&self) -> Vec<bool> {
        (0..self.header.rows).map(|row| row < self.count()).collect()
    }

    /// Each real row's index in the source.
    pub fn indices(&self) -> &[u64] {
        &self.header.indices
    }

    pub fn epoch(&self) -> u64 {
        self.epoch
    }

    /// Its number in its epoch, from 0.
    pub fn step(&self) -> u64 {
        self.step
    }

    /// The name and the dtype of each field.
    pub fn fields(&self) -> impl Iterator<Item = (&str, DType)> {
        self.fields.iter().map(|field| (field.name.as_str(), field.dtype))
    }

    /// A field as an array whose first axis is the rows. It starts on a multiple of 64 bytes.
    pub fn array<T: Element>(&self, name: &str) -> Result<ArrayViewD<'_, T>, Error> {
        let column = self.find(name, Some(FieldKind::Array))?;
        if column.dtype != T::DTYPE {
            return Err(refuse(name, format!("is {}, not {}", column.dtype, T::DTYPE)));
        }
        let bytes = self.data(column);
        if T::DTYPE == DType::Bool && bytes.iter().any(|&byte| byte > 1) {
            return Err(refuse(name, "holds a bool that is neither 0 nor 1"));
        }
        // SAFETY: the bytes are a contiguous array of this shape and of `T`'s dtype, on a multiple
        // of `ALIGN`. Any bits are a value of every element type but bool, which was checked.
        Ok(unsafe { ArrayViewD::from_shape_ptr(IxDyn(&column.shape), bytes.as_ptr().cast()) })
    }

    /// The real rows of a field that holds bytes, such as undecoded images.
    pub fn bytes(&self, name: &str) -> Result<Vec<&[u8]>, Error> {
        let column = self.find(name, Some(FieldKind::Bytes))?;
        let mut rest = self.data(column);
        Ok(column.lengths.iter().filter_map(|&len| rest.split_off(..len as usize)).collect())
    }

    /// Each real row's extent on its first axis, before padding.
    pub fn lengths(&self, name: &str) -> Result<Vec<u64>, Error> {
        let column = self.find(name, None)?;
        match column.shape.get(1) {
            _ if column.lengths.len() == self.count() => Ok(column.lengths.clone()),
            Some(&fixed) => Ok(vec![fixed as u64; self.count()]),
            None => Err(refuse(name, "holds one number a sample, which has no length")),
        }
    }

    fn find(&self, name: &str, kind: Option<FieldKind>) -> Result<&Column, Error> {
        let at = self.fields.iter().position(|field| field.name == name).ok_or_else(|| {
            let names: Vec<_> = self.fields().map(|(name, _)| name).collect();
            refuse(name, format!("is not in the batch, which has: {}", names.join(", ")))
        })?;
        match (self.fields[at].kind, kind) {
            (FieldKind::Bytes, Some(FieldKind::Array)) => Err(refuse(name, "holds bytes")),
            (FieldKind::Array, Some(FieldKind::Bytes)) => Err(refuse(name, "is an array")),
            _ => Ok(&self.header.columns[at]),
        }
    }

    fn data(&self, column: &Column) -> &[u8] {
        let range = extent(column);
        // SAFETY: the column lies inside memory that lives as long as `self` and has no writer.
        unsafe { std::slice::from_raw_parts(self.start.add(range.start), range.len()) }
    }

    #[doc(hidden)]
    pub fn rows(&self) -> usize {
        self.header.rows
    }

    #[doc(hidden)]
    pub fn raw_columns(&self) -> impl Iterator<Item = RawColumn<'_>> {
        self.header.columns.iter().map(|column| {
            let range = extent(column);
            RawColumn { column, data: self.start.wrapping_add(range.start), len: range.len() }
        })
    }
}

fn refuse(name: &str, why: impl std::fmt::Display) -> Error {
    Error::Field(printable(&format!("field \"{name}\" {why}")))
}
