//! The rows of one task: places in a slot or in a sample ring.

use std::ops::Range;

use ringfeed_array::{Field, index};
use ringfeed_protocol::message::{Outcome, Task};
use ringfeed_shm::Segment;
use ringfeed_source::{Rows, SampleError};

const UNWRITTEN: usize = usize::MAX;

pub struct TaskRows<'a> {
    task: &'a Task,
    fields: &'a [Field],
    segment: &'a Segment,
    /// Laid out as [`Outcome::Loaded`] says.
    shapes: Vec<usize>,
    /// Where each field's part of `shapes` starts.
    starts: Vec<usize>,
    /// Bytes of heap that the rows so far need, which may be more than there is.
    needed: usize,
    /// Takes the rows that do not fit, so that the task can learn its whole size.
    spill: Vec<u64>,
}

impl<'a> TaskRows<'a> {
    /// `None` if the task's ranges do not suit the fields or the segment.
    pub fn new(task: &'a Task, fields: &'a [Field], segment: &'a Segment) -> Option<TaskRows<'a>> {
        let rows = task.samples.len();
        let suits = |range: &Range<usize>, align| {
            segment.pointer(range).is_some() && range.start.is_multiple_of(align)
        };
        let column_suits = |(field, column): (&Field, &Range<usize>)| {
            suits(column, field.dtype.size())
                && field.fixed_bytes().unwrap_or(0).checked_mul(rows) == Some(column.len())
        };
        if task.columns.len() != fields.len()
            || !fields.iter().zip(&task.columns).all(column_suits)
            || !suits(&task.heap, 8)
        {
            return None;
        }
        let (mut starts, mut total) = (Vec::with_capacity(fields.len()), 0);
        for field in fields {
            starts.push(total);
            total += if field.is_fixed() { 0 } else { rows * (1 + field.shape.len()) };
        }
        let shapes = vec![UNWRITTEN; total];
        Some(TaskRows { task, fields, segment, shapes, starts, needed: 0, spill: Vec::new() })
    }

    /// What to tell the coordinator, or the row and the field that the source left out.
    pub fn finish(self) -> Result<Outcome, (usize, &'a Field)> {
        for (field, start) in self.fields.iter().zip(&self.starts).filter(|(f, _)| !f.is_fixed()) {
            let offset = |row| self.shapes[start + row * (1 + field.shape.len())];
            if let Some(row) = (0..self.task.samples.len()).find(|&row| offset(row) == UNWRITTEN) {
                return Err((row, field));
            }
        }
        Ok(if self.needed > self.task.heap.len() {
            Outcome::Overflow(self.needed)
        } else {
            Outcome::Loaded(self.shapes)
        })
    }

    /// `range` must lie inside one of the task's ranges.
    fn bytes(&mut self, range: Range<usize>) -> &mut [u8] {
        // SAFETY: the coordinator gives a task's ranges to this worker alone until it has answered
        // or exited, and the borrow of `self` allows only one slice at a time.
        unsafe { self.segment.bytes_mut(range) }.expect("`new` checked the task's ranges")
    }
}

impl Rows for TaskRows<'_> {
    fn column(&mut self, field: usize) -> &mut [u8] {
        assert!(self.fields[field].is_fixed(), "a field whose shape varies has no column");
        self.bytes(self.task.columns[field].clone())
    }

    fn row(&mut self, row: usize, field: usize, shape: &[usize]) -> Result<&mut [u8], SampleError> {
        let (sample, declared) = (self.task.samples[row], &self.fields[field]);
        let refuse = |why: &str| {
            let name = &declared.name;
            SampleError::new(format!("\"{name}\" of sample {sample} has shape {shape:?}, {why}"))
        };
        if !declared.admits(shape) {
            return Err(refuse("which is not the field's"));
        }
        let len = index::byte_size(shape, declared.dtype).map_err(|_| refuse("too large"))?;
        if declared.is_fixed() {
            return Ok(&mut self.column(field)[row * len..][..len]);
        }
        let offset = self.needed;
        self.needed = offset.saturating_add(len.next_multiple_of(8));
        let entry = &mut self.shapes[self.starts[field] + row * (1 + shape.len())..];
        entry[0] = offset;
        entry[1..][..shape.len()].copy_from_slice(shape);
        if self.needed <= self.task.heap.len() {
            let start = self.task.heap.start + offset;
            return Ok(self.bytes(start..start + len));
        }
        let words = len.div_ceil(8).saturating_sub(self.spill.len());
        self.spill.try_reserve(words).map_err(|_| refuse("too large for this machine's memory"))?;
        self.spill.resize(self.spill.len() + words, 0);
        Ok(&mut bytemuck::cast_slice_mut(&mut self.spill)[..len])
    }
}
