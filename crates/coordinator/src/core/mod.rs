//! The coordinator's decisions. It does no I/O and reads no clock: events go in, commands come out.

mod arena;
mod attach;
mod budget;
mod caches;
mod dispatch;
mod hangs;
mod meter;
mod pool;
mod questions;
mod readings;
mod relays;
mod report;
mod share;
mod stream;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::time::Duration;

use ringfeed_protocol::header::Header;
use ringfeed_protocol::message::{
    Attach, Ending, Failure, FromTrainer, FromWorker, IndexId, Ready, SegmentId, StreamId,
    ToTrainer, ToWorker,
};
use ringfeed_protocol::outline::Outline;
use ringfeed_protocol::spec::JobFile;

pub use crate::access::User;
use attach::Trainer;
use budget::Budget;
pub use caches::CacheChore;
use caches::Caches;
pub(crate) use hangs::TICK;
use pool::Pools;
use readings::Reading;
use share::Companies;
pub use stream::{Census, Collation, Fill, Forecast, Forecaster, Ramp};
use stream::{Context, Life, Relay, Stream};

/// One worker process. Never reused.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct WorkerId(pub u64);

/// Something that happened. Whatever a peer sent is unchecked.
#[derive(Debug)]
pub enum Event {
    WorkerStarted {
        worker: WorkerId,
        pid: u32,
    },
    /// A trainer's sponsor is starting a worker in a seat that was empty.
    Hired {
        stream: StreamId,
        seat: u32,
        worker: WorkerId,
    },
    /// It runs on the cores of this NUMA node alone.
    Pinned(WorkerId, u32),
    FromWorker(WorkerId, FromWorker),
    /// A worker's `Indexed`, with what the index says of the plan.
    Indexed(WorkerId, IndexId, Result<Outline, Failure>),
    /// The process has exited, so it writes to no memory any more.
    WorkerEnded(WorkerId, Ending),
    Attach {
        stream: StreamId,
        pid: u32,
        user: User,
        attach: Attach,
    },
    FromTrainer(StreamId, FromTrainer),
    /// Its own workers have ended before.
    TrainerLeft(StreamId),
    /// The event loop has turned.
    Turn,
    /// A `TICK` has passed.
    Tick,
    Allocated {
        stream: StreamId,
        segment: SegmentId,
        result: Result<(), String>,
    },
    /// A [`Collation`] has been written.
    JobDone {
        stream: StreamId,
        batch: u64,
        nanos: u64,
    },
}

/// Something to do, in the order given. A peer is sent a segment before it is told to use it.
#[derive(Debug)]
pub enum Command {
    ToWorker(WorkerId, ToWorker),
    ToTrainer(StreamId, ToTrainer),
    /// Write the header, if there is a batch, into the slot; then tell the trainer.
    Publish(StreamId, Ready, Option<Header>),
    /// Answer with `Allocated`.
    Allocate {
        stream: StreamId,
        segment: SegmentId,
        len: usize,
    },
    Free(SegmentId),
    FreeIndex(IndexId),
    Cache(SegmentId, CacheChore),
    /// Answer with `JobDone`.
    Run(Collation),
    /// The peer broke the protocol. Answer with `WorkerEnded` or `TrainerLeft`.
    Kill(WorkerId, &'static str),
    CutOff(StreamId, &'static str),
    /// It has not answered for this long. Have it killed, and answer with `WorkerEnded`.
    Hung(WorkerId, Duration),
}

pub struct Core {
    /// The daemon's own config, whose streams trainers may ask for by name.
    config: Option<JobFile>,
    /// The folders in which other users' specs may have their files.
    roots: Vec<PathBuf>,
    max_group: usize,
    budget: Budget,
    pools: Pools,
    companies: Companies,
    caches: Caches,
    samples_loaded: u64,
    readings: BTreeMap<IndexId, Reading>,
    readings_started: u64,
    /// Everyone who attached, until their memory has been freed.
    trainers: BTreeMap<StreamId, Trainer>,
    /// Those of them whose source has been opened.
    streams: BTreeMap<StreamId, Stream>,
    /// Those that have no spec, and ask their own workers for each batch.
    relays: BTreeMap<StreamId, Relay>,
    /// Streams to which something happened since the last `advance`.
    touched: BTreeSet<StreamId>,
    /// Streams that may have a task for a worker.
    hungry: BTreeSet<StreamId>,
    /// Streams that broke off their planning to let the event loop turn.
    busy: BTreeSet<StreamId>,
    /// The share of the workers' time that the latest stream to get a task had had by then.
    clock: u64,
    now: Duration,
    commands: Vec<Command>,
}

impl Core {
    pub fn new(memory: u64, max_group: usize, config: Option<JobFile>) -> Core {
        Core {
            config,
            roots: Vec::new(),
            max_group,
            budget: Budget::new(memory),
            pools: Pools::default(),
            companies: Companies::default(),
            caches: Caches::default(),
            samples_loaded: 0,
            readings: BTreeMap::new(),
            readings_started: 0,
            trainers: BTreeMap::new(),
            streams: BTreeMap::new(),
            relays: BTreeMap::new(),
            touched: BTreeSet::new(),
            hungry: BTreeSet::new(),
            busy: BTreeSet::new(),
            clock: 0,
            now: Duration::ZERO,
            commands: Vec::new(),
        }
    }

    pub(crate) fn with_roots(self, roots: Vec<PathBuf>) -> Core {
        Core { roots, ..self }
    }

    /// Whether a stream's ring is for several trainers, and the NUMA node on which it should lie.
    pub(crate) fn ring_of(&self, id: StreamId) -> (bool, Option<u32>) {
        (self.companies.has(id), self.trainers.get(&id).and_then(|trainer| trainer.numa_node))
    }

    /// Replaces the named streams, for trainers that attach from now on.
    pub(crate) fn set_config(&mut self, config: Option<JobFile>) {
        self.config = config;
    }

    /// Takes note of `event`. Call [`advance`](Core::advance) after any number of them.
    pub fn handle(&mut self, event: Event) {
        if let Event::FromTrainer(id, FromTrainer::Waiting { seen }) = event {
            self.trainers.entry(id).and_modify(|trainer| trainer.meter.ran_out(seen, self.now));
        }
        let Some(event) = self.relay(event) else { return };
        match event {
            Event::WorkerStarted { worker, pid } => self.pools.shared.add(worker, pid),
            Event::Pinned(worker, node) => self.pools.shared.pin(worker, node),
            Event::Hired { stream, worker, .. } => self.hire(stream, worker),
            Event::FromWorker(worker, message) => {
                let heeded = match message {
                    FromWorker::Hello(pid) if self.pools.guests.contains_key(&worker) => {
                        return self
                            .pools
                            .with(worker)
                            .map_or((), |crew| crew.set_pid(worker, pid));
                    }
                    FromWorker::Alive if self.pools.guests.contains_key(&worker) => {
                        return self.pools.with(worker).map_or((), |crew| crew.hear(worker));
                    }
                    FromWorker::Described(stream, result) => self.described(worker, stream, result),
                    FromWorker::Indexing(index, headway) => self.indexing(worker, index, headway),
                    FromWorker::Done(done) => self.done(worker, done),
                    FromWorker::Cached(news) => self.cached(worker, news),
                    FromWorker::Timed(stream, times) => return self.timed(worker, stream, times),
                    _ => Err("it spoke out of turn"),
                };
                self.judge(worker, heeded);
            }
            Event::Indexed(worker, index, result) => {
                let heeded = self.indexed(worker, index, result);
                self.judge(worker, heeded);
            }
            Event::WorkerEnded(worker, how) => {
                let left = self.pools.with(worker).map(|pool| pool.remove(worker));
                let (tickets, questions) = left.unwrap_or_default();
                // Only the oldest task can have been running.
                for (age, ticket) in tickets.into_iter().enumerate() {
                    let blame = (age == 0).then_some(how.how.as_str());
                    self.with_stream(ticket.stream, |stream, _| stream.lost(ticket, blame));
                }
                questions.into_iter().for_each(|question| self.ask_again(worker, question, &how));
                self.pools.guests.remove(&worker);
            }
            Event::Attach { stream, pid, user, attach } => self.attach(stream, pid, user, attach),
            Event::FromTrainer(id, FromTrainer::Watch) => {
                self.trainers.entry(id).and_modify(|trainer| trainer.watches = true);
            }
            Event::FromTrainer(id, message) if self.companies.has(id) => {
                self.heed_member(id, message);
            }
            Event::FromTrainer(id, message) => {
                let heeded = self.with_stream(id, |stream, context| stream.heed(message, context));
                if let Err(why) = heeded.unwrap_or(Err("it has no stream")) {
                    self.commands.push(Command::CutOff(id, why));
                }
            }
            Event::TrainerLeft(id) => {
                self.leave_company(id);
                if self.with_stream(id, Stream::close).is_none() {
                    self.forget(id);
                }
            }
            Event::Turn => self.touched.append(&mut self.busy),
            Event::Tick => self.tick(),
            Event::Allocated { stream, segment, result } => {
                self.with_stream(stream, |stream, context| stream.grown(segment, result, context));
            }
            Event::JobDone { stream, batch, nanos } => {
                self.with_stream(stream, |stream, _| stream.collated(batch, nanos));
            }
        }
    }

    /// Acts on the events so far, and returns what must be done.
    pub fn advance(&mut self) -> std::vec::Drain<'_, Command> {
        self.ask_workers();
        loop {
            self.settle_companies();
            while let Some(id) = self.touched.pop_first() {
                let life = self.lend(id, Stream::advance);
                self.hand_out(id);
                self.settle_companies();
                let life = life.or_else(|| self.lend_relay(id, Relay::advance));
                if life == Some(Life::Busy) {
                    self.busy.insert(id);
                }
                if life == Some(Life::Over) {
                    self.streams.remove(&id);
                    self.relays.remove(&id);
                    self.forget(id);
                    self.offer_memory();
                } else if self.streams.contains_key(&id) {
                    self.hungry.insert(id);
                }
            }
            while self.dispatch() {}
            if self.caches.settle(&mut self.budget, &mut self.commands) {
                self.offer_memory();
            }
            if self.touched.is_empty() {
                self.meter();
                return self.commands.drain(..);
            }
        }
    }

    /// Any stream may have been waiting for what has been freed.
    fn offer_memory(&mut self) {
        self.touched.extend(self.streams.keys().chain(self.relays.keys()));
    }

    /// Whether there is planning left for the next turn, which should therefore come at once.
    pub(crate) fn is_busy(&self) -> bool {
        !self.busy.is_empty()
    }

    fn hire(&mut self, stream: StreamId, worker: WorkerId) {
        self.pools.guests.insert(worker, stream);
        self.pools.with(worker).into_iter().for_each(|crew| crew.add(worker, 0));
    }

    fn judge(&mut self, worker: WorkerId, heeded: Result<(), &'static str>) {
        if let Err(why) = heeded {
            // A crew that has been dismissed may still have had something to say.
            let Some(pool) = self.pools.with(worker) else { return };
            pool.distrust(worker);
            self.commands.push(Command::Kill(worker, why));
        }
    }

    fn with_stream<T>(
        &mut self,
        id: StreamId,
        act: impl FnOnce(&mut Stream, &mut Context<'_>) -> T,
    ) -> Option<T> {
        self.lend(id, act).inspect(|_| {
            self.touched.insert(id);
        })
    }

    fn lend<T>(
        &mut self,
        id: StreamId,
        act: impl FnOnce(&mut Stream, &mut Context<'_>) -> T,
    ) -> Option<T> {
        let stream = self.streams.get_mut(&id)?;
        let mut context = Context {
            budget: &mut self.budget,
            commands: &mut self.commands,
            workers: self.pools.of(id).len().max(1),
            max_group: self.max_group,
        };
        Some(act(stream, &mut context))
    }
}
