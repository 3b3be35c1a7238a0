//! The rows of one task: places in a slot or in a sample ring.

use std::ops::Range;

use ringfeed_array::{Field, fill, index};
use ringfeed_protocol::message::{Outcome, Target, Task};
use ringfeed_shm::Segment;
use ringfeed_source::{Rows, SampleError};

const UNWRITTEN: usize = usize::MAX;

pub struct TaskRows<'a> {
    task: &'a Task,
    fields: &'a [Field],
    segment: &'a Segment,
    /// Laid out as [`Outcome::Loaded`] says. For a slot it only records which rows were written.
    shapes: Vec<usize>,
    skipped: Vec<usize>,
    /// For each field whose shape varies: how many such fields and how many of their axes come before.
    before: Vec<Option<(usize, usize)>>,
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
        let (mut varying, mut axes) = (0, 0);
        let before = fields.iter().map(|field| {
            let before = (!field.is_fixed()).then_some((varying, axes))?;
            (varying, axes) = (varying + 1, axes + field.shape.len());
            Some(before)
        });
        let before = before.collect();
        if let Target::Slot { cells, pads } = &task.target
            && (cells.len() != rows * (2 * varying + axes) || pads.len() != fields.len())
        {
            return None;
        }
        let (shapes, skipped, spill) = (vec![UNWRITTEN; rows * (varying + axes)], vec![], vec![]);
        Some(TaskRows { task, fields, segment, shapes, skipped, before, needed: 0, spill })
    }

    /// Where a row's entry lies in a table whose entries have `words` words before the extents.
    #[inline]
    fn entry(&self, field: usize, row: usize, words: usize) -> Option<Range<usize>> {
        let ((varying, axes), len) = (self.before[field]?, words + self.fields[field].shape.len());
        let start = self.task.samples.len() * (words * varying + axes) + row * len;
        Some(start..start + len)
    }

    /// What to tell the coordinator, or the row and the field that the source left out.
    pub fn finish(mut self) -> Result<Outcome, (usize, &'a Field)> {
        self.skipped.sort_unstable();
        for (at, field) in self.fields.iter().enumerate().filter(|(_, field)| !field.is_fixed()) {
            let is_missing = |row: &usize| {
                self.entry(at, *row, 1).is_some_and(|entry| self.shapes[entry.start] == UNWRITTEN)
                    && self.skipped.binary_search(row).is_err()
            };
            if let Some(row) = (0..self.task.samples.len()).find(is_missing) {
                return Err((row, field));
            }
        }
        Ok(match self.task.target {
            _ if self.needed > self.task.heap.len() => Outcome::Overflow(self.needed),
            Target::Ring { .. } => Outcome::Loaded { shapes: self.shapes, skipped: self.skipped },
            Target::Slot { .. } => Outcome::Loaded { shapes: Vec::new(), skipped: Vec::new() },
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
        let say = |why: &str| {
            format!("\"{}\" of sample {sample} has shape {shape:?}, {why}", declared.name)
        };
        // Whether the sample fits its room depends on an index or on this machine.
        let refuse = |why: &str| SampleError::io(say(why));
        if !declared.admits(shape) {
            return Err(SampleError::new(say("which is not the field's")));
        }
        let len = index::byte_size(shape, declared.dtype)
            .map_err(|_| SampleError::new(say("too large")))?;
        let Some(entry) = self.entry(field, row, 1) else {
            return Ok(&mut self.column(field)[row * len..][..len]);
        };
        let offset = self.needed;
        self.shapes[entry.start] = offset;
        if let Target::Slot { cells, pads } = &self.task.target {
            let (heap, cell) = (&self.task.heap, self.entry(field, row, 2).unwrap_or_default());
            let (start, end, planned) =
                (cells[cell.start], cells[cell.start + 1], &cells[cell][2..]);
            if !planned.iter().eq(shape) {
                return Err(refuse(&format!(
                    "but {planned:?} by source.sizes or the length index, or as the source told beforehand"
                )));
            }
            if start.saturating_add(len) > end || end > heap.len() {
                return Err(refuse("for which its slot has no room"));
            }
            let (row, rest) = self.bytes(heap.start + start..heap.start + end).split_at_mut(len);
            if !rest.is_empty() {
                fill(rest, &pads[field]);
            }
            return Ok(row);
        }
        self.needed = offset.saturating_add(len.next_multiple_of(8));
        self.shapes[entry][1..].copy_from_slice(shape);
        if self.needed <= self.task.heap.len() {
            let start = self.task.heap.start + offset;
            return Ok(self.bytes(start..start + len));
        }
        let words = len.div_ceil(8).saturating_sub(self.spill.len());
        self.spill.try_reserve(words).map_err(|_| refuse("too large for this machine's memory"))?;
        self.spill.resize(self.spill.len() + words, 0);
        Ok(&mut bytemuck::cast_slice_mut(&mut self.spill)[..len])
    }

    fn skip(&mut self, row: usize) -> Result<(), SampleError> {
        if self.task.target != (Target::Ring { may_skip: true }) {
            let sample = self.task.samples[row];
            let why = "was filtered out, but source.sizes or the length index says that it is kept";
            return Err(SampleError::io(format!("sample {sample} {why}")));
        }
        self.skipped.push(row);
        Ok(())
    }
}
