//! Asking the disk for all of a group's rows at once, where they are not in the page cache.
//!
//! A fault reads a wide window around its page, and faults come one at a time. For short rows of
//! a file that fits in memory that is the quickest way in. Long rows arrive sooner if they are
//! requested together, and in a file that does not fit, the window is evicted before it is used.

use nix::sys::resource::{UsageWho, getrusage};
use ringfeed_protocol::cgroup::memory_limit;

/// Rows of this size are worth a request each.
const LONG_ROW: usize = 64 << 10;

/// Decides when to make requests. They cost a system call a row, so they stop while the rows are
/// found in memory, and start again after a group that had to wait for the disk.
pub struct Readahead {
    can_help: bool,
    is_cold: bool,
    exceeds_memory: bool,
}

impl Readahead {
    pub fn new(row_bytes: usize, total_bytes: u64) -> Readahead {
        let memory = memory_limit();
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

#[test]
fn requests_stop_once_a_group_needs_no_disk() {
    assert!(!Readahead::new(256, 1 << 20).is_due());
    for mut readahead in [Readahead::new(LONG_ROW, 1 << 20), Readahead::new(256, memory_limit())] {
        assert!(readahead.is_due());
        // The first round may have to page in this very code.
        (0..2).for_each(|_| readahead.learn(readahead.disk_reads()));
        assert!(!readahead.is_due());
        readahead.learn(readahead.disk_reads().map(|count| count - 1));
        assert!(readahead.is_due());
    }
}
