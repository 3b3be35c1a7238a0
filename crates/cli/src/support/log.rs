//! The daemon's log. A thread of its own writes it, so that a pipe which nobody reads costs lines
//! and never stops the event loop.

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::FileExt;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, mpsc};
use std::time::Duration;

use nix::sys::signal::{SigSet, SigmaskHow};
use nix::sys::stat::fstat;
use tracing_subscriber::filter::LevelFilter;

use super::Result;

const QUEUED_LINES: usize = 1024;
const LAST_WORDS: Duration = Duration::from_millis(500);
const FILE_BYTES: u64 = 1 << 20;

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

/// Cuts a log file that has outgrown `FILE_BYTES` down to its newest lines. It stays the same file,
/// since workers append to it too.
fn trim(mut file: &File) -> io::Result<()> {
    let length = file.metadata()?.len();
    if length <= FILE_BYTES {
        return Ok(());
    }
    let mut kept = vec![0; FILE_BYTES as usize / 8];
    file.read_exact_at(&mut kept, length - FILE_BYTES / 8)?;
    let first_line = kept.iter().position(|&byte| byte == b'\n').map_or(0, |end| end + 1);
    file.set_len(0)?;
    file.write_all(&kept[first_line..])
}

/// Whether standard error goes to systemd's journal, and has not been redirected since.
fn is_journal() -> bool {
    let named = std::env::var("JOURNAL_STREAM").ok().zip(fstat(io::stderr()).ok());
    named.is_some_and(|(stream, own)| stream == format!("{}:{}", own.st_dev, own.st_ino))
}

/// The line with its level as a syslog priority, by which the journal filters and colours.
fn prioritised(line: &[u8]) -> Vec<u8> {
    let levels = [("ERROR ", "<3>"), (" WARN ", "<4>"), (" INFO ", "<6>"), ("DEBUG ", "<7>")];
    let found = levels.iter().find_map(|(level, priority)| {
        Some([priority.as_bytes(), line.strip_prefix(level.as_bytes())?].concat())
    });
    found.unwrap_or_else(|| line.into())
}

/// Runs `work` with its logs going to standard error, which it keeps short if `trims` is set.
pub fn logging(trims: bool, work: impl FnOnce() -> Result) -> Result {
    let ((lines, queued), (finish, finished)) = (mpsc::sync_channel(QUEUED_LINES), mpsc::channel());
    let queue = Queue { lines, lost: Arc::default() };
    let (lost, writer) = (Arc::clone(&queue.lost), queue.clone());
    let file =
        trims.then(|| io::stderr().as_fd().try_clone_to_owned()).transpose()?.map(File::from);
    let is_journal = is_journal();
    // A thread inherits the mask, and this one must never be given a signal.
    let mask = SigSet::all().thread_swap_mask(SigmaskHow::SIG_BLOCK)?;
    std::thread::spawn(move || {
        for mut line in queued.iter().take_while(|line| !line.is_empty()) {
            if is_journal {
                line = prioritised(&line);
            }
            if let count @ 1.. = lost.swap(0, Relaxed) {
                line.extend(format!("{count} lines of this log were lost, unread\n").bytes());
            }
            let _ = io::stderr().write_all(&line);
            let _ = file.as_ref().map(trim);
        }
        finish.send(())
    });
    mask.thread_set_mask()?;
    let level = std::env::var("RINGFEED_LOG").ok().and_then(|level| level.parse().ok());
    let logs = tracing_subscriber::fmt().with_max_level(level.unwrap_or(LevelFilter::INFO));
    let logs = logs.with_target(false).with_writer(move || writer.clone());
    match is_journal {
        true => logs.without_time().init(),
        false => logs.init(),
    }
    let result = work();
    let _ = (queue.lines.try_send(Vec::new()), finished.recv_timeout(LAST_WORDS));
    result
}
