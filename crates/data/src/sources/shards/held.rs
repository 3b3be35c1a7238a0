//! The decoded blocks that one reader has in use.
//!
//! One worker decodes a block into the disk cache, and all map it. A reader cannot know how many
//! blocks the order has in use, so it lets go of one that it has not met for much longer than
//! chance explains. It then removes the file, most often before the kernel has written it out.

use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use memmap2::Mmap;

use super::Format;
use super::decode::{KIND, Library, Undecoded};
use crate::files::ahead::Lane;
use crate::files::disk::{self, Entry, Failure};

/// One thread, so that decoding ahead takes the memory of one block.
static DECODING: Lane = Lane::new(1);

/// A block goes when it has missed this many of its turns. By chance, that happens once in 10^9.
const MISSED_TURNS: u64 = 21;

/// And when other workers have had this long to come to it.
const GRACE: Duration = Duration::from_secs(1);

/// Up to this many stay whatever their size, since decoding a block for each sample is no use.
const FEW: usize = 32;

/// By default a process may have 65,530 mappings.
const MANY: usize = 4096;

/// A file this old was left by a process that was killed.
const ORPHANED: Duration = Duration::from_secs(60 * 60);

struct Slot {
    /// Or why the block is damaged.
    bytes: Result<Mmap, String>,
    entry: Entry,
    rows: u64,
    /// The count of rows read, and the time, at its last use.
    used: (u64, Instant),
}

/// What was decoded ahead for a reader. Nobody else removes it if it is never read.
#[derive(Default)]
struct Prepared {
    entries: Mutex<HashMap<usize, Entry>>,
    is_closed: AtomicBool,
}

impl Drop for Prepared {
    fn drop(&mut self) {
        let entries = self.entries.get_mut().unwrap_or_else(PoisonError::into_inner);
        entries.values().for_each(Entry::remove);
    }
}

pub struct Held {
    /// One for each block, and the numbers of those that are filled.
    slots: Vec<Option<Box<Slot>>>,
    filled: Vec<usize>,
    prepared: Arc<Prepared>,
    rows_read: u64,
    now: Instant,
    trimmed: Instant,
}

impl Held {
    pub fn new(blocks: usize) -> Held {
        if blocks > 0 {
            disk::sweep(KIND, ORPHANED);
        }
        let (slots, now) = ((0..blocks).map(|_| None).collect(), Instant::now());
        Held { slots, filled: vec![], prepared: Arc::default(), rows_read: 0, now, trimmed: now }
    }

    pub fn has(&self, block: usize) -> bool {
        self.slots[block].is_some()
    }

    /// The decoded bytes of a block, for reading one row.
    #[inline]
    pub fn get<F: Format>(
        &mut self,
        library: &Library<F>,
        block: usize,
    ) -> Result<&[u8], Undecoded> {
        self.rows_read += 1;
        let slot = match &mut self.slots[block] {
            Some(slot) => slot,
            empty => {
                let slot = empty.insert(Box::new(load(library, block)?));
                self.filled.push(block);
                self.now = Instant::now();
                self.prepared.entries.lock().unwrap_or_else(PoisonError::into_inner).remove(&block);
                slot
            }
        };
        slot.used = (self.rows_read, self.now);
        slot.bytes.as_deref().map_err(|why| Undecoded::Damaged(why.clone()))
    }

    /// Decodes a block in the background.
    pub fn expect<F: Format>(&self, library: &Arc<Library<F>>, block: usize) {
        let (library, prepared) = (Arc::clone(library), Arc::clone(&self.prepared));
        DECODING.add(move || {
            if !prepared.is_closed.load(Ordering::Relaxed)
                && let Some(entry) = prepare(&library, block)
            {
                prepared
                    .entries
                    .lock()
                    .unwrap_or_else(PoisonError::into_inner)
                    .insert(block, entry);
            }
        });
    }

    /// Lets go of what is no longer in use. Call it before each group.
    pub fn trim(&mut self) {
        self.now = Instant::now();
        if self.now - self.trimmed < GRACE / 10 && self.filled.len() < MANY {
            return;
        }
        self.trimmed = self.now;
        let mut all: Vec<_> =
            self.filled.drain(..).filter_map(|at| Some((at, self.slots[at].take()?))).collect();
        all.sort_unstable_by_key(|(_, slot)| std::cmp::Reverse(slot.used.0));
        let rows = all.iter().map(|(_, slot)| slot.rows).fold(0, u64::saturating_add);
        let (limit, mut bytes) = (disk::limit().unwrap_or(0), 0);
        for (block, slot) in all {
            let patience = MISSED_TURNS.saturating_mul(rows / slot.rows.max(1));
            let is_idle = self.rows_read - slot.used.0 > patience && self.now - slot.used.1 > GRACE;
            bytes += slot.bytes.as_ref().map_or(0, |bytes| bytes.len() as u64);
            let count = self.filled.len();
            if is_idle || count >= MANY * 3 / 4 || count >= FEW && bytes > limit {
                slot.entry.remove();
            } else {
                self.slots[block] = Some(slot);
                self.filled.push(block);
            }
        }
    }
}

impl Drop for Held {
    fn drop(&mut self) {
        self.prepared.is_closed.store(true, Ordering::Relaxed);
        self.slots.iter().flatten().for_each(|slot| slot.entry.remove());
    }
}

/// Decodes a block, unless another worker has done so or is at it.
pub fn prepare<F: Format>(library: &Library<F>, block: usize) -> Option<Entry> {
    let at = library.at(block, 0);
    let (file, entry) = library.entry(at).ok()?;
    entry.prepare(&mut |out| library.decode(at, &file, out));
    Some(entry)
}

#[cold]
fn load<F: Format>(library: &Library<F>, block: usize) -> Result<Slot, Undecoded> {
    let (at, unread) = (library.at(block, 0), |e: std::io::Error| Undecoded::Unread(e.to_string()));
    let (file, entry) = library.entry(at).map_err(unread)?;
    let bytes = match entry.get(&mut |out| library.decode(at, &file, out)) {
        // SAFETY: a finished file is only ever removed, and its folder is this user's alone.
        Ok(decoded) => Ok(unsafe { Mmap::map(&decoded) }.map_err(unread)?),
        Err(Failure::Maker(Undecoded::Damaged(why))) => Err(why),
        Err(Failure::Maker(Undecoded::Unread(why)) | Failure::Disk(why)) => {
            return Err(Undecoded::Unread(why));
        }
    };
    let rows = library.shard(at).blocks[at.block].rows;
    Ok(Slot { bytes, entry, rows, used: (0, Instant::now()) })
}
