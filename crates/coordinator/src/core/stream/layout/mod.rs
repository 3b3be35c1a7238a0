//! Where a stream's samples lie: in the sample ring, and in the arrays of a slot.

mod arrange;
mod fills;
mod piece;

use std::collections::BTreeSet;
use std::ops::Range;

use ringfeed_array::{Field, FieldKind, Merge, Number, Scalar, Shape};
use ringfeed_plan::{Batching, Chunk, Order, Overlong, Pick};
use ringfeed_protocol::form::{self, HF_LABELS, Output, Role};
use ringfeed_protocol::header::{ALIGN, Header};
use ringfeed_protocol::message::{Failure, Place, Target};
use ringfeed_protocol::outline::Lengths;
use ringfeed_protocol::spec::{Key, StreamSpec};

pub use arrange::Arranged;
pub use fills::{Collation, Fill, Ramp};
pub use piece::{Held, Piece, Returned};

/// Larger than any budget. Sizes stop growing here, so that they fail and do not overflow.
pub const HUGE: usize = 1 << 61;

/// The label that transformers' losses pass over.
const IGNORED: i64 = -100;

pub struct Layout {
    fields: Vec<Field>,
    /// Each field's shape and size, if all its samples have the same.
    fixed: Vec<Option<(Shape, usize)>>,
    pub key: Option<usize>,
    outputs: Vec<Output>,
    /// Of each output.
    pads: Vec<Scalar>,
    /// The length of a packed row, and whether a sample may be cut to fit.
    pack: Option<(usize, bool)>,
    hf: bool,
    /// For naming samples.
    order: Order,
}

/// For each field whose shape varies, the shapes of a batch's samples, one after another.
pub type Shapes = Vec<Vec<usize>>;

/// A sample as `batch.indices` and `batch.sources` give it.
pub fn name(order: &Order, pick: Pick) -> String {
    match order.locate(pick.sample) {
        (source, index) if order.is_mix() => format!("sample {index} of source {source}"),
        (_, index) => format!("sample {index}"),
    }
}

fn grow(end: usize, len: usize) -> usize {
    end.saturating_add(len).min(HUGE).next_multiple_of(ALIGN)
}

fn within(place: Place, range: Range<usize>) -> Place {
    Place { offset: place.offset + range.start, len: range.len(), ..place }
}

fn elements(shape: &[usize]) -> usize {
    shape.iter().fold(1, |count, &extent| extent.saturating_mul(count))
}

impl Layout {
    pub fn new(spec: &StreamSpec, fields: &[Field], order: Order) -> Result<Layout, Failure> {
        let mut names = BTreeSet::new();
        let fixed = fields.iter().map(|field| {
            let refuse = |why: &str| {
                Failure::Spec(Key::of(&["source"]).error(format!("field \"{}\" {why}", field.name)))
            };
            if field.shape.len() > Field::MAX_RANK {
                Err(refuse(&format!("has more than {} axes", Field::MAX_RANK)))
            } else if !names.insert(&field.name) {
                Err(refuse("is there twice"))
            } else if field.kind != FieldKind::Array
                && *field != (Field { kind: field.kind, ..Field::bytes(&field.name) })
            {
                Err(refuse("holds bytes, but has an array's shape"))
            } else if field.is_fixed() && field.fixed_bytes().is_none() {
                Err(refuse("is too large to address"))
            } else {
                Ok(field.fixed_shape().zip(field.fixed_bytes()))
            }
        });
        let fixed = fixed.collect::<Result<_, _>>()?;
        let keys = spec.layout_keys(fields).map_err(Failure::Spec)?;
        let outputs = form::outputs(spec, fields, &keys);
        let pad = |output: &Output| {
            let Field { dtype, ref name, .. } = output.field;
            let Some(at) = output.source() else { return Scalar::zero(dtype) };
            let number = match fields[at].dtype {
                _ if spec.hf && name == HF_LABELS => IGNORED,
                own if own != dtype => own.integer(keys.pads[at].bytes()),
                _ => return keys.pads[at],
            };
            Scalar::new(dtype, Number::Int(number.into())).unwrap_or(Scalar::zero(dtype))
        };
        let pads = outputs.iter().map(pad).collect();
        let pack = match &spec.rules.batching {
            Batching::Packed(pack) => Some((pack.length, pack.overlong != Overlong::Error)),
            _ => None,
        };
        Ok(Layout {
            fields: fields.to_vec(),
            fixed,
            key: keys.key,
            outputs,
            pads,
            pack,
            hf: spec.hf,
            order,
        })
    }

    pub fn is_fixed(&self) -> bool {
        self.fixed.iter().all(Option::is_some)
    }

    /// Whether a sample may be in more than one segment.
    pub fn cuts_samples(&self) -> bool {
        self.pack.is_some_and(|(_, cuts)| cuts)
    }

    /// Whether each sample is one run of elements in `output`.
    fn is_contiguous(output: &Output) -> bool {
        matches!(output.merge, Merge::First | Merge::Concat(0))
            && output.field.shape.iter().skip(1).all(Option::is_some)
    }

    /// Whether workers can write straight into slots: every shape is known, and every sample lies in
    /// its slot just as a source writes it.
    pub fn suits_slots(&self, lengths: Option<&Lengths>) -> bool {
        let suits = |(at, output): (usize, &Output)| {
            Layout::is_contiguous(output)
                && output.field == self.fields[at]
                && (self.fixed[at].is_some() || lengths.is_some_and(|table| table.knows(at)))
        };
        let mut own = self.outputs.iter().take(self.fields.len()).enumerate();
        !self.hf && !self.cuts_samples() && own.all(suits)
    }

    /// The shapes of `samples` in the fields that `lengths` knows.
    pub fn look_up(&self, lengths: Option<&Lengths>, samples: &[Pick]) -> Shapes {
        let mut shapes = vec![Vec::new(); self.fields.len()];
        if let Some(table) = lengths {
            let samples: Vec<u64> = samples.iter().map(|pick| pick.sample).collect();
            for (at, own) in shapes.iter_mut().enumerate().filter(|(at, _)| table.knows(*at)) {
                table.extents(at, &samples, own);
                own.resize(samples.len() * self.fields[at].shape.len(), 0);
            }
        }
        shapes
    }

    /// An error if a shape that was `planned` with is not the one that was `loaded`.
    pub fn confirm_plan(
        &self,
        samples: &[Pick],
        planned: &Shapes,
        loaded: &Shapes,
    ) -> Result<(), Failure> {
        self.confirm(samples, planned, loaded, "by source.sizes or the length index")
    }

    /// The same for a batch that was laid out `before`, and had to be loaded again.
    pub fn confirm_reload(
        &self,
        samples: &[Pick],
        before: Option<&Arranged>,
        loaded: &Shapes,
    ) -> Result<(), Failure> {
        let when = "when it was first loaded; a sample must be the same whenever it is loaded";
        before.map_or(Ok(()), |before| self.confirm(samples, &before.shapes, loaded, when))
    }

    fn confirm(
        &self,
        samples: &[Pick],
        known: &Shapes,
        loaded: &Shapes,
        whence: &str,
    ) -> Result<(), Failure> {
        for (at, field) in self.fields.iter().enumerate() {
            if let Some(wrong) = known[at].iter().zip(&loaded[at]).position(|(a, b)| a != b) {
                let row = wrong / field.shape.len();
                let (sample, name) = (name(&self.order, samples[row]), &field.name);
                let [is, was] = [loaded, known].map(|shapes| self.shape(shapes, at, row));
                return Err(Failure::Sample(format!(
                    "\"{name}\" of {sample} has shape {is:?}, but {was:?} {whence}"
                )));
            }
        }
        Ok(())
    }

    #[inline]
    fn shape<'a>(&'a self, shapes: &'a Shapes, field: usize, row: usize) -> &'a [usize] {
        match &self.fixed[field] {
            Some((shape, _)) => shape,
            None => {
                let rank = self.fields[field].shape.len();
                &shapes[field][row * rank..][..rank]
            }
        }
    }

    /// The size of a slot for `chunk`, not counting the fields whose shapes vary.
    pub fn least_slot(&self, chunk: &Chunk<Pick>) -> usize {
        let column = |output: &Output| match output.role {
            Role::Field(at) => self.fixed[at].as_ref().map_or(0, |(_, bytes)| *bytes),
            _ => 0,
        };
        let columns = self.outputs.iter().map(|output| column(output).saturating_mul(chunk.count));
        columns.fold(Header::room(&self.outputs, chunk.samples.len()), grow)
    }

    /// For a task that writes `rows` into `slot`: its fixed columns, and its cells.
    pub fn in_slot(
        &self,
        slot: Place,
        batch: &Arranged,
        rows: &Range<usize>,
    ) -> (Vec<Range<usize>>, Target) {
        let (mut columns, mut cells) = (Vec::with_capacity(self.fields.len()), Vec::new());
        for (at, field) in self.fields.iter().enumerate() {
            let (offset, size) = (batch.columns[at].offset, field.dtype.size());
            if let Some((_, bytes)) = &self.fixed[at] {
                let start = slot.offset + offset;
                columns.push(start + rows.start * bytes..start + rows.end * bytes);
                continue;
            }
            columns.push(0..0);
            // An empty column has strides as if it were not, and its cells must not reach past it.
            let (end, rank) = (elements(&batch.columns[at].shape), field.shape.len());
            let starts = batch.starts[at][rows.start..=rows.end].windows(2);
            let shapes = batch.shapes[at][rows.start * rank..].chunks_exact(rank);
            let first = cells.len();
            cells.resize(first + rows.len() * (2 + rank), 0);
            let entries = cells[first..].chunks_exact_mut(2 + rank);
            for ((cell, bounds), shape) in entries.zip(starts).zip(shapes) {
                cell[0] = offset + bounds[0].min(end) * size;
                cell[1] = offset + bounds[1].min(end) * size;
                match shape {
                    &[length] => cell[2] = length,
                    _ => cell[2..].copy_from_slice(shape),
                }
            }
        }
        (columns, Target::Slot { cells, pads: self.pads[..self.fields.len()].to_vec() })
    }
}
