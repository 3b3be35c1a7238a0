//! Workers that a trainer brings: how they are hired, and the requests that some of them answer.
//!
//! A crew's sponsor is whoever starts and reaps its processes. It has a link of its own, which the
//! trainer gets with its invitation.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::{Failure, Lease, Place};

/// The most workers in one crew.
pub const MAX_SEATS: u32 = 1024;

/// The most requests that one trainer may have open, and the most bytes that they may have.
pub const MAX_REQUESTS: usize = 1 << 16;
pub const MAX_REQUEST_BYTES: usize = 48 << 20;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum FromSponsor {
    /// This seat is empty. Answer with `Hired`.
    Hire(u32),
    /// The worker in this seat has been reaped, so it writes no more.
    Ended(u32, Ending),
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum ToSponsor {
    /// Comes with the new worker's socket.
    Hired,
    /// Kill the worker that was last hired for this seat.
    Hung(u32),
}

/// How a worker's process ended.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Ending {
    /// Such as "was killed by SIGSEGV".
    pub how: String,
    /// The sample that it was on, if its sponsor knows.
    pub at: Option<u64>,
    /// Where it hung, if its sponsor knows.
    pub stack: String,
}

impl From<String> for Ending {
    fn from(how: String) -> Ending {
        Ending { how, at: None, stack: String::new() }
    }
}

impl fmt::Display for Ending {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.how)
    }
}

/// What came of a request. Answers come as they are finished, and not in the order asked.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Reply {
    /// The first `len` bytes of the slot. `spare` is how many slots the trainer may keep.
    Slot {
        lease: Lease,
        slot: Place,
        len: usize,
        spare: usize,
    },
    /// Its worker ended; with an ending, while it was on this request.
    Lost(Option<Ending>),
    Failed(Failure),
}
