//! How a trainer learns that the program it has started is a worker.
//!
//! The program inherits a pipe, whose number is in a variable, and writes the protocol's version
//! to it. The worker's socket cannot do this, since it leads to the daemon.

use std::fs::File;
use std::io::{self, PipeReader, PipeWriter, Read, Write};
use std::os::fd::{AsFd, BorrowedFd, FromRawFd, RawFd};
use std::os::unix::fs::FileTypeExt;

use nix::fcntl::{FcntlArg, OFlag, fcntl};
use nix::libc;
use ringfeed_protocol::VERSION;

pub const VARIABLE: &str = "RINGFEED_GREETING_FD";

/// The trainer's end.
pub struct Greeting {
    /// `None` once there is no more to learn from it.
    pipe: Option<PipeReader>,
    version: Option<u16>,
}

impl Greeting {
    /// Also returns the program's end.
    pub fn new() -> io::Result<(Greeting, PipeWriter)> {
        let (ours, theirs) = io::pipe()?;
        fcntl(&ours, FcntlArg::F_SETFL(OFlag::O_NONBLOCK))?;
        Ok((Greeting { pipe: Some(ours), version: None }, theirs))
    }

    /// The program's version, if it has told it by now.
    pub fn version(&mut self) -> Option<u16> {
        let mut bytes = [0; 2];
        if let Some(Ok(count)) = self.pipe.as_mut().map(|pipe| pipe.read(&mut bytes)) {
            self.version = (count == bytes.len()).then_some(u16::from_le_bytes(bytes));
            self.pipe = None;
        }
        self.version
    }

    /// What to wait on before asking again.
    pub fn pending(&self) -> Option<BorrowedFd<'_>> {
        self.pipe.as_ref().map(AsFd::as_fd)
    }
}

/// Greets the trainer. `None` if no trainer has started this process.
pub fn send() -> Option<()> {
    let fd: RawFd = std::env::var(VARIABLE).ok()?.parse().ok()?;
    // The variable alone proves nothing, since a worker's own children inherit it.
    let input = File::from(io::stdin().as_fd().try_clone_to_owned().ok()?);
    // SAFETY: the call only asks whether a descriptor is open.
    let is_open = unsafe { libc::fcntl(fd, libc::F_GETFD) } != -1;
    if !is_open || !input.metadata().ok()?.file_type().is_socket() {
        return None;
    }
    // SAFETY: the trainer has left this descriptor open for this function, which is called once.
    unsafe { File::from_raw_fd(fd) }.write_all(&VERSION.to_le_bytes()).ok()
}
