//! Opening a path only if it ends under one of some folders.
//!
//! The kernel never follows a link here. Each name is looked up in its open folder, and a link's
//! text takes its place. So a link that is swapped in at any moment is either checked or not
//! followed, and those of `/proc` are no more than their text.
//!
//! Outside the roots, a name that leads nowhere counts as an empty folder. Otherwise
//! `/secret/name/../../root/file` would tell whether it exists.

use std::ffi::OsString;
use std::fs::File;
use std::io::{self, ErrorKind};
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};

use nix::errno::Errno;
use nix::fcntl::{self, OFlag};
use nix::sys::stat::Mode;

use crate::sources::report::shown;

/// As in the kernel.
const MAX_LINKS: usize = 40;

/// Each folder on the way takes a descriptor.
const MAX_DEPTH: usize = 128;

const FOLDER: OFlag = OFlag::O_PATH.union(OFlag::O_DIRECTORY).union(OFlag::O_CLOEXEC);

#[derive(Debug, thiserror::Error)]
#[error("it leads outside the daemon's `roots` ({0}), which are all that it reads for other users")]
struct Refusal(String);

/// Whether `error` says that a path ends outside the roots.
pub fn is_refusal(error: &io::Error) -> bool {
    error.get_ref().is_some_and(|cause| cause.is::<Refusal>())
}

/// Absolute paths with no links in them.
#[derive(Debug)]
pub struct Roots {
    roots: Vec<PathBuf>,
    /// Counts as outside, even under a root.
    hidden: Option<PathBuf>,
}

impl Roots {
    /// `hidden` need not exist yet.
    pub fn new(roots: Vec<PathBuf>, hidden: Option<PathBuf>) -> Roots {
        let real = |path: PathBuf| {
            let mut above = path.ancestors();
            above.find_map(|up| Some(up.canonicalize().ok()?.join(path.strip_prefix(up).ok()?)))
        };
        Roots { roots, hidden: hidden.and_then(real) }
    }

    fn contain(&self, real: &Path) -> bool {
        self.roots.iter().any(|root| real.starts_with(root))
            && !self.hidden.as_ref().is_some_and(|hidden| real.starts_with(hidden))
    }

    fn refusal(&self) -> io::Error {
        let roots = Vec::from_iter(self.roots.iter().map(shown)).join(", ");
        io::Error::new(ErrorKind::PermissionDenied, Refusal(roots))
    }

    /// The file, and its path without links.
    pub fn open(&self, path: &Path, flags: OFlag) -> io::Result<(File, PathBuf)> {
        if path.as_os_str().len() >= libc::PATH_MAX as usize {
            return Err(Errno::ENAMETOOLONG.into());
        }
        let mut left = Vec::from_iter(path.iter().rev().map(OsString::from));
        let (mut real, mut links) = (PathBuf::from("/"), 0);
        // One for each part of `real`.
        let mut folders = vec![Ok(fcntl::open("/", FOLDER, Mode::empty())?)];
        while let Some(name) = left.pop() {
            match name.as_encoded_bytes() {
                b"/" => real = "/".into(),
                b".." => drop(real.pop()),
                b"." => {}
                _ => {
                    real.push(&name);
                    let (is_inside, is_last) = (self.contain(&real), left.is_empty());
                    let link = (!is_last || !flags.contains(OFlag::O_NOFOLLOW))
                        .then(|| fcntl::readlinkat(innermost(&folders).ok()?, &*name).ok());
                    if let Some(text) = link.flatten() {
                        links += 1;
                        if links > MAX_LINKS {
                            return Err(if is_inside {
                                Errno::ELOOP.into()
                            } else {
                                self.refusal()
                            });
                        }
                        left.extend(Path::new(&text).iter().rev().map(OsString::from));
                        real.pop();
                    } else if is_last && is_inside {
                        return Ok((open_in(&folders, name.as_ref(), flags)?.into(), real));
                    } else {
                        match open_in(&folders, name.as_ref(), FOLDER) {
                            Err(errno) if is_inside || is_scarcity(errno) => {
                                return Err(errno.into());
                            }
                            folder => folders.push(folder),
                        }
                    }
                    continue;
                }
            }
            folders.truncate(real.iter().count());
        }
        if !self.contain(&real) {
            return Err(self.refusal());
        }
        Ok((open_in(&folders, ".".as_ref(), flags)?.into(), real))
    }
}

fn innermost(folders: &[nix::Result<OwnedFd>]) -> nix::Result<&OwnedFd> {
    match folders {
        [.., last] if folders.len() <= MAX_DEPTH => last.as_ref().map_err(|errno| *errno),
        _ => Err(Errno::ENAMETOOLONG),
    }
}

fn open_in(folders: &[nix::Result<OwnedFd>], name: &Path, flags: OFlag) -> nix::Result<OwnedFd> {
    fcntl::openat(innermost(folders)?, name, flags | OFlag::O_NOFOLLOW, Mode::empty())
}

fn is_scarcity(errno: Errno) -> bool {
    matches!(errno, Errno::EMFILE | Errno::ENFILE | Errno::ENOMEM)
}
