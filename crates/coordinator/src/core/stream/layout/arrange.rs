//! The shapes of one batch's arrays, and where each of its samples starts in them.

use ringfeed_array::{Field, FieldKind, Merge, Sample, Shape, index, merged_shape};
use ringfeed_plan::{Chunk, Pick};
use ringfeed_protocol::form::{Output, Role};
use ringfeed_protocol::header::{Column, Header};
use ringfeed_protocol::message::Failure;

use super::{HUGE, Layout, Shapes, elements, grow, name};

/// A batch laid out.
pub struct Arranged {
    pub columns: Vec<Column>,
    /// The size of its slot.
    pub len: usize,
    /// In the key field, or with no key in every array; and how many of those are padding.
    pub elements: u64,
    pub padding: u64,
    pub(super) shapes: Shapes,
    /// For each output that holds samples: the element at which each starts, and then the element
    /// at which the padding rows start.
    pub(super) starts: Vec<Vec<usize>>,
}

impl Layout {
    pub fn arrange(&self, chunk: &Chunk<Pick>, shapes: Shapes) -> Result<Arranged, Failure> {
        let len = Header::room(&self.outputs, chunk.samples.len());
        let (columns, starts) = Default::default();
        let mut batch = Arranged { columns, len, elements: 0, padding: 0, shapes, starts };
        for output in &self.outputs {
            if let Some(at) =
                output.source().filter(|&at| self.hf || output.role == Role::Packed(at))
            {
                self.require_keys_length(at, chunk, &batch.shapes)?;
            }
            let (shape, extents) = match output.role {
                Role::Field(at) => self.merged(output, at, chunk, &batch.shapes),
                Role::Packed(_) => self.packed(chunk),
                Role::Positions | Role::Segments => (self.packed_shape(chunk), vec![]),
                Role::Attention => (batch.columns[0].shape.clone(), vec![]),
                Role::Boundaries => (Shape::from_elem(self.sequence_count(chunk) + 1, 1), vec![]),
                Role::Longest | Role::False => (Shape::new(), vec![]),
            };
            if self.pack.is_some()
                && output.role == Role::Positions
                && elements(&shape) > i32::MAX as usize
            {
                let why = "a packed batch may have at most 2^31 - 1 elements; lower batch.size";
                return Err(Failure::Daemon(why.into()));
            }
            let (dtype, offset) = (output.field.dtype, batch.len);
            batch.len = grow(offset, index::byte_size(&shape, dtype).unwrap_or(HUGE));
            let strides = index::contiguous_strides(&shape).unwrap_or_default();
            batch.columns.push(Column { dtype, shape, strides, offset, extents });
        }
        // Nothing is measured in a batch so large that its sizes would overflow.
        if batch.len < HUGE {
            batch.starts =
                (0..self.outputs.len()).map(|at| self.starts(at, chunk, &batch)).collect();
            for at in self.measured() {
                let all = elements(&batch.columns[at].shape) as u64;
                batch.padding += all - self.real_elements(at, chunk, &batch) as u64;
                batch.elements += all;
            }
        }
        Ok(batch)
    }

    /// The outputs whose padding is counted: the key's, or with no key every array of samples.
    fn measured(&self) -> impl Iterator<Item = usize> {
        let counts = |at: &usize| match (self.outputs[*at].source(), self.key) {
            (Some(field), Some(key)) => field == key,
            (Some(field), None) => self.fields[field].kind == FieldKind::Array,
            (None, _) => false,
        };
        (0..self.outputs.len()).filter(counts).take(self.key.map_or(usize::MAX, |_| 1))
    }

    /// Packed fields and a model's labels go with the key element by element.
    fn require_keys_length(
        &self,
        at: usize,
        chunk: &Chunk<Pick>,
        shapes: &Shapes,
    ) -> Result<(), Failure> {
        let Some(key) = self.key.filter(|&key| key != at) else { return Ok(()) };
        for (row, &pick) in chunk.samples.iter().enumerate() {
            let [own, keys] = [at, key].map(|field| self.shape(shapes, field, row)[0]);
            if own != keys {
                let (sample, [name, key]) =
                    (name(&self.order, pick), [at, key].map(|at| &self.fields[at].name));
                return Err(Failure::Sample(format!(
                    "\"{name}\" of {sample} has length {own} and \"{key}\" has {keys}, but packing \
                     and format = \"hf\" need them equally long"
                )));
            }
        }
        Ok(())
    }

    fn real_elements(&self, at: usize, chunk: &Chunk<Pick>, batch: &Arranged) -> usize {
        let (output, column) = (&self.outputs[at], &batch.columns[at]);
        match output.field.fixed_shape() {
            Some(shape) => elements(&shape) * chunk.samples.len(),
            None if output.field.shape.len() == 1 => column.extents.iter().sum(),
            None => column.extents.chunks(output.field.shape.len()).map(elements).sum(),
        }
    }

    /// The smallest shape that holds each sample. With none, an extent that varies is 1.
    fn largest(&self, at: usize, count: usize, shapes: &Shapes) -> Shape {
        let Field { dtype, ref shape, .. } = self.fields[at];
        if let ([None], Some(&longest)) = (&shape[..], shapes[at].iter().max()) {
            return Shape::from_elem(longest, 1);
        }
        let all = shapes[at].chunks_exact(shape.len().max(1)).take(count);
        match merged_shape(all.map(|shape| Sample { index: 0, dtype, shape })) {
            Ok((_, largest)) => largest,
            Err(_) => shape.iter().map(|known| known.unwrap_or(1)).collect(),
        }
    }

    /// The shape and the extents of a column with one row for each sample.
    fn merged(
        &self,
        output: &Output,
        at: usize,
        chunk: &Chunk<Pick>,
        shapes: &Shapes,
    ) -> (Shape, Vec<usize>) {
        let count = chunk.samples.len();
        let rows = if self.pack.is_some() { count.max(1) } else { chunk.rows };
        let mut largest = self.largest(at, count, shapes);
        let first = |field, row| self.shape(shapes, field, row).first().copied();
        // A field as long as the key in every sample, such as its labels, is padded like it.
        let length = chunk.length.zip(self.key).filter(|&(_, key)| {
            !matches!(output.merge, Merge::Concat(_))
                && output.field.shape.first() == Some(&None)
                && (0..count).all(|row| first(at, row) == first(key, row))
        });
        let mut total = 0;
        if let Merge::Concat(axis) = output.merge {
            let spans = (0..count).map(|row| self.shape(shapes, at, row)[axis]);
            total = match self.fields[at].shape[axis] {
                Some(known) => known.saturating_mul(rows),
                None if count == 0 => usize::from(output.field.kind == FieldKind::Array),
                None => spans.fold(0, usize::saturating_add),
            };
        }
        if let Some((length, _)) = length {
            largest[0] = if count == 0 { length } else { largest[0].max(length) };
        }
        let extents = match &self.fixed[at] {
            _ if output.field.is_fixed() => Vec::new(),
            Some((shape, _)) => shape.repeat(count),
            None => shapes[at].clone(),
        };
        (output.merge.shape(largest, rows, total), extents)
    }

    /// The same for a packed column. It has one axis besides its rows, and its extents are their fills.
    fn packed(&self, chunk: &Chunk<Pick>) -> (Shape, Vec<usize>) {
        let mut fills = vec![0; chunk.count];
        for segment in &chunk.segments {
            fills[segment.row] += segment.len;
        }
        (self.packed_shape(chunk), fills)
    }

    fn packed_shape(&self, chunk: &Chunk<Pick>) -> Shape {
        [chunk.rows, self.pack.map_or(0, |(length, _)| length)][..].into()
    }

    fn starts(&self, at: usize, chunk: &Chunk<Pick>, batch: &Arranged) -> Vec<usize> {
        let (output, strides) = (&self.outputs[at], &batch.columns[at].strides);
        let mut starts = Vec::with_capacity(chunk.samples.len() + 1);
        let mut next = 0;
        match output.role {
            Role::Field(_) if !matches!(output.merge, Merge::Concat(_)) => {
                let step = output.merge.split(strides).0;
                return (0..=chunk.samples.len()).map(|row| row * step).collect();
            }
            Role::Field(field) => {
                let step = output.merge.split(strides).0;
                for row in 0..chunk.samples.len() {
                    starts.push(next);
                    next += step * output.merge.span(self.shape(&batch.shapes, field, row));
                }
            }
            Role::Packed(_) => {
                for segment in &chunk.segments {
                    next = next.max(segment.row * strides[0]);
                    starts.push(next);
                    next += segment.len;
                }
                next = chunk.count * strides[0];
            }
            _ => {}
        }
        starts.push(next);
        starts
    }
}
