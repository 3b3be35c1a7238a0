//! Asking the disk for all of a group's rows at once, where they are not in the page cache.
//!
//! A fault reads a wide window around its page, and faults come one at a time. For short rows of
//! a file that fits in memory that is the quickest way in. Long rows arrive sooner if they are
//! requested together, and in a file that does not fit, the window is evicted before it is used.

use std::fs;

use nix::sys::resource::{UsageWho, getrusage};
use nix::sys::sysinfo::sysinfo;

/// Rows of this size are worth a request each.
const LONG_ROW: usize = 64 << 10;

/// Where a container sees its memory limit, under cgroup v2 and v1.
const LIMITS: [&str; 2] =
    ["/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"];

/// Decides when to make requests. They cost a system call a row, so they stop while the rows are
/// found in memory, and start again after a group that had to wait for the disk.
pub struct Readahead {
    can_help: bool,
    is_cold: bool,
    exceeds_memory: bool,
}

impl Readahead {
    pub fn new(row_bytes: usize, total_bytes: u64) -> Readahead {
        let memory = memory();
        let can_help = row_bytes >= LONG_ROW || total_bytes > memory / 2;
        Readahead { can_help, is_cold: can_help, exceeds_memory: total_bytes > memory }
    }

    /// Whether the files can never all be in the page cache.
    pub fn exceeds_memory(&self) -> bool {
        self.exceeds_memory
    }

    /// Whether the next group should request its rows.
    pub fn is_due(&self) -> bool {
        self.is_cold || self.exceeds_memory
    }

    /// Take this before a group is read, and give it to [`learn`](Readahead::learn) afterwards.
    pub fn disk_reads(&self) -> Option<i64> {
        let usage = self.can_help.then(|| getrusage(UsageWho::RUSAGE_THREAD))?.ok()?;
        Some(usage.block_reads() + usage.major_page_faults())
    }

    pub fn learn(&mut self, before: Option<i64>) {
        self.is_cold = self.disk_reads() != before;
    }
}

/// The machine's memory or its container's limit, in bytes.
#[expect(clippy::disallowed_methods, reason = "the paths are not a spec's")]
pub fn memory() -> u64 {
    let limits =
        LIMITS.iter().filter_map(|path| fs::read_to_string(path).ok()?.trim().parse().ok());
    limits.chain(sysinfo().map(|system| system.ram_total())).min().unwrap_or(u64::MAX)
}

#[test]
fn requests_stop_once_a_group_needs_no_disk() {
    assert!(!Readahead::new(256, 1 << 20).is_due());
    for mut readahead in [Readahead::new(LONG_ROW, 1 << 20), Readahead::new(256, memory())] {
        assert!(readahead.is_due());
        // The first round may have to page in this very code.
        (0..2).for_each(|_| readahead.learn(readahead.disk_reads()));
        assert!(!readahead.is_due());
        readahead.learn(readahead.disk_reads().map(|count| count - 1));
        assert!(readahead.is_due());
    }
}
