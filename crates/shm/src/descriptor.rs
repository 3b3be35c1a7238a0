//! Descriptors that cross between processes, and descriptors of processes.

use std::io::{self, IoSlice};
use std::mem::offset_of;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};

use nix::errno::Errno;
use nix::sys::socket::{ControlMessage, MsgFlags, sendmsg};

/// The most groups that Linux lets a process have.
const NGROUPS_MAX: usize = 1 << 16;

/// Sends what the socket takes at once of `bytes`. If it takes any, `fd` goes with them.
pub fn send(socket: BorrowedFd<'_>, bytes: &[u8], fd: Option<BorrowedFd<'_>>) -> io::Result<usize> {
    let fd = fd.map(|fd| fd.as_raw_fd());
    let rights = fd.is_some().then_some(ControlMessage::ScmRights(fd.as_slice()));
    let flags = MsgFlags::MSG_DONTWAIT | MsgFlags::MSG_NOSIGNAL;
    Ok(sendmsg::<()>(socket.as_raw_fd(), &[IoSlice::new(bytes)], rights.as_slice(), flags, None)?)
}

/// The control data of a message with one descriptor, and with room for a second.
#[repr(C)]
struct Rights {
    header: libc::cmsghdr,
    fds: [RawFd; 2],
}

/// Reads what has arrived, without waiting, and the descriptor that came with it, if any. The error
/// is `EMFILE` if there was no room for that.
pub fn receive(socket: BorrowedFd<'_>, buffer: &mut [u8]) -> io::Result<(usize, Option<OwnedFd>)> {
    // nix hides the descriptors of a message that was cut short, and they would stay open for good.
    // SAFETY: both are plain C structs, for which all zeros are valid.
    let (mut rights, mut message): (Rights, libc::msghdr) = unsafe { std::mem::zeroed() };
    let mut bytes = libc::iovec { iov_base: buffer.as_mut_ptr().cast(), iov_len: buffer.len() };
    (message.msg_iov, message.msg_iovlen) = (&raw mut bytes, 1);
    (message.msg_control, message.msg_controllen) =
        ((&raw mut rights).cast(), size_of::<Rights>() as _);
    let flags = libc::MSG_DONTWAIT | libc::MSG_CMSG_CLOEXEC;
    // SAFETY: the message points to `buffer` and `rights` with their sizes, and both outlive the call.
    let count = Errno::result(unsafe { libc::recvmsg(socket.as_raw_fd(), &mut message, flags) })?;
    let Rights { header, fds } = rights;
    let has_fds = (header.cmsg_level, header.cmsg_type) == (libc::SOL_SOCKET, libc::SCM_RIGHTS);
    let fds = fds.into_iter().enumerate().filter(|(at, _)| {
        has_fds && header.cmsg_len > (offset_of!(Rights, fds) + at * size_of::<RawFd>()) as _
    });
    // SAFETY: the kernel has just made these descriptors, and nothing else knows of them.
    let mut fds: Vec<_> = fds.map(|(_, fd)| unsafe { OwnedFd::from_raw_fd(fd) }).collect();
    match fds.len() {
        2.. => Err(io::Error::other("a message came with more than one descriptor")),
        _ if message.msg_flags & libc::MSG_CTRUNC != 0 => Err(Errno::EMFILE.into()),
        _ => Ok((count as usize, fds.pop())),
    }
}

/// The supplementary groups that the process at the other end of `socket` had when it connected.
pub fn peer_groups(socket: BorrowedFd<'_>) -> io::Result<Vec<u32>> {
    let mut groups = vec![0u32; NGROUPS_MAX];
    let mut len = size_of_val(&groups[..]) as libc::socklen_t;
    let (fd, buffer) = (socket.as_raw_fd(), groups.as_mut_ptr().cast());
    // SAFETY: the call writes at most `len` bytes to `buffer`, which has that many.
    Errno::result(unsafe {
        libc::getsockopt(fd, libc::SOL_SOCKET, libc::SO_PEERGROUPS, buffer, &mut len)
    })?;
    groups.truncate(len as usize / size_of::<u32>());
    Ok(groups)
}

/// A descriptor that becomes readable when process `pid` ends.
pub fn pidfd(pid: i32) -> io::Result<OwnedFd> {
    // SAFETY: the call takes two integers and touches no memory.
    let fd = Errno::result(unsafe { libc::syscall(libc::SYS_pidfd_open, pid, 0) })?;
    // SAFETY: the kernel has just made this descriptor, and nothing else knows of it.
    Ok(unsafe { OwnedFd::from_raw_fd(fd as RawFd) })
}
