//! Noticing that samples come from the disk and not from the page cache.
//!
//! Files are read one after another, each waiting for the disk. While that happens, a worker requests
//! all of a task's files as it gets the task. That costs system calls, so it stops when they are warm.

use std::time::Duration;

use nix::sys::resource::{UsageWho, getrusage};

/// A quicker task has waited too little to be worth asking the kernel about.
const SLOW: Duration = Duration::from_micros(200);

/// Requests go on for this many tasks after the last read from the disk.
const COLD_TASKS: u32 = 8;

#[derive(Default)]
pub struct Disk {
    blocks_read: i64,
    cold_tasks: u32,
}

impl Disk {
    pub fn is_cold(&self) -> bool {
        self.cold_tasks > 0
    }

    /// Call it after each task.
    pub fn learn(&mut self, time: Duration) {
        self.cold_tasks = self.cold_tasks.saturating_sub(1);
        if time >= SLOW
            && let Ok(usage) = getrusage(UsageWho::RUSAGE_THREAD)
            && std::mem::replace(&mut self.blocks_read, usage.block_reads()) != self.blocks_read
        {
            self.cold_tasks = COLD_TASKS;
        }
    }
}
