//! Files that one process makes and all of a user's processes on the machine read: decoded blocks,
//! and pieces of remote objects.
//!
//! The maker writes `NAME.part` under a lock and renames it, so a kill leaves nothing half made and
//! others wait instead of doing the work again. A file may be removed at any moment: those who have
//! it open keep it, and the next one makes it anew.

#![allow(clippy::disallowed_methods, reason = "the paths are not a spec's")]
#![cfg_attr(not(feature = "buckets"), allow(dead_code))]

use std::ffi::CString;
use std::fs::{self, File, TryLockError};
use std::io::{self, BufWriter, ErrorKind, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::{LazyLock, Once};
use std::time::{Duration, SystemTime};

use nix::sys::memfd::{MFdFlags, memfd_create};
use ringfeed_protocol::spec::parse_size;
use xxhash_rust::xxh3::Xxh3;

use crate::sources::cache;
use crate::sources::report::shown;

pub const LIMIT_VARIABLE: &str = "RINGFEED_DISK_CACHE";
const DEFAULT_LIMIT: u64 = 16 << 30;

/// The modification time of a finished file. Any later write moves it, and the file is made anew.
const FINISHED: SystemTime = SystemTime::UNIX_EPOCH;

/// The most bytes to keep on disk.
pub fn limit() -> Result<u64, String> {
    size_in(LIMIT_VARIABLE, DEFAULT_LIMIT)
}

pub fn size_in(variable: &str, default: u64) -> Result<u64, String> {
    let Ok(text) = std::env::var(variable) else { return Ok(default) };
    parse_size(&text).map_err(|why| format!("{variable}: {why}"))
}

/// Writes a file's bytes. It must write the same ones in every process.
pub type Make<'a, E> = &'a mut dyn FnMut(&mut dyn Write) -> Result<(), E>;

pub enum Failure<E> {
    Maker(E),
    /// Says which folder, and what to do.
    Disk(String),
}

/// The place of one file.
#[derive(Clone)]
pub struct Entry {
    /// `None` if the user has no home.
    path: Option<PathBuf>,
}

impl Entry {
    /// `key` must hold all that decides the bytes.
    pub fn new(kind: &str, key: &[u8]) -> Entry {
        // Nothing is synced, so a file is good only until the machine goes down.
        static BOOT: LazyLock<Vec<u8>> =
            LazyLock::new(|| fs::read("/proc/sys/kernel/random/boot_id").unwrap_or_default());
        let mut hasher = Xxh3::new();
        [&BOOT, key].into_iter().for_each(|bytes| hasher.update(bytes));
        let name = format!("{:032x}", hasher.digest128());
        Entry { path: cache::folder(kind).map(|folder| folder.join(name)) }
    }

    /// The file, if it has been made.
    pub fn open(&self) -> Option<File> {
        let file =
            File::options().read(true).custom_flags(libc::O_NONBLOCK).open(self.path.as_ref()?);
        file.ok().filter(|file| file.metadata().and_then(|it| it.modified()).ok() == Some(FINISHED))
    }

    /// The file, which is made now unless it has been or is being made. Where the folder cannot be
    /// used, it is made in this process's memory.
    pub fn get<E>(&self, make: Make<'_, E>) -> Result<File, Failure<E>> {
        if let Some(file) = self.open() {
            return Ok(file);
        }
        match self.claim(true) {
            Ok(Some(claim)) => self.fill(&claim, make),
            Ok(None) => unreachable!("a claim that is waited for is got"),
            Err(error) => {
                static WARN: Once = Once::new();
                let why = self.unwritable(&error);
                WARN.call_once(|| tracing::warn!("{why}; until then, workers share no blocks"));
                let file = memfd_create(c"ringfeed-block", MFdFlags::MFD_CLOEXEC);
                let file = File::from(file.map_err(|error| Failure::Disk(error.to_string()))?);
                self.write(&file, make).map(|()| file)
            }
        }
    }

    /// Makes the file for later, unless someone else is at it. Whoever needs it meets any failure.
    pub fn prepare<E>(&self, make: Make<'_, E>) {
        if self.open().is_none()
            && let Ok(Some(claim)) = self.claim(false)
        {
            let _ = self.fill(&claim, make);
        }
    }

    pub fn remove(&self) {
        // Most often another worker has been quicker.
        let _ = self.path.as_ref().map(fs::remove_file);
    }

    pub fn folder(&self) -> Option<&Path> {
        self.path.as_ref()?.parent()
    }

    /// Whether `file`, which was opened from here, has not been removed since.
    pub fn holds(&self, file: &File) -> bool {
        self.path.as_ref().is_some_and(|path| is_at(file, path))
    }

    /// Whether someone is making the file.
    pub fn is_claimed(&self) -> bool {
        let part = self.path.as_ref().and_then(|it| File::open(it.with_extension("part")).ok());
        part.is_some_and(|part| part.try_lock_shared().is_err())
    }

    /// The right to make the file. `None` if another has it and that is not waited for.
    pub fn claim(&self, waits: bool) -> io::Result<Option<Claim>> {
        let path = self.path.as_ref().ok_or_else(|| io::Error::other("there is no home folder"))?;
        let path = path.with_extension("part");
        let create = || {
            File::options()
                .read(true)
                .write(true)
                .create(true)
                .truncate(false)
                .mode(0o600)
                .open(&path)
        };
        loop {
            let file = create().or_else(|error| match path.parent() {
                Some(folder) if error.kind() == ErrorKind::NotFound => {
                    fs::DirBuilder::new().recursive(true).mode(0o700).create(folder)?;
                    create()
                }
                _ => Err(error),
            })?;
            match if waits { file.lock().map_err(TryLockError::Error) } else { file.try_lock() } {
                Ok(()) => {}
                Err(TryLockError::WouldBlock) => return Ok(None),
                Err(TryLockError::Error(error)) if error.kind() == ErrorKind::Interrupted => {
                    continue;
                }
                Err(TryLockError::Error(error)) => return Err(error),
            }
            let claim = Claim { file, path: path.clone() };
            if claim.is_in_place() {
                return Ok(Some(claim));
            }
        }
    }

    fn fill<E>(&self, claim: &Claim, make: Make<'_, E>) -> Result<File, Failure<E>> {
        if let Some(file) = self.open() {
            return Ok(file);
        }
        let disk = |error| Failure::Disk(self.unwritable(&error));
        // Only a killed maker's bytes are cut off: ext4 writes a truncated file out as it is closed.
        if claim.file.metadata().map_err(disk)?.len() > 0 {
            claim.file.set_len(0).map_err(disk)?;
        }
        self.write(&claim.file, make)?;
        claim.finish(SystemTime::now()).map_err(disk)?;
        claim.file.try_clone().map_err(disk)
    }

    /// Leaves the file's position at its end.
    fn write<E>(&self, file: &File, make: Make<'_, E>) -> Result<(), Failure<E>> {
        let mut out = BufWriter::with_capacity(256 << 10, Watched { file, failure: None });
        let made = make(&mut out);
        let flushed = out.flush();
        match out.into_parts().0.failure.or(flushed.err()) {
            Some(error) => Err(Failure::Disk(self.unwritable(&error))),
            None => made.map_err(Failure::Maker),
        }
    }

    pub fn unwritable(&self, error: &io::Error) -> String {
        let folder = self.folder().map_or("the cache".into(), shown);
        format!(
            "cannot write to {folder} ({error}); set XDG_CACHE_HOME to a local folder with room"
        )
    }
}

pub struct Claim {
    pub file: File,
    path: PathBuf,
}

fn is_at(file: &File, path: &Path) -> bool {
    let inode = |metadata: io::Result<fs::Metadata>| metadata.ok().map(|it| it.ino());
    inode(fs::metadata(path)).is_some_and(|it| Some(it) == inode(file.metadata()))
}

impl Claim {
    /// The one who had the lock before has renamed or removed the file.
    fn is_in_place(&self) -> bool {
        is_at(&self.file, &self.path)
    }

    /// Gives the file its name, and `used` as its access time.
    pub fn finish(&self, used: SystemTime) -> io::Result<()> {
        self.file.set_times(fs::FileTimes::new().set_modified(FINISHED).set_accessed(used))?;
        // If the folder was emptied meanwhile, the file is still good for this process.
        if self.is_in_place() {
            let _ = fs::rename(&self.path, self.path.with_extension(""));
        }
        Ok(())
    }

    /// Swaps this file, if it is empty, with `other`, which is locked and lies at `path`. Not every
    /// file system can.
    pub fn exchange(&mut self, other: &mut File, path: &Path) {
        let names = [&self.path, path].map(|it| CString::new(it.as_os_str().as_encoded_bytes()));
        let (true, [Ok(own), Ok(path)]) =
            (self.file.metadata().is_ok_and(|it| it.len() == 0), names)
        else {
            return;
        };
        let (here, flags) = (libc::AT_FDCWD, libc::RENAME_EXCHANGE);
        // SAFETY: the call only reads the two names, which end with a zero and outlive it.
        let failed = unsafe {
            libc::syscall(libc::SYS_renameat2, here, own.as_ptr(), here, path.as_ptr(), flags)
        };
        if failed == 0 {
            std::mem::swap(&mut self.file, other);
        }
    }
}

/// Removes a `.part` file whose maker was killed, and returns whether it was one.
pub fn remove_if_abandoned(path: &Path) -> bool {
    let file = File::open(path).ok().filter(|file| file.try_lock().is_ok());
    file.is_some_and(|file| Claim { file, path: path.into() }.is_in_place())
}

impl Drop for Claim {
    fn drop(&mut self) {
        if self.is_in_place() {
            let _ = fs::remove_file(&self.path);
        }
        // Closing would not do: a clone or a forked child may have the descriptor too.
        let _ = self.file.unlock();
    }
}

/// Keeps a failed write from passing for the maker's own fault.
struct Watched<'a> {
    file: &'a File,
    failure: Option<io::Error>,
}

impl Write for Watched<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.file.write_all(bytes).map(|()| bytes.len()).map_err(|error| {
            let kind = error.kind();
            self.failure = Some(error);
            kind.into()
        })
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Removes the files of a `kind` that were made longer ago than `age`.
pub fn sweep(kind: &str, age: Duration) {
    for entry in cache::folder(kind).and_then(|it| fs::read_dir(it).ok()).into_iter().flatten() {
        let Ok(entry) = entry else { continue };
        let made = entry.metadata().map(|it| Duration::from_secs(it.ctime().max(0) as u64));
        if made.is_ok_and(|made| (FINISHED + made).elapsed().is_ok_and(|since| since > age)) {
            let _ = fs::remove_file(entry.path());
        }
    }
}
