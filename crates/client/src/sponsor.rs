//! The link over which whoever runs a trainer's own workers tells the daemon of them.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use ringfeed_protocol::link::{Link, LinkError};
use ringfeed_protocol::message::{Ending, FromSponsor, ToSponsor};
use ringfeed_protocol::spec::{Crew, Recipe};

/// The daemon's request for workers that can load `recipe`.
#[derive(Debug)]
pub struct Invitation {
    /// For a [`Sponsor`].
    pub link: OwnedFd,
    pub crew: Crew,
    pub recipe: Recipe,
}

/// It becomes readable when [`hung`](Sponsor::hung) has news. If it is dropped before the stream is
/// over, the trainer must attach again.
#[derive(Debug)]
pub struct Sponsor {
    link: Link<FromSponsor, ToSponsor>,
    hung: Vec<u32>,
}

impl Sponsor {
    pub fn new(link: OwnedFd) -> Sponsor {
        Sponsor { link: Link::new(link.into()), hung: Vec::new() }
    }

    /// The socket for a new worker in an empty seat. The link is of no use after an error, which
    /// is [`LinkError::Closed`] if the stream is over.
    pub fn hire(&mut self, seat: u32) -> Result<OwnedFd, LinkError> {
        self.tell(&FromSponsor::Hire(seat))?;
        loop {
            match self.link.receiver.try_recv()? {
                Some(ToSponsor::Hired) => break,
                Some(ToSponsor::Hung(seat)) => self.hung.push(seat),
                None => self.link.receiver.wait(None, None)?,
            }
        }
        // What came before the answer was about the seat's previous worker.
        self.hung.retain(|&other| other != seat);
        self.link.receiver.descriptor()
    }

    /// The seats whose workers are to be killed, or `None` if the stream is over. It does not wait.
    /// Call it before each sleep, since `hire` may have read ahead.
    pub fn hung(&mut self) -> Option<Vec<u32>> {
        self.link.receiver.read_socket().ok()?;
        while let Some(ToSponsor::Hung(seat)) = self.link.receiver.try_recv().ok()? {
            self.hung.push(seat);
        }
        Some(std::mem::take(&mut self.hung))
    }

    /// Says that the worker in `seat` has been reaped.
    pub fn ended(&mut self, seat: u32, ending: Ending) {
        // If the stream is over, the next `hire` says so.
        let _ = self.tell(&FromSponsor::Ended(seat, ending));
    }

    fn tell(&mut self, message: &FromSponsor) -> Result<(), LinkError> {
        self.link.sender.send(message)?;
        self.link.sender.flush_all()
    }
}

impl AsFd for Sponsor {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.link.receiver.as_fd()
    }
}
