//! Starting a daemon on the default socket, when none listens there.
//!
//! A trainer may be huge and have many threads, so it does not fork. It spawns `ringfeed launch`,
//! which detaches a daemon and ends when that listens. A lock on the log admits one launcher at a
//! time. The launcher holds it too, so it outlasts a trainer that is killed meanwhile.

use std::ffi::OsString;
use std::fs::{File, TryLockError};
use std::io::{self, Read, Seek, SeekFrom};
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::os::unix::process::CommandExt;
use std::path::{self, Path};
use std::process::{Child, Command};
use std::sync::OnceLock;
use std::time::Duration;

use ringfeed_protocol::socket::{SocketPath, nobody_listens};
use ringfeed_protocol::{VERSION, printable};

use crate::Error;

/// A longer log is emptied at a start, or failed starts could grow it for ever.
const KEPT_LOG_BYTES: u64 = 256 << 10;
const QUOTED_BYTES: u64 = 2000;
const POLL: Duration = Duration::from_millis(2);

static PROGRAM: OnceLock<Vec<OsString>> = OnceLock::new();

/// Sets the words that run the `ringfeed` command, in place of a search of `PATH`. Only the first
/// call counts.
pub fn set_program(words: Vec<OsString>) {
    if !words.is_empty() {
        let _ = PROGRAM.set(words);
    }
}

fn program() -> io::Result<Command> {
    if let Some(words) = PROGRAM.get() {
        let mut command = Command::new(&words[0]);
        command.args(&words[1..]);
        return Ok(command);
    }
    // The search is not left to `Command`, which would make it from the child's working directory.
    let runs = |file: &Path| {
        file.metadata().is_ok_and(|found| found.is_file() && found.permissions().mode() & 0o111 > 0)
    };
    let folders = std::env::var_os("PATH").unwrap_or_default();
    match std::env::split_paths(&folders).map(|f| f.join("ringfeed")).find(|file| runs(file)) {
        Some(file) => Ok(Command::new(path::absolute(file)?)),
        None => Err(io::Error::other(
            "there is no `ringfeed` command on PATH; install it with `cargo install --path bin` \
             or `pip install .` in ringfeed's repository",
        )),
    }
}

fn open_log(socket: &SocketPath) -> io::Result<File> {
    let path = socket.log();
    let file = File::options().read(true).append(true).create(true).mode(0o600).open(&path);
    file.map_err(|error| io::Error::other(format!("cannot open {}: {error}", path.display())))
}

fn is_vacant(socket: &SocketPath) -> bool {
    socket.connect().is_err_and(|error| nobody_listens(&error))
}

/// Starts a daemon, unless another process is doing so or has done so. Either way the caller then
/// tries to connect again. `go_on` is asked during the wait, and its error ends it.
pub(crate) fn start(
    socket: &SocketPath,
    go_on: &mut dyn FnMut() -> Result<(), Error>,
) -> Result<(), Error> {
    let cannot = |why: &dyn std::fmt::Display| {
        let why = printable(&why.to_string());
        Error::Daemon(format!("cannot start a daemon on {socket}: {why}"))
    };
    let Some(mut launch) = Launch::begin(socket).map_err(|error| cannot(&error))? else {
        return Ok(());
    };
    let end = loop {
        match launch.process.try_wait() {
            Ok(None) => std::thread::sleep(POLL),
            Ok(Some(status)) if status.success() => return Ok(()),
            Ok(Some(status)) => break format!("the command ended with {status}"),
            // A process that ignores SIGCHLD is not told how its children end.
            Err(_) => break "the command ended".into(),
        }
        go_on()?;
    };
    // A `ringfeed serve` may have come first, and will do as well.
    if !is_vacant(socket) {
        return Ok(());
    }
    let why = launch.last_words().filter(|words| !words.is_empty()).unwrap_or(end);
    Err(cannot(&format_args!("{why} (the log is {})", socket.log().display())))
}

/// A launcher, and the lock under which it runs.
struct Launch {
    process: Child,
    log: File,
    /// Where its part of the log begins.
    log_start: u64,
}

impl Launch {
    fn begin(socket: &SocketPath) -> io::Result<Option<Launch>> {
        socket.make_folder()?;
        let log = open_log(socket)?;
        // Where files cannot be locked, each rank launches, and all daemons but one give way.
        if matches!(log.try_lock(), Err(TryLockError::WouldBlock)) {
            return Ok(None);
        }
        match is_vacant(socket).then(|| Launch::spawn(socket, &log)).transpose() {
            Ok(Some((process, log_start))) => Ok(Some(Launch { process, log, log_start })),
            other => {
                let _ = log.unlock();
                other.map(|_| None)
            }
        }
    }

    fn spawn(socket: &SocketPath, locked: &File) -> io::Result<(Child, u64)> {
        if locked.metadata()?.len() > KEPT_LOG_BYTES {
            locked.set_len(0)?;
        }
        let log_start = locked.metadata()?.len();
        // Opened anew, or the daemon would hold the lock for as long as it runs.
        let output = open_log(socket)?;
        let mut command = program()?;
        command.args(["launch", &VERSION.to_string()]).arg(path::absolute(socket.path())?);
        command.stdin(locked.try_clone()?).stdout(output.try_clone()?).stderr(output);
        let process = command.current_dir("/").process_group(0).spawn().map_err(|error| {
            io::Error::other(format!("cannot run {}: {error}", command.get_program().display()))
        })?;
        Ok((process, log_start))
    }

    /// The end of what it and its daemon have logged, on one line.
    fn last_words(&mut self) -> Option<String> {
        let tail = self.log.metadata().ok()?.len().saturating_sub(QUOTED_BYTES);
        self.log.seek(SeekFrom::Start(self.log_start.max(tail))).ok()?;
        let mut bytes = Vec::new();
        self.log.read_to_end(&mut bytes).ok()?;
        Some(String::from_utf8_lossy(&bytes).split_whitespace().collect::<Vec<_>>().join(" "))
    }
}

impl Drop for Launch {
    fn drop(&mut self) {
        // After an interrupted wait it still runs. A daemon that it has detached is not touched.
        if matches!(self.process.try_wait(), Ok(None)) {
            let _ = (self.process.kill(), self.process.wait());
        }
        // Closing is not enough if another thread has forked since the lock was taken.
        let _ = self.log.unlock();
    }
}
