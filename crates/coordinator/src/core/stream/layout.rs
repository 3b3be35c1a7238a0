//! Where a stream's fields lie, in a slot and in the sample ring, and the copies between the two.

use std::collections::BTreeSet;
use std::ops::Range;

use ringfeed_array::{Field, FieldKind, Sample, Scalar, Shape, index, merged_shape};
use ringfeed_protocol::header::{ALIGN, Column, Header};
use ringfeed_protocol::message::{Failure, Place, StreamId};
use ringfeed_protocol::spec::{Key, StreamSpec};

/// Larger than any budget. Sizes stop growing here, so that they fail and do not overflow.
pub const HUGE: usize = 1 << 61;

pub struct Layout {
    fields: Vec<Field>,
    pads: Vec<Scalar>,
    /// Of one row of each field; 0 where the shape varies.
    row_bytes: Vec<usize>,
}

/// A group's samples in the sample ring.
pub struct Piece {
    pub rows: Range<usize>,
    pub room: Place,
    /// How much of the room the fields whose shapes vary take.
    pub heap: usize,
    /// For each field: all rows at once if its shape is fixed, else each row and its shape.
    runs: Vec<Vec<(Place, Shape)>>,
}

/// Copying and padding, to be done off the event loop.
#[derive(Debug)]
pub struct Job {
    pub stream: StreamId,
    pub batch: u64,
    pub fills: Vec<Fill>,
}

/// Writes all of `target`: first the runs, then the pad value.
#[derive(Debug)]
pub struct Fill {
    pub target: Place,
    pub runs: Vec<(Place, Shape)>,
    /// If set, each run is padded to a row of this shape and size. Else they lie end to end.
    pub row: Option<(Shape, usize)>,
    pub pad: Scalar,
}

impl Piece {
    /// At least the heap of any one sample.
    pub fn largest(&self) -> usize {
        let varying = self.runs.iter().flat_map(|runs| {
            runs.iter().filter(|(_, shape)| !shape.is_empty()).map(|(run, _)| run.len).max()
        });
        varying.map(|len| len.next_multiple_of(8)).sum()
    }
}

fn grow(end: usize, len: usize) -> usize {
    end.saturating_add(len).min(HUGE).next_multiple_of(ALIGN)
}

fn within(place: Place, range: Range<usize>) -> Place {
    Place { offset: place.offset + range.start, len: range.len(), ..place }
}

impl Layout {
    pub fn new(spec: &StreamSpec, fields: &[Field]) -> Result<Layout, Failure> {
        let mut names = BTreeSet::new();
        let row_bytes = fields.iter().map(|field| {
            let refuse = |why: &str| {
                Failure::Spec(Key::of(&["source"]).error(format!("field \"{}\" {why}", field.name)))
            };
            if field.shape.len() > Field::MAX_RANK {
                Err(refuse(&format!("has more than {} axes", Field::MAX_RANK)))
            } else if !names.insert(&field.name) {
                Err(refuse("is there twice"))
            } else if field.kind == FieldKind::Bytes && *field != Field::bytes(&field.name) {
                Err(refuse("holds bytes, but has an array's shape"))
            } else if field.is_fixed() {
                field.fixed_bytes().ok_or_else(|| refuse("is too large to address"))
            } else {
                Ok(0)
            }
        });
        let row_bytes = row_bytes.collect::<Result<_, _>>()?;
        let pads = spec.pad_values(fields).map_err(Failure::Spec)?;
        Ok(Layout { fields: fields.to_vec(), pads, row_bytes })
    }

    pub fn is_fixed(&self) -> bool {
        self.fields.iter().all(Field::is_fixed)
    }

    /// The size of a slot with `rows` rows, not counting the fields whose shapes vary.
    pub fn least_slot(&self, rows: usize) -> usize {
        let columns = self.row_bytes.iter().map(|bytes| bytes.saturating_mul(rows));
        columns.fold(Header::room(&self.fields, rows), grow)
    }

    /// The columns of a batch of `rows` rows, and the size of its slot. `pieces`, in order, tell
    /// the shapes that vary; a batch with no sample has 1 for each of those extents.
    pub fn columns(&self, rows: usize, pieces: &[Piece]) -> (Vec<Column>, usize) {
        let mut end = Header::room(&self.fields, rows);
        let columns = self.fields.iter().enumerate().map(|(at, field)| {
            let Field { dtype, kind, .. } = *field;
            let pieces = if field.is_fixed() { &[] } else { pieces };
            let shapes = || pieces.iter().flat_map(|piece| &piece.runs[at]).map(|(_, shape)| shape);
            let mut shape = Shape::from_elem(rows, 1);
            if kind == FieldKind::Bytes {
                shape[0] = shapes().map(|shape| shape[0]).sum();
            } else {
                match merged_shape(shapes().map(|shape| Sample { index: 0, dtype, shape })) {
                    Ok((_, merged)) => shape.extend(merged),
                    Err(_) => shape.extend(field.shape.iter().map(|known| known.unwrap_or(1))),
                }
            }
            let offset = end;
            end = grow(end, index::byte_size(&shape, dtype).unwrap_or(HUGE));
            let strides = index::contiguous_strides(&shape).unwrap_or_default();
            let lengths = shapes().map(|shape| shape[0] as u64).collect();
            Column { dtype, shape, strides, offset, lengths }
        });
        (columns.collect(), end)
    }

    /// Where `rows` of each column lie in the segment of `slot`.
    pub fn in_slot(&self, slot: Place, all: &[Column], rows: &Range<usize>) -> Vec<Range<usize>> {
        let part = |(column, bytes): (&Column, &usize)| {
            let start = slot.offset + column.offset;
            start + rows.start * bytes..start + rows.end * bytes
        };
        all.iter().zip(&self.row_bytes).map(part).collect()
    }

    /// Where the fixed columns of `count` rows lie in a room at `offset`, and where its heap starts.
    pub fn in_ring(&self, offset: usize, count: usize) -> (Vec<Range<usize>>, usize) {
        let mut end = offset;
        let columns = self.row_bytes.iter().map(|bytes| {
            let column = end..end + bytes * count;
            end = grow(end, column.len());
            column
        });
        (columns.collect(), end)
    }

    /// Checks what a worker says it wrote into `room`. The piece's room ends with its last sample.
    pub fn piece(&self, rows: Range<usize>, room: Place, mut shapes: &[usize]) -> Option<Piece> {
        let (columns, heap_start) = self.in_ring(0, rows.len());
        let mut end = heap_start;
        let runs = self.fields.iter().zip(columns).map(|(field, column)| {
            if field.is_fixed() {
                return Some(vec![(within(room, column), Shape::new())]);
            }
            let mut run = || {
                let (&offset, shape) = shapes.split_off(..1 + field.shape.len())?.split_first()?;
                let start = heap_start.checked_add(offset)?;
                let stop = start.checked_add(index::byte_size(shape, field.dtype).ok()?)?;
                end = end.max(stop);
                (field.admits(shape) && stop <= room.len)
                    .then(|| (within(room, start..stop), shape.into()))
            };
            rows.clone().map(|_| run()).collect()
        });
        let runs = runs.collect::<Option<_>>()?;
        // Never empty, or its segment could be freed while a run still names it.
        let room = Place { len: end.next_multiple_of(ALIGN).max(ALIGN), ..room };
        Some(Piece { rows, room, heap: (end - heap_start).next_multiple_of(8), runs })
    }

    /// Fills the rows after the first `count` with the pad values.
    pub fn padding(&self, slot: Place, columns: &[Column], count: usize) -> Vec<Fill> {
        let mut fills = self.collation(slot, columns, &[]);
        for (Fill { target, .. }, bytes) in fills.iter_mut().zip(&self.row_bytes) {
            *target = within(*target, count * bytes..target.len);
        }
        fills
    }

    /// Fills every column from `pieces`, which are in order.
    pub fn collation(&self, slot: Place, columns: &[Column], pieces: &[Piece]) -> Vec<Fill> {
        let fill = |(at, (field, column)): (usize, (&Field, &Column))| {
            let target = within(slot, column.range().unwrap_or_default());
            let is_padded = field.kind == FieldKind::Array && !field.is_fixed();
            let row = is_padded.then(|| (column.shape[1..].into(), target.len / column.shape[0]));
            let runs = pieces.iter().flat_map(|piece| piece.runs[at].iter().cloned()).collect();
            Fill { target, runs, row, pad: self.pads[at] }
        };
        self.fields.iter().zip(columns).enumerate().map(fill).collect()
    }
}
