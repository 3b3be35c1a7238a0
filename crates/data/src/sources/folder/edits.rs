//! Telling from a file's times that it is not the one that was there when the loader attached.
//!
//! A stamp for each file would cost a `stat` of each at every attach. This costs nothing until a
//! file's change time is later than the attach.

use std::fs::{File, Metadata};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::{Duration, SystemTime};

use nix::sys::statfs::{self, FsType, fstatfs};

use crate::sources::gate::Gate;

/// File systems whose times come from this machine's clock.
const LOCAL: [FsType; 6] = [
    statfs::BTRFS_SUPER_MAGIC,
    statfs::EXT4_SUPER_MAGIC,
    statfs::F2FS_SUPER_MAGIC,
    statfs::OVERLAYFS_SUPER_MAGIC,
    statfs::TMPFS_MAGIC,
    FsType(libc::XFS_SUPER_MAGIC as _),
];

/// How far ahead a file server's clock may be.
const SKEW: Duration = Duration::from_secs(5 * 60);

/// Seconds and nanoseconds since 1970, as files have them.
pub type Time = (i64, i64);

pub fn now() -> Time {
    let since = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
    (since.as_secs() as i64, since.subsec_nanos().into())
}

/// What has happened since `attached` to `file`, which `path` led to.
pub fn since(
    attached: Time,
    gate: &Gate,
    path: &Path,
    (file, metadata): (&File, &Metadata),
) -> io::Result<Option<&'static str>> {
    let changed = (metadata.ctime(), metadata.ctime_nsec());
    if changed <= attached {
        return Ok(None);
    }
    let kind = fstatfs(file)?.filesystem_type();
    let is_later = |time| is_between(time, attached, now(), kind);
    let is_modified = |metadata: &Metadata| is_later((metadata.mtime(), metadata.mtime_nsec()));
    if !is_later(changed) {
        return Ok(None);
    }
    if is_modified(metadata) {
        return Ok(Some("changed"));
    }
    // `chmod` or a backup's hard link moves only the change time, and so does renaming an old file
    // into this place. But that modifies the folder.
    let folder = gate.metadata(gate.resolve(path)?.parent().unwrap_or(path))?;
    Ok(is_modified(&folder).then_some("replaced"))
}

/// Whether a `time` on a file system of this `kind` is surely after `start`, and not in the future.
fn is_between(time: Time, start: Time, now: Time, kind: FsType) -> bool {
    let skew = if LOCAL.contains(&kind) { 0 } else { SKEW.as_secs() as i64 };
    // Mounts of object stores make up their times.
    kind != statfs::FUSE_SUPER_MAGIC
        && time > (start.0 + skew, start.1)
        && time <= (now.0 + skew, now.1)
}

#[test]
fn another_machines_clock_is_trusted_only_beyond_its_skew() {
    let seen =
        |kind| [999, 1001, 1301, 9000].map(|s| is_between((s, 0), (1000, 0), (2000, 0), kind));
    assert_eq!(seen(statfs::EXT4_SUPER_MAGIC), [false, true, true, false]);
    assert_eq!(seen(statfs::NFS_SUPER_MAGIC), [false, false, true, false]);
    assert_eq!(seen(statfs::FUSE_SUPER_MAGIC), [false; 4]);
}
