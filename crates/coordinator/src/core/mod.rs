//! The coordinator's decisions. It does no I/O and reads no clock: events go in, commands come out.

mod arena;
mod attach;
mod budget;
mod pool;
mod stream;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};

use ringfeed_protocol::header::Header;
use ringfeed_protocol::message::{
    Attach, Done, Failure, FromTrainer, FromWorker, IndexId, Ready, SegmentId, StreamId, ToTrainer,
    ToWorker,
};
use ringfeed_protocol::outline::Outline;
use ringfeed_protocol::spec::JobFile;
use ringfeed_protocol::status::{self, Status};

use attach::{Reading, Trainer};
use budget::Budget;
use pool::Pool;
use stream::{Context, Stream};
pub use stream::{Fill, Job, Ramp};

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
    FromWorker(WorkerId, FromWorker),
    /// A worker's `Indexed`, with what the index says of the plan.
    Indexed(WorkerId, IndexId, Result<Outline, Failure>),
    /// The process has exited, so it writes to no memory any more. The text says how it ended.
    WorkerEnded(WorkerId, String),
    Attach {
        stream: StreamId,
        pid: u32,
        attach: Attach,
    },
    FromTrainer(StreamId, FromTrainer),
    TrainerLeft(StreamId),
    /// The event loop has turned.
    Turn,
    Allocated {
        stream: StreamId,
        segment: SegmentId,
        result: Result<(), String>,
    },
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
    /// Answer with `JobDone`.
    Run(Job),
    /// The peer broke the protocol. Answer with `WorkerEnded` or `TrainerLeft`.
    Kill(WorkerId, &'static str),
    CutOff(StreamId, &'static str),
}

pub struct Core {
    /// The daemon's own config, whose streams trainers may ask for by name.
    config: Option<JobFile>,
    max_group: usize,
    budget: Budget,
    pool: Pool,
    readings: BTreeMap<IndexId, Reading>,
    readings_started: u64,
    /// Everyone who attached, until their memory has been freed.
    trainers: BTreeMap<StreamId, Trainer>,
    /// Those of them whose source has been opened.
    streams: BTreeMap<StreamId, Stream>,
    /// Streams to which something happened since the last `advance`.
    touched: BTreeSet<StreamId>,
    /// Streams that may have a task for a worker.
    hungry: BTreeSet<StreamId>,
    /// Streams that broke off their planning to let the event loop turn.
    busy: BTreeSet<StreamId>,
    /// The share of the workers' time that the latest stream to get a task had had by then.
    clock: u64,
    commands: Vec<Command>,
}

impl Core {
    pub fn new(memory: u64, max_group: usize, config: Option<JobFile>) -> Core {
        Core {
            config,
            max_group,
            budget: Budget::new(memory),
            pool: Pool::default(),
            readings: BTreeMap::new(),
            readings_started: 0,
            trainers: BTreeMap::new(),
            streams: BTreeMap::new(),
            touched: BTreeSet::new(),
            hungry: BTreeSet::new(),
            busy: BTreeSet::new(),
            clock: 0,
            commands: Vec::new(),
        }
    }

    /// Takes note of `event`. Call [`advance`](Core::advance) after any number of them.
    pub fn handle(&mut self, event: Event) {
        match event {
            Event::WorkerStarted { worker, pid } => self.pool.add(worker, pid),
            Event::FromWorker(worker, message) => {
                let heeded = match message {
                    FromWorker::Hello | FromWorker::Indexed(..) => Err("it spoke out of turn"),
                    FromWorker::Described(stream, result) => self.described(worker, stream, result),
                    FromWorker::Done(done) => self.done(worker, done),
                };
                self.judge(worker, heeded);
            }
            Event::Indexed(worker, index, result) => {
                let heeded = self.indexed(worker, index, result);
                self.judge(worker, heeded);
            }
            Event::WorkerEnded(worker, how) => {
                let (tickets, questions) = self.pool.remove(worker);
                // Only the oldest task can have been running.
                for (age, ticket) in tickets.into_iter().enumerate() {
                    let blame = (age == 0).then_some(how.as_str());
                    self.with_stream(ticket.stream, |stream, _| stream.lost(ticket, blame));
                }
                questions.into_iter().for_each(|question| self.ask_again(question, &how));
            }
            Event::Attach { stream, pid, attach } => self.attach(stream, pid, attach),
            Event::FromTrainer(id, message) => {
                let heeded = self.with_stream(id, |stream, context| stream.heed(message, context));
                if let Err(why) = heeded.unwrap_or(Err("it has no stream")) {
                    self.commands.push(Command::CutOff(id, why));
                }
            }
            Event::TrainerLeft(id) => {
                if self.with_stream(id, Stream::close).is_none() {
                    self.forget(id);
                }
            }
            Event::Turn => self.touched.append(&mut self.busy),
            Event::Allocated { stream, segment, result } => {
                self.with_stream(stream, |stream, context| stream.grown(segment, result, context));
            }
            Event::JobDone { stream, batch, nanos } => {
                self.with_stream(stream, |stream, _| stream.job_done(batch, nanos));
            }
        }
    }

    /// Acts on the events so far, and returns what must be done.
    pub fn advance(&mut self) -> std::vec::Drain<'_, Command> {
        self.ask_workers();
        loop {
            while let Some(id) = self.touched.pop_first() {
                let life = self.lend(id, Stream::advance);
                if life == Some(stream::Life::Busy) {
                    self.busy.insert(id);
                }
                if life == Some(stream::Life::Over) {
                    self.streams.remove(&id);
                    self.forget(id);
                    // Any of them may have been waiting for its memory.
                    self.touched.extend(self.streams.keys());
                } else {
                    self.hungry.insert(id);
                }
            }
            while self.dispatch() {}
            if self.touched.is_empty() {
                return self.commands.drain(..);
            }
        }
    }

    /// Whether there is planning left for the next turn, which should therefore come at once.
    pub fn is_busy(&self) -> bool {
        !self.busy.is_empty()
    }

    /// Offers a task to the stream that has had the least of the workers' time. Returns false when
    /// no worker is free or no stream is hungry.
    fn dispatch(&mut self) -> bool {
        let used = |id: &StreamId| self.streams.get(id).map(|stream| stream.used_nanos);
        let Some(id) = self.hungry.iter().copied().min_by_key(used) else { return false };
        let Some(worker) = self.pool.free_worker() else { return false };
        let clock = self.clock;
        let next = self.lend(id, |stream, context| {
            // Time spent idle is no credit, or a stream that wakes would shut the others out.
            stream.used_nanos = stream.used_nanos.max(clock);
            (stream.used_nanos, stream.next_task(context))
        });
        match next {
            Some((used, stream::Next::Task(task, ticket))) => {
                self.clock = used;
                self.open_on(worker, id);
                self.pool.assign(worker, ticket);
                self.commands.push(Command::ToWorker(worker, ToWorker::Load(task)));
            }
            Some((_, stream::Next::Changed)) => drop(self.touched.insert(id)),
            Some((_, stream::Next::Nothing)) | None => drop(self.hungry.remove(&id)),
        }
        true
    }

    fn judge(&mut self, worker: WorkerId, heeded: Result<(), &'static str>) {
        if let Err(why) = heeded {
            self.pool.distrust(worker);
            self.commands.push(Command::Kill(worker, why));
        }
    }

    fn done(&mut self, worker: WorkerId, done: Done) -> Result<(), &'static str> {
        let ticket = self.pool.oldest_task(worker).ok_or("it answered a task that it has not")?;
        let (id, nanos) = (ticket.stream, done.nanos);
        // A bad answer leaves the task with the worker, whose memory it is until the worker ends.
        let loaded =
            self.with_stream(id, |stream, _| stream.done(ticket, done)).unwrap_or(Ok(0))?;
        self.pool.finish(worker, loaded, nanos);
        Ok(())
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
            workers: self.pool.len().max(1),
            max_group: self.max_group,
        };
        Some(act(stream, &mut context))
    }

    /// Everything in the status but what only the process itself knows.
    pub fn status(&self) -> Status {
        let trainers = self.trainers.iter().map(|(id, trainer)| {
            let mut status = trainer.status();
            self.streams.get(id).inspect(|stream| stream.report(&mut status));
            status
        });
        Status {
            workers: self.pool.status(),
            memory: status::Memory {
                budget_bytes: self.budget.total() as u64,
                used_bytes: self.budget.used() as u64,
            },
            samples_loaded: self.pool.samples_loaded(),
            trainers: trainers.collect(),
            ..Status::default()
        }
    }
}
