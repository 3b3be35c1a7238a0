//! The daemon's log. A thread of its own writes it, so that a pipe which nobody reads costs lines
//! and never stops the event loop.

use std::io::{self, Write};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, mpsc};
use std::time::Duration;

use nix::sys::signal::{SigSet, SigmaskHow};
use tracing_subscriber::filter::LevelFilter;

use super::Result;

const QUEUED_LINES: usize = 1024;
const LAST_WORDS: Duration = Duration::from_millis(500);

#[derive(Clone)]
struct Queue {
    /// An empty line ends the thread.
    lines: mpsc::SyncSender<Vec<u8>>,
    lost: Arc<AtomicUsize>,
}

impl Write for Queue {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        if self.lines.try_send(line.into()).is_err() {
            self.lost.fetch_add(1, Relaxed);
        }
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Runs `work` with its logs going to standard error.
pub fn logging(work: impl FnOnce() -> Result) -> Result {
    let ((lines, queued), (finish, finished)) = (mpsc::sync_channel(QUEUED_LINES), mpsc::channel());
    let queue = Queue { lines, lost: Arc::default() };
    let (lost, writer) = (Arc::clone(&queue.lost), queue.clone());
    // A thread inherits the mask, and this one must never be given a signal.
    let mask = SigSet::all().thread_swap_mask(SigmaskHow::SIG_BLOCK)?;
    std::thread::spawn(move || {
        for mut line in queued.iter().take_while(|line| !line.is_empty()) {
            if let count @ 1.. = lost.swap(0, Relaxed) {
                line.extend(format!("{count} lines of this log were lost, unread\n").bytes());
            }
            let _ = io::stderr().write_all(&line);
        }
        finish.send(())
    });
    mask.thread_set_mask()?;
    let level = std::env::var("RINGFEED_LOG").ok().and_then(|level| level.parse().ok());
    let logs = tracing_subscriber::fmt().with_max_level(level.unwrap_or(LevelFilter::INFO));
    logs.with_target(false).with_writer(move || writer.clone()).init();
    let result = work();
    let _ = (queue.lines.try_send(Vec::new()), finished.recv_timeout(LAST_WORDS));
    result
}
