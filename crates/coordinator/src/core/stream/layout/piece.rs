//! Samples in the sample ring.

use std::cell::{Cell, RefCell};
use std::ops::Range;
use std::rc::Rc;

use ringfeed_array::index;
use ringfeed_protocol::header::ALIGN;
use ringfeed_protocol::message::Place;

use super::{Layout, Shapes, grow, within};

/// Rooms whose pieces have been dropped, and which the ring has not taken back yet.
pub type Returned = Rc<RefCell<Vec<Place>>>;

/// One group's samples. Its room goes back when no batch and no window has any of them.
pub struct Piece {
    pub room: Place,
    /// How much of the room the fields whose shapes vary take, and at least the most of one sample.
    pub heap: usize,
    pub largest: usize,
    pub skipped: Vec<bool>,
    /// Where each field starts: in the room if its shape is fixed, else in `shapes`.
    starts: Vec<usize>,
    heap_start: usize,
    /// As the worker gave them, and checked.
    shapes: Vec<usize>,
    returned: Returned,
    evicted: Cell<bool>,
}

/// One sample of a piece.
#[derive(Clone)]
pub struct Held {
    pub piece: Rc<Piece>,
    pub row: usize,
}

impl Piece {
    /// Gives up the room while samples are still wanted. No collation may be reading it.
    pub fn evict(&self) {
        if !self.evicted.replace(true) {
            self.returned.borrow_mut().push(self.room);
        }
    }

    /// If so, its shapes still hold, but its samples must be loaded again.
    pub fn is_evicted(&self) -> bool {
        self.evicted.get()
    }
}

impl Drop for Piece {
    fn drop(&mut self) {
        self.evict();
    }
}

impl Layout {
    /// Where the fixed columns of `count` rows lie in a room at `offset`, and where its heap starts.
    pub fn in_ring(&self, offset: usize, count: usize) -> (Vec<Range<usize>>, usize) {
        let mut end = offset;
        let columns = self.fixed.iter().map(|fixed| {
            let (start, len) = (end, fixed.as_ref().map_or(0, |(_, n)| n.saturating_mul(count)));
            end = grow(start, len);
            start..start.saturating_add(len)
        });
        (columns.collect(), end)
    }

    /// Checks what a worker says it wrote into `room`. The piece's room ends with its last sample.
    pub fn piece(
        &self,
        count: usize,
        room: Place,
        shapes: Vec<usize>,
        skipped_rows: &[usize],
        returned: &Returned,
    ) -> Option<Piece> {
        let mut skipped = vec![false; count];
        for &row in skipped_rows {
            *skipped.get_mut(row)? = true;
        }
        let (columns, heap_start) = self.in_ring(0, count);
        let (mut starts, mut next, mut end, mut largest) = (Vec::new(), 0, heap_start, 0);
        for (field, column) in self.fields.iter().zip(columns) {
            if field.is_fixed() {
                starts.push(column.start);
                continue;
            }
            let words = 1 + field.shape.len();
            let entries = shapes.get(next..next + count * words)?.chunks_exact(words);
            let mut most = 0;
            for (entry, _) in entries.zip(&skipped).filter(|(_, skipped)| !**skipped) {
                let len = index::byte_size(&entry[1..], field.dtype).ok()?;
                let stop = heap_start.checked_add(entry[0])?.checked_add(len)?;
                if !field.admits(&entry[1..]) || stop > room.len {
                    return None;
                }
                (end, most) = (end.max(stop), most.max(len));
            }
            starts.push(next);
            (next, largest) = (next + count * words, largest + most.next_multiple_of(8));
        }
        // Never empty, or its segment could be freed while a sample still names it.
        let room = Place { len: end.next_multiple_of(ALIGN).max(ALIGN), ..room };
        let (heap, returned) = ((end - heap_start).next_multiple_of(8), Rc::clone(returned));
        Some(Piece {
            room,
            heap,
            largest,
            skipped,
            starts,
            heap_start,
            shapes,
            returned,
            evicted: false.into(),
        })
    }

    /// Where a field of a sample that was not skipped starts, and its shape.
    pub fn locate<'a>(&'a self, held: &'a Held, field: usize) -> (Place, &'a [usize]) {
        let (piece, start) = (&held.piece, held.piece.starts[field]);
        let (start, shape) = match &self.fixed[field] {
            Some((shape, bytes)) => (start + held.row * bytes, &shape[..]),
            None => {
                let words = 1 + self.fields[field].shape.len();
                let entry = &piece.shapes[start + held.row * words..][..words];
                (piece.heap_start + entry[0], &entry[1..])
            }
        };
        (within(piece.room, start..start), shape)
    }

    pub fn shapes_of(&self, samples: &[Held]) -> Shapes {
        let of = |field: usize| match self.fixed[field] {
            Some(_) => Vec::new(),
            None => samples.iter().flat_map(|held| self.locate(held, field).1).copied().collect(),
        };
        (0..self.fields.len()).map(of).collect()
    }
}
