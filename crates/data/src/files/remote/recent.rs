//! The bytes that a thread has been reading, from which a further read is one copy.

use std::cell::RefCell;
use std::collections::{HashMap, VecDeque};
use std::time::{Duration, Instant};

use memmap2::Mmap;

use super::pieces::{Cuts, LARGE, Piece};

/// A mapping keeps its piece in the store, so it goes when it has missed this many of its turns, or
/// has not been read for this long.
const MISSED_TURNS: u64 = 16;
const IDLE: Duration = Duration::from_millis(250);

const MAX_WINDOWS: usize = 8;

thread_local!(static RECENT: RefCell<Recent> = RefCell::new(Recent::new()));

struct Recent {
    /// With the count of reads, and the time, at their last use.
    mapped: HashMap<Piece, (Mmap, u64, Instant)>,
    /// Bytes for which the store had no room, newest first.
    windows: VecDeque<(Piece, Vec<u8>)>,
    reads: u64,
    /// The same two, at the latest trim.
    trimmed: (u64, Instant),
}

impl Recent {
    fn new() -> Recent {
        let (mapped, windows) = Default::default();
        Recent { mapped, windows, reads: 0, trimmed: (0, Instant::now()) }
    }

    fn trim(&mut self) {
        let (reads, now, before) = (self.reads, Instant::now(), self.trimmed.1);
        let turns = MISSED_TURNS * self.mapped.len() as u64;
        self.mapped.retain(|piece, (_, read, time)| {
            // An object's last piece is shorter, and has fewer turns.
            let rarity = (LARGE / piece.len()).clamp(1, 4);
            reads - *read <= turns * rarity && before - *time < IDLE
        });
        self.trimmed = (reads, now);
    }
}

/// Copies what `bytes`, which are `piece`, have from `offset` on, and tells how much that is.
pub fn copy_from(piece: Piece, bytes: &[u8], out: &mut [u8], offset: u64) -> usize {
    let rest = &bytes[(offset - piece.start) as usize..];
    let count = rest.len().min(out.len());
    out[..count].copy_from_slice(&rest[..count]);
    count
}

/// The same from what is at hand, if anything.
pub fn copy(cuts: Cuts, out: &mut [u8], offset: u64) -> Option<usize> {
    RECENT.with_borrow_mut(|recent| {
        recent.reads += 1;
        if recent.reads - recent.trimmed.0 > (recent.mapped.len() as u64 / 4).max(16) {
            recent.trim();
        }
        for piece in cuts.around(offset) {
            if let Some((bytes, read, time)) = recent.mapped.get_mut(&piece) {
                (*read, *time) = (recent.reads, recent.trimmed.1);
                return Some(copy_from(piece, bytes, out, offset));
            }
        }
        let holds = |it: &Piece| it.object == cuts.object && (it.start..it.end).contains(&offset);
        let (window, bytes) = recent.windows.iter().find(|(window, _)| holds(window))?;
        Some(copy_from(*window, bytes, out, offset))
    })
}

pub fn add_mapping(piece: Piece, bytes: Mmap) {
    RECENT.with_borrow_mut(|it| it.mapped.insert(piece, (bytes, it.reads, it.trimmed.1)));
}

pub fn add_window(window: Piece, bytes: Vec<u8>) {
    RECENT.with_borrow_mut(|recent| {
        recent.windows.truncate(MAX_WINDOWS - 1);
        recent.windows.push_front((window, bytes));
    });
}

/// The latest window into an object.
pub fn window(object: u128) -> Option<Piece> {
    RECENT.with_borrow(|it| it.windows.iter().map(|(it, _)| *it).find(|it| it.object == object))
}

/// Lets the store evict what this thread has mapped, and returns whether that is anything.
pub fn unmap() -> bool {
    RECENT.with_borrow_mut(|recent| recent.mapped.drain().count() > 0)
}

pub fn forget(object: u128) {
    // The thread may be ending.
    let _ = RECENT.try_with(|recent| {
        let mut recent = recent.borrow_mut();
        recent.mapped.retain(|piece, _| piece.object != object);
        recent.windows.retain(|(window, _)| window.object != object);
    });
}
