//! A ring of messages from one producer to one consumer, after Lamport's queue (1983).
//!
//! With one producer, a message is either published or not there, so either side may be killed at
//! any moment. Each side keeps its own position to itself and checks whatever the other wrote; and
//! since every word is an atomic, a peer that scribbles on the ring causes an error or a garbled
//! message, never undefined behaviour.
//!
//! The ring does not sleep or wake; it says when that is needed. A consumer calls
//! [`Consumer::arm`] before it sleeps, and a producer wakes it only if [`Producer::disarm`] says
//! so. While the consumer is busy, neither side makes a system call.

use std::ops::Deref;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
#[cfg(not(loom))]
use std::sync::atomic::{AtomicU64, fence};

#[cfg(loom)]
use loom::sync::atomic::{AtomicU64, fence};

// The control words have a cache line each. Positions count words, and wrap at 2^64.
/// Where the producer's published messages end.
const TAIL: usize = 0;
/// Where the messages that the consumer has not copied out begin.
const HEAD: usize = 8;
/// Not zero if the consumer wants to be woken.
const ARMED: usize = 16;
/// Words before the first message. A message is its length in bytes, then its bytes.
pub const CONTROL_WORDS: usize = 24;

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("the shared ring is corrupt")]
pub struct Corrupt;

#[derive(Debug)]
struct Ring<M> {
    words: M,
    /// Words of messages: a power of two.
    capacity: u64,
}

impl<M: Deref<Target = [AtomicU64]>> Ring<M> {
    fn new(words: M) -> Result<Ring<M>, Corrupt> {
        let bits = words.len().saturating_sub(CONTROL_WORDS).checked_ilog2().ok_or(Corrupt)?;
        Ok(Ring { words, capacity: 1 << bits })
    }

    /// Every word of the ring once, starting at `position`: up to the ring's end, and the rest.
    fn from(&self, position: u64) -> [&[AtomicU64]; 2] {
        let cells = &self.words[CONTROL_WORDS..][..self.capacity as usize];
        let (before, after) = cells.split_at((position & (self.capacity - 1)) as usize);
        [after, before]
    }

    fn write(&self, position: u64, mut words: &[[u8; 8]]) {
        for cells in self.from(position) {
            let some = words.split_off(..cells.len().min(words.len())).unwrap_or_default();
            for (cell, word) in cells.iter().zip(some) {
                cell.store(u64::from_ne_bytes(*word), Relaxed);
            }
        }
    }

    fn read(&self, position: u64, mut words: &mut [[u8; 8]]) {
        for cells in self.from(position) {
            let some = words.split_off_mut(..cells.len().min(words.len())).unwrap_or_default();
            for (cell, word) in cells.iter().zip(some) {
                *word = cell.load(Relaxed).to_ne_bytes();
            }
        }
    }

    fn distance(&self, head: u64, tail: u64) -> Result<u64, Corrupt> {
        Some(tail.wrapping_sub(head)).filter(|&used| used <= self.capacity).ok_or(Corrupt)
    }
}

/// The writing end of a ring.
#[derive(Debug)]
pub struct Producer<M> {
    ring: Ring<M>,
    tail: u64,
    /// Words known to be free, so that the consumer's cache line is read only when they run out.
    free: u64,
}

impl<M: Deref<Target = [AtomicU64]>> Producer<M> {
    /// `words` must have started as zeros.
    pub fn new(words: M) -> Result<Producer<M>, Corrupt> {
        Ok(Producer { ring: Ring::new(words)?, tail: 0, free: 0 })
    }

    /// Publishes `message`, or returns false if there is no room for it.
    pub fn push(&mut self, message: &[u8]) -> Result<bool, Corrupt> {
        let needed = 1 + message.len().div_ceil(8) as u64;
        if needed > self.free {
            // Pairs with the release in `pop`: the consumer has finished with the words before it.
            let head = self.ring.words[HEAD].load(Acquire);
            self.free = self.ring.capacity - self.ring.distance(head, self.tail)?;
            if needed > self.free {
                return Ok(false);
            }
        }
        let (whole, rest) = message.as_chunks();
        self.ring.write(self.tail, &[(message.len() as u64).to_ne_bytes()]);
        self.ring.write(self.tail.wrapping_add(1), whole);
        if !rest.is_empty() {
            let mut last = [0; 8];
            last[..rest.len()].copy_from_slice(rest);
            self.ring.write(self.tail.wrapping_add(needed - 1), &[last]);
        }
        self.free -= needed;
        self.tail = self.tail.wrapping_add(needed);
        self.ring.words[TAIL].store(self.tail, Release);
        Ok(true)
    }

    /// Whether the consumer must be woken to see what was pushed. It is true once for each `arm`.
    pub fn disarm(&self) -> bool {
        // Pairs with the fence in `arm`: either this sees the flag, or that sees the new tail.
        fence(SeqCst);
        let armed = &self.ring.words[ARMED];
        armed.load(Relaxed) != 0 && armed.swap(0, Relaxed) != 0
    }
}

/// The reading end of a ring.
#[derive(Debug)]
pub struct Consumer<M> {
    ring: Ring<M>,
    head: u64,
    /// Words known to be published, so that the producer's cache line is read only after them.
    ready: u64,
}

impl<M: Deref<Target = [AtomicU64]>> Consumer<M> {
    pub fn new(words: M) -> Result<Consumer<M>, Corrupt> {
        Ok(Consumer { ring: Ring::new(words)?, head: 0, ready: 0 })
    }

    /// Replaces `message` with the oldest message, or returns false if there is none.
    pub fn pop(&mut self, message: &mut Vec<u8>) -> Result<bool, Corrupt> {
        if self.ready == 0 {
            // Pairs with the release in `push`: the words before the tail have been written.
            self.ready = self.ring.distance(self.head, self.ring.words[TAIL].load(Acquire))?;
            if self.ready == 0 {
                return Ok(false);
            }
        }
        let length = self.ring.from(self.head)[0][0].load(Relaxed);
        let taken = 1 + length.div_ceil(8);
        self.ready = self.ready.checked_sub(taken).ok_or(Corrupt)?;
        message.resize(length.next_multiple_of(8) as usize, 0);
        self.ring.read(self.head.wrapping_add(1), message.as_chunks_mut().0);
        message.truncate(length as usize);
        self.head = self.head.wrapping_add(taken);
        self.ring.words[HEAD].store(self.head, Release);
        Ok(true)
    }

    /// Asks to be woken by the next message. Returns whether it is safe to sleep: false means that
    /// a message is there already.
    pub fn arm(&self) -> bool {
        // A swap, so that it is ordered with the swap in `disarm` and cannot be lost under it.
        self.ring.words[ARMED].swap(1, Relaxed);
        fence(SeqCst);
        self.ring.words[TAIL].load(Relaxed) == self.head
    }
}
