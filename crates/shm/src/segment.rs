//! Segments: anonymous shared memory of a fixed size.
//!
//! A memfd is not bounded by `/dev/shm`, has no name, and vanishes with its last user. Its pages
//! are allocated up front and its size is sealed, so touching it never raises SIGBUS.

use std::ffi::CStr;
use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use memmap2::{MmapOptions, MmapRaw, UncheckedAdvice};
use nix::fcntl::{FallocateFlags, FcntlArg, SealFlag, fallocate, fcntl};
use nix::sys::memfd::{MFdFlags, memfd_create};
use nix::sys::stat::{Mode, fchmod};

/// A writable mapping of a whole segment, or a private one of a part.
#[derive(Debug)]
pub struct Segment(MmapRaw, Kind);

#[derive(Debug, PartialEq, Eq)]
enum Kind {
    Common,
    /// With the id of the process whose mapping is the only one that matters.
    Owned(u32),
    Private,
}

/// An empty memfd that other users cannot reopen through `/proc`.
pub(crate) fn memfd(name: &CStr) -> io::Result<OwnedFd> {
    let fd = memfd_create(name, MFdFlags::MFD_CLOEXEC | MFdFlags::MFD_ALLOW_SEALING)?;
    fchmod(&fd, Mode::S_IRUSR | Mode::S_IWUSR)?;
    Ok(fd)
}

pub(crate) const FIXED_SIZE: SealFlag =
    SealFlag::F_SEAL_SHRINK.union(SealFlag::F_SEAL_GROW).union(SealFlag::F_SEAL_SEAL);

pub(crate) fn require_seals(fd: impl AsFd, seals: SealFlag) -> io::Result<()> {
    if SealFlag::from_bits_retain(fcntl(fd, FcntlArg::F_GET_SEALS)?).contains(seals) {
        Ok(())
    } else {
        Err(io::Error::other("the shared memory is not sealed"))
    }
}

impl Segment {
    /// A new segment of `len` zero bytes. `name` shows in `/proc/PID/maps`.
    pub fn allocate(name: &CStr, len: usize) -> io::Result<OwnedFd> {
        let fd = memfd(name)?;
        fallocate(&fd, FallocateFlags::empty(), 0, len.try_into().map_err(io::Error::other)?)?;
        fcntl(&fd, FcntlArg::F_ADD_SEALS(FIXED_SIZE))?;
        Ok(fd)
    }

    /// Maps a segment, refusing one that a peer could shrink under the mapping.
    pub fn map(fd: &OwnedFd) -> io::Result<Segment> {
        require_seals(fd, FIXED_SIZE)?;
        Ok(Segment(MmapRaw::map_raw(fd)?, Kind::Common))
    }

    /// A descriptor through which the segment can only be read.
    pub fn read_only(fd: &OwnedFd) -> io::Result<OwnedFd> {
        Ok(File::open(format!("/proc/self/fd/{}", fd.as_raw_fd()))?.into())
    }

    /// Maps a range so that writes to it stay in this mapping, and returns it with the range's start
    /// in it. Until a page is written, it shows what others write.
    pub fn map_private(file: &File, range: Range<usize>) -> io::Result<(Segment, usize)> {
        require_seals(file, FIXED_SIZE)?;
        if range.is_empty() || range.end as u64 > file.metadata()?.len() {
            return Err(io::Error::other("a slot lies outside its segment"));
        }
        let start = range.start / 4096 * 4096;
        let mut options = MmapOptions::new();
        options.offset(start as u64).len(range.end - start);
        // SAFETY: the range lies in a file that cannot shrink, and the mapping is made raw at once.
        let mapping = unsafe { options.map_copy(file) }?;
        Ok((Segment(mapping.into(), Kind::Private), range.start - start))
    }

    /// Makes dropping it free the memory, even if forked children still have it mapped. Call it only
    /// if nobody needs the bytes after that.
    pub fn owned(mut self) -> Segment {
        self.1 = Kind::Owned(std::process::id());
        self
    }

    pub fn is_private(&self) -> bool {
        self.1 == Kind::Private
    }

    /// Where the whole segment is mapped.
    pub fn addresses(&self) -> Range<usize> {
        let start = self.0.as_ptr().addr();
        start..start + self.0.len()
    }

    /// The address of `range`, if it lies inside the segment. The segment starts on a page.
    #[inline]
    pub fn pointer(&self, range: &Range<usize>) -> Option<*mut u8> {
        (range.start <= range.end && range.end <= self.0.len())
            .then(|| self.0.as_mut_ptr().wrapping_add(range.start))
    }

    /// # Safety
    /// No thread or process may write to `range` while the slice lives.
    pub unsafe fn bytes(&self, range: Range<usize>) -> Option<&[u8]> {
        // SAFETY: the range is inside the mapping, which `self` keeps; the caller excludes writers.
        Some(unsafe { std::slice::from_raw_parts(self.pointer(&range)?, range.len()) })
    }

    /// # Safety
    /// No other thread or process may use `range` while the slice lives.
    #[expect(clippy::mut_from_ref, reason = "callers own ranges of a segment, not the whole")]
    pub unsafe fn bytes_mut(&self, range: Range<usize>) -> Option<&mut [u8]> {
        // SAFETY: the range is inside the mapping, which `self` keeps; the caller excludes others.
        Some(unsafe { std::slice::from_raw_parts_mut(self.pointer(&range)?, range.len()) })
    }

    /// The two halves of the segment, as words for a ring each.
    pub fn into_halves(self) -> [Words; 2] {
        let len = self.0.len() / 2 / size_of::<u64>();
        let segment = Arc::new(self);
        [0, len].map(|start| Words { segment: Arc::clone(&segment), start, len })
    }
}

impl Drop for Segment {
    fn drop(&mut self) {
        if matches!(self.1, Kind::Owned(owner) if owner == std::process::id()) {
            // SAFETY: no view of this mapping is left, and `owned` rules out other readers. If the
            // kernel refuses, the pages go with their last mapping as usual.
            let _ = unsafe { self.0.unchecked_advise(UncheckedAdvice::Remove) };
        }
    }
}

/// Part of a segment that is only ever used through atomics.
#[derive(Debug)]
pub struct Words {
    segment: Arc<Segment>,
    start: usize,
    len: usize,
}

impl std::ops::Deref for Words {
    type Target = [AtomicU64];

    fn deref(&self) -> &[AtomicU64] {
        let first = self.segment.0.as_ptr().cast::<AtomicU64>().wrapping_add(self.start);
        // SAFETY: `into_halves` chose a range inside the page-aligned mapping and took the segment,
        // so this process has no other view of it. Any bits are a valid atomic, whoever writes them.
        unsafe { std::slice::from_raw_parts(first, self.len) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_size_is_sealed_and_ranges_are_checked() {
        let fd = Segment::allocate(c"test", 8192).unwrap();
        let segment = Segment::map(&fd).unwrap();
        let file = std::fs::File::from(fd);
        assert!(file.set_len(0).is_err() && file.set_len(1 << 20).is_err());
        assert!(segment.pointer(&(0..8192)).is_some());
        assert!(segment.pointer(&(1..8193)).is_none());
        assert!(segment.pointer(&Range { start: 2, end: 1 }).is_none());
    }

    #[test]
    fn a_reader_s_writes_stay_its_own() {
        let fd = Segment::allocate(c"test", 8192).unwrap();
        let (shared, reader) = (Segment::map(&fd).unwrap(), Segment::read_only(&fd).unwrap());
        assert!(Segment::map(&reader).is_err());
        let reader = File::from(reader);
        assert!(Segment::map_private(&reader, 5000..8193).is_err());
        let (private, at) = Segment::map_private(&reader, 5000..5001).unwrap();
        // SAFETY: no other thread or process has the segment.
        unsafe {
            shared.bytes_mut(5000..5001).unwrap()[0] = 1;
            private.bytes_mut(at..at + 1).unwrap()[0] += 1;
            assert_eq!(
                [shared.bytes(5000..5001), private.bytes(at..at + 1)],
                [Some(&[1][..]), Some(&[2])]
            );
        }
    }

    #[test]
    fn memory_without_seals_is_refused() {
        let error = Segment::map(&memfd(c"test").unwrap()).unwrap_err();
        assert_eq!(error.to_string(), "the shared memory is not sealed");
    }
}
