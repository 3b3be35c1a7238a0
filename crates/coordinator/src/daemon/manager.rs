//! What a service manager such as systemd hands over at the start: a socket that listens already,
//! and an address for news.

use std::env;
use std::io;
use std::os::fd::{BorrowedFd, FromRawFd, RawFd};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener};
use std::path::PathBuf;
use std::time::Duration;

use nix::errno::Errno;
use nix::libc;
use nix::sys::socket::{SockType, getsockopt, sockopt};

use super::notify::Notifier;

/// They are meant for one process, and no child should get them.
pub const MANAGER_VARIABLES: [&str; 7] = [
    "NOTIFY_SOCKET",
    "WATCHDOG_USEC",
    "WATCHDOG_PID",
    "LISTEN_FDS",
    "LISTEN_FDNAMES",
    "LISTEN_PID",
    "LISTEN_PIDFDID",
];

const FIRST_PASSED: RawFd = 3;

pub struct Handover {
    pub socket: Option<UnixListener>,
    pub notifier: Notifier,
}

fn number(name: &str) -> Option<u64> {
    env::var(name).ok()?.parse().ok()
}

/// Whether the variable has this process's pid; `None` if it has none.
fn names_us(name: &str) -> Option<bool> {
    number(name).map(|pid| pid == u64::from(std::process::id()))
}

fn passed_socket() -> io::Result<Option<(UnixListener, PathBuf)>> {
    match number("LISTEN_FDS").filter(|_| names_us("LISTEN_PID") == Some(true)) {
        None | Some(0) => return Ok(None),
        Some(1) => {}
        Some(count) => return Err(io::Error::other(format!("there are {count}, and not one"))),
    }
    // SAFETY: the call sets a flag, and fails if the descriptor is not open.
    Errno::result(unsafe { libc::fcntl(FIRST_PASSED, libc::F_SETFD, libc::FD_CLOEXEC) })?;
    // SAFETY: it is open, and nothing closes it meanwhile.
    let fd = unsafe { BorrowedFd::borrow_raw(FIRST_PASSED) };
    let unfit = || {
        io::Error::other(
            "it must be a listening Unix stream socket with a path: ListenStream=/PATH, Accept=no",
        )
    };
    if getsockopt(&fd, sockopt::SockType) != Ok(SockType::Stream)
        || getsockopt(&fd, sockopt::AcceptConn) != Ok(true)
    {
        return Err(unfit());
    }
    // SAFETY: this process has not listened on anything yet, so it was inherited and has no owner.
    let socket = unsafe { UnixListener::from_raw_fd(FIRST_PASSED) };
    let path =
        socket.local_addr().ok().and_then(|address| address.as_pathname().map(PathBuf::from));
    let path = path.ok_or_else(unfit)?;
    socket.set_nonblocking(true)?;
    Ok(Some((socket, path)))
}

fn notifier() -> io::Result<Notifier> {
    let Some(name) = env::var_os("NOTIFY_SOCKET").filter(|name| !name.is_empty()) else {
        return Ok(Notifier::default());
    };
    let address = match name.as_encoded_bytes() {
        [b'@', name @ ..] => SocketAddr::from_abstract_name(name),
        _ => SocketAddr::from_pathname(&name),
    };
    let micros = number("WATCHDOG_USEC").filter(|_| names_us("WATCHDOG_PID") != Some(false));
    Notifier::new(address?, micros.filter(|&micros| micros > 0).map(Duration::from_micros))
}

impl Handover {
    /// Takes it all out of the environment. A socket that was passed puts its own path in `path`.
    pub fn take(path: &mut Option<PathBuf>) -> Result<Handover, String> {
        let passed = passed_socket().map_err(|error| {
            format!("cannot use the socket that the service manager passed (LISTEN_FDS): {error}")
        })?;
        let notifier = notifier().map_err(|error| format!("cannot use NOTIFY_SOCKET: {error}"))?;
        for name in MANAGER_VARIABLES {
            // SAFETY: `serve` has started no thread yet, and its caller's leave the environment alone.
            unsafe { env::remove_var(name) };
        }
        let socket = passed.map(|(socket, real)| {
            if path.replace(real.clone()).is_some_and(|given| given != real) {
                tracing::warn!("ignoring --socket, since the service manager has passed another");
            }
            socket
        });
        Ok(Handover { socket, notifier })
    }
}
