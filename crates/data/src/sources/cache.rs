//! Files in the user's cache folder. Each starts with a checksum, and a damaged one reads as absent.

#![allow(clippy::disallowed_methods, reason = "the paths are not a spec's")]

use std::cell::Cell;
use std::io::{self, Read, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};
use std::{env, fs};

use xxhash_rust::xxh3::xxh3_128;

use super::report::shown;

/// Writing a file removes those older than this, so that the cache does not grow for ever.
const LIFETIME: Duration = Duration::from_secs(30 * 24 * 60 * 60);

const SWEEP_EVERY: Duration = Duration::from_secs(60 * 60);

/// Where files of one kind are kept, if the user has a home.
pub fn folder(kind: &str) -> Option<PathBuf> {
    Some(home()?.join(kind))
}

/// The folder of all kinds.
pub fn home() -> Option<PathBuf> {
    // The XDG specification has a relative path ignored.
    let named = env::var_os("XDG_CACHE_HOME").map(PathBuf::from).filter(|path| path.is_absolute());
    Some(named.or_else(|| Some(env::home_dir()?.join(".cache")))?.join("ringfeed"))
}

/// The name of the file for `key`.
pub fn name(key: &[u8]) -> String {
    format!("{:032x}", xxh3_128(key))
}

pub fn read(path: &Path) -> Option<Vec<u8>> {
    let mut file = fs::File::options().read(true).custom_flags(libc::O_NONBLOCK).open(path).ok()?;
    let (mut checksum, mut body) = ([0; 16], Vec::new());
    file.read_exact(&mut checksum).ok()?;
    file.read_to_end(&mut body).ok()?;
    (u128::from_le_bytes(checksum) == xxh3_128(&body)).then_some(body)
}

/// A failure leaves no file behind. Its error is the system's own, with no path in it.
fn write(folder: &Path, name: &str, body: &[u8]) -> io::Result<()> {
    fs::DirBuilder::new().recursive(true).mode(0o700).create(folder)?;
    remove_old(folder);
    // Readers see the old file or the new. There is no sync: the checksum catches a torn file.
    let create =
        |path: &Path| fs::File::options().write(true).create_new(true).mode(0o600).open(path);
    let file = tempfile::Builder::new().make_in(folder, create)?;
    file.as_file().write_all(&xxh3_128(body).to_le_bytes())?;
    file.as_file().write_all(body)?;
    file.persist(folder.join(name))?;
    Ok(())
}

/// Writes a file. The error is a warning for the user, in which `work` is what every attach must
/// then do, such as "scans the files".
pub fn store(folder: Option<&Path>, name: &str, body: &[u8], work: &str) -> Result<(), String> {
    let warning = |trouble: String| {
        let mend = "set XDG_CACHE_HOME to a writable folder with room";
        format!("{trouble}, so every attach {work} anew; {mend}")
    };
    let folder = folder.ok_or_else(|| warning("there is no home folder".into()))?;
    write(folder, name, body)
        .map_err(|error| warning(format!("cannot write to {} ({error})", shown(folder))))
}

fn remove_old(folder: &Path) {
    // A source of many files writes many, and must not list the folder for each.
    thread_local!(static LATEST: Cell<Option<(PathBuf, Instant)>> = const { Cell::new(None) });
    let latest = LATEST.take().filter(|(own, time)| own == folder && time.elapsed() < SWEEP_EVERY);
    let is_due = latest.is_none();
    LATEST.set(latest.or_else(|| Some((folder.into(), Instant::now()))));
    if !is_due {
        return;
    }
    for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
        let written = entry.metadata().and_then(|metadata| metadata.modified());
        if written.is_ok_and(|time| time.elapsed().is_ok_and(|age| age > LIFETIME)) {
            // Another daemon may have been quicker, and a file that stays does no harm.
            let _ = fs::remove_file(entry.path());
        }
    }
}
