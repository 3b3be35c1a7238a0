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

/// Outside [`hire`](Sponsor::hire), it becomes readable when the stream is over. If it is dropped
/// before that, the trainer gets an error.
#[derive(Debug)]
pub struct Sponsor(Link<FromSponsor, ToSponsor>);

impl Sponsor {
    pub fn new(link: OwnedFd) -> Sponsor {
        Sponsor(Link::new(link.into()))
    }

    /// The socket for a new worker in an empty seat, or `None` if the stream is over.
    pub fn hire(&mut self, seat: u32) -> Option<OwnedFd> {
        self.tell(&FromSponsor::Hire(seat)).ok()?;
        let receiver = &mut self.0.receiver;
        while receiver.try_recv().ok()?.is_none() {
            receiver.wait(None, None).ok()?;
        }
        receiver.descriptor().ok()
    }

    /// Says that the worker in `seat` has been reaped, how it ended, and on which sample.
    pub fn ended(&mut self, seat: u32, how: &str, at: Option<u64>) {
        // If the stream is over, the next `hire` says so.
        let _ = self.tell(&FromSponsor::Ended(seat, Ending { how: how.into(), at }));
    }

    fn tell(&mut self, message: &FromSponsor) -> Result<(), LinkError> {
        self.0.sender.send(message)?;
        self.0.sender.flush_all()
    }
}

impl AsFd for Sponsor {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.receiver.as_fd()
    }
}
