//! The receiving half of a link.

use std::collections::VecDeque;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::Duration;

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use ringfeed_shm::{Words, descriptor, ring::Consumer};

use super::{LinkError, MAX_MESSAGE, frame::Frame};
use crate::codec;

/// A read stops after one message with descriptors, and an honest peer puts one on a message.
const MAX_UNCLAIMED_DESCRIPTORS: usize = 2;

#[derive(Debug)]
pub struct Receiver<M> {
    socket: Arc<UnixStream>,
    pub(super) ring: Option<Consumer<Words>>,
    /// Messages delivered so far, which is the number of the next.
    received: u64,
    /// A message from the ring that waits for earlier ones from the socket, and its number.
    ahead: Option<(u64, M)>,
    /// Whole messages from the socket, each with its number.
    frames: VecDeque<(u64, M, Option<OwnedFd>)>,
    /// The start of a frame that has not all arrived, and descriptors that came for it.
    partial: Vec<u8>,
    unclaimed: VecDeque<OwnedFd>,
    /// What came with the latest message.
    descriptor: Option<OwnedFd>,
    /// False where the peer has no reason to send one.
    pub takes_descriptors: bool,
    closed: bool,
    scratch: Vec<u8>,
}

fn decode<M: serde::de::DeserializeOwned>(bytes: &[u8]) -> Result<(u64, M), LinkError> {
    codec::decode::<_, MAX_MESSAGE>(bytes).map_err(|error| LinkError::Malformed(error.to_string()))
}

fn malformed(why: &str) -> LinkError {
    LinkError::Malformed(why.into())
}

impl<M: serde::de::DeserializeOwned> Receiver<M> {
    pub(super) fn new(socket: Arc<UnixStream>) -> Receiver<M> {
        Receiver {
            socket,
            ring: None,
            received: 0,
            ahead: None,
            frames: VecDeque::new(),
            partial: Vec::new(),
            unclaimed: VecDeque::new(),
            descriptor: None,
            takes_descriptors: true,
            closed: false,
            scratch: Vec::new(),
        }
    }

    /// The next message, if it is at hand. It makes no system call unless the ring shows that an
    /// earlier message took the socket. A closed link is an error once its messages are used up.
    pub fn try_recv(&mut self) -> Result<Option<M>, LinkError> {
        if self.ahead.is_none()
            && let Some(ring) = &mut self.ring
            && ring.pop(&mut self.scratch)?
        {
            self.ahead = Some(decode(&self.scratch)?);
        }
        let next = self.received;
        if self.frames.is_empty() && self.ahead.as_ref().is_some_and(|(number, _)| *number != next)
        {
            self.read_socket()?;
        }
        let (message, descriptor) = match self.ahead.take_if(|(number, _)| *number == next) {
            Some((_, message)) => (message, None),
            None => match self.frames.pop_front() {
                Some((number, message, descriptor)) if number == next => (message, descriptor),
                // Whatever the ring has before this frame was there before the frame was sent.
                Some(_) => return Err(malformed("it is out of order")),
                None if self.closed => return Err(LinkError::Closed),
                None => return Ok(None),
            },
        };
        self.received += 1;
        self.descriptor = descriptor;
        Ok(Some(message))
    }

    /// The descriptor that came with the latest message.
    pub fn descriptor(&mut self) -> Result<OwnedFd, LinkError> {
        self.descriptor.take().ok_or_else(|| malformed("its descriptor is missing"))
    }

    /// The bytes so far of a message that has not all arrived.
    pub fn unfinished(&self) -> usize {
        self.partial.len()
    }

    /// Reads once from the socket, without waiting, unless messages from the read before are left.
    /// Call it when the socket is readable.
    pub fn read_socket(&mut self) -> Result<(), LinkError> {
        if !self.frames.is_empty() {
            return Ok(());
        }
        let mut buffer = [0; 16 << 10];
        match descriptor::receive(self.socket.as_fd(), &mut buffer) {
            Ok((0, _)) => self.closed = true,
            Ok((count, fd)) => {
                self.partial.extend(&buffer[..count]);
                self.unclaimed.extend(fd);
            }
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
            Err(error) if error.kind() == io::ErrorKind::ConnectionReset => self.closed = true,
            Err(error) => return Err(error.into()),
        }
        if self.unclaimed.len() > if self.takes_descriptors { MAX_UNCLAIMED_DESCRIPTORS } else { 0 }
        {
            return Err(malformed("it has descriptors that belong to nothing"));
        }
        let mut used = 0;
        while let Some((frame, size)) = Frame::parse(&self.partial[used..])? {
            used += size;
            if !frame.body.is_empty() {
                let (number, message) = decode(frame.body)?;
                let descriptor = frame.has_descriptor.then(|| self.unclaimed.pop_front()).flatten();
                self.frames.push_back((number, message, descriptor));
            }
        }
        if used > 0 {
            self.partial = self.partial[used..].to_vec();
        }
        Ok(())
    }

    /// After `try_recv` found nothing: makes sure that the next message makes the socket readable.
    /// Returns false if there is no need to wait, because one has come meanwhile.
    pub fn arm(&self) -> bool {
        self.ahead.is_some() || self.ring.as_ref().is_none_or(Consumer::arm)
    }

    /// After `try_recv` found nothing: sleeps until it may find something, `other` is readable, a
    /// signal comes or `limit` has passed.
    pub fn wait(
        &mut self,
        limit: Option<Duration>,
        other: Option<BorrowedFd<'_>>,
    ) -> Result<(), LinkError> {
        if !self.arm() {
            return Ok(());
        }
        let socket = self.socket.as_fd();
        let mut fds =
            [socket, other.unwrap_or(socket)].map(|fd| PollFd::new(fd, PollFlags::POLLIN));
        let rounded_up = limit.map(|limit| limit.saturating_add(Duration::from_micros(999)));
        let limit = rounded_up
            .map_or(PollTimeout::NONE, |limit| limit.try_into().unwrap_or(PollTimeout::MAX));
        match poll(&mut fds, limit) {
            Ok(0) | Err(Errno::EINTR) => Ok(()),
            Ok(_) => self.read_socket(),
            Err(error) => Err(LinkError::Io(error.into())),
        }
    }
}

impl<M> AsFd for Receiver<M> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}
