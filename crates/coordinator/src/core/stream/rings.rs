//! A stream's memory: its ring of slots and its sample ring, which gain and lose segments within
//! the budget.

use ringfeed_protocol::human_size;
use ringfeed_protocol::message::{Failure, Place, SegmentId, StreamId};

use super::layout::Returned;
use super::{Command, Context};
use crate::core::arena::Arena;
use crate::core::budget::PAGE;

/// A ring up to this size is one segment. A larger one is made a batch at a time, so that the first
/// batch need not wait for all of it and the ring can shrink again.
pub const SMALL_RING: usize = 8 << 20;

#[derive(Clone, Copy)]
pub enum Ring {
    Slots,
    Samples,
}

pub enum Denied {
    /// Ask again when something has happened.
    Wait,
    /// Only a batch that the trainer waits for gets these two.
    OverBudget {
        others: usize,
    },
    System(String),
}

/// `others` is how much of the `budget` other streams have.
pub fn too_large(needed: usize, budget: u64, others: usize) -> Failure {
    let mut budget = human_size(budget);
    if others > 0 {
        budget += &format!(", of which other streams have {}", human_size(others as u64));
    }
    Failure::Daemon(format!(
        "a batch or its window needs at least {} of shared memory, but the daemon's budget is \
         {budget}; make batches or batch.window smaller, or start the daemon with a larger \
         --memory",
        human_size(needed as u64)
    ))
}

impl Denied {
    pub fn into_failure(self, needed: usize, cx: &Context<'_>) -> Failure {
        let total = cx.budget.total() as u64;
        match self {
            Denied::System(why) => Failure::Daemon(format!("cannot get shared memory: {why}")),
            Denied::OverBudget { others } => too_large(needed, total, others),
            Denied::Wait => too_large(needed, total, 0),
        }
    }
}

/// How short of memory the first batch is.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Pressure {
    None,
    /// No other batch gets a task, and its slot has no room to spare.
    Tight,
    /// Besides, all that was loaded has been given up, and segments have no spare room.
    Squeezed,
}

pub struct Rings {
    stream: StreamId,
    world_size: u32,
    arenas: [Arena; 2],
    returned: Returned,
    /// The segment being made for each ring.
    growing: [Option<(SegmentId, usize)>; 2],
    /// Why the latest segment could not be made. Prefetching does not try again.
    refusal: Option<String>,
    pressure: Pressure,
    /// An awaited batch has freed all unused segments, and still lacks memory.
    is_short: bool,
    /// In both rings, made or not.
    bytes: usize,
    /// Of a shared stream: as in its pace, and whether a batch waits for memory that is lent.
    pub lodgers: usize,
    pub is_lent: bool,
    pub is_stuck: bool,
}

impl Rings {
    pub fn new(stream: StreamId, world_size: u32) -> Rings {
        let (arenas, returned, growing, refusal) = Default::default();
        Rings {
            stream,
            world_size,
            arenas,
            returned,
            growing,
            refusal,
            pressure: Pressure::None,
            is_short: false,
            bytes: 0,
            lodgers: 0,
            is_lent: false,
            is_stuck: false,
        }
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    pub fn share(&self, batch: usize, cx: &Context<'_>) -> usize {
        cx.budget.share(self.bytes, batch, self.world_size, 1)
    }

    /// The same, with the shares of the trainers that have kept some of its slots.
    fn allowance(&self, batch: usize, cx: &Context<'_>) -> usize {
        cx.budget.share(self.bytes, batch, self.world_size, 1 + self.lodgers)
    }

    pub fn is_growing(&self) -> bool {
        self.growing.iter().any(Option::is_some)
    }

    /// Where pieces put their rooms when they are dropped.
    pub fn returned(&self) -> &Returned {
        &self.returned
    }

    fn take_back(&mut self) {
        let samples = &mut self.arenas[Ring::Samples as usize];
        self.returned.borrow_mut().drain(..).for_each(|room| samples.give(room));
    }

    /// `len` bytes of a batch or a window of `batch` bytes, in a ring that should hold `depth` such.
    pub fn take(
        &mut self,
        ring: Ring,
        len: usize,
        batch: usize,
        depth: usize,
        awaited: bool,
        cx: &mut Context<'_>,
    ) -> Result<Place, Denied> {
        self.take_back();
        self.is_stuck &= !awaited;
        self.is_short &= !awaited;
        if let Some(place) = self.arenas[ring as usize].take(len) {
            return Ok(place);
        }
        if self.growing[ring as usize].is_some() || (self.refusal.is_some() && !awaited) {
            return Err(Denied::Wait);
        }
        if let Some(why) = self.refusal.take() {
            return Err(Denied::System(why));
        }
        // Whatever is unused is too small.
        while self.trim(ring, false, cx) {}
        let least = len.next_multiple_of(PAGE);
        let spare = self.allowance(batch, cx).saturating_sub(self.bytes);
        let size = if least <= spare && !self.is_tight() {
            // One held batch keeps its whole segment.
            let small = SMALL_RING.min(cx.budget.total() / 16);
            let missing = depth.saturating_sub(self.arenas[ring as usize].capacity() / batch);
            let wanted = batch.saturating_mul(missing.min(small / batch).max(1));
            wanted.min(spare).next_multiple_of(PAGE)
        } else if awaited {
            if least > cx.budget.free() {
                self.trim_all(cx);
            }
            self.is_short = least > cx.budget.free();
            if least > cx.budget.available() {
                let others = cx.budget.used() - cx.budget.cached - self.bytes;
                let may_change = cx.budget.closing > 0 || self.is_growing() || self.is_lent;
                self.is_stuck = self.is_lent;
                return Err(if may_change { Denied::Wait } else { Denied::OverBudget { others } });
            }
            least
        } else {
            return Err(Denied::Wait);
        };
        if size > cx.budget.free() {
            cx.budget.wanted = cx.budget.wanted.max(size - cx.budget.free());
            return Err(Denied::Wait);
        }
        // What is free may be the first part of what another batch is gathering.
        if !awaited && (self.is_short || cx.budget.wanted > 0) {
            return Err(Denied::Wait);
        }
        let segment = cx.budget.spend(size);
        self.bytes += size;
        self.growing[ring as usize] = Some((segment, size));
        cx.commands.push(Command::Allocate { stream: self.stream, segment, len: size });
        Err(Denied::Wait)
    }

    pub fn grown(&mut self, segment: SegmentId, result: Result<(), String>, cx: &mut Context<'_>) {
        for (growing, arena) in self.growing.iter_mut().zip(&mut self.arenas) {
            if let Some((_, len)) = growing.take_if(|(awaited, _)| *awaited == segment) {
                self.refusal = result.clone().err();
                if result.is_ok() {
                    arena.add(segment, len);
                } else {
                    self.bytes -= len;
                    cx.budget.refund(len);
                }
            }
        }
    }

    pub fn give(&mut self, ring: Ring, place: Place) {
        self.arenas[ring as usize].give(place);
    }

    pub fn retire(&mut self, segment: SegmentId) {
        self.arenas[Ring::Slots as usize].retire(segment);
    }

    pub fn free_retired(&mut self, cx: &mut Context<'_>) {
        while self.trim(Ring::Slots, true, cx) {}
    }

    /// Frees one unused segment, if there is one.
    fn trim(&mut self, ring: Ring, only_retired: bool, cx: &mut Context<'_>) -> bool {
        self.take_back();
        let Some((segment, len)) = self.arenas[ring as usize].remove_unused(only_retired) else {
            return false;
        };
        self.bytes -= len;
        cx.budget.refund(len);
        cx.commands.push(Command::Free(segment));
        true
    }

    pub fn trim_all(&mut self, cx: &mut Context<'_>) {
        while self.trim(Ring::Slots, false, cx) || self.trim(Ring::Samples, false, cx) {}
    }

    /// Shortens the prefetch if other streams have come since it was built. The last segment of a
    /// ring stays, since the next batch would need it again.
    pub fn shrink_to_share(&mut self, batch: usize, cx: &mut Context<'_>) {
        for ring in [Ring::Slots, Ring::Samples] {
            if self.arenas[ring as usize].segments() > 1
                && self.bytes > self.allowance(batch, cx)
                && cx.budget.streams > 1
            {
                self.trim(ring, false, cx);
            }
        }
    }

    pub fn is_tight(&self) -> bool {
        self.pressure != Pressure::None
    }

    pub fn is_squeezed(&self) -> bool {
        self.pressure == Pressure::Squeezed
    }

    pub fn tighten(&mut self) {
        self.pressure = Pressure::Tight;
    }

    pub fn squeeze(&mut self, cx: &mut Context<'_>) {
        self.pressure = Pressure::Squeezed;
        self.trim_all(cx);
    }

    pub fn relax(&mut self) {
        (self.pressure, self.is_short) = (Pressure::None, false);
    }
}
