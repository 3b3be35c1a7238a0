//! The trainer's side: a thread that starts, replaces, kills and reaps the user's workers.
//!
//! One thread does it all, because a worker dies with the thread that started it.

use std::fmt::Debug;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};
use std::{io, process};

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::socket::{Shutdown, shutdown};
use ringfeed_protocol::VERSION;
use ringfeed_protocol::link::LinkError;
use ringfeed_protocol::message::Failure;
use ringfeed_protocol::spec::{Origin, SpecError};

use super::keys::Keys;
use super::process::Process;
use crate::Error;
use crate::patience::Patience;
use crate::sponsor::{Invitation, Sponsor};

/// The wait before a worker is replaced. It doubles while workers do not outlive `SHORT_LIFE`.
const FIRST_DELAY: Duration = Duration::from_millis(5);
const LONGEST_DELAY: Duration = Duration::from_secs(1);
const SHORT_LIFE: Duration = Duration::from_millis(250);

/// The stream ends when the program has failed to start this often in a row in every seat.
const MAX_FAILED_STARTS: u32 = 5;

/// A program gets this long to start, even with a timeout of zero.
const LEAST_TIMEOUT: Duration = Duration::from_secs(2);

/// How often workers are looked at where the kernel cannot tell of their end.
const TICK: Duration = Duration::from_millis(50);

const NO_WORKER: &str = "a worker's main must call ringfeed::source::serve";

/// Starts the workers, and returns when the first has shown itself to be one. They last until the
/// stream is over or the value is dropped.
pub fn hire(
    invitation: Invitation,
    origin: Option<&Origin>,
    timeout: Duration,
    patience: &mut Patience<'_>,
) -> Result<Box<dyn Debug + Send + Sync>, Error> {
    let refuse = |error| Error::of(Failure::Spec(error), origin);
    let cannot = |error: io::Error| Error::Daemon(format!("cannot start the workers: {error}"));
    let keys = Keys::parse(&invitation.recipe).map_err(refuse)?;
    let timeout = timeout.max(LEAST_TIMEOUT);
    let silent = keys.error(format!("did not answer within {timeout:?}; {NO_WORKER}"));
    let link = invitation.link.try_clone().map_err(cannot)?;
    let (report, reports) = mpsc::channel();
    let thread = thread::Builder::new().name("ringfeed-crew".into()).spawn(move || {
        let seats = (0..keys.workers).map(|_| Seat::default()).collect();
        let mut keeper = Keeper { seats, sponsor: Sponsor::new(invitation.link), keys };
        let Some(tried) = keeper.try_out() else { return };
        let is_worker = tried.is_ok();
        if report.send(tried).is_ok() && is_worker {
            keeper.keep();
        }
    });
    let crew = Crew { link, thread: Some(thread.map_err(cannot)?), pid: process::id() };
    let start = Instant::now();
    loop {
        match reports.recv_timeout(Patience::INTERVAL) {
            Ok(Err(error)) => return Err(refuse(error)),
            // If the stream is over already, the connection says why.
            Ok(Ok(())) | Err(RecvTimeoutError::Disconnected) => return Ok(Box::new(crew)),
            Err(_) if start.elapsed() > timeout => return Err(refuse(silent)),
            Err(_) => patience.check()?,
        }
    }
}

#[derive(Debug)]
struct Crew {
    /// The sponsor's socket.
    link: OwnedFd,
    thread: Option<JoinHandle<()>>,
    pid: u32,
}

impl Drop for Crew {
    fn drop(&mut self) {
        let Some(thread) = self.thread.take() else { return };
        // A forked child has no such thread, and the socket and the workers are its parent's.
        if process::id() != self.pid {
            return std::mem::forget(thread);
        }
        // Whatever the thread waits for, it then finds that the stream is over.
        let _ = shutdown(self.link.as_raw_fd(), Shutdown::Both);
        let _ = thread.join();
    }
}

#[derive(Default)]
struct Seat {
    process: Option<Process>,
    /// When an empty seat is to be filled; `None` for at once.
    due: Option<Instant>,
    delay: Duration,
    failed_starts: u32,
}

struct Keeper {
    seats: Vec<Seat>,
    sponsor: Sponsor,
    keys: Keys,
}

/// Its methods return `None` when the stream is over.
impl Keeper {
    /// Starts one copy of the program, and waits for its greeting.
    fn try_out(&mut self) -> Option<Result<(), SpecError>> {
        let socket = match self.sponsor.hire(0) {
            Ok(socket) => socket,
            Err(LinkError::Closed) => return None,
            Err(error) => return Some(Err(self.cannot_run(&io::Error::other(error)))),
        };
        let mut process = match Process::start(&self.keys, socket) {
            Ok(process) => process,
            Err(error) => return Some(Err(self.cannot_run(&error))),
        };
        let why = loop {
            // In this order, a greeting just before the end is not missed.
            match (process.reap(), process.greeting.version()) {
                (None, None) => {}
                (None, Some(VERSION)) => {
                    self.seats[0].process = Some(process);
                    return Some(Ok(()));
                }
                (Some(how), None) => break format!("{how} before it answered; {NO_WORKER}"),
                (Some(how), Some(VERSION)) => break format!("{how} as it started"),
                (_, Some(other)) => {
                    break format!(
                        "speaks protocol version {other} and the trainer version {VERSION}; build \
                         it with the same release of ringfeed"
                    );
                }
            }
            self.sponsor.hung()?;
            self.wait(process.watch().into_iter().chain(process.greeting.pending()), Some(TICK));
        };
        Some(Err(self.keys.error(why)))
    }

    fn cannot_run(&self, error: &io::Error) -> SpecError {
        let name = &self.keys.words[0];
        let advice = match error.kind() == io::ErrorKind::NotFound && !name.contains('/') {
            true => format!(
                "; it was looked for in PATH, so write \"./{name}\" for a file beside the spec"
            ),
            false => String::new(),
        };
        self.keys.error(format!("cannot be run: {error}{advice}"))
    }

    fn keep(&mut self) -> Option<()> {
        loop {
            (0..self.seats.len()).try_for_each(|seat| self.tend(seat))?;
            if self.seats.iter().all(|seat| seat.failed_starts >= MAX_FAILED_STARTS) {
                tracing::error!("{}", self.keys.error("no longer starts, so the stream ends"));
                return None;
            }
            for seat in self.sponsor.hung()? {
                let process = self.seats.get_mut(seat as usize).map(|seat| &mut seat.process);
                process.into_iter().flatten().for_each(Process::kill);
            }
            let limits = self.seats.iter().filter_map(|seat| match &seat.process {
                Some(process) => process.watch().is_none().then_some(TICK),
                None => Some(seat.due?.saturating_duration_since(Instant::now())),
            });
            let running = self.seats.iter().filter_map(|seat| seat.process.as_ref()?.watch());
            self.wait(running, limits.min());
        }
    }

    /// Reports the end of a seat's worker, or starts one if it is due.
    fn tend(&mut self, number: usize) -> Option<()> {
        let seat = &mut self.seats[number];
        let how = match &mut seat.process {
            Some(process) => {
                let (how, has_greeted) =
                    (process.reap(), process.greeting.version() == Some(VERSION));
                if has_greeted {
                    seat.failed_starts = 0;
                }
                let Some(how) = how else { return Some(()) };
                seat.failed_starts += u32::from(!has_greeted);
                if has_greeted && process.started.elapsed() > SHORT_LIFE {
                    seat.delay = Duration::ZERO;
                }
                how
            }
            None if seat.due.is_some_and(|due| due > Instant::now()) => return Some(()),
            // If no socket can be had, the trainer attaches again, and `try_out` tells it why.
            None => match Process::start(&self.keys, self.sponsor.hire(number as u32).ok()?) {
                Ok(process) => {
                    seat.process = Some(process);
                    return Some(());
                }
                Err(error) => {
                    seat.failed_starts += 1;
                    format!("could not be started: {error}")
                }
            },
        };
        seat.delay = (2 * seat.delay).clamp(FIRST_DELAY, LONGEST_DELAY);
        (seat.process, seat.due) = (None, Some(Instant::now() + seat.delay));
        self.sponsor.ended(number as u32, how.into());
        Some(())
    }

    /// Sleeps until the sponsor or one of `fds` is readable, a signal comes or `limit` has passed.
    fn wait<'a>(&'a self, fds: impl Iterator<Item = BorrowedFd<'a>>, limit: Option<Duration>) {
        let all = [self.sponsor.as_fd()].into_iter().chain(fds);
        let mut all: Vec<_> = all.map(|fd| PollFd::new(fd, PollFlags::POLLIN)).collect();
        let millis = limit.map(|limit| limit.as_millis() as u16 + 1);
        let _ = poll(&mut all, PollTimeout::from(millis));
    }
}

impl Drop for Keeper {
    fn drop(&mut self) {
        // All at once, since a process with much memory takes a while to die.
        self.seats.iter_mut().filter_map(|seat| seat.process.as_mut()).for_each(Process::kill);
        self.seats.clear();
        // The loader has a copy of the socket, so closing this one would tell the daemon nothing.
        let _ = shutdown(self.sponsor.as_fd().as_raw_fd(), Shutdown::Both);
    }
}
