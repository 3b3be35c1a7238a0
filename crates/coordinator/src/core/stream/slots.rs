//! A stream's slot table. It recycles ids, and a generation tells one use of an id from the next.

use ringfeed_protocol::message::{Lease, Place, SlotId};

#[derive(Default)]
pub struct Slots {
    table: Vec<(u64, State)>,
    free: Vec<SlotId>,
    handed: usize,
}

enum State {
    Free,
    Filling,
    /// Ready or leased: only the trainer knows which. A failed batch has no place.
    Handed(Option<Place>),
}

impl Slots {
    pub fn in_use(&self) -> usize {
        self.table.len() - self.free.len()
    }

    pub fn handed(&self) -> usize {
        self.handed
    }

    pub fn filling(&self) -> usize {
        self.in_use() - self.handed
    }

    pub fn reserve(&mut self) -> Lease {
        let slot = self.free.pop().unwrap_or_else(|| {
            self.table.push((0, State::Free));
            SlotId(self.table.len() as u64 - 1)
        });
        let (generation, state) = &mut self.table[slot.0 as usize];
        (*generation, *state) = (*generation + 1, State::Filling);
        Lease { slot, generation: *generation }
    }

    /// Frees a slot that was reserved and never handed over.
    pub fn cancel(&mut self, lease: Lease) {
        self.table[lease.slot.0 as usize].1 = State::Free;
        self.free.push(lease.slot);
    }

    pub fn hand_over(&mut self, lease: Lease, place: Option<Place>) {
        self.table[lease.slot.0 as usize].1 = State::Handed(place);
        self.handed += 1;
    }

    /// Frees a slot on the trainer's word, and returns its place.
    pub fn release(&mut self, lease: Lease) -> Result<Option<Place>, &'static str> {
        match self.table.get(lease.slot.0 as usize) {
            Some(&(generation, State::Handed(place))) if generation == lease.generation => {
                self.cancel(lease);
                self.handed -= 1;
                Ok(place)
            }
            _ => Err("it released a slot that it does not hold"),
        }
    }

    /// The places that the trainer has not released.
    pub fn held(&self) -> impl Iterator<Item = Place> {
        self.table.iter().filter_map(|(_, state)| match state {
            State::Handed(place) => *place,
            State::Free | State::Filling => None,
        })
    }
}
