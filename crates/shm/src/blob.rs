//! Blobs: bytes that one process wrote once and many read, such as a source's index.

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::OwnedFd;

use memmap2::{Mmap, MmapOptions};
use nix::fcntl::{FcntlArg, SealFlag, fcntl};
use nix::sys::stat::fstat;
use nix::sys::statfs::{TMPFS_MAGIC, fstatfs};

use crate::segment::{FIXED_SIZE, memfd, require_seals};

const IMMUTABLE: SealFlag = FIXED_SIZE.union(SealFlag::F_SEAL_WRITE);

/// A mapping of bytes that nobody can change.
#[derive(Debug)]
pub struct Blob(Mmap);

impl Blob {
    pub fn seal(bytes: &[u8]) -> io::Result<OwnedFd> {
        let mut file = File::from(memfd(c"ringfeed-index")?);
        file.write_all(bytes)?;
        fcntl(&file, FcntlArg::F_ADD_SEALS(IMMUTABLE))?;
        Ok(file.into())
    }

    pub fn map(fd: &OwnedFd) -> io::Result<Blob> {
        require_seals(fd, IMMUTABLE)?;
        // Reading a hole takes memory from the reader, or in huge pages may raise SIGBUS.
        let file = fstat(fd)?;
        if fstatfs(fd)?.filesystem_type() != TMPFS_MAGIC || file.st_blocks * 512 < file.st_size {
            return Err(io::Error::other("the shared memory is not all there"));
        }
        // Kernels before 6.7 refuse a shared mapping of a write-sealed file. A private one that is
        // never written shares the same pages.
        // SAFETY: the seals keep every process from changing or shrinking the file.
        Ok(Blob(unsafe { MmapOptions::new().map_copy_read_only(fd)? }))
    }
}

impl AsRef<[u8]> for Blob {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

#[test]
fn a_blob_reads_back_and_cannot_be_written() {
    for bytes in [&b"index"[..], b""] {
        let fd = Blob::seal(bytes).unwrap();
        assert_eq!(Blob::map(&fd).unwrap().as_ref(), bytes);
        assert!(std::os::unix::fs::FileExt::write_at(&File::from(fd), b"x", 0).is_err());
    }
    assert!(Blob::map(&crate::Segment::allocate(c"test", 1).unwrap()).is_err());
}

#[test]
fn a_blob_with_holes_is_refused() {
    let file = File::from(memfd(c"test").unwrap());
    file.set_len(1 << 40).unwrap();
    fcntl(&file, FcntlArg::F_ADD_SEALS(IMMUTABLE)).unwrap();
    let error = Blob::map(&file.into()).unwrap_err();
    assert_eq!(error.to_string(), "the shared memory is not all there");
}
