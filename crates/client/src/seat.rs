//! A relay's worker: takes the trainer's requests, and answers each in a slot.

use std::collections::{HashMap, VecDeque};
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Instant;

use ringfeed_protocol::link::{Link, LinkError};
use ringfeed_protocol::message::{FromWorker, Place, SegmentId, ToWorker};
use ringfeed_shm::Segment;

#[derive(Debug)]
pub struct Seat {
    link: Link<FromWorker, ToWorker>,
    segments: HashMap<SegmentId, Arc<Segment>>,
    requests: VecDeque<(Vec<u8>, Option<Place>)>,
    /// When the request under way was taken.
    started: Instant,
}

/// Part of a segment that is this worker's alone, until it answers or asks for another.
#[derive(Clone, Debug)]
pub struct Room {
    pub segment: Arc<Segment>,
    /// Inside the segment.
    pub range: Range<usize>,
}

fn malformed(why: &str) -> LinkError {
    LinkError::Malformed(why.into())
}

impl Seat {
    pub fn new(socket: OwnedFd) -> Result<Seat, LinkError> {
        let (segments, requests) = Default::default();
        let link = Link::new(socket.into());
        let mut seat = Seat { link, segments, requests, started: Instant::now() };
        seat.tell(&FromWorker::Hello(std::process::id()))?;
        Ok(seat)
    }

    /// Waits for the next request, which may come with room for its answer.
    pub fn request(&mut self) -> Result<(Vec<u8>, Option<Room>), LinkError> {
        // Only the socket tells that the trainer has left, and that the queue is of no more use.
        self.link.receiver.read_socket()?;
        loop {
            if self.hear()?.is_some() {
                return Err(malformed("it has room that nobody asked for"));
            }
            if let Some((payload, room)) = self.requests.pop_front() {
                self.started = Instant::now();
                return Ok((payload, self.room(room)?));
            }
            self.link.receiver.wait(None, None)?;
        }
    }

    /// Gives up the room that it has, and waits for one of `len` bytes. With none, the request has
    /// failed and the trainer has been told why.
    pub fn need(&mut self, len: usize) -> Result<Option<Room>, LinkError> {
        self.tell(&FromWorker::Need(len))?;
        loop {
            match self.hear()? {
                Some(room) => return self.room(room),
                None => self.link.receiver.wait(None, None)?,
            }
        }
    }

    /// Says that a request which takes long is making progress.
    pub fn keep_alive(&mut self) -> Result<(), LinkError> {
        self.tell(&FromWorker::Alive)
    }

    /// Hands over the first `len` bytes of the room.
    pub fn answer(&mut self, len: usize, samples: u32) -> Result<(), LinkError> {
        let nanos = self.started.elapsed().as_nanos() as u64;
        self.tell(&FromWorker::Answered { len, samples, nanos })
    }

    /// Takes the messages that have come, up to the answer to `need`.
    fn hear(&mut self) -> Result<Option<Option<Place>>, LinkError> {
        while let Some(message) = self.link.receiver.try_recv()? {
            match message {
                ToWorker::Welcome => self.link.accept_rings()?,
                ToWorker::Segment(id) => {
                    let segment = Segment::map(&self.link.receiver.descriptor()?)?;
                    self.segments.insert(id, Arc::new(segment));
                }
                ToWorker::Forget(id) => drop(self.segments.remove(&id)),
                ToWorker::Request { payload, room } => self.requests.push_back((payload, room)),
                ToWorker::Room { room, recall } => {
                    self.requests.iter_mut().filter(|_| recall).for_each(|later| later.1 = None);
                    return Ok(Some(room));
                }
                _ => return Err(malformed("it is not for a relay's worker")),
            }
        }
        Ok(None)
    }

    fn room(&self, place: Option<Place>) -> Result<Option<Room>, LinkError> {
        let Some(place) = place else { return Ok(None) };
        let (segment, range) = (self.segments.get(&place.segment).cloned(), place.range());
        let segment = segment.filter(|segment| segment.pointer(&range).is_some());
        let segment = segment.ok_or_else(|| malformed("its room lies outside the ring"))?;
        Ok(Some(Room { segment, range }))
    }

    fn tell(&mut self, message: &FromWorker) -> Result<(), LinkError> {
        self.link.sender.send(message)?;
        self.link.sender.flush_all()
    }
}
