//! Telling whether a file has changed.

use std::fs::Metadata;
use std::os::unix::fs::MetadataExt;
use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};

/// Two changes this close may get the same time: the kernel's clock for files ticks every 10 ms at
/// its slowest.
const TICK: Duration = Duration::from_millis(25);

/// The same, for file systems that keep whole seconds or, like FAT, even ones.
const COARSE_TICK: Duration = Duration::from_secs(3);

/// What tells one state of a file from another. The change time is left out, because `chmod` or
/// a backup's hard link moves it and should not end a run.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Stamp {
    pub size: u64,
    inode: u64,
    modified: (i64, i64),
}

impl Stamp {
    pub fn of(metadata: &Metadata) -> Stamp {
        let modified = (metadata.mtime(), metadata.mtime_nsec());
        Stamp { size: metadata.len(), inode: metadata.ino(), modified }
    }

    /// What has happened to the file since `earlier`, if anything.
    pub fn change_since(&self, earlier: &Stamp) -> Option<&'static str> {
        if self.inode != earlier.inode {
            Some("replaced")
        } else if self.size < earlier.size {
            Some("cut short")
        } else {
            (self != earlier).then_some("changed")
        }
    }
}

/// How long until the clock has left the tick of a change, if that is known and worth waiting for.
pub fn time_to_settle(seconds: i64, nanoseconds: i64, now: SystemTime) -> Option<Duration> {
    // Reproducible file system images give every folder the time 0.
    let seconds = u64::try_from(seconds).ok().filter(|&seconds| seconds > 0)?;
    let changed = Duration::new(seconds, nanoseconds.try_into().ok()?);
    let age = now.duration_since(SystemTime::UNIX_EPOCH).ok()?.checked_sub(changed)?;
    let tick = if nanoseconds == 0 { COARSE_TICK } else { TICK };
    Some(tick.saturating_sub(age)).filter(|&wait| wait <= TICK)
}

#[test]
fn a_recent_change_is_waited_out_or_distrusted() {
    let ms = Duration::from_millis;
    let wait = |seconds, nanoseconds| {
        time_to_settle(seconds, nanoseconds, SystemTime::UNIX_EPOCH + ms(100_020))
    };
    assert_eq!(wait(99, 1), Some(ms(0)));
    assert_eq!(wait(100, 15_000_000), Some(ms(20)));
    assert_eq!(wait(97, 0), Some(ms(0)));
    assert_eq!(wait(99, 0), None, "whole seconds, too recent");
    assert_eq!(wait(101, 1), None, "in the future");
    assert_eq!(wait(0, 0), None, "no time at all");
}
