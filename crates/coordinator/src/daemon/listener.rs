//! The listening socket: claiming its path, and giving it up again.

use std::fs::{self, DirBuilder, File, Permissions};
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::{DirBuilderExt, FileTypeExt, MetadataExt, PermissionsExt};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use nix::sys::epoll::Epoll;
use ringfeed_protocol::link::LinkError;
use ringfeed_protocol::socket::{SocketPath, nobody_listens};

use super::Token;

/// How long to stop accepting when out of descriptors, which would otherwise spin the loop.
const PAUSE: Duration = Duration::from_millis(200);

pub struct Listener {
    socket: UnixListener,
    /// Its path and inode, unless it is a service manager's, which goes on listening.
    own: Option<(PathBuf, u64)>,
    paused_until: Option<Instant>,
}

/// Keeps two daemons that start at once from both finding the path stale. Anyone can lock a shared
/// folder such as `/tmp`, so this gives up after a second.
fn lock_folder(socket: &SocketPath) -> Option<File> {
    let folder = File::open(socket.folder()).ok()?;
    let busy = |_: &u32| matches!(folder.try_lock(), Err(fs::TryLockError::WouldBlock));
    (0..100).take_while(busy).for_each(|_| std::thread::sleep(Duration::from_millis(10)));
    Some(folder)
}

/// Makes what is missing of `folder`, such that others can enter it whatever the umask.
fn make_open_folder(folder: &Path) -> io::Result<()> {
    let folder = std::path::absolute(folder)?;
    let missing: Vec<_> = folder.ancestors().take_while(|folder| !folder.exists()).collect();
    DirBuilder::new().recursive(true).mode(0o755).create(&folder)?;
    missing.iter().try_for_each(|made| fs::set_permissions(made, Permissions::from_mode(0o755)))
}

fn check_vacant(socket: &SocketPath) -> io::Result<()> {
    match socket.connect().is_err_and(|error| nobody_listens(&error)) {
        true => Ok(()),
        false => Err(io::Error::other(
            "the socket is in use by a running daemon; stop it with `ringfeed stop`, or pass \
             another --socket",
        )),
    }
}

impl Listener {
    pub fn inherit(socket: UnixListener) -> Listener {
        Listener { socket, own: None, paused_until: None }
    }

    /// What `bind` would say, if a daemon is there already.
    pub fn rival(socket: &SocketPath) -> Option<String> {
        let error = check_vacant(socket).err().filter(|_| socket.path().exists())?;
        Some(format!("cannot listen on {socket}: {error}"))
    }

    /// Anyone can connect to a shared socket, and is then judged by their credentials.
    pub fn bind(socket: &SocketPath, is_shared: bool) -> Result<Listener, String> {
        Listener::claim(socket, is_shared)
            .map_err(|error| format!("cannot listen on {socket}: {error}"))
    }

    fn claim(socket: &SocketPath, is_shared: bool) -> io::Result<Listener> {
        if is_shared { make_open_folder(socket.folder()) } else { socket.make_folder() }?;
        let _lock = lock_folder(socket);
        let path = socket.path();
        if let Ok(found) = path.symlink_metadata() {
            if !found.file_type().is_socket() {
                return Err(io::Error::other("something that is not a socket has that name"));
            }
            check_vacant(socket)?;
            fs::remove_file(path)?;
        }
        let socket = UnixListener::bind(path)?;
        socket.set_nonblocking(true)?;
        fs::set_permissions(path, Permissions::from_mode(if is_shared { 0o666 } else { 0o600 }))?;
        let own = Some((path.into(), path.metadata()?.ino()));
        Ok(Listener { socket, own, paused_until: None })
    }

    pub fn accept(&mut self, epoll: &Epoll) -> io::Result<Option<UnixStream>> {
        match self.socket.accept() {
            Ok((socket, _)) => return Ok(Some(socket)),
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
            Err(error) => {
                tracing::warn!("cannot accept a connection: {}", LinkError::from(error));
                epoll.delete(&self.socket)?;
                self.paused_until = Some(Instant::now() + PAUSE);
            }
        }
        Ok(None)
    }

    pub fn alarm(&self) -> Option<Instant> {
        self.paused_until
    }

    pub fn resume(&mut self, epoll: &Epoll, now: Instant) -> io::Result<()> {
        match self.paused_until.take_if(|until| *until <= now) {
            Some(_) => Token::Listener.watch(epoll, &self.socket),
            None => Ok(()),
        }
    }
}

impl AsFd for Listener {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        // If someone removed the socket, the path may be another daemon's by now.
        if let Some((path, inode)) = &self.own
            && path.symlink_metadata().is_ok_and(|found| found.ino() == *inode)
        {
            let _ = fs::remove_file(path);
        }
    }
}
