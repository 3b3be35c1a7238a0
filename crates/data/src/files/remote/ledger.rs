//! Keeping the store within its bound, across processes.
//!
//! The ledger is a locked file: a [`Head`], and then the files that may go, least recently used
//! first. Its count may be too high, as after a kill, and each listing of the store corrects it.

#![allow(clippy::disallowed_methods, reason = "the paths are not a spec's")]

use std::fs::{self, File, Metadata};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt};
use std::path::Path;
use std::time::{Duration, SystemTime};

use bytemuck::{Pod, Zeroable};
use nix::sys::statvfs::fstatvfs;

use crate::files::disk::{self, Claim};

/// The store leaves free a twentieth of its disk, or this much if that is less.
const SPARE: u64 = 4 << 30;

/// Between two listings of the store lies this much time for each file in it, about twenty times what
/// they take. A reader who waits for room may have a short one at once.
const REST: i64 = nanoseconds(Duration::from_micros(50));
const FEW: u64 = 1024;

/// A ledger this old may know nothing of what users or a crash have removed.
const STALE: i64 = nanoseconds(Duration::from_secs(60));

/// A file that was used this recently is taken to be in memory.
const WARM: i64 = nanoseconds(Duration::from_secs(30));

/// A shorter file is not worth writing over.
const LONG: u64 = 64 << 10;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Need {
    Now,
    /// It takes no room from other files that are expected.
    Soon,
}

#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
struct Head {
    bytes: u64,
    /// The records that are left.
    next: u64,
    end: u64,
    /// When the store was listed.
    listed: i64,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Record {
    name: [u8; 16],
    used: i64,
}

struct Ledger<'a> {
    folder: &'a Path,
    file: File,
    head: Head,
}

const fn nanoseconds(time: Duration) -> i64 {
    time.as_nanos() as i64
}

fn now() -> i64 {
    nanoseconds(SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default())
}

fn used(file: &Metadata) -> i64 {
    file.atime().saturating_mul(1_000_000_000).saturating_add(file.atime_nsec())
}

/// What a file takes of the disk.
fn cost(len: u64) -> u64 {
    len.max(1).div_ceil(4096).saturating_mul(4096)
}

/// Gives `claim`, which lies in `folder`, a file of `len` bytes. Returns whether there was room.
pub fn reserve(folder: &Path, claim: &mut Claim, len: u64, need: Need) -> io::Result<bool> {
    let limit = disk::limit().map_err(io::Error::other)?;
    if cost(len) > limit {
        return Ok(false);
    }
    let mut ledger = Ledger::open(folder)?;
    let has_room = ledger.make_room(claim, len, limit, need)?;
    ledger.head.bytes += if has_room { cost(len) } else { 0 };
    ledger.file.write_all_at(bytemuck::bytes_of(&ledger.head), 0)?;
    if has_room {
        claim.file.set_len(len)?;
    }
    Ok(has_room)
}

impl<'a> Ledger<'a> {
    fn open(folder: &'a Path) -> io::Result<Ledger<'a>> {
        let mut options = File::options();
        options.read(true).write(true).create(true).truncate(false).mode(0o600);
        let file = options.open(folder.join("ledger"))?;
        while let Err(error) = file.lock() {
            if error.kind() != ErrorKind::Interrupted {
                return Err(error);
            }
        }
        let mut ledger = Ledger { folder, file, head: Head::default() };
        ledger.file.read_at(bytemuck::bytes_of_mut(&mut ledger.head), 0)?;
        Ok(ledger)
    }

    fn make_room(
        &mut self,
        claim: &mut Claim,
        len: u64,
        limit: u64,
        need: Need,
    ) -> io::Result<bool> {
        let Head { listed, end, .. } = self.head;
        let (age, rest) = (now().saturating_sub(listed), REST.saturating_mul(end as i64));
        let mut may_list = age > rest || need == Need::Now && end < FEW;
        if !(0..STALE).contains(&age) {
            self.list()?;
            may_list = false;
        }
        let disk = fstatvfs(&self.file)?;
        let [free, total] = [disk.blocks_available(), disk.blocks()]
            .map(|blocks| blocks.saturating_mul(disk.fragment_size()));
        let mut lacking = (cost(len) + SPARE.min(total / 20)).saturating_sub(free);
        while lacking > 0 || self.head.bytes.saturating_add(cost(len)) > limit {
            let oldest = self.record(self.head.next);
            let is_expected = oldest.is_some_and(|record| record.used > now());
            let record = if may_list && (oldest.is_none() || is_expected) {
                may_list = false;
                self.list()?;
                continue;
            } else if !is_expected {
                self.head.next += u64::from(oldest.is_some());
                oldest
            } else if need == Need::Now {
                // What was expected last is likely to be read last.
                let newest = self.record(self.head.end - 1);
                self.head.end -= 1;
                newest
            } else {
                None
            };
            let Some(record) = record else { return Ok(false) };
            let freed = self.evict(record, claim, len).unwrap_or(0);
            self.head.bytes = self.head.bytes.saturating_sub(freed);
            lacking = lacking.saturating_sub(freed);
        }
        Ok(true)
    }

    fn record(&self, at: u64) -> Option<Record> {
        let mut record = Record::zeroed();
        let offset = at.checked_mul(size_of::<Record>() as u64).filter(|_| at < self.head.end)?;
        let offset = offset.checked_add(size_of::<Head>() as u64)?;
        self.file.read_exact_at(bytemuck::bytes_of_mut(&mut record), offset).ok().map(|()| record)
    }

    /// Removes a file unless it is in use or has been since the listing, and tells its cost.
    fn evict(&self, record: Record, claim: &mut Claim, len: u64) -> Option<u64> {
        let path = self.folder.join(format!("{:032x}", u128::from_le_bytes(record.name)));
        let mut file = File::options().read(true).write(true).open(&path).ok()?;
        let metadata = file.metadata().ok().filter(|file| used(file) == record.used)?;
        file.try_lock().ok()?;
        // Writing over pages costs less than half as much as freeing them and getting others.
        if len >= LONG && metadata.len() >= LONG && now().saturating_sub(record.used) < WARM {
            claim.exchange(&mut file, &path);
        }
        fs::remove_file(&path).ok().map(|()| cost(metadata.len()))
    }

    /// Counts the files anew, and removes those that killed makers have left.
    fn list(&mut self) -> io::Result<()> {
        let (mut records, mut bytes) = (Vec::new(), 0u64);
        for entry in fs::read_dir(self.folder)? {
            let entry = entry?;
            let (Ok(file), path) = (entry.metadata(), entry.path()) else { continue };
            let name = entry.file_name().to_str().and_then(|it| u128::from_str_radix(it, 16).ok());
            if let Some(name) = name {
                records.push(Record { name: name.to_le_bytes(), used: used(&file) });
            } else if path.extension().is_none() || disk::remove_if_abandoned(&path) {
                continue;
            }
            bytes += if name.is_none() && file.len() == 0 { 0 } else { cost(file.len()) };
        }
        records.sort_unstable_by_key(|record| record.used);
        self.file.write_all_at(bytemuck::cast_slice(&records), size_of::<Head>() as u64)?;
        self.head = Head { bytes, next: 0, end: records.len() as u64, listed: now() };
        Ok(())
    }
}

/// Runs `work` while nobody lists the store in `folder`, who could miss a file that is renamed.
pub fn between_listings<T>(folder: &Path, work: impl FnOnce() -> io::Result<T>) -> io::Result<T> {
    let _ledger = Ledger::open(folder)?;
    work()
}

impl Drop for Ledger<'_> {
    fn drop(&mut self) {
        // Closing would not do: a forked child may have the descriptor too.
        let _ = self.file.unlock();
    }
}
