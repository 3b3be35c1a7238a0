//! A stream with no spec, for the torch drop-in: the trainer asks its own workers for each batch.

use std::collections::BTreeMap;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Duration;

use ringfeed_protocol::human_size;
use ringfeed_protocol::link::LinkError;
use ringfeed_protocol::message::{Ending, FromTrainer, MAX_REQUEST_BYTES, Reply, ToTrainer};
use ringfeed_shm::Segment;

use crate::Error;
use crate::connection::Connection;
use crate::lease::Hold;
use crate::patience::Patience;
use crate::request::{Losses, Request};
use crate::segments::Segments;

/// A release needs no wake-up of its own, since the next request brings one.
const NEVER_WAKE: usize = usize::MAX;

#[derive(Debug)]
pub struct Relay {
    connection: Connection,
    request: Request,
    losses: Losses,
    segments: Segments,
    /// The requests that have not been answered, by number: the size, and whether it is wanted.
    open: BTreeMap<u64, (usize, bool)>,
    /// Those that have been, until they are taken.
    answers: BTreeMap<u64, Answer>,
    /// The number of the next request.
    next: u64,
    /// Messages so far, and how many there were when the daemon was last told so.
    seen: u64,
    told: Option<u64>,
}

/// What came of a request.
#[derive(Debug)]
pub enum Answer {
    Parcel(Parcel),
    /// The same, out of its slot.
    Copy(Vec<u8>),
    /// Its worker ended; with an ending, while it was on this request.
    Lost(Option<Ending>),
    Failed(Error),
}

/// A worker's bytes. Their slot returns to the ring when this is dropped.
#[derive(Debug)]
pub struct Parcel {
    pub segment: Arc<Segment>,
    range: std::ops::Range<usize>,
    /// How many parcels the trainer may keep before it should copy them instead.
    pub spare: usize,
    _hold: Hold,
}

impl Parcel {
    pub fn bytes(&self) -> &[u8] {
        // SAFETY: nobody writes to a slot between its answer and its release.
        unsafe { self.segment.bytes(self.range.clone()) }.expect("it lies inside its segment")
    }

    /// Its first byte, for writing.
    pub fn start(&self) -> *mut u8 {
        self.segment.pointer(&self.range).expect("it lies inside its segment")
    }
}

impl Answer {
    fn evacuate(&mut self) {
        if let Answer::Parcel(parcel) = self {
            *self = Answer::Copy(parcel.bytes().to_vec());
        }
    }
}

/// All that attaching takes.
#[derive(Debug)]
pub struct Successor {
    request: Request,
    lost: Option<Error>,
    losses: Losses,
}

impl Successor {
    pub fn attach(self, patience: &mut Patience<'_>) -> Result<(Relay, OwnedFd), Error> {
        let Successor { request, lost, losses } = self;
        let (connection, link) = request.make(lost, patience, |connection, patience| {
            match connection.recv(patience)? {
                ToTrainer::Invited(None) => connection.descriptor(),
                other => Err(connection.unexpected(other)),
            }
        })?;
        let (segments, open, answers, next, seen, told) = Default::default();
        Ok((Relay { connection, request, losses, segments, open, answers, next, seen, told }, link))
    }
}

impl Relay {
    /// Returns it with the socket for its crew's sponsor.
    pub(crate) fn attach(
        request: Request,
        patience: &mut Patience<'_>,
    ) -> Result<(Relay, OwnedFd), Error> {
        Successor { request, lost: None, losses: Losses::default() }.attach(patience)
    }

    pub fn is_lost(&self) -> bool {
        self.connection.loss().is_some()
    }

    /// If the daemon was lost: the way to a relay in the next one.
    pub fn successor(&self) -> Option<Successor> {
        let (lost, mut losses) = (Some(self.connection.loss()?.clone()), self.losses);
        losses.add(self.request.timeout).then(|| Successor {
            request: self.request.clone(),
            lost,
            losses,
        })
    }

    /// Asks the worker in `seat`, and returns the request's number.
    pub fn request(&mut self, seat: u32, payload: Vec<u8>) -> Result<u64, Error> {
        // The loss of the daemon is left for `poll` to tell.
        if self.connection.loss().is_none() {
            self.connection.check()?;
        }
        if self.open.values().map(|open| open.0).sum::<usize>() + payload.len() > MAX_REQUEST_BYTES
        {
            return Err(Error::Spec(format!(
                "the indices of the batches under way take more than the limit of {}; use smaller \
                 indices, or lower prefetch_factor",
                human_size(MAX_REQUEST_BYTES as u64)
            )));
        }
        self.open.insert(self.next, (payload.len(), true));
        self.connection.outbox.send(&FromTrainer::Request { seat, payload });
        self.next += 1;
        Ok(self.next - 1)
    }

    /// Request `number`, or with none the oldest, if it has been answered. Otherwise this sleeps
    /// until it may have been, but no longer than `limit`.
    pub fn poll(&mut self, number: Option<u64>, limit: Duration) -> Result<Option<u64>, Error> {
        loop {
            let found = self.answers.range(number.unwrap_or(0)..=number.unwrap_or(u64::MAX)).next();
            if let Some((&number, _)) = found {
                return Ok(Some(number));
            }
            let Some(message) = self.connection.try_recv()? else { break };
            match self.segments.heed(message, &mut self.connection)? {
                Some(ToTrainer::Answer(number, reply)) => {
                    let answer = self.understand(reply)?;
                    let is_wanted = self.open.remove(&number).is_some_and(|open| open.1);
                    self.answers.extend(is_wanted.then_some((number, answer)));
                }
                Some(ToTrainer::Evacuate) => self.answers.values_mut().for_each(Answer::evacuate),
                Some(other) => return Err(self.connection.unexpected(other)),
                None => continue,
            }
            self.seen += 1;
        }
        if !limit.is_zero() {
            if self.told.replace(self.seen) != Some(self.seen) {
                self.connection.outbox.send(&FromTrainer::Waiting { seen: self.seen });
            }
            self.connection.wait(Some(limit))?;
        }
        Ok(None)
    }

    /// The answer that [`poll`](Relay::poll) has found.
    pub fn take(&mut self, number: u64) -> Option<Answer> {
        self.losses.clear();
        self.answers.remove(&number)
    }

    /// Throws away the answer to request `number`, or with none to all requests so far.
    pub fn forget(&mut self, number: Option<u64>) {
        let numbers = number.unwrap_or(0)..=number.unwrap_or(u64::MAX);
        self.answers.retain(|number, _| !numbers.contains(number));
        self.open.range_mut(numbers).for_each(|(_, open)| open.1 = false);
    }

    fn understand(&mut self, reply: Reply) -> Result<Answer, Error> {
        Ok(match reply {
            Reply::Lost(end) => Answer::Lost(end),
            Reply::Failed(failure) => Answer::Failed(Error::of(failure, None)),
            Reply::Slot { lease, slot, len, spare } => {
                let hold = Hold::new(lease, NEVER_WAKE, &self.connection.outbox);
                let range = slot.offset..slot.offset.saturating_add(len);
                let segment = self.segments.find(slot).ok().map(|(segment, _)| segment);
                let segment = segment.filter(|segment| segment.pointer(&range).is_some());
                let broken = LinkError::Malformed("an answer lies outside its ring".into());
                let segment = segment.ok_or_else(|| self.connection.fail(&broken))?;
                Answer::Parcel(Parcel { segment, range, spare, _hold: hold })
            }
        })
    }

    /// Detaches, and unmaps what no parcel holds.
    pub fn close(&mut self) {
        self.answers.clear();
        self.connection.close();
        self.segments = Segments::default();
    }
}
