//! The status page: named shared memory that can be read while the daemon hangs or after it died.
//!
//! The page holds two copies of a text, each with a serial number and a checksum, and the writer
//! replaces the older. A writer frozen halfway therefore leaves one whole copy. The writer also
//! holds a lock on the page's file, which the kernel drops when it dies.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use nix::fcntl::{FallocateFlags, fallocate};
use nix::unistd::geteuid;
use shared_memory::{Shmem, ShmemConf};

const FOLDER: &str = "/dev/shm";
const SIZE: usize = 512 << 10;

/// A copy starts with its checksum, its serial number and its length in bytes.
const PREAMBLE: usize = 3;

/// The writer's end. Dropping it removes the page.
pub struct Page {
    memory: Shmem,
    serial: u64,
    _lock: File,
}

/// What a page said when it was read.
#[derive(Debug)]
pub struct Snapshot {
    pub text: Vec<u8>,
    pub writer_lives: bool,
}

fn prefix() -> String {
    format!("ringfeed-{}-", geteuid())
}

fn name(key: u64) -> String {
    format!("{}{key:016x}", prefix())
}

/// Opens a page's file, if it is this user's. Anyone may make files in the folder.
fn open(name: &str) -> io::Result<File> {
    let flags = libc::O_NOFOLLOW | libc::O_NONBLOCK;
    let path = Path::new(FOLDER).join(name);
    let file = File::options().read(true).write(true).custom_flags(flags).open(path)?;
    if file.metadata()?.uid() != geteuid().as_raw() {
        return Err(io::ErrorKind::PermissionDenied.into());
    }
    Ok(file)
}

fn copies(memory: &Shmem) -> impl Iterator<Item = &[AtomicU64]> {
    // SAFETY: the mapping starts on a page and lives as long as `memory`, and this module touches
    // it through atomics alone.
    let words = unsafe { std::slice::from_raw_parts(memory.as_ptr().cast(), memory.len() / 8) };
    words.chunks_exact(SIZE / 16)
}

fn checksum(words: &[u64]) -> u64 {
    words
        .iter()
        .fold(1, |sum: u64, word| (sum.rotate_left(23) ^ word).wrapping_mul(0x100_0000_01b3))
}

impl Page {
    /// The longest text that a page holds.
    pub const CAPACITY: usize = SIZE / 2 - PREAMBLE * 8;

    /// Removes this user's pages whose writers have died, and makes the page for `key`.
    pub fn create(key: u64) -> io::Result<Page> {
        for entry in fs::read_dir(FOLDER)?.flatten() {
            let name = entry.file_name().to_string_lossy().into_owned();
            if name.starts_with(&prefix())
                && let Ok(file) = open(&name)
                && file.try_lock_shared().is_ok()
                && file.metadata()?.nlink() > 0
            {
                let _ = fs::remove_file(entry.path());
            }
        }
        let name = name(key);
        loop {
            let conf = ShmemConf::new().os_id(format!("/{name}")).size(SIZE);
            let memory = conf.create().map_err(io::Error::other)?;
            // Until it is locked, another daemon's sweep may take the page for a dead one.
            let file = match open(&name) {
                Err(error) if error.kind() == io::ErrorKind::NotFound => continue,
                file => file?,
            };
            file.lock()?;
            if file.metadata()?.nlink() > 0 {
                // Without this, a full `/dev/shm` would show as SIGBUS at some later write.
                fallocate(&file, FallocateFlags::empty(), 0, SIZE as i64)?;
                return Ok(Page { memory, serial: 0, _lock: file });
            }
        }
    }

    /// Replaces the text, which is cut at [`CAPACITY`](Page::CAPACITY).
    pub fn write(&mut self, text: &[u8]) {
        let text = &text[..text.len().min(Page::CAPACITY)];
        self.serial += 1;
        let mut words = vec![0, self.serial, text.len() as u64];
        words.extend(text.chunks(8).map(|bytes| {
            u64::from_ne_bytes(std::array::from_fn(|at| bytes.get(at).copied().unwrap_or(0)))
        }));
        words[0] = checksum(&words[1..]);
        let copy = copies(&self.memory).nth(self.serial as usize % 2).unwrap_or_default();
        copy.iter().zip(words).for_each(|(cell, word)| cell.store(word, Relaxed));
    }

    /// The latest whole text on the page for `key`, if there is one.
    pub fn read(key: u64) -> Option<Snapshot> {
        let name = name(key);
        let writer_lives = open(&name).ok()?.try_lock_shared().is_err();
        let memory = ShmemConf::new().os_id(format!("/{name}")).open().ok()?;
        let whole = copies(&memory).filter_map(|copy| {
            let length = copy[2].load(Relaxed) as usize;
            let cells = copy.get(..PREAMBLE + length.div_ceil(8))?;
            let words: Vec<u64> = cells.iter().map(|cell| cell.load(Relaxed)).collect();
            let text = words[PREAMBLE..].iter().flat_map(|word| word.to_ne_bytes()).take(length);
            (words[0] == checksum(&words[1..])).then(|| (words[1], text.collect()))
        });
        whole.max().map(|(_, text)| Snapshot { text, writer_lives })
    }
}

#[test]
fn a_write_that_stops_halfway_leaves_the_text_before_it() {
    let key = u64::from(std::process::id());
    let mut page = Page::create(key).unwrap();
    assert!(Page::read(key).is_none());
    page.write(b"the first text");
    page.write(b"the second text");
    let snapshot = Page::read(key).unwrap();
    assert_eq!((&snapshot.text[..], snapshot.writer_lives), (&b"the second text"[..], true));

    copies(&page.memory).next().unwrap()[PREAMBLE].store(0, Relaxed);
    assert_eq!(Page::read(key).unwrap().text, b"the first text");
    drop(page);
    assert!(Page::read(key).is_none());
}
