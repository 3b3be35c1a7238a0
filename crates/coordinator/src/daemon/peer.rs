//! The coordinator's end of a link, to a worker or to a trainer.

use std::collections::BTreeSet;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Instant;

use nix::sys::epoll::{Epoll, EpollFlags};
use ringfeed_protocol::link::{Backlog, Link, LinkError, MAX_MESSAGE};
use ringfeed_protocol::message::{MAX_REQUESTS, SegmentId};
use serde::{Serialize, de::DeserializeOwned};

use super::Token;

/// Messages taken from one peer in one turn, so that a flood cannot starve the others. It is more
/// than one read of the socket can hold.
pub const MESSAGES_PER_TURN: usize = 4096;

/// The most that is kept for a peer which does not read. One that keeps to the protocol gets no more
/// than its ring or its requests allow, however long it sleeps.
const MAX_BACKLOG: Backlog =
    Backlog { messages: 2 * MAX_REQUESTS, bytes: 2 * MAX_MESSAGE, orphans: 16 };

/// Set when a flush has met [`LinkError::InFlight`], which is a state of the whole process.
static IN_FLIGHT: AtomicBool = AtomicBool::new(false);

/// Whether a flush since the last call has left something that must be tried again later.
pub fn was_held_up() -> bool {
    IN_FLIGHT.swap(false, Relaxed)
}

pub struct Peer<Out, In> {
    pub link: Link<Out, In>,
    /// Set for the daemon's own workers, to which no limit applies.
    pub is_trusted: bool,
    /// When the message began that has not all arrived.
    unfinished_since: Option<Instant>,
    token: Token,
    /// The segments that it has been sent.
    segments: BTreeSet<SegmentId>,
    /// Whether epoll watches for room in the socket.
    awaits_room: bool,
    /// The first error in sending. It is reported by the next flush.
    broken: Option<LinkError>,
}

impl<Out: Serialize, In: DeserializeOwned> Peer<Out, In> {
    pub fn new(socket: UnixStream, token: Token, epoll: &Epoll) -> std::io::Result<Self> {
        token.watch(epoll, &socket)?;
        let mut link = Link::new(socket);
        link.receiver.takes_descriptors = matches!(token, Token::Worker(_));
        Ok(Peer {
            link,
            is_trusted: false,
            unfinished_since: None,
            token,
            segments: BTreeSet::new(),
            awaits_room: false,
            broken: None,
        })
    }

    /// Reads from the socket, and returns whether it is left with part of a message.
    pub fn read(&mut self) -> Result<bool, LinkError> {
        let before = self.link.receiver.unfinished();
        self.link.receiver.read_socket()?;
        let after = self.link.receiver.unfinished();
        let since = self.unfinished_since.filter(|_| after >= before);
        self.unfinished_since = (after > 0).then(|| since.unwrap_or_else(Instant::now));
        Ok(after > 0)
    }

    /// Since when it has been in the middle of a message, and the bytes of that so far.
    pub fn unfinished(&self) -> Option<(Instant, usize)> {
        let since = self.unfinished_since.filter(|_| !self.is_trusted);
        since.map(|since| (since, self.link.receiver.unfinished()))
    }

    /// The next message. After `None`, a new one will make the socket readable.
    pub fn next(&mut self) -> Result<Option<In>, LinkError> {
        loop {
            match self.link.receiver.try_recv()? {
                None if !self.link.receiver.arm() => {}
                message => return Ok(message),
            }
        }
    }

    pub fn send(&mut self, message: &Out, fd: Option<&Arc<OwnedFd>>) {
        let sent = match fd {
            Some(fd) => self.link.sender.send_with(message, Arc::clone(fd)),
            None => self.link.sender.send(message),
        };
        self.broken = self.broken.take().or(sent.err());
    }

    /// Sends the last message, if the socket takes it. A peer that misses it sees the link close.
    pub fn send_last(&mut self, message: &Out, epoll: &Epoll) {
        self.send(message, None);
        let _ = self.flush(epoll);
    }

    /// Sends the segment, unless the peer has it.
    pub fn share<'a>(
        &mut self,
        id: SegmentId,
        fd: impl FnOnce() -> Option<&'a Arc<OwnedFd>>,
        message: fn(SegmentId) -> Out,
    ) {
        if self.segments.insert(id) {
            self.send(&message(id), fd());
        }
    }

    /// Tells the peer to unmap the segment, if it has it, and returns its token if so.
    pub fn unshare(&mut self, id: SegmentId, message: fn(SegmentId) -> Out) -> Option<Token> {
        self.segments.remove(&id).then(|| {
            self.send(&message(id), None);
            self.token
        })
    }

    /// Returns whether all has been written.
    pub fn flush(&mut self, epoll: &Epoll) -> Result<bool, LinkError> {
        self.broken.take().map_or(Ok(()), Err)?;
        let (is_done, is_full) = match self.link.sender.flush() {
            Err(LinkError::InFlight) => {
                IN_FLIGHT.store(true, Relaxed);
                (false, false)
            }
            flushed => flushed.map(|is_done| (is_done, !is_done))?,
        };
        if !is_done && !self.is_trusted {
            let (Backlog { messages, bytes, orphans }, most) =
                (self.link.sender.backlog(), MAX_BACKLOG);
            if messages > most.messages || bytes > most.bytes || orphans > most.orphans {
                return Err(std::io::Error::other("it does not read its messages").into());
            }
        }
        if std::mem::replace(&mut self.awaits_room, is_full) != is_full {
            let room = if is_full { EpollFlags::EPOLLOUT } else { EpollFlags::empty() };
            let mut event = self.token.event(EpollFlags::EPOLLIN | room);
            epoll.modify(&self.link.receiver, &mut event).map_err(std::io::Error::from)?;
        }
        Ok(is_done)
    }
}
