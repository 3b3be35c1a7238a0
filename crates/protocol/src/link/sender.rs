//! The sending half of a link.

use std::collections::VecDeque;
use std::io;
use std::marker::PhantomData;
use std::net::Shutdown;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::Arc;

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use ringfeed_shm::{Words, descriptor, ring::Producer};

use super::{IN_FLIGHT_RETRY, LinkError, MAX_MESSAGE, frame::Frame};
use crate::codec;

#[derive(Debug)]
pub struct Sender<M> {
    socket: Arc<UnixStream>,
    pub(super) ring: Option<Producer<Words>>,
    /// Messages so far, which is the number of the next.
    sent: u64,
    /// Whether the ring got a message since the last flush.
    pushed: bool,
    /// Frames that the socket has not taken in full.
    outbox: VecDeque<Unsent>,
    /// Their bytes in all, and their descriptors in order.
    bytes: usize,
    fds: VecDeque<Arc<OwnedFd>>,
    scratch: Vec<u8>,
    message: PhantomData<fn(M)>,
}

#[derive(Debug)]
struct Unsent {
    bytes: Vec<u8>,
    written: usize,
    has_fd: bool,
}

/// What a sender keeps because its peer has not read what came before.
#[derive(Clone, Copy, Debug)]
pub struct Backlog {
    pub messages: usize,
    pub bytes: usize,
    /// Descriptors that are open for no other reason.
    pub orphans: usize,
}

impl<M: serde::Serialize> Sender<M> {
    pub(super) fn new(socket: Arc<UnixStream>) -> Sender<M> {
        let (outbox, bytes, fds, scratch) = Default::default();
        Sender {
            socket,
            ring: None,
            sent: 0,
            pushed: false,
            outbox,
            bytes,
            fds,
            scratch,
            message: PhantomData,
        }
    }

    /// Queues `message`. The peer may not see it before the next [`flush`](Sender::flush).
    pub fn send(&mut self, message: &M) -> Result<(), LinkError> {
        self.encode(message)?;
        if let Some(ring) = &mut self.ring
            && ring.push(&self.scratch)?
        {
            self.pushed = true;
        } else {
            self.frame_scratch(None);
        }
        Ok(())
    }

    /// The same, with a descriptor.
    pub fn send_with(&mut self, message: &M, fd: Arc<OwnedFd>) -> Result<(), LinkError> {
        self.encode(message)?;
        self.frame_scratch(Some(fd));
        Ok(())
    }

    fn encode(&mut self, message: &M) -> Result<(), LinkError> {
        self.scratch.clear();
        codec::encode(&(self.sent, message), &mut self.scratch)
            .map_err(|error| LinkError::Malformed(error.to_string()))?;
        if self.scratch.len() > MAX_MESSAGE {
            return Err(LinkError::TooLarge(std::mem::take(&mut self.scratch).len()));
        }
        self.sent += 1;
        Ok(())
    }

    fn frame_scratch(&mut self, fd: Option<Arc<OwnedFd>>) {
        let body = std::mem::take(&mut self.scratch);
        self.frame(&body, fd);
    }

    fn frame(&mut self, body: &[u8], fd: Option<Arc<OwnedFd>>) {
        let bytes = Frame { has_descriptor: fd.is_some(), body }.to_bytes();
        self.bytes += bytes.len();
        self.outbox.push_back(Unsent { bytes, written: 0, has_fd: fd.is_some() });
        self.fds.extend(fd);
    }

    pub fn backlog(&self) -> Backlog {
        let orphans = self.fds.iter().filter(|fd| Arc::strong_count(fd) == 1).count();
        Backlog { messages: self.outbox.len(), bytes: self.bytes, orphans }
    }

    /// Wakes the peer if it sleeps, and writes what the socket takes without waiting. Returns false
    /// if some is left: flush again when the socket is writable.
    pub fn flush(&mut self) -> Result<bool, LinkError> {
        if std::mem::take(&mut self.pushed) && self.ring.as_ref().is_some_and(Producer::disarm) {
            self.frame(&[], None);
        }
        while let Some(unsent) = self.outbox.front_mut() {
            let fd = self.fds.front().filter(|_| unsent.has_fd).map(|fd| fd.as_fd());
            match descriptor::send(self.socket.as_fd(), &unsent.bytes[unsent.written..], fd) {
                Ok(count) => unsent.written += count,
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => return Ok(false),
                Err(error) => return Err(error.into()),
            }
            if std::mem::take(&mut unsent.has_fd) {
                self.fds.pop_front();
            }
            if unsent.written == unsent.bytes.len() {
                self.bytes -= unsent.written;
                self.outbox.pop_front();
            }
        }
        Ok(true)
    }

    /// Flushes everything, waiting for the socket if need be. The coordinator never does this.
    pub fn flush_all(&mut self) -> Result<(), LinkError> {
        loop {
            match self.flush() {
                Ok(true) => return Ok(()),
                Ok(false) => {}
                Err(LinkError::InFlight) => std::thread::sleep(IN_FLIGHT_RETRY),
                Err(error) => return Err(error),
            }
            let writable = PollFd::new(self.socket.as_fd(), PollFlags::POLLOUT);
            match poll(&mut [writable], PollTimeout::NONE) {
                Ok(_) | Err(Errno::EINTR) => {}
                Err(error) => return Err(LinkError::Io(error.into())),
            }
        }
    }

    /// Ends the link for both sides, even if a forked child still holds the socket.
    pub fn close(&self) {
        // It can only fail if the link has ended already.
        let _ = self.socket.shutdown(Shutdown::Both);
    }
}
