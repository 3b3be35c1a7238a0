//! A batch, and views of its fields.

use std::ops::Range;
use std::sync::Arc;

use ndarray::{ArrayD, ArrayViewD, IxDyn};
use ringfeed_array::{DType, Element, FieldKind, Shape, real_elements};
use ringfeed_protocol::form::Output;
use ringfeed_protocol::header::{ALIGN, Column, Header};
use ringfeed_protocol::message::Place;
use ringfeed_protocol::printable;
use ringfeed_shm::Segment;

use crate::lease::Hold;
use crate::{Error, State};

/// One step's samples. It never changes, and its slot returns to the ring when it is dropped.
#[derive(Debug)]
pub struct Batch {
    header: Header,
    outputs: Arc<[Output]>,
    epoch: u64,
    state: State,
    /// The slot's first byte, which `memory` keeps alive. Every column lies inside the slot.
    start: *mut u8,
    memory: Memory,
}

#[derive(Debug)]
#[expect(dead_code, reason = "the fields are there to be dropped")]
enum Memory {
    Slot(Arc<Segment>, Arc<Hold>),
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
    /// `None` if the slot does not hold a batch of `outputs`.
    pub(crate) fn in_slot(
        segment: Arc<Segment>,
        place: Place,
        hold: Arc<Hold>,
        outputs: &Arc<[Output]>,
        epoch: u64,
        state: State,
    ) -> Option<Batch> {
        let start = segment.pointer(&place.range()).filter(|at| at.addr().is_multiple_of(ALIGN))?;
        // SAFETY: the daemon does not write to a slot between publishing it and its release.
        let header = Header::read(unsafe { segment.bytes(place.range()) }?, outputs)?;
        let outputs = Arc::clone(outputs);
        Some(Batch { header, outputs, epoch, state, start, memory: Memory::Slot(segment, hold) })
    }

    /// The same batch in memory of its own, with its slot released.
    pub(crate) fn into_copy(self) -> Batch {
        let len = self.header.columns.iter().map(|column| extent(column).end).max().unwrap_or(0);
        let mut copy = Vec::<Block>::with_capacity(len.div_ceil(ALIGN));
        let start = copy.as_mut_ptr().cast::<u8>();
        // SAFETY: the slot has `len` bytes, since every column lies in it, and so has the new
        // allocation. The vector stays empty: it only owns the memory, and never reads it.
        unsafe { start.copy_from_nonoverlapping(self.start, len) };
        Batch { start, memory: Memory::Copy(copy), ..self }
    }

    /// The number of real rows. Padding rows come after them.
    pub fn count(&self) -> usize {
        self.header.count
    }

    /// One bool for each row: false for padding.
    pub fn mask(&self) -> Vec<bool> {
        (0..self.header.rows).map(|row| row < self.count()).collect()
    }

    /// Each real row's index in its source. A packed batch has one for each segment.
    pub fn indices(&self) -> &[u64] {
        &self.header.indices
    }

    pub fn epoch(&self) -> u64 {
        self.epoch
    }

    /// Its number in its epoch, from 0.
    pub fn step(&self) -> u64 {
        self.header.step
    }

    /// Resumes after this batch. A chunk that is not its step's last resumes with the step's first.
    pub fn state(&self) -> State {
        self.state.clone()
    }

    /// Which source of a mix each of [`indices`](Batch::indices) is from; 0 for any other source.
    pub fn sources(&self) -> Vec<u32> {
        let mut sources = self.header.sources.clone();
        sources.resize(self.header.indices.len(), 0);
        sources
    }

    /// False if `batch.sizes` has cut this step into chunks, and more of them follow.
    pub fn last_chunk(&self) -> bool {
        self.header.last_chunk
    }

    /// The real elements of the key field, or else the samples, in this step over all ranks, and
    /// over the whole group of steps with `accumulate`. With `length_field`, it is the sum of that
    /// field, rounded up. There is none under `shard = "rank"`.
    pub fn step_elements(&self) -> Option<u64> {
        self.header.step_elements
    }

    /// The name and the dtype of each field.
    pub fn fields(&self) -> impl Iterator<Item = (&str, DType)> {
        self.outputs.iter().map(|Output { field, .. }| (field.name.as_str(), field.dtype))
    }

    /// A field as an array, with the rows first unless the spec says otherwise. It starts on a
    /// multiple of 64 bytes.
    pub fn array<T: Element>(&self, name: &str) -> Result<ArrayViewD<'_, T>, Error> {
        let (_, column) = self.find(name, Some(FieldKind::Array))?;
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

    /// The real rows of a field that holds bytes, such as undecoded images. Text is UTF-8, and a
    /// nested value is its JSON text, which may have `NaN` and `Infinity` as Python writes them.
    pub fn bytes(&self, name: &str) -> Result<Vec<&[u8]>, Error> {
        let (_, column) = self.find(name, Some(FieldKind::Bytes))?;
        let mut rest = self.data(column);
        Ok(column.extents.iter().filter_map(|&len| rest.split_off(..len)).collect())
    }

    /// Each real row's extent on its first axis, before padding.
    pub fn lengths(&self, name: &str) -> Result<Vec<u64>, Error> {
        let (_, _, shapes) = self.row_shapes(name, None)?;
        let lengths: Option<_> = shapes.iter().map(|shape| Some(*shape.first()? as u64)).collect();
        lengths.ok_or_else(|| refuse(name, "holds one number a sample, which has no length"))
    }

    /// An array of the field's shape: true where an element is real, and false on padding.
    pub fn token_mask(&self, name: &str) -> Result<ArrayD<bool>, Error> {
        let (output, column, shapes) = self.row_shapes(name, Some(FieldKind::Array))?;
        let shapes: Vec<&[usize]> = shapes.iter().map(|shape| &shape[..]).collect();
        real_elements(output.merge, &column.shape, &shapes)
            .and_then(|mask| ArrayD::from_shape_vec(IxDyn(&column.shape), mask).ok())
            .ok_or_else(|| refuse(name, "has rows that do not fit it"))
    }

    /// Each real row's shape before padding.
    fn row_shapes(
        &self,
        name: &str,
        kind: Option<FieldKind>,
    ) -> Result<(&Output, &Column, Vec<Shape>), Error> {
        let (output, column) = self.find(name, kind)?;
        let shapes = match output.field.fixed_shape() {
            _ if output.source().is_none() => return Err(refuse(name, "does not hold samples")),
            Some(shape) => vec![shape; self.header.indices.len()],
            None => column.extents.chunks(output.field.shape.len()).map(Shape::from).collect(),
        };
        Ok((output, column, shapes))
    }

    fn find(&self, name: &str, kind: Option<FieldKind>) -> Result<(&Output, &Column), Error> {
        let at = self.fields().position(|(other, _)| other == name).ok_or_else(|| {
            let names: Vec<_> = self.fields().map(|(name, _)| name).collect();
            refuse(name, format!("is not in the batch, which has: {}", names.join(", ")))
        })?;
        match (self.outputs[at].field.kind, kind) {
            (own, Some(FieldKind::Array)) if own != FieldKind::Array => {
                Err(refuse(name, format!("holds {}", own.contents())))
            }
            (FieldKind::Array, Some(FieldKind::Bytes)) => Err(refuse(name, "is an array")),
            _ => Ok((&self.outputs[at], &self.header.columns[at])),
        }
    }

    fn data(&self, column: &Column) -> &[u8] {
        let range = extent(column);
        // SAFETY: the column lies inside memory that lives as long as `self` and has no writer.
        unsafe { std::slice::from_raw_parts(self.start.add(range.start), range.len()) }
    }

    #[doc(hidden)]
    pub fn header(&self) -> &Header {
        &self.header
    }

    /// The segment that its slot is in, unless it is a copy or has a private mapping.
    #[doc(hidden)]
    pub fn segment(&self) -> Option<&Arc<Segment>> {
        match &self.memory {
            Memory::Slot(segment, _) => Some(segment).filter(|segment| !segment.is_private()),
            Memory::Copy(_) => None,
        }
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
