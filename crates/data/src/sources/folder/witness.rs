//! Evidence that a listing is still true.
//!
//! Adding, removing or renaming an entry moves its folder's times, so a listing holds for as long
//! as every folder in it, and every link that might become a folder, looks as it did.

use std::ffi::OsStr;
use std::fs::Metadata;
use std::os::unix::{ffi::OsStrExt, fs::MetadataExt};
use std::path::Path;
use std::thread;
use std::time::SystemTime;

use nix::sys::statfs::FUSE_SUPER_MAGIC;

use crate::sources::file::time_to_settle;
use crate::sources::gate::{Gate, is_lasting};
use crate::sources::packed::{Packed, Packer};
use crate::sources::parallel;

/// The paths that one thread checks at a time.
const SHARE: usize = 64;

/// What a path leads to. It has no device number, which differs between the nodes that share a
/// file system and a cache.
type Look = [u8; 48];

fn look(target: Option<&Metadata>) -> Look {
    let words = match target {
        None => [0; 6],
        Some(file) if !file.is_dir() => [i64::from(file.mode() & libc::S_IFMT), 0, 0, 0, 0, 0],
        Some(folder) => {
            let (inode, size) = (folder.ino() as i64, folder.size() as i64);
            [inode, size, folder.mtime(), folder.mtime_nsec(), folder.ctime(), folder.ctime_nsec()]
        }
    };
    bytemuck::cast(words.map(i64::to_le))
}

#[derive(Default)]
pub struct Witnesses {
    /// Each is a look followed by a path.
    records: Vec<Vec<u8>>,
    /// Set once a folder might change without its look changing.
    unreliable: bool,
    /// The last device that was asked for its kind of file system.
    device: Option<u64>,
}

impl Witnesses {
    /// Records what `path` leads to, if anything.
    pub fn add(&mut self, path: &Path, target: Option<&Metadata>) {
        self.records.push([&look(target), path.as_os_str().as_bytes()].concat());
    }

    /// Records a folder that is about to be listed. If it has only just changed, this waits until
    /// a further change would get a later time.
    pub fn add_folder(&mut self, path: &Path, folder: &Metadata, gate: &Gate) {
        self.add(path, Some(folder));
        if self.device.replace(folder.dev()) != Some(folder.dev()) {
            // Mounts of object stores make up their folders' times.
            self.unreliable |= !gate.file_system(path).is_ok_and(|kind| kind != FUSE_SUPER_MAGIC);
        }
        match time_to_settle(folder.ctime(), folder.ctime_nsec(), SystemTime::now()) {
            Some(wait) if !self.unreliable => thread::sleep(wait),
            _ => self.unreliable = true,
        }
    }

    pub fn merge(&mut self, other: Witnesses) {
        self.records.extend(other.records);
        self.unreliable |= other.unreliable;
    }

    /// The bytes for [`still_hold`], unless they would prove nothing.
    pub fn finish(self) -> Option<Vec<u8>> {
        let mut packer = Packer::default();
        self.records.iter().for_each(|record| packer.push(&[record]));
        (!self.unreliable).then(|| packer.finish())
    }
}

/// Whether every path still looks as it was recorded.
pub fn still_hold(witnesses: &[u8], gate: &Gate) -> bool {
    let holds = |record: &&[u8]| {
        record.split_first_chunk().is_some_and(|(then, path)| {
            match gate.metadata(OsStr::from_bytes(path).as_ref()) {
                Err(error) if !is_lasting(&error) => false,
                target => look(target.ok().as_ref()) == *then,
            }
        })
    };
    let records: Vec<_> = Packed::new(witnesses).iter().collect();
    let shares: Vec<_> = records.chunks(SHARE).collect();
    !records.is_empty()
        && parallel::try_map(&shares, |share| share.iter().all(holds).then_some(()).ok_or(()))
            .is_ok()
}
