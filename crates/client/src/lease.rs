//! Leases on slots, and the way back to the daemon that they share with their loader.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex, PoisonError};

use ringfeed_protocol::link::Sender;
use ringfeed_protocol::message::{FromTrainer, Lease};

/// The sending half of a connection. Its errors are left to the receiving half, which sees them too
/// and has a caller to tell.
#[derive(Debug)]
pub struct Outbox {
    /// A forked child has a copy of all this, but the leases and the ring are still its parent's.
    pid: u32,
    /// With it, the number of releases that the daemon has not been woken for.
    sender: Mutex<(Sender<FromTrainer>, usize)>,
    held: AtomicUsize,
}

impl Outbox {
    pub fn new(sender: Sender<FromTrainer>) -> Outbox {
        Outbox {
            pid: std::process::id(),
            sender: Mutex::new((sender, 0)),
            held: AtomicUsize::new(0),
        }
    }

    pub fn is_in_own_process(&self) -> bool {
        self.pid == std::process::id()
    }

    fn with_sender(&self, act: impl FnOnce(&mut Sender<FromTrainer>, &mut usize)) {
        if self.is_in_own_process() {
            let (sender, quiet) = &mut *self.sender.lock().unwrap_or_else(PoisonError::into_inner);
            act(sender, quiet);
        }
    }

    /// Sends `message`, and wakes the daemon if `every` have been sent since it was last woken.
    fn post(&self, message: &FromTrainer, every: usize) {
        self.with_sender(|sender, quiet| {
            *quiet += 1;
            if sender.send(message).is_ok() && *quiet >= every {
                *quiet = 0;
                let _ = sender.flush_all();
            }
        });
    }

    pub fn send(&self, message: &FromTrainer) {
        self.post(message, 1);
    }

    pub fn close(&self) {
        self.with_sender(|sender, _| sender.close());
    }

    /// How many leases are alive.
    pub fn held(&self) -> usize {
        self.held.load(Relaxed)
    }
}

/// Keeps the daemon from reusing a slot until it is dropped.
#[derive(Debug)]
pub struct Hold {
    lease: Lease,
    /// The size of the ring. The daemon is woken when a quarter of it is free.
    slots: usize,
    outbox: Arc<Outbox>,
}

impl Hold {
    pub fn new(lease: Lease, slots: usize, outbox: &Arc<Outbox>) -> Hold {
        outbox.held.fetch_add(1, Relaxed);
        Hold { lease, slots, outbox: Arc::clone(outbox) }
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        self.outbox.held.fetch_sub(1, Relaxed);
        self.outbox.post(&FromTrainer::Release(self.lease), self.slots / 4);
    }
}
