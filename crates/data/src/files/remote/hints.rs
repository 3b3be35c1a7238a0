//! Fetching pieces before they are read. A reader never waits for the queue: it fetches its piece
//! itself, unless that is under way.

use std::collections::HashSet;
use std::ops::Range;
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::{Duration, Instant};

use super::ledger::Need;
use super::lock;
use super::pieces::{Cuts, MEDIUM, Piece};
use super::store::{EXPECTED_FOR, Outcome};
use crate::files::ahead::Lane;
use crate::files::per_process::PerProcess;
use crate::files::{Object, disk};

/// Each thread is one request in flight. Short ones are nearly all latency.
static LONG: Lane = Lane::new(12);
pub static SHORT: Lane = Lane::new(64);

/// How often a hint looks whether the readers have left room for it.
const POLL: Duration = Duration::from_millis(40);

static QUEUED: PerProcess<Mutex<HashSet<Piece>>> = PerProcess::new();

/// A piece in the queue, which it leaves when this is dropped.
struct Hint {
    piece: Piece,
    object: Arc<Object>,
    cuts: Cuts,
}

/// Starts fetching `range` of `object`.
pub fn expect(object: &Object, range: Range<u64>) {
    let (cuts, object) = (Cuts::of(object), Arc::new(object.clone()));
    let mut room = disk::limit().unwrap_or(0) / 2;
    for piece in cuts.covering(range) {
        let Some(left) = room.checked_sub(piece.len()) else { return };
        room = left;
        if lock(QUEUED.get()).insert(piece) {
            let (hint, given) = (Hint { piece, object: Arc::clone(&object), cuts }, Instant::now());
            let lane = if piece.len() > 2 * MEDIUM { &LONG } else { &SHORT };
            lane.add(move || hint.follow(given));
        }
    }
}

pub fn is_queued(piece: Piece) -> bool {
    lock(QUEUED.get()).contains(&piece)
}

/// A reader has come to the piece.
pub fn cancel(piece: Piece) {
    lock(QUEUED.get()).remove(&piece);
}

impl Hint {
    fn follow(self, given: Instant) {
        let (piece, len) = (self.piece, self.piece.len());
        while is_queued(piece) {
            let mut holders = self.cuts.around(piece.start).filter(|it| it.end >= piece.end);
            if holders.any(|holder| holder.spot().keep() || holder.spot().is_being_made()) {
                return;
            }
            // Whoever reads the piece meets any failure again.
            let fetch = |file: &_| piece.fetch(&self.object, file);
            let made = piece.spot().make(len, Need::Soon, &fetch);
            if !matches!(made, Ok(Outcome::NoRoom)) || given.elapsed() > EXPECTED_FOR {
                return;
            }
            thread::sleep(POLL);
        }
    }
}

impl Drop for Hint {
    fn drop(&mut self) {
        cancel(self.piece);
    }
}
