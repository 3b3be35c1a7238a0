//! Telling how far an index is.

use std::sync::atomic::{AtomicU64, Ordering};

/// One stage of indexing. Any thread may add to it.
pub struct Meter {
    what: &'static str,
    total: u64,
    done: AtomicU64,
}

impl Meter {
    pub fn new(what: &'static str, total: u64) -> Meter {
        Meter { what, total, done: AtomicU64::new(0) }
    }

    pub fn add(&self, amount: u64) {
        let done = self.done.fetch_add(amount, Ordering::Relaxed) + amount;
        tracing::trace!("{}: {done} of {}", self.what, self.total);
    }
}
