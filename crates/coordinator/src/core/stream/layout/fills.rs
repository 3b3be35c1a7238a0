//! What a helper thread must write to finish a slot: collation, padding, and the arrays that follow
//! from the samples' lengths.

use std::ops::Range;

use ringfeed_array::{DType, Scalar, Shape, Strides};
use ringfeed_plan::{Chunk, Pick, Segment};
use ringfeed_protocol::form::{HF_LABELS, Role};
use ringfeed_protocol::message::{Place, StreamId};

use super::{Arranged, Held, IGNORED, Layout, elements, within};

/// The writes that finish one slot.
#[derive(Debug)]
pub struct Collation {
    pub stream: StreamId,
    /// Numbers the stream's collations. It is not a step.
    pub batch: u64,
    pub fills: Vec<Fill>,
}

/// Writes the background over all of `target`, then the runs, then the ramps.
#[derive(Debug)]
pub struct Fill {
    pub target: Place,
    pub dtype: DType,
    pub background: Option<Scalar>,
    /// The runs' own dtype. If it is another, they are integers to be widened.
    pub from: DType,
    /// Of a run's axes in the target.
    pub strides: Strides,
    pub runs: Vec<Run>,
    pub ramps: Vec<Ramp>,
}

/// Bytes of the sample ring that go to element `at`. With no shape they stay one run.
#[derive(Debug)]
pub struct Run {
    pub from: Place,
    pub at: usize,
    pub shape: Option<Shape>,
}

/// Elements that start at `first` and go up by `step`.
#[derive(Debug)]
pub struct Ramp {
    pub elements: Range<usize>,
    pub first: i64,
    pub step: i64,
}

fn constant(elements: Range<usize>, value: i64) -> Ramp {
    Ramp { elements, first: value, step: 0 }
}

impl Layout {
    /// The stretches of a flattened packed batch that must not attend to each other, each with its
    /// number in its row. A row's padding is one, with number 0. None is empty.
    fn sequences(&self, chunk: &Chunk<Pick>) -> Vec<(Range<usize>, i64)> {
        let length = self.pack.map_or(0, |(length, _)| length);
        let (mut all, mut segments) = (Vec::new(), chunk.segments.iter().peekable());
        for row in 0..chunk.rows {
            let (mut start, mut number) = (row * length, 0);
            while let Some(segment) = segments.next_if(|segment| segment.row == row) {
                number += 1;
                all.push((start..start + segment.len, number));
                start += segment.len;
            }
            all.push((start..(row + 1) * length, 0));
        }
        all.retain(|(stretch, _)| !stretch.is_empty());
        all
    }

    /// How many of those there are, without listing the padding rows.
    pub(super) fn sequence_count(&self, chunk: &Chunk<Pick>) -> usize {
        let is_full = |row: &&[Segment]| {
            self.pack
                .is_some_and(|(length, _)| row.iter().map(|part| part.len).sum::<usize>() == length)
        };
        let full_rows = chunk.segments.chunk_by(|a, b| a.row == b.row).filter(is_full).count();
        chunk.segments.iter().filter(|part| part.len > 0).count() + chunk.rows - full_rows
    }

    /// All that is left to write. With no `held` samples, workers have written theirs in place.
    pub fn fills(
        &self,
        slot: Place,
        chunk: &Chunk<Pick>,
        batch: &Arranged,
        held: Option<&[Held]>,
    ) -> Vec<Fill> {
        let sequences = if self.pack.is_some() { self.sequences(chunk) } else { Vec::new() };
        let stretches = || sequences.iter().map(|(stretch, _)| stretch.clone());
        let mut fills = Vec::new();
        for (at, (output, column)) in self.outputs.iter().zip(&batch.columns).enumerate() {
            let (dtype, range) = (column.dtype, column.range().unwrap_or_default());
            let (strides, runs, ramps) = Default::default();
            let (target, background) = (within(slot, range), Some(self.pads[at]));
            let mut fill = Fill { target, dtype, background, from: dtype, strides, runs, ramps };
            match (output.source(), held) {
                (Some(field), Some(held)) => self.collate(&mut fill, at, field, chunk, batch, held),
                (Some(_), None) => {
                    let written =
                        (batch.starts[at][chunk.samples.len()] * dtype.size()).min(target.len);
                    fill.target = within(target, written..target.len);
                }
                (None, _) => {}
            }
            fill.ramps = match output.role {
                // The token before a sample's first belongs to another sample.
                Role::Packed(_) if self.hf && output.field.name == HF_LABELS => {
                    stretches().map(|all| constant(all.start..all.start + 1, IGNORED)).collect()
                }
                Role::Positions => {
                    stretches().map(|elements| Ramp { elements, first: 0, step: 1 }).collect()
                }
                Role::Segments => {
                    sequences.iter().map(|(all, id)| constant(all.clone(), *id)).collect()
                }
                Role::Boundaries => stretches()
                    .zip(1..)
                    .map(|(all, at)| constant(at..at + 1, all.end as i64))
                    .collect(),
                Role::Attention => {
                    let rows = batch.starts[0].iter().zip(&batch.columns[0].extents);
                    rows.map(|(&start, len)| constant(start..start + len, 1)).collect()
                }
                Role::Longest => {
                    vec![constant(0..1, stretches().map(|all| all.len()).max().unwrap_or(0) as i64)]
                }
                Role::Field(_) | Role::Packed(_) | Role::False => Vec::new(),
            };
            if fill.target.len > 0 {
                fills.push(fill);
            }
        }
        fills
    }

    fn collate(
        &self,
        fill: &mut Fill,
        at: usize,
        field: usize,
        chunk: &Chunk<Pick>,
        batch: &Arranged,
        held: &[Held],
    ) {
        let output = &self.outputs[at];
        let (is_contiguous, size) =
            (Layout::is_contiguous(output), self.fields[field].dtype.size());
        fill.from = self.fields[field].dtype;
        fill.strides = output.merge.split(&batch.columns[at].strides).1.into();
        let mut covered = 0;
        for (row, (held, &start)) in held.iter().zip(&batch.starts[at]).enumerate() {
            let (mut from, whole) = self.locate(held, field);
            let mut count = elements(whole);
            let shape = (!is_contiguous).then(|| Shape::from_slice(whole));
            if let Role::Packed(_) = output.role {
                let segment = &chunk.segments[row];
                from.offset += segment.from * size;
                count = segment.len;
            }
            (from.len, covered) = (count * size, covered + count);
            match fill.runs.last_mut() {
                _ if count == 0 => {}
                Some(last)
                    if is_contiguous
                        && (last.from.segment, last.from.range().end)
                            == (from.segment, from.offset)
                        && last.at * size + last.from.len == start * size =>
                {
                    last.from.len += from.len;
                }
                _ => fill.runs.push(Run { from, at: start, shape }),
            }
        }
        if covered * fill.dtype.size() == fill.target.len {
            fill.background = None;
        }
    }
}
