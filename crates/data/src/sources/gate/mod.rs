//! The one way from a spec's paths to files, which keeps another user's spec to the daemon's roots.
//!
//! `clippy.toml` refuses the other ways in this crate. Do not hand a path to a library that would
//! open it: hand it the file.

#![allow(clippy::disallowed_methods)]

mod roots;
#[cfg(test)]
mod tests;

use std::ffi::OsString;
use std::fs::{self, File, FileType, Metadata};
use std::io::{self, ErrorKind};
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::SystemTime;

use nix::fcntl::{self, OFlag};
use nix::sys::stat::Mode;
use nix::sys::statfs::{FsType, fstatfs};
use ringfeed_protocol::spec::Recipe;

use self::roots::Roots;
pub use self::roots::is_refusal;
use super::file::Stamp;

#[derive(Clone)]
pub struct Gate {
    base: Arc<Path>,
    roots: Option<Arc<Roots>>,
    made: SystemTime,
}

impl Gate {
    pub fn of(recipe: &Recipe) -> Gate {
        let roots = recipe.roots().map(|roots| Roots::new(roots, super::cache::home()));
        Gate { base: recipe.base().into(), roots: roots.map(Arc::new), made: SystemTime::now() }
    }

    #[cfg(test)]
    pub fn unconfined(base: &Path) -> Gate {
        Gate { base: base.into(), roots: None, made: SystemTime::now() }
    }

    /// The folder at which relative paths start.
    pub fn base(&self) -> &Path {
        &self.base
    }

    /// Part of the key of whatever is cached, so that nothing seen through one gate is shown
    /// through a narrower one.
    pub fn scope(&self) -> String {
        format!("{:?}", self.roots)
    }

    /// A time after the loader began to attach. What was fetched since then is not stale for it.
    #[cfg_attr(not(feature = "buckets"), allow(dead_code))]
    pub fn made(&self) -> SystemTime {
        self.made
    }

    /// Refuses another user, who would read with the daemon's credentials and from its network.
    #[cfg_attr(not(feature = "buckets"), allow(dead_code))]
    pub fn admit_urls(&self) -> io::Result<()> {
        let why = "the daemon reads no URLs for other users, since it would use its own \
                   credentials and network; run your own daemon";
        self.roots.as_ref().map_or(Ok(()), |_| Err(io::Error::other(why)))
    }

    fn descriptor(&self, path: &Path, flags: OFlag) -> io::Result<File> {
        let flags = flags | OFlag::O_CLOEXEC;
        match &self.roots {
            Some(roots) => roots.open(path, flags).map(|(file, _)| file),
            None => fcntl::open(path, flags, Mode::empty()).map(File::from).map_err(Into::into),
        }
    }

    /// Opens a regular file for reading, and refuses anything else.
    pub fn open(&self, path: &Path) -> io::Result<(File, Metadata)> {
        // Without `O_NONBLOCK`, opening a FIFO waits for a writer. Regular files ignore the flag.
        let file = self.descriptor(path, OFlag::O_RDONLY | OFlag::O_NONBLOCK | OFlag::O_NOCTTY)?;
        let metadata = file.metadata()?;
        if metadata.is_dir() {
            Err(io::Error::other("it is a folder, not a file"))
        } else if !metadata.is_file() {
            Err(io::Error::other("it is a pipe or a device, not a regular file"))
        } else {
            Ok((file, metadata))
        }
    }

    /// What `path` leads to.
    pub fn metadata(&self, path: &Path) -> io::Result<Metadata> {
        match self.roots {
            Some(_) => self.descriptor(path, OFlag::O_PATH)?.metadata(),
            None => fs::metadata(path),
        }
    }

    /// What has happened to a file since it was opened through this gate and had `earlier`.
    pub fn change(&self, path: &Path, earlier: &Stamp) -> io::Result<Option<&'static str>> {
        // Finding the same file by any way tells nothing new, and takes one system call.
        if fs::metadata(path).is_ok_and(|now| Stamp::of(&now) == *earlier) {
            return Ok(None);
        }
        Ok(Stamp::of(&self.metadata(path)?).change_since(earlier))
    }

    /// A broken link exists, so that it is refused by name and not left out.
    pub fn exists(&self, path: &Path) -> io::Result<bool> {
        let found = match self.roots {
            // A link outside the roots counts only by where it leads.
            Some(_) => self.descriptor(path, OFlag::O_PATH).map(drop).or_else(|error| {
                let own = self.descriptor(path, OFlag::O_PATH | OFlag::O_NOFOLLOW);
                own.map(drop).map_err(|_| error)
            }),
            None => path.symlink_metadata().map(drop),
        };
        match found {
            Err(error) if leads_nowhere(&error) => Ok(false),
            found => found.map(|()| true),
        }
    }

    /// `path` without links.
    pub fn resolve(&self, path: &Path) -> io::Result<PathBuf> {
        match &self.roots {
            Some(roots) => Ok(roots.open(path, OFlag::O_PATH | OFlag::O_CLOEXEC)?.1),
            None => path.canonicalize(),
        }
    }

    /// All that is in `folder`, in no order. Links are not followed.
    pub fn entries(&self, folder: &Path) -> io::Result<Vec<(OsString, FileType)>> {
        let listed = match self.roots {
            Some(_) => {
                let folder = self.descriptor(folder, OFlag::O_PATH | OFlag::O_DIRECTORY)?;
                fs::read_dir(format!("/proc/self/fd/{}", folder.as_raw_fd()))?
            }
            None => fs::read_dir(folder)?,
        };
        let mut entries = Vec::new();
        for entry in listed {
            let entry = entry?;
            match entry.file_type() {
                // It has just been removed.
                Err(error) if error.kind() == ErrorKind::NotFound => {}
                kind => entries.push((entry.file_name(), kind?)),
            }
        }
        Ok(entries)
    }

    pub fn file_system(&self, path: &Path) -> io::Result<FsType> {
        Ok(fstatfs(self.descriptor(path, OFlag::O_PATH)?)?.filesystem_type())
    }
}

/// Whether `error` means that a path leads nowhere, as opposed to somewhere that cannot be read.
pub fn leads_nowhere(error: &io::Error) -> bool {
    matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory)
        || error.raw_os_error() == Some(libc::ELOOP)
}

/// Whether `error` is about the path, and not about the moment, as a lack of descriptors is.
pub fn is_lasting(error: &io::Error) -> bool {
    leads_nowhere(error)
        || matches!(error.kind(), ErrorKind::PermissionDenied | ErrorKind::InvalidFilename)
}
