//! A stream with no plan: the trainer asks its own workers for each batch, and they answer in slots.
//!
//! Only a worker can tell how large its answer is, and it may not be able to make it twice. So a
//! request goes out with a slot of the usual size if one is free, and a worker that needs more
//! keeps its answer and asks.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use ringfeed_plan::Rank;
use ringfeed_protocol::header::ALIGN;
use ringfeed_protocol::message::{
    Ending, FromTrainer, MAX_REQUEST_BYTES, MAX_REQUESTS, MAX_SEATS, Place, Reply, SegmentId,
    StreamId, ToTrainer, ToWorker,
};
use ringfeed_protocol::status;

use super::cost::SlotSize;
use super::layout::HUGE;
use super::rings::{Denied, Ring, Rings, SMALL_RING};
use super::slots::Slots;
use super::{Command, Context, Life, wind_up};
use crate::core::WorkerId;

/// The most slots that a trainer may keep. It copies the batches beyond those.
const MAX_SPARE: usize = 8;

/// The slot that the trainer is using, and the one that it is about to release.
const IN_HAND: usize = 2;

/// A worker has the request that it is on and the next, and more only if their slots are small. A
/// trainer that keeps up then needs few slots, however many requests it has open.
const LEAST_SENT: usize = 2;

pub struct Relay {
    id: StreamId,
    /// How many requests the trainer usually has open.
    depth: usize,
    pub hang_limit: Duration,
    seats: BTreeMap<u32, Seat>,
    /// Requests so far, and the bytes of those that are open.
    requests: u64,
    request_bytes: usize,
    slots: Slots,
    rings: Rings,
    slot_size: SlotSize,
    answers: u64,
    /// Answers and calls to evacuate so far, and how many the trainer had seen when it last ran out.
    told: u64,
    seen: Option<u64>,
    /// Whether the latest of those was a call to evacuate.
    evacuated: bool,
    closed: bool,
    samples_loaded: u64,
    load_nanos: u64,
}

#[derive(Default)]
struct Seat {
    worker: Option<WorkerId>,
    /// Those that the worker has, oldest first, and those that wait their turn.
    sent: VecDeque<Request>,
    unsent: VecDeque<(Request, Vec<u8>)>,
    /// The bytes that the worker is waiting for.
    need: Option<usize>,
    /// Whether its other requests have lost their rooms meanwhile.
    recalled: bool,
}

struct Request {
    number: u64,
    bytes: usize,
    room: Option<Place>,
}

fn seat_of(seats: &mut BTreeMap<u32, Seat>, worker: WorkerId) -> Option<&mut Seat> {
    seats.values_mut().find(|seat| seat.worker == Some(worker))
}

impl Relay {
    pub fn new(id: StreamId, rank: Rank, depth: usize, hang_limit: Duration) -> Relay {
        Relay {
            id,
            depth: depth.min(MAX_REQUESTS),
            hang_limit,
            seats: BTreeMap::new(),
            requests: 0,
            request_bytes: 0,
            slots: Slots::default(),
            rings: Rings::new(id, rank.world_size()),
            slot_size: SlotSize::default(),
            answers: 0,
            told: 0,
            seen: None,
            evacuated: false,
            closed: false,
            samples_loaded: 0,
            load_nanos: 0,
        }
    }

    pub fn heed(&mut self, message: FromTrainer, cx: &mut Context<'_>) -> Result<(), &'static str> {
        match message {
            FromTrainer::Request { seat, payload } => {
                let bytes = payload.len();
                if seat >= MAX_SEATS
                    || self.requests - self.answers >= MAX_REQUESTS as u64
                    || self.request_bytes + bytes > MAX_REQUEST_BYTES
                {
                    return Err("its requests are past their limits");
                }
                let request = Request { number: self.requests, bytes, room: None };
                (self.requests, self.request_bytes) =
                    (self.requests + 1, self.request_bytes + bytes);
                self.seats.entry(seat).or_default().unsent.push_back((request, payload));
            }
            FromTrainer::Release(lease) => {
                let place = self.slots.release(lease)?;
                self.give(place);
                self.rings.shrink_to_share(self.slot_size.usual(), cx);
            }
            FromTrainer::Waiting { seen } => self.seen = Some(seen),
            _ => return Err("it sent a relay something else than a request"),
        }
        Ok(())
    }

    fn give(&mut self, room: Option<Place>) {
        room.into_iter().for_each(|room| self.rings.give(Ring::Slots, room));
    }

    pub fn seat(&mut self, seat: u32, worker: WorkerId) {
        self.seats.entry(seat).or_default().worker = Some(worker);
    }

    /// The workers that have a request, and are not waiting for room.
    pub fn answering(&self) -> impl Iterator<Item = WorkerId> {
        let busy = self.seats.values().filter(|seat| !seat.sent.is_empty() && seat.need.is_none());
        busy.filter_map(|seat| seat.worker)
    }

    /// Gives the trainer back all the requests that were meant for a worker.
    pub fn unseat(&mut self, worker: WorkerId, end: &Ending, cx: &mut Context<'_>) {
        let Some(seat) = seat_of(&mut self.seats, worker) else { return };
        (seat.worker, seat.need, seat.recalled) = (None, None, false);
        let (sent, unsent) = (std::mem::take(&mut seat.sent), std::mem::take(&mut seat.unsent));
        let mut blame = sent.front().map(|_| end.clone());
        for request in sent.into_iter().chain(unsent.into_iter().map(|(request, _)| request)) {
            self.give(request.room);
            self.reply(&request, Reply::Lost(blame.take()), cx);
        }
    }

    pub fn need(&mut self, worker: WorkerId, len: usize) -> Result<(), &'static str> {
        let refusal = "it asked for room out of turn";
        let seat = seat_of(&mut self.seats, worker).ok_or(refusal)?;
        let room = seat.sent.front_mut().ok_or(refusal)?.room.take();
        seat.need = Some(len.clamp(1, HUGE));
        self.give(room);
        Ok(())
    }

    pub fn answered(
        &mut self,
        worker: WorkerId,
        len: usize,
        samples: u32,
        nanos: u64,
        cx: &mut Context<'_>,
    ) -> Result<(), &'static str> {
        let fits = |request: &mut Request| request.room.is_some_and(|room| len <= room.len);
        let oldest = seat_of(&mut self.seats, worker).and_then(|seat| seat.sent.pop_front_if(fits));
        let Some(request @ Request { room: Some(slot), .. }) = oldest else {
            return Err("it answered in room that it does not have");
        };
        self.samples_loaded += u64::from(samples);
        self.load_nanos = self.load_nanos.saturating_add(nanos);
        self.slot_size.saw(len.next_multiple_of(ALIGN), slot.len);
        let lease = self.slots.reserve();
        self.slots.hand_over(lease, Some(slot));
        let usual = self.slot_size.usual().max(1);
        let spare = (self.rings.share(usual, cx) / usual).saturating_sub(self.depth).min(MAX_SPARE);
        self.reply(&request, Reply::Slot { lease, slot, len, spare }, cx);
        Ok(())
    }

    fn reply(&mut self, request: &Request, reply: Reply, cx: &mut Context<'_>) {
        (self.answers, self.request_bytes) = (self.answers + 1, self.request_bytes - request.bytes);
        (self.told, self.evacuated) = (self.told + 1, false);
        cx.commands.push(Command::ToTrainer(self.id, ToTrainer::Answer(request.number, reply)));
    }

    pub fn grown(&mut self, segment: SegmentId, result: Result<(), String>, cx: &mut Context<'_>) {
        self.rings.grown(segment, result, cx);
    }

    /// Its workers must have ended.
    pub fn close(&mut self, cx: &mut Context<'_>) {
        cx.budget.closing += usize::from(!self.closed);
        self.closed = true;
    }

    pub fn advance(&mut self, cx: &mut Context<'_>) -> Life {
        if !self.closed {
            while self.meet_need(cx) {}
            self.send(cx);
            return Life::GoesOn;
        }
        wind_up(&mut self.rings, &self.slots, cx)
    }

    fn take(&mut self, len: usize, awaited: bool, cx: &mut Context<'_>) -> Result<Place, Denied> {
        self.rings.take(Ring::Slots, len, len, self.depth + IN_HAND, awaited, cx)
    }

    /// Answers the worker that has the oldest request among those that wait for room, if it can.
    fn meet_need(&mut self, cx: &mut Context<'_>) -> bool {
        let firsts =
            self.seats.iter().filter_map(|(&at, seat)| Some((seat.sent.front()?, at, seat)));
        let oldest = firsts.clone().map(|(request, ..)| request.number).min();
        let needs = firsts
            .filter_map(|(request, at, seat)| Some((request.number, at, seat.worker?, seat.need?)));
        let Some((number, at, worker, len)) = needs.min() else { return false };
        // A later request must not take the memory that an earlier one is about to need.
        let awaited = self.seen == Some(self.told) && oldest == Some(number);
        let exact = len.next_multiple_of(ALIGN);
        let usual =
            if self.rings.is_tight() { exact } else { self.slot_size.for_batch(exact, false) };
        let room = match self.take(usual, awaited, cx) {
            Err(Denied::Wait) => return false,
            // To try the usual size again would free the segment that is made for the exact one.
            Err(Denied::OverBudget { .. }) if usual > exact => {
                self.rings.tighten();
                return true;
            }
            Err(Denied::OverBudget { .. }) if self.recall() => return true,
            Err(Denied::OverBudget { .. }) if self.is_filling() => return false,
            Err(Denied::OverBudget { .. }) if !self.evacuated => {
                (self.told, self.evacuated) = (self.told + 1, true);
                cx.commands.push(Command::ToTrainer(self.id, ToTrainer::Evacuate));
                return false;
            }
            other => other,
        };
        self.rings.relax();
        let Some(seat) = self.seats.get_mut(&at) else { return false };
        seat.need = None;
        let recall = std::mem::take(&mut seat.recalled);
        let grant = ToWorker::Room { room: room.as_ref().ok().copied(), recall };
        cx.commands.push(Command::ToWorker(worker, grant));
        match (room, seat.sent.pop_front()) {
            (Ok(room), Some(request)) => {
                seat.sent.push_front(Request { room: Some(room), ..request })
            }
            (Err(denied), Some(request)) => {
                let failure = denied.into_failure(exact.saturating_add(self.rings.bytes()), cx);
                self.reply(&request, Reply::Failed(failure), cx);
            }
            (_, None) => {}
        }
        true
    }

    /// Takes back the rooms of the workers that are waiting, and so cannot be using them. Returns
    /// whether there were any.
    fn recall(&mut self) -> bool {
        let mut rooms = Vec::new();
        for seat in self.seats.values_mut().filter(|seat| seat.need.is_some()) {
            seat.recalled = true;
            rooms.extend(seat.sent.iter_mut().filter_map(|request| request.room.take()));
        }
        rooms.iter().for_each(|&room| self.give(Some(room)));
        !rooms.is_empty()
    }

    fn is_filling(&self) -> bool {
        self.seats.values().flat_map(|seat| &seat.sent).any(|request| request.room.is_some())
    }

    /// Gives the workers their next requests.
    fn send(&mut self, cx: &mut Context<'_>) {
        let mut seats = std::mem::take(&mut self.seats);
        let usual = self.slot_size.usual();
        let mut may_take = usual > 0 && seats.values().all(|seat| seat.need.is_none());
        let most =
            SMALL_RING.checked_div(usual.saturating_mul(seats.len())).unwrap_or(0).max(LEAST_SENT);
        for seat in seats.values_mut() {
            let Some(worker) = seat.worker else { continue };
            let count = most.saturating_sub(seat.sent.len()).min(seat.unsent.len());
            for (request, payload) in seat.unsent.drain(..count) {
                let room = may_take.then(|| self.take(usual, false, cx).ok()).flatten();
                may_take = room.is_some();
                seat.sent.push_back(Request { room, ..request });
                cx.commands.push(Command::ToWorker(worker, ToWorker::Request { payload, room }));
            }
        }
        self.seats = seats;
    }

    pub fn report(&self, status: &mut status::Trainer) {
        status.path = "relayed".into();
        status.step = self.answers;
        status.slots_ready = self.slots.handed();
        status.slots_filling = (self.requests - self.answers) as usize;
        status.used_bytes = self.rings.bytes() as u64;
        status.slots = self.depth;
        (status.samples_loaded, status.samples_sent) = (self.samples_loaded, self.samples_loaded);
        status.load_seconds = self.load_nanos as f64 / 1e9;
    }
}
