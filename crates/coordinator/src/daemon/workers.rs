//! The worker processes: starting them, hearing them, and replacing those that end.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Child, Command, ExitStatus};
use std::sync::Arc;
use std::time::{Duration, Instant};

use nix::sys::epoll::Epoll;
use nix::sys::signal::Signal;
use ringfeed_protocol::link::LinkError;
use ringfeed_protocol::message::{Failure, FromWorker, ToWorker};
use ringfeed_protocol::outline::Outline;
use ringfeed_shm::Blob;

use super::peer::{MESSAGES_PER_TURN, Peer};
use super::{Daemon, Token};
use crate::core::{Event, WorkerId};

/// With no worker left, the daemon gives up when each has failed to start this often in a row.
const MAX_FAILED_STARTS: usize = 4;
const RETRY: Duration = Duration::from_millis(250);

/// Of each ring of a worker's link. A task of 512 samples with their cells takes 16 KiB.
const RING_BYTES: usize = 256 << 10;

pub struct Workers {
    command: Vec<OsString>,
    wanted: usize,
    all: BTreeMap<WorkerId, Worker>,
    spawned: u64,
    failed_starts: usize,
    not_before: Option<Instant>,
}

struct Worker {
    process: Child,
    /// `None` once it has been killed. It stays until it has been reaped.
    peer: Option<Peer<ToWorker, FromWorker>>,
    started: bool,
}

fn describe(end: io::Result<ExitStatus>) -> String {
    match end.map(|status| (status.signal().map(Signal::try_from), status)) {
        Ok((Some(Ok(signal)), _)) => format!("was killed by {signal}"),
        Ok((_, status)) => format!("ended with {status}"),
        Err(error) => format!("was lost: {error}"),
    }
}

impl Workers {
    pub fn new(command: Vec<OsString>, wanted: usize) -> Workers {
        let all = BTreeMap::new();
        Workers { command, wanted, all, spawned: 0, failed_starts: 0, not_before: None }
    }

    pub fn peer(&mut self, id: WorkerId) -> Option<&mut Peer<ToWorker, FromWorker>> {
        self.all.get_mut(&id)?.peer.as_mut()
    }

    pub fn peers(&mut self) -> impl Iterator<Item = &mut Peer<ToWorker, FromWorker>> {
        self.all.values_mut().filter_map(|worker| worker.peer.as_mut())
    }

    pub fn alarm(&self) -> Option<Instant> {
        self.not_before
    }

    /// Starts the workers that are missing. An error means that there will never be any.
    pub fn replenish(&mut self, epoll: &Epoll, now: Instant) -> io::Result<()> {
        self.not_before.take_if(|time| *time <= now);
        while self.all.len() < self.wanted && self.not_before.is_none() {
            if self.all.is_empty() && self.failed_starts >= MAX_FAILED_STARTS * self.wanted {
                return Err(io::Error::other("no worker can be started; the log above says why"));
            }
            if let Err(error) = self.spawn(epoll) {
                tracing::error!("cannot start a worker: {error}");
                self.failed_to_start(self.wanted - self.all.len());
            }
        }
        Ok(())
    }

    fn failed_to_start(&mut self, count: usize) {
        self.failed_starts += count;
        self.not_before = Some(Instant::now() + RETRY);
    }

    fn spawn(&mut self, epoll: &Epoll) -> Result<(), LinkError> {
        self.spawned += 1;
        let id = WorkerId(self.spawned);
        let (ours, theirs) = UnixStream::pair()?;
        let mut peer = Peer::new(ours, Token::Worker(id), epoll)?;
        peer.link.offer_rings(RING_BYTES, &ToWorker::Welcome)?;
        peer.flush(epoll)?;
        // In a process group of its own, a worker is not ended by Ctrl-C before the daemon is.
        let process = Command::new(&self.command[0])
            .args(&self.command[1..])
            .stdin(OwnedFd::from(theirs))
            .process_group(0)
            .spawn()?;
        self.all.insert(id, Worker { process, peer: Some(peer), started: false });
        Ok(())
    }

    /// Its rows are handed out again only when it has been reaped, since until then it may write.
    pub fn kill(&mut self, id: WorkerId, why: Option<&dyn std::fmt::Display>) {
        if let Some(worker) = self.all.get_mut(&id).filter(|worker| worker.peer.is_some()) {
            why.inspect(|why| tracing::warn!("killing worker {}: {why}", worker.process.id()));
            // It fails only if the process has been reaped already.
            let _ = worker.process.kill();
            worker.peer = None;
        }
    }
}

impl Drop for Workers {
    fn drop(&mut self) {
        // A worker has nothing to save.
        for worker in self.all.values_mut() {
            let _ = worker.process.kill();
        }
        for worker in self.all.values_mut() {
            let _ = worker.process.wait();
        }
    }
}

impl Daemon {
    pub(super) fn hear_worker(&mut self, id: WorkerId) {
        match self.read_worker(id) {
            Ok(()) => self.unflushed.push(Token::Worker(id)),
            Err(LinkError::Closed) => self.workers.kill(id, None),
            Err(error) => self.workers.kill(id, Some(&error)),
        }
    }

    fn read_worker(&mut self, id: WorkerId) -> Result<(), LinkError> {
        let Some(Worker { process, peer: Some(peer), started }) = self.workers.all.get_mut(&id)
        else {
            return Ok(());
        };
        peer.link.receiver.read_socket()?;
        for _ in 0..MESSAGES_PER_TURN {
            let Some(message) = peer.next()? else { return Ok(()) };
            if message == FromWorker::Hello && !*started {
                (*started, self.workers.failed_starts) = (true, 0);
                self.core.handle(Event::WorkerStarted { worker: id, pid: process.id() });
                continue;
            }
            self.core.handle(match message {
                FromWorker::Indexed(index, Ok(())) => {
                    let fd = peer.link.receiver.descriptor()?;
                    let outline = Outline::read(Arc::new(Blob::map(&fd)?));
                    self.indexes.entry(index).or_insert_with(|| Arc::new(fd));
                    let unreadable = || Failure::Daemon("a worker made a malformed index".into());
                    Event::Indexed(id, index, outline.ok_or_else(unreadable))
                }
                FromWorker::Indexed(index, Err(failure)) => Event::Indexed(id, index, Err(failure)),
                other => Event::FromWorker(id, other),
            });
        }
        self.unread.push(Token::Worker(id));
        Ok(())
    }

    pub(super) fn reap(&mut self) {
        let all = self.workers.all.iter_mut();
        let ended: Vec<_> = all
            .filter_map(|(&id, worker)| Some((id, worker.process.try_wait().transpose()?)))
            .collect();
        for (id, end) in ended {
            // What it finished counts, so that the task it died on is the one that gets the blame.
            self.hear_worker(id);
            let Some(worker) = self.workers.all.remove(&id) else { continue };
            let how = describe(end);
            tracing::warn!("worker {} {how}; starting another", worker.process.id());
            if !worker.started {
                self.workers.failed_to_start(1);
            }
            self.core.handle(Event::WorkerEnded(id, how));
        }
    }
}
