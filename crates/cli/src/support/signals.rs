//! Signals as events, for commands that outlast them.
//!
//! They go through a handler and a socket pair. A signalfd would need them blocked in every thread,
//! and in Python there may be threads that are not ours.

use std::io::{self, Read};
use std::os::fd::{AsFd, BorrowedFd, IntoRawFd};
use std::os::unix::net::UnixStream;
use std::sync::atomic::{AtomicI32, Ordering::Relaxed};
use std::time::Duration;

use libc::{c_int, c_void, siginfo_t};
use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::prctl;
use nix::sys::signal::{SaFlags, SigAction, SigHandler, SigSet, Signal, sigaction};

use super::Result;

static WRITER: AtomicI32 = AtomicI32::new(-1);
const FROM_KERNEL: u8 = 0x80;

extern "C" fn note(signal: c_int, info: *mut siginfo_t, _: *mut c_void) {
    let errno = Errno::last_raw();
    // SAFETY: the kernel passes a valid `info`, and the write reads one byte of this frame.
    unsafe {
        let byte = signal as u8 | if (*info).si_code == libc::SI_KERNEL { FROM_KERNEL } else { 0 };
        libc::write(WRITER.load(Relaxed), (&raw const byte).cast(), 1);
    }
    Errno::set_raw(errno);
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Caught {
    pub signal: Signal,
    /// As a key in a terminal is, and nothing that a process sends.
    pub from_kernel: bool,
}

/// There is one in a process, until it ends.
pub struct Signals {
    reader: UnixStream,
    /// Those that this process was started with ignored, as SIGHUP is under `nohup`.
    pub ignored: SigSet,
    /// Those that it was started with blocked.
    pub blocked: SigSet,
}

impl Signals {
    pub fn catch(signals: impl IntoIterator<Item = Signal>) -> Result<Signals> {
        let (reader, writer) = UnixStream::pair()?;
        reader.set_nonblocking(true)?;
        writer.set_nonblocking(true)?;
        WRITER.store(writer.into_raw_fd(), Relaxed);
        let (signals, mut ignored) = (SigSet::from_iter(signals), SigSet::empty());
        let action =
            SigAction::new(SigHandler::SigAction(note), SaFlags::SA_RESTART, SigSet::empty());
        for signal in &signals {
            // SAFETY: the handler makes one system call, and the one before it is never run.
            if matches!(unsafe { sigaction(signal, &action) }?.handler(), SigHandler::SigIgn) {
                ignored.add(signal);
            }
        }
        let blocked = SigSet::thread_get_mask()?;
        signals.thread_unblock()?;
        Ok(Signals { reader, ignored, blocked })
    }

    /// Sleeps until there is a signal to take or the time is up, and says whether `input` has
    /// something to read or has ended, which also wakes it.
    pub fn wait(&self, limit: Option<Duration>, input: Option<BorrowedFd<'_>>) -> Result<bool> {
        let fds = [self.reader.as_fd()].into_iter().chain(input);
        let mut fds = Vec::from_iter(fds.map(|fd| PollFd::new(fd, PollFlags::POLLIN)));
        let limit = limit.map(|limit| limit + Duration::from_nanos(999_999));
        match poll(&mut fds, limit.map_or(Ok(PollTimeout::NONE), PollTimeout::try_from)?) {
            Ok(_) | Err(Errno::EINTR) => Ok(fds.get(1).is_some_and(|fd| fd.any() != Some(false))),
            Err(error) => Err(error.into()),
        }
    }

    /// Those that have come since the last call, in order.
    pub fn take(&self) -> Vec<Caught> {
        let mut bytes = Vec::new();
        // It ends with `WouldBlock`, having kept what it read.
        let _: io::Result<_> = (&self.reader).read_to_end(&mut bytes);
        let caught = |byte: u8| {
            let signal = Signal::try_from(c_int::from(byte & !FROM_KERNEL)).ok()?;
            Some(Caught { signal, from_kernel: byte & FROM_KERNEL != 0 })
        };
        bytes.into_iter().filter_map(caught).collect()
    }
}

/// Sets `signal` to be ignored, or to have its default effect. It may be called after a fork.
pub fn uncatch(signal: Signal, ignore: bool) -> nix::Result<()> {
    let handler = if ignore { SigHandler::SigIgn } else { SigHandler::SigDfl };
    // SAFETY: neither action runs any code of ours.
    unsafe { nix::sys::signal::signal(signal, handler) }.map(drop)
}

/// Ends this process by `signal`, since a shell's loop stops at Ctrl-C only for a child that died of
/// it. A container's first process cannot, and gets the exit code that a shell would show.
pub fn die_of(signal: c_int) -> u8 {
    // A core dump of this process could replace the one that matters.
    let _ = (prctl::set_dumpable(false), SigSet::empty().thread_set_mask());
    // SAFETY: the default action runs no code of ours. `Signal` has no real-time signals.
    unsafe {
        libc::signal(signal, libc::SIG_DFL);
        libc::raise(signal);
    }
    128 + signal as u8
}
