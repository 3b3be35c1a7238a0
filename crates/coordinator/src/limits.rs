//! How many descriptors this process may use.

use std::io;
use std::os::fd::{AsFd, AsRawFd};

use nix::errno::Errno;
use nix::sys::resource::{Resource, getrlimit};

/// What a descriptor is for, and how many it must leave for more urgent things. The last few are
/// for replacing a worker, and for telling a trainer why it is refused.
#[derive(Clone, Copy)]
pub enum Purpose {
    Connection = 8,
    Stream = 12,
}

/// Fails as opening `fd` would have, if it is too near the limit. Linux hands out the lowest free
/// number, so all below a new one are in use.
pub fn afford(fd: impl AsFd, purpose: Purpose) -> io::Result<()> {
    let (limit, _) = getrlimit(Resource::RLIMIT_NOFILE)?;
    match fd.as_fd().as_raw_fd() as u64 + (purpose as u64) < limit {
        true => Ok(()),
        false => Err(Errno::EMFILE.into()),
    }
}
