//! The worker processes: starting them, hearing them, and replacing those that end.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsString;
use std::fmt::Display;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Child, Command, ExitStatus};
use std::sync::Arc;
use std::time::{Duration, Instant};

use nix::sys::epoll::Epoll;
use nix::sys::signal::Signal;
use ringfeed_protocol::cgroup::OomWatch;
use ringfeed_protocol::link::LinkError;
use ringfeed_protocol::message::{Ending, Failure, FromWorker, SegmentId, StreamId, ToWorker};
use ringfeed_protocol::outline::Outline;
use ringfeed_shm::Blob;

use super::peer::{MESSAGES_PER_TURN, Peer};
use super::tally::Tally;
use super::{Daemon, Token, placement};
use crate::core::{Event, WorkerId};
use crate::limits::{Purpose, afford};

/// With no worker left, the daemon gives up when each has failed to start this often in a row.
const MAX_FAILED_STARTS: usize = 5;

/// The wait after a failed start. The first may be no more than a kill at an unlucky moment.
const FIRST_RETRY: Duration = Duration::from_millis(5);
const RETRY: Duration = Duration::from_millis(250);

/// Of each ring of a worker's link. A task of 512 samples with their cells takes 16 KiB.
const RING_BYTES: usize = 256 << 10;

/// The most workers that trainers may bring in all. Each has a link, which is outside the budget.
const MAX_GUESTS: usize = 2048;

/// A worker that is out of descriptors cannot say so on its link, so it exits with this.
pub const EXIT_NO_DESCRIPTORS: i32 = nix::libc::EMFILE;

const KILLED: &str = "was killed by SIGKILL";

pub struct Workers {
    command: Vec<OsString>,
    wanted: usize,
    /// The daemon's own, until they have been reaped.
    own: BTreeMap<WorkerId, Process>,
    /// Those that trainers brought, each with its trainer.
    guests: BTreeMap<WorkerId, StreamId>,
    /// Of both kinds, unless they have hung up or been killed.
    peers: BTreeMap<WorkerId, Peer<ToWorker, FromWorker>>,
    /// Of both kinds, until they are removed.
    tallies: BTreeMap<WorkerId, Tally>,
    /// Those that are being killed for hanging, and for how long they did.
    hung: BTreeMap<WorkerId, Duration>,
    /// The files of the caches, which only workers use.
    pub caches: BTreeMap<SegmentId, Arc<OwnedFd>>,
    oom: OomWatch,
    spawned: u64,
    failed_starts: usize,
    not_before: Option<Instant>,
}

struct Process {
    child: Child,
    started: bool,
    numa_node: Option<u32>,
    /// Why the daemon killed it.
    fault: Option<String>,
}

/// Adds to the words for how a worker ended that it may have been the OOM killer, if so.
pub fn suspect(oom: &mut OomWatch, how: &mut String) {
    if how == KILLED
        && let Some(cause) = oom.blame()
    {
        *how = format!("{KILLED} ({cause})");
    }
}

fn describe(end: io::Result<ExitStatus>) -> String {
    match end.map(|status| (status.signal().map(Signal::try_from), status)) {
        Ok((Some(Ok(signal)), _)) => format!("was killed by {signal}"),
        Ok((_, status)) if status.code() == Some(EXIT_NO_DESCRIPTORS) => {
            "had too many open files (raise the daemon's limit with `ulimit -n`)".into()
        }
        Ok((_, status)) => format!("ended with {status}"),
        Err(error) => format!("was lost: {error}"),
    }
}

fn read_index(fd: &OwnedFd) -> Result<Outline, Failure> {
    let blob = afford(fd, Purpose::Stream).and_then(|()| Blob::map(fd)).map_err(|error| {
        Failure::Daemon(format!("the daemon cannot take the index: {}", LinkError::from(error)))
    })?;
    Outline::read(Arc::new(blob))
        .ok_or_else(|| Failure::Daemon("a worker made a malformed index".into()))
}

impl Workers {
    pub fn new(command: Vec<OsString>, wanted: usize) -> Workers {
        let (own, guests, peers, tallies, hung, caches) = Default::default();
        Workers {
            command,
            wanted,
            own,
            guests,
            peers,
            tallies,
            hung,
            caches,
            oom: OomWatch::of(std::process::id()),
            spawned: 0,
            failed_starts: 0,
            not_before: None,
        }
    }

    pub fn peer(&mut self, id: WorkerId) -> Option<&mut Peer<ToWorker, FromWorker>> {
        self.peers.get_mut(&id)
    }

    pub fn peers(&mut self) -> impl Iterator<Item = &mut Peer<ToWorker, FromWorker>> {
        self.peers.values_mut()
    }

    pub fn tally(&mut self, id: WorkerId) -> Option<&mut Tally> {
        self.tallies.get_mut(&id)
    }

    pub fn unfinished(&self, id: WorkerId) -> Option<(Instant, usize)> {
        self.peers.get(&id)?.unfinished()
    }

    pub fn ids(&self) -> Vec<WorkerId> {
        self.peers.keys().copied().collect()
    }

    pub fn alarm(&self) -> Option<Instant> {
        self.not_before
    }

    /// Starts the workers that are missing. An error means that there will never be any.
    pub fn replenish(&mut self, epoll: &Epoll, now: Instant) -> io::Result<()> {
        self.not_before.take_if(|time| *time <= now);
        while self.own.len() < self.wanted && self.not_before.is_none() {
            if self.own.is_empty() && self.failed_starts >= MAX_FAILED_STARTS * self.wanted {
                return Err(io::Error::other("no worker can be started; the log above says why"));
            }
            if let Err(error) = self.spawn(epoll) {
                tracing::error!("cannot start a worker: {error}");
                self.failed_to_start(self.wanted - self.own.len());
            }
        }
        Ok(())
    }

    fn failed_to_start(&mut self, count: usize) {
        self.failed_starts += count;
        let wait = if self.failed_starts <= self.wanted { FIRST_RETRY } else { RETRY };
        self.not_before = Some(Instant::now() + wait);
    }

    /// A new worker's link, and the socket for its other end.
    fn link(
        &mut self,
        epoll: &Epoll,
    ) -> Result<(WorkerId, Peer<ToWorker, FromWorker>, OwnedFd), LinkError> {
        self.spawned += 1;
        let id = WorkerId(self.spawned);
        let (ours, theirs) = UnixStream::pair()?;
        let mut peer = Peer::new(ours, Token::Worker(id), epoll)?;
        peer.link.offer_rings(RING_BYTES, &ToWorker::Welcome)?;
        peer.flush(epoll)?;
        Ok((id, peer, theirs.into()))
    }

    fn spawn(&mut self, epoll: &Epoll) -> Result<(), LinkError> {
        let (id, mut peer, socket) = self.link(epoll)?;
        peer.is_trusted = true;
        // In a process group of its own, a worker is not ended by Ctrl-C before the daemon is.
        let child = Command::new(&self.command[0])
            .args(&self.command[1..])
            .stdin(socket)
            .process_group(0)
            .spawn()?;
        let taken: BTreeSet<_> = self.own.keys().map(|id| self.tallies[id].seat).collect();
        let seat = (0..).find(|seat| !taken.contains(seat)).unwrap_or_default();
        self.tallies.insert(id, Tally::own(child.id(), seat));
        let numa_node = placement::pin_worker(child.id(), seat);
        self.own.insert(id, Process { child, started: false, numa_node, fault: None });
        self.peers.insert(id, peer);
        Ok(())
    }

    /// Makes a place for a worker that `trainer` brings, and returns its socket.
    pub fn admit(
        &mut self,
        trainer: StreamId,
        tally: Tally,
        epoll: &Epoll,
    ) -> Result<(WorkerId, Arc<OwnedFd>), LinkError> {
        if self.guests.len() >= MAX_GUESTS {
            let why = format!("trainers have brought {MAX_GUESTS} workers, which is its limit");
            return Err(io::Error::other(why).into());
        }
        let (id, peer, socket) = self.link(epoll)?;
        afford(&socket, Purpose::Stream)?;
        self.guests.insert(id, trainer);
        self.tallies.insert(id, tally);
        self.peers.insert(id, peer);
        Ok((id, Arc::new(socket)))
    }

    /// Its rows are handed out again only when it has been reaped, since until then it may write.
    fn kill(&mut self, id: WorkerId) {
        self.peers.remove(&id);
        if let Some(process) = self.own.get_mut(&id) {
            // It fails only if the process has been reaped already.
            let _ = process.child.kill();
        }
    }

    pub fn remove(&mut self, id: WorkerId) -> Option<Tally> {
        self.peers.remove(&id);
        self.guests.remove(&id);
        self.hung.remove(&id);
        self.tallies.remove(&id)
    }
}

impl Drop for Workers {
    fn drop(&mut self) {
        // A worker has nothing to save.
        for process in self.own.values_mut() {
            let _ = process.child.kill();
        }
        for process in self.own.values_mut() {
            let _ = process.child.wait();
        }
    }
}

impl Daemon {
    pub(super) fn hear_worker(&mut self, id: WorkerId) {
        match self.read_worker(id) {
            Ok(()) => self.unflushed.push(Token::Worker(id)),
            Err(LinkError::Closed) => self.workers.kill(id),
            Err(error) => self.end_worker(id, &error),
        }
    }

    /// Ends a worker that cannot go on. One that a trainer brought is not the daemon's to kill, so
    /// it takes its trainer with it.
    pub(super) fn end_worker(&mut self, id: WorkerId, why: &dyn Display) {
        if let Some(&trainer) = self.workers.guests.get(&id) {
            self.cut_off(trainer, &format!("one of the trainer's workers failed: {why}"));
        } else if let Some(process) = self.workers.own.get_mut(&id)
            && self.workers.peers.contains_key(&id)
        {
            tracing::warn!("killing worker {}: {why}", process.child.id());
            process.fault = Some(why.to_string());
            self.workers.kill(id);
        }
    }

    pub(super) fn end_hung(&mut self, id: WorkerId, limit: Duration) {
        self.workers.hung.insert(id, limit);
        match self.workers.guests.get(&id) {
            Some(&trainer) => self.report_hung(trainer, id),
            None => self.workers.kill(id),
        }
    }

    fn read_worker(&mut self, id: WorkerId) -> Result<(), LinkError> {
        let Some(peer) = self.workers.peers.get_mut(&id) else { return Ok(()) };
        self.quotas.unfinished_reads += u32::from(peer.read()?);
        for _ in 0..MESSAGES_PER_TURN {
            let Some(message) = peer.next()? else { return Ok(()) };
            self.workers.tallies.entry(id).and_modify(|tally| tally.heard(&message));
            let event = match message {
                FromWorker::Hello(_)
                    if let Some(process) = self.workers.own.get_mut(&id)
                        && !process.started =>
                {
                    (process.started, self.workers.failed_starts) = (true, 0);
                    self.core.handle(Event::WorkerStarted { worker: id, pid: process.child.id() });
                    let Some(node) = process.numa_node else { continue };
                    Event::Pinned(id, node)
                }
                FromWorker::Indexed(index, Ok(())) => {
                    let fd = peer.link.receiver.descriptor()?;
                    let outline = read_index(&fd);
                    if outline.is_ok() && self.core.has_asked(id, index) {
                        self.indexes.insert(index, Arc::new(fd));
                    }
                    Event::Indexed(id, index, outline)
                }
                FromWorker::Indexed(index, Err(failure)) => Event::Indexed(id, index, Err(failure)),
                other => Event::FromWorker(id, other),
            };
            self.core.handle(event);
        }
        self.unread.push(Token::Worker(id));
        Ok(())
    }

    pub(super) fn reap(&mut self) {
        let own = self.workers.own.iter_mut();
        let ended: Vec<_> = own
            .filter_map(|(&id, process)| Some((id, process.child.try_wait().transpose()?)))
            .collect();
        for (id, end) in ended {
            let mut how = describe(end);
            match self.workers.own.get_mut(&id).and_then(|process| process.fault.take()) {
                Some(fault) => how = format!("was killed by the daemon ({fault})"),
                None => suspect(&mut self.workers.oom, &mut how),
            }
            let (how, tally) = self.bury(id, how.into());
            let Some(process) = self.workers.own.remove(&id) else { continue };
            tracing::warn!("worker {} {how}; starting another ({tally})", process.child.id());
            if !process.started {
                self.workers.failed_to_start(1);
            }
        }
    }

    /// Takes note that a worker has been reaped, and returns how it ended and what it left.
    pub(super) fn bury(&mut self, id: WorkerId, mut end: Ending) -> (String, Tally) {
        if let Some(limit) = self.workers.hung.get(&id) {
            end.how = format!("hung for {} s (hang_seconds) and was killed", limit.as_secs_f64());
        }
        let how = end.how.clone();
        // What it finished counts, so that the task it died on is the one that gets the blame.
        self.hear_worker(id);
        let tally = self.workers.remove(id).unwrap_or_default();
        self.core.handle(Event::WorkerEnded(id, end));
        (how, tally)
    }
}
