//! What the checker holds the core to. A broken promise unwinds to the start of its schedule.

use std::fmt;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Promise {
    /// Each batch is the one that a quiet run has at that step, and fails only for a cause.
    SameBytes,
    /// Nothing writes to a slot, or frees it, between its publication and its release.
    HeldBatch,
    /// Every sample of an epoch is delivered once, or counted as dropped or failed.
    Accounted,
    Budget,
    /// A trainer gets a batch or an error, whatever it holds and whoever else stalls.
    NoEndlessWait,
    MemoryComesBack,
    /// The core does not panic, cut off an honest peer, or send one to memory that is not there.
    CarriesOn,
}

#[derive(Debug)]
pub struct Broken {
    pub promise: Promise,
    how: String,
}

impl fmt::Display for Broken {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?} is broken: {}", self.promise, self.how)
    }
}

impl Promise {
    pub fn broken(self, how: impl fmt::Display) -> ! {
        resume_unwind(Box::new(Broken { promise: self, how: how.to_string() }))
    }

    pub fn needs(self, holds: bool, otherwise: fmt::Arguments<'_>) {
        if !holds {
            self.broken(otherwise);
        }
    }
}

pub fn watch<T>(run: impl FnOnce() -> T) -> Result<T, Broken> {
    catch_unwind(AssertUnwindSafe(run)).map_err(|payload| match payload.downcast() {
        Ok(broken) => *broken,
        Err(_) => Broken { promise: Promise::CarriesOn, how: "a panic, shown above".into() },
    })
}
