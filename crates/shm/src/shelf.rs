//! A cache of samples that all workers share: a sparse memfd with a table, and then records.
//!
//! The table's first word is where the records end, and each further one is where a sample's record
//! starts. A writer claims room, fills it, and only then sets the sample's word. So nobody waits, and
//! a writer that is killed wastes only its room. A record never changes.

use std::cell::RefCell;
use std::collections::HashSet;
use std::fs::File;
use std::io::{self, IoSlice};
use std::ops::Range;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::{AtomicU64, Ordering::*};

use memmap2::{MmapOptions, MmapRaw};
use nix::fcntl::{FallocateFlags, FcntlArg, fallocate, fcntl};
use nix::sys::uio::pwritev;

use crate::segment::{FIXED_SIZE, memfd, require_seals};

const PAGE: usize = 4096;

/// A record is its length in one word, and then its bytes.
const WORD: usize = size_of::<u64>();

/// Each stretch of this size that a process reads costs it a page table. With many workers those
/// would add up to much of the cache, so a mapping is renewed when it has 32 MiB of them.
const STRETCH: usize = 2 << 20;
const MAX_STRETCHES: usize = 8192;

pub struct Shelf {
    file: File,
    table: MmapRaw,
    records: MmapRaw,
    stretches: RefCell<HashSet<usize>>,
}

fn map_records(file: &File, table: usize) -> io::Result<MmapRaw> {
    MmapOptions::new().offset(table as u64).map_raw_read_only(file)
}

impl Shelf {
    /// The bytes before the first record.
    pub fn table_bytes(samples: u64) -> usize {
        ((samples.min(1 << 56) as usize + 1) * WORD).next_multiple_of(PAGE)
    }

    /// A file that takes no memory until it is written.
    pub fn make(len: usize) -> io::Result<OwnedFd> {
        let file = File::from(memfd(c"ringfeed-cache")?);
        file.set_len(len as u64)?;
        fcntl(&file, FcntlArg::F_ADD_SEALS(FIXED_SIZE))?;
        Ok(file.into())
    }

    /// Frees a range of the file, which nobody may be reading.
    pub fn evict(file: impl AsFd, range: Range<usize>) -> io::Result<()> {
        let mode = FallocateFlags::FALLOC_FL_PUNCH_HOLE | FallocateFlags::FALLOC_FL_KEEP_SIZE;
        Ok(fallocate(file, mode, range.start as i64, range.len() as i64)?)
    }

    pub fn open(fd: &OwnedFd, samples: u64) -> io::Result<Shelf> {
        require_seals(fd, FIXED_SIZE)?;
        let (file, len) = (File::from(fd.try_clone()?), Shelf::table_bytes(samples));
        // Where memory is short, this fails in place of a bus error.
        fallocate(&file, FallocateFlags::empty(), 0, len as i64)?;
        let (table, records) =
            (MmapOptions::new().len(len).map_raw(&file)?, map_records(&file, len)?);
        Ok(Shelf { file, table, records, stretches: RefCell::default() })
    }

    fn words(&self) -> &[AtomicU64] {
        // SAFETY: the mapping starts on a page and lives as long as `self`. Every process uses it only
        // through atomics, of which any bits are a value.
        unsafe { std::slice::from_raw_parts(self.table.as_ptr().cast(), self.table.len() / WORD) }
    }

    fn entry(&self, sample: u64) -> Option<&AtomicU64> {
        self.words()[1..].get(sample as usize)
    }

    /// Where the records end.
    pub fn end(&self) -> usize {
        self.words()[0].load(Relaxed) as usize
    }

    /// Where the bytes of a sample's record start, if that is above `floor`.
    pub fn find(&self, sample: u64, floor: usize) -> Option<usize> {
        Some(self.entry(sample)?.load(Acquire) as usize).filter(|&start| start >= floor + WORD)
    }

    /// # Safety
    /// `start` must be from [`find`](Shelf::find), and nothing above its floor may be evicted while
    /// the slice lives.
    pub unsafe fn record(&self, start: usize) -> Option<&[u8]> {
        let rest = self.records.len().checked_sub(start).filter(|_| start.is_multiple_of(WORD))?;
        let at = self.records.as_ptr().wrapping_add(start);
        // SAFETY: `find` gives no start in the first word, so the length is an aligned word of the
        // mapping. It was written before the entry that led here, and is never written again.
        let len =
            Some(unsafe { at.cast::<u64>().sub(1).read() } as usize).filter(|&len| len <= rest)?;
        self.stretches.borrow_mut().extend(start / STRETCH..=(start + len) / STRETCH);
        // SAFETY: the same holds for the bytes, which lie in the mapping, and the caller rules out
        // their eviction.
        Some(unsafe { std::slice::from_raw_parts(at, len) })
    }

    /// What a record of these parts takes.
    pub fn size_of(parts: &[&[u8]]) -> usize {
        WORD + parts.iter().map(|part| part.len().next_multiple_of(WORD)).sum::<usize>()
    }

    /// Adds a record if it fits into `span`. Each part is padded to whole words.
    pub fn put(&self, sample: u64, span: &Range<usize>, parts: &[&[u8]]) -> Option<()> {
        let (entry, size) = (self.entry(sample)?, Shelf::size_of(parts));
        let from = |end: u64| (end as usize).max(span.start);
        let claim =
            |end| from(end).checked_add(size).filter(|&end| end <= span.end).map(|end| end as u64);
        let start = from(self.words()[0].fetch_update(Relaxed, Relaxed, claim).ok()?);
        let (len, zeros) = (((size - WORD) as u64).to_ne_bytes(), [0; WORD]);
        let padded =
            parts.iter().flat_map(|part| [part, &zeros[..part.len().wrapping_neg() % WORD]]);
        let slices = Vec::from_iter([&len[..]].into_iter().chain(padded).map(IoSlice::new));
        // Unlike a write to a mapping, this takes no page faults, and fails if memory is short.
        let written = pwritev(&self.file, &slices, (self.table.len() + start) as i64).ok()?;
        (written == size).then(|| entry.store((start + WORD) as u64, Release))
    }

    /// Frees this process's page tables, if they have become many.
    pub fn tidy(&mut self) {
        if self.stretches.get_mut().len() > MAX_STRETCHES
            && let Ok(fresh) = map_records(&self.file, self.table.len())
        {
            (self.records, self.stretches) = (fresh, RefCell::default());
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(shelf: &Shelf, sample: u64, floor: usize) -> Option<Vec<u8>> {
        // SAFETY: the test evicts only between reads.
        Some(unsafe { shelf.record(shelf.find(sample, floor)?) }?.into())
    }

    #[test]
    fn records_stay_within_their_span_and_reach_other_mappings() {
        let fd = Shelf::make(1 << 20).unwrap();
        let [writer, reader] = [(); 2].map(|()| Shelf::open(&fd, 10).unwrap());
        writer.put(3, &(0..32), &[b"abc", b"12345678"]).unwrap();
        assert_eq!(read(&reader, 3, 0).unwrap(), b"abc\0\0\0\0\x0012345678");
        assert_eq!((writer.put(4, &(0..32), &[b"d"]), read(&reader, 4, 0)), (None, None));
        assert_eq!((reader.end(), writer.put(1 << 40, &(0..PAGE), &[])), (24, None));

        Shelf::evict(&fd, PAGE..2 * PAGE).unwrap();
        assert_eq!(read(&reader, 3, PAGE), None);
        writer.put(3, &(PAGE..2 * PAGE), &[b"new sample"]).unwrap();
        assert!(read(&reader, 3, PAGE).unwrap().starts_with(b"new sample"));
    }
}
