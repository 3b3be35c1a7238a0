//! Where a daemon's socket is, and connecting to it.

use std::fs::{self, DirBuilder, Permissions};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::{env, fmt};

use nix::errno::Errno;
use nix::sys::socket::{self, AddressFamily, SockFlag, SockType, UnixAddr, sockopt};
use nix::unistd::geteuid;

use crate::{VERSION, printable};

/// `sun_path` has 108 bytes, and the last is a zero.
const MAX_PATH_BYTES: usize = 107;

/// The path of a daemon's socket; short enough to be one.
#[derive(Clone, Debug)]
pub struct SocketPath {
    path: PathBuf,
    /// False for the default path.
    pub named: bool,
}

fn variable(name: &str) -> Option<PathBuf> {
    env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from)
}

/// One for each user, protocol version and Slurm job.
fn default_path() -> PathBuf {
    // After `su`, or in a Slurm job, the variable may name a folder that is not ours to use.
    let runtime = variable("XDG_RUNTIME_DIR").filter(|folder| is_own(folder));
    let folder =
        runtime.map_or(format!("/tmp/ringfeed-{}", geteuid()).into(), |f| f.join("ringfeed"));
    let job = env::var("SLURM_JOB_ID").ok().and_then(|id| id.parse::<u64>().ok());
    folder.join(format!("v{VERSION}{}.sock", job.map(|id| format!("-{id}")).unwrap_or_default()))
}

/// Whether `path` exists and belongs to this user. A link is not followed.
fn is_own(path: &Path) -> bool {
    path.symlink_metadata().is_ok_and(|found| found.uid() == geteuid().as_raw())
}

/// Whether nobody but root, this user and `owner` can have put anything at `path`, and `owner` did
/// not take the place in a folder that is open to all, such as `/tmp`.
fn is_reserved(path: &Path, owner: u32) -> bool {
    let is_trusted = |uid| uid == 0 || uid == geteuid().as_raw();
    let is_safe = |entry: &Path| -> io::Result<bool> {
        let Some(folder) = entry.parent() else { return Ok(true) };
        let (entry, folder) = (entry.symlink_metadata()?, folder.metadata()?);
        let (is_open, is_sticky) = (folder.mode() & 0o022 != 0, folder.mode() & 0o1000 != 0);
        Ok((is_trusted(folder.uid()) || folder.uid() == owner)
            && (!is_open || (is_sticky && is_trusted(entry.uid()))))
    };
    [std::path::absolute(path), path.canonicalize()].iter().all(|path| {
        path.as_ref().is_ok_and(|path| path.ancestors().all(|at| is_safe(at).unwrap_or(false)))
    })
}

fn denied(why: String) -> io::Error {
    io::Error::new(io::ErrorKind::PermissionDenied, why)
}

impl SocketPath {
    /// `given`, else `RINGFEED_SOCKET`, else the default.
    pub fn find(given: Option<PathBuf>) -> Result<SocketPath, String> {
        let named = given.or_else(|| variable("RINGFEED_SOCKET"));
        let socket =
            SocketPath { named: named.is_some(), path: named.unwrap_or_else(default_path) };
        match socket.path.as_os_str().len() {
            0 => Err("the socket path is empty".into()),
            1..=MAX_PATH_BYTES => Ok(socket),
            len => Err(format!(
                "the socket path {socket} is too long: it has {len} bytes, and Linux allows \
                 {MAX_PATH_BYTES}; choose a shorter one"
            )),
        }
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The folder that holds the socket.
    pub fn folder(&self) -> &Path {
        self.path.parent().filter(|folder| *folder != Path::new("")).unwrap_or(Path::new("."))
    }

    /// Makes the folder if it is missing. Anyone could have made the default one, so that is checked.
    pub fn make_folder(&self) -> io::Result<()> {
        DirBuilder::new().recursive(true).mode(0o700).create(self.folder())?;
        if self.named {
            return Ok(());
        }
        if !is_own(self.folder()) {
            return Err(io::Error::other(
                "its folder belongs to another user; set XDG_RUNTIME_DIR, or name a socket",
            ));
        }
        fs::set_permissions(self.folder(), Permissions::from_mode(0o700))
    }

    /// The log of a daemon that a loader has started.
    pub fn log(&self) -> PathBuf {
        self.path.with_extension("log")
    }

    /// Names the daemon's status page, however the path is spelt.
    pub fn page_key(&self) -> u64 {
        let folder = self.folder().canonicalize().unwrap_or_else(|_| self.folder().into());
        let path = folder.join(self.path.file_name().unwrap_or_default());
        ringfeed_plan::hash_bytes(path.as_os_str().as_encoded_bytes())
    }

    /// Connects without waiting. `WouldBlock` means that something listens but has a full queue.
    pub fn connect(&self) -> io::Result<UnixStream> {
        let flags = SockFlag::SOCK_CLOEXEC | SockFlag::SOCK_NONBLOCK;
        let fd = socket::socket(AddressFamily::Unix, SockType::Stream, flags, None)?;
        match socket::connect(fd.as_raw_fd(), &UnixAddr::new(&self.path)?) {
            Err(Errno::EACCES) => Err(denied(format!(
                "it or its folder is closed to uid {}; a daemon serves other users only if its \
                 [daemon] table has `users` or `groups`",
                geteuid()
            ))),
            other => Ok(other?),
        }?;
        let owner = socket::getsockopt(&fd, sockopt::PeerCredentials)?.uid();
        if owner == geteuid().as_raw()
            || owner == 0
            || (self.named && is_reserved(&self.path, owner))
        {
            return Ok(fd.into());
        }
        Err(denied(format!(
            "it belongs to another user (uid {owner}), whose daemon is trusted only on a named \
             socket in a place that not everyone could have taken, such as /run/ringfeed"
        )))
    }
}

/// Whether an error of [`SocketPath::connect`] means that nothing listens there.
pub fn nobody_listens(error: &io::Error) -> bool {
    matches!(error.kind(), io::ErrorKind::NotFound | io::ErrorKind::ConnectionRefused)
}

impl fmt::Display for SocketPath {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&printable(&self.path.to_string_lossy()))
    }
}
