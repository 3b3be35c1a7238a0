//! The coordinator's end of a link, to a worker or to a trainer.

use std::collections::{BTreeMap, BTreeSet};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::sync::Arc;

use nix::sys::epoll::{Epoll, EpollFlags};
use ringfeed_protocol::link::{Link, LinkError};
use ringfeed_protocol::message::SegmentId;
use serde::{Serialize, de::DeserializeOwned};

use super::Token;
use super::helpers::Shared;

/// Messages taken from one peer in one turn, so that a flood cannot starve the others. It is more
/// than one read of the socket can hold.
pub const MESSAGES_PER_TURN: usize = 4096;

pub struct Peer<Out, In> {
    pub link: Link<Out, In>,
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
        let link = Link::new(socket);
        Ok(Peer { link, token, segments: BTreeSet::new(), awaits_room: false, broken: None })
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

    /// Sends the segment, unless the peer has it.
    pub fn share(
        &mut self,
        id: SegmentId,
        segments: &BTreeMap<SegmentId, Shared>,
        message: fn(SegmentId) -> Out,
    ) {
        if self.segments.insert(id) {
            self.send(&message(id), segments.get(&id).map(|shared| &shared.fd));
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
        let is_full = !self.link.sender.flush()?;
        if std::mem::replace(&mut self.awaits_room, is_full) != is_full {
            let room = if is_full { EpollFlags::EPOLLOUT } else { EpollFlags::empty() };
            let mut event = self.token.event(EpollFlags::EPOLLIN | room);
            epoll.modify(&self.link.receiver, &mut event).map_err(std::io::Error::from)?;
        }
        Ok(!is_full)
    }
}
