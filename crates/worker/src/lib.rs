//! The worker loop: takes tasks from the coordinator, and has sources write samples where they say.

mod cache;
mod disk;
mod indexer;
mod process;
mod retry;
mod rows;

use std::collections::{HashMap, VecDeque};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::{Duration, Instant};

use ringfeed_protocol::link::{Link, LinkError};
use ringfeed_protocol::message::{
    CacheSpan, Description, Done, Failure, FromWorker, Outcome, SegmentId, StreamId, Task, ToWorker,
};
use ringfeed_protocol::spec::{Recipe, SpecError};
use ringfeed_shm::{Blob, Segment};
use ringfeed_source::{Errand, Index, Source};

use cache::CacheFile;
use disk::Disk;
use indexer::Indexer;
pub use process::enlist;
use retry::Retry;
use rows::TaskRows;

/// While tasks are quicker than this, their answers share a wake-up of the coordinator.
const ANNOUNCE_EVERY: Duration = Duration::from_micros(500);

/// How recipes become sources.
#[derive(Clone, Copy)]
pub struct Sources {
    pub index: fn(&Recipe) -> Result<Vec<u8>, SpecError>,
    pub open: fn(&Recipe, Index) -> Opened,
}

type Opened = Result<Box<dyn Source>, SpecError>;

struct Worker {
    link: Link<FromWorker, ToWorker>,
    sources: Sources,
    indexer: Indexer,
    streams: HashMap<StreamId, Result<Box<dyn Source>, Failure>>,
    segments: HashMap<SegmentId, Result<Segment, Failure>>,
    caches: HashMap<SegmentId, CacheFile>,
    tasks: VecDeque<Task>,
    retry: Retry,
    disk: Disk,
}

/// Works for the coordinator at the other end of `socket`, until it closes it.
pub fn run(socket: UnixStream, sources: Sources) -> Result<(), LinkError> {
    run_with(socket, sources, Indexer::new()?)
}

/// The same for a worker with only one stream, whose sources must stay on the calling thread.
pub fn run_for_one(socket: UnixStream, sources: Sources) -> Result<(), LinkError> {
    let mut indexer = Indexer::new()?;
    indexer.is_inline = true;
    run_with(socket, sources, indexer)
}

fn run_with(socket: UnixStream, sources: Sources, indexer: Indexer) -> Result<(), LinkError> {
    let mut worker = Worker {
        link: Link::new(socket),
        sources,
        indexer,
        streams: HashMap::new(),
        segments: HashMap::new(),
        caches: HashMap::new(),
        tasks: VecDeque::new(),
        retry: Retry::default(),
        disk: Disk::default(),
    };
    match worker.serve() {
        Err(LinkError::Closed) => Ok(()),
        other => other,
    }
}

fn cannot_map(error: std::io::Error) -> Failure {
    Failure::Daemon(format!("a worker cannot map shared memory: {error}"))
}

impl Worker {
    fn serve(&mut self) -> Result<(), LinkError> {
        self.link.sender.send(&FromWorker::Hello(std::process::id()))?;
        let mut announced = Instant::now();
        let mut previous = None;
        loop {
            while let Some(message) = self.link.receiver.try_recv()? {
                self.handle(message)?;
            }
            self.indexer.answer(&mut self.link.sender)?;
            let next = self.tasks.pop_front();
            // Another stream's task may be slow, so what is finished must not wait behind it.
            let stream = next.as_ref().map(|task| task.stream);
            let start = Instant::now();
            if stream.is_none() || stream != previous || start - announced > ANNOUNCE_EVERY {
                self.link.sender.flush_all()?;
                announced = start;
            }
            previous = stream;
            match next {
                Some(task) => self.answer(&task, start)?,
                None => self.link.receiver.wait(None, Some(self.indexer.as_fd()))?,
            }
        }
    }

    fn answer(&mut self, task: &Task, start: Instant) -> Result<(), LinkError> {
        let mut visit = None;
        let has_errand = task.is_timed || task.cache.is_some();
        if has_errand && let Ok(source) = find(&mut self.streams, task.stream) {
            let open =
                |span: &CacheSpan| self.caches.get_mut(&span.segment)?.visit(span, source.len());
            visit = task.cache.as_ref().and_then(open);
            let cache = visit.clone().map(|visit| visit as _);
            source.set_errand(&Errand { is_timed: task.is_timed, cache });
        }
        let mut tries = 0;
        let outcome = loop {
            let outcome = self.load(task).unwrap_or_else(Outcome::Failed);
            let may_pass = matches!(outcome, Outcome::Bad { in_data: false, .. });
            if !(may_pass && self.retry.wait(&mut tries)) {
                break outcome;
            }
        };
        let (time, mut stages) = (start.elapsed(), None);
        self.disk.learn(time);
        if has_errand && let Ok(source) = find(&mut self.streams, task.stream) {
            stages = task.is_timed.then(|| source.stages(time));
            source.set_errand(&Errand::default());
        }
        let sender = &mut self.link.sender;
        visit.map_or(Ok(()), |visit| sender.send(&FromWorker::Cached(visit.news())))?;
        sender.send(&FromWorker::Done(Done { nanos: time.as_nanos() as u64, outcome }))?;
        stages.map_or(Ok(()), |stages| {
            let nanos = stages.into_iter().map(|(name, time)| (name, time.as_nanos() as u64));
            sender.send(&FromWorker::Timed(task.stream, nanos.collect()))
        })
    }

    fn handle(&mut self, message: ToWorker) -> Result<(), LinkError> {
        match message {
            ToWorker::Welcome => self.link.accept_rings()?,
            ToWorker::Index(id, recipe) => {
                self.indexer.start(id, *recipe, self.sources.index, &mut self.link.sender)?;
            }
            ToWorker::Open(stream, _, recipe) => {
                let index = Blob::map(&self.link.receiver.descriptor()?).map_err(cannot_map);
                let open = |index| (self.sources.open)(&recipe, Arc::new(index));
                let source = index.and_then(|index| open(index).map_err(Failure::Spec));
                self.streams.insert(stream, source);
            }
            ToWorker::Describe(stream) => {
                let description = find(&mut self.streams, stream).map(|source| Description {
                    len: source.len(),
                    fields: source.fields().to_vec(),
                    filters: source.filters(),
                    classes: source.classes().to_vec(),
                    warnings: source.warnings(),
                    lookahead: (source.lookahead().each, source.lookahead().block_rows),
                });
                self.link.sender.send(&FromWorker::Described(stream, description))?;
                self.link.sender.flush_all()?;
            }
            ToWorker::Segment(id) => {
                let segment = Segment::map(&self.link.receiver.descriptor()?).map_err(cannot_map);
                self.segments.insert(id, segment);
            }
            ToWorker::Load(mut task) => {
                if self.disk.is_cold() || !task.expected.is_empty() {
                    self.look_ahead(&mut task);
                }
                self.tasks.push_back(task);
            }
            ToWorker::Cache(id) => {
                self.caches.insert(id, CacheFile::new(self.link.receiver.descriptor()?));
            }
            ToWorker::Forget(id) => drop((self.segments.remove(&id), self.caches.remove(&id))),
            ToWorker::Close(stream) => drop(self.streams.remove(&stream)),
            ToWorker::Name(stream, samples) => {
                let names = find(&mut self.streams, stream).map(|source| {
                    let known = samples.into_iter().filter(|&index| index < source.len());
                    known.map(|index| source.name(index)).collect()
                });
                self.link.sender.send(&FromWorker::Named(names.unwrap_or_default()))?;
            }
            ToWorker::Request { .. } | ToWorker::Room { .. } => {
                return Err(LinkError::Malformed("it is for a relay's worker".into()));
            }
        }
        Ok(())
    }

    /// Tells a task's source what it will be asked for, unless the cache has that.
    fn look_ahead(&mut self, task: &mut Task) {
        let Ok(source) = find(&mut self.streams, task.stream) else { return };
        let (len, cache) = (source.len(), task.cache.as_ref());
        let cache = cache.and_then(|span| Some((self.caches.get(&span.segment)?, span)));
        let is_due =
            |&index: &u64| index < len && !cache.is_some_and(|(it, span)| it.has(index, span));
        if self.disk.is_cold() {
            task.samples.iter().copied().filter(is_due).for_each(|index| source.request(index));
        }
        task.expected.retain(is_due);
        if !task.expected.is_empty() {
            source.expect(&task.expected);
        }
    }

    fn load(&mut self, task: &Task) -> Result<Outcome, Failure> {
        // The spec opened when the trainer attached, so a failure now is about the data.
        let source = find(&mut self.streams, task.stream).map_err(|failure| match failure {
            Failure::Spec(error) => Failure::Sample(error.message),
            other => other,
        })?;
        let segment = find(&mut self.segments, task.segment)?;
        let fields = source.fields().to_vec();
        let mut rows = TaskRows::new(task, &fields, segment)
            .filter(|_| task.samples.iter().all(|&index| index < source.len()))
            .ok_or_else(|| Failure::Daemon("a task does not fit its source".into()))?;
        source.set_epoch(task.epoch);
        source.set_occurrences(&task.occurrences);
        if let Err(error) = source.get_into(&task.samples, &mut rows) {
            let in_data = !error.is_io();
            let failure = match error.into_parts() {
                (message, Some(raised)) => Failure::Raised(message, raised),
                (message, None) => Failure::Sample(message),
            };
            let key = task.samples.first().map(|&first| source.name(first)).unwrap_or_default();
            return Ok(Outcome::Bad { failure, key, in_data });
        }
        rows.finish().map_err(|(row, field)| {
            let sample = source.name(task.samples[row]);
            Failure::Sample(format!("the source did not write \"{}\" of {sample}", field.name))
        })
    }
}

fn find<K: Eq + std::hash::Hash + std::fmt::Debug, V>(
    opened: &mut HashMap<K, Result<V, Failure>>,
    key: K,
) -> Result<&mut V, Failure> {
    match opened.get_mut(&key) {
        Some(found) => found.as_mut().map_err(|failure| failure.clone()),
        None => Err(Failure::Daemon(format!("a worker was not told of {key:?}"))),
    }
}
