//! A stream with no spec, for the torch drop-in: the trainer asks its own workers for each batch.

use std::collections::VecDeque;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Duration;

use ringfeed_protocol::human_size;
use ringfeed_protocol::link::LinkError;
use ringfeed_protocol::message::{Ending, FromTrainer, MAX_REQUEST_BYTES, Reply, ToTrainer};
use ringfeed_shm::Segment;

use crate::Error;
use crate::connection::{Connection, Patience};
use crate::lease::Hold;
use crate::segments::Segments;

/// A release needs no wake-up of its own, since the next request brings one.
const NEVER_WAKE: usize = usize::MAX;

#[derive(Debug)]
pub struct Relay {
    connection: Connection,
    segments: Segments,
    /// The size of each request from number `first` on, or 0 once it has been answered.
    open: VecDeque<usize>,
    first: u64,
    /// Answers so far, and how many there were when the daemon was last told so.
    seen: u64,
    told: Option<u64>,
}

/// What came of a request.
#[derive(Debug)]
pub enum Answer {
    Parcel(Parcel),
    /// Its worker ended; with an ending, while it was on this request.
    Lost(Option<Ending>),
    Failed(Error),
}

/// A worker's bytes. Their slot returns to the ring when this is dropped.
#[derive(Debug)]
pub struct Parcel {
    pub segment: Arc<Segment>,
    /// Inside the segment.
    pub range: std::ops::Range<usize>,
    /// How many parcels the trainer may keep before it should copy them instead.
    pub spare: usize,
    _hold: Hold,
}

impl Relay {
    /// Returns it with the socket for its crew's sponsor.
    pub(crate) fn attach(
        mut connection: Connection,
        patience: &mut Patience<'_>,
    ) -> Result<(Relay, OwnedFd), Error> {
        let link = match connection.recv(patience)? {
            ToTrainer::Invited(None) => connection.descriptor()?,
            other => return Err(connection.unexpected(other)),
        };
        let (segments, open) = Default::default();
        Ok((Relay { connection, segments, open, first: 0, seen: 0, told: None }, link))
    }

    /// Asks the worker in `seat`, and returns the request's number.
    pub fn request(&mut self, seat: u32, payload: Vec<u8>) -> Result<u64, Error> {
        self.connection.check()?;
        if self.open.iter().sum::<usize>() + payload.len() > MAX_REQUEST_BYTES {
            return Err(Error::Spec(format!(
                "the indices of the batches under way take more than the limit of {}; use smaller \
                 indices, or lower prefetch_factor",
                human_size(MAX_REQUEST_BYTES as u64)
            )));
        }
        self.open.push_back(payload.len().max(1));
        self.connection.outbox.send(&FromTrainer::Request { seat, payload });
        Ok(self.first + self.open.len() as u64 - 1)
    }

    /// The next answer and its request's number, if one is there. Otherwise this sleeps until one
    /// may be, but no longer than `limit`.
    pub fn poll(&mut self, limit: Duration) -> Result<Option<(u64, Answer)>, Error> {
        while let Some(message) = self.connection.try_recv()? {
            match self.segments.heed(message, &mut self.connection)? {
                Some(ToTrainer::Answer(number, reply)) => {
                    return Ok(Some((number, self.take(number, reply)?)));
                }
                Some(other) => return Err(self.connection.unexpected(other)),
                None => {}
            }
        }
        if !limit.is_zero() {
            if self.told.replace(self.seen) != Some(self.seen) {
                self.connection.outbox.send(&FromTrainer::Waiting { seen: self.seen });
            }
            self.connection.wait(Some(limit))?;
        }
        Ok(None)
    }

    fn take(&mut self, number: u64, reply: Reply) -> Result<Answer, Error> {
        self.seen += 1;
        let position = number.checked_sub(self.first);
        position.and_then(|at| self.open.get_mut(at as usize)).into_iter().for_each(|len| *len = 0);
        while self.open.pop_front_if(|len| *len == 0).is_some() {
            self.first += 1;
        }
        Ok(match reply {
            Reply::Lost(end) => Answer::Lost(end),
            Reply::Failed(failure) => Answer::Failed(Error::of(failure, None)),
            Reply::Slot { lease, slot, len, spare } => {
                let hold = Hold::new(lease, NEVER_WAKE, &self.connection.outbox);
                let range = slot.offset..slot.offset.saturating_add(len);
                let segment = self.segments.get(slot.segment);
                let segment = segment.filter(|segment| segment.pointer(&range).is_some());
                let broken = LinkError::Malformed("an answer lies outside its ring".into());
                let segment = segment.ok_or_else(|| self.connection.fail(&broken))?;
                Answer::Parcel(Parcel { segment, range, spare, _hold: hold })
            }
        })
    }

    /// Detaches, and unmaps what no parcel holds.
    pub fn close(&mut self) {
        self.connection.close();
        self.segments = Segments::default();
    }
}
