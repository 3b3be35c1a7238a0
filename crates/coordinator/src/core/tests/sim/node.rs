//! One life of the daemon: the core, and in place of its event loop a set of queues. Each queue
//! stays in order, and the schedule says which moves next.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::rc::Rc;

use ringfeed_plan::Digest;
use ringfeed_protocol::message::{Attach, CacheSpan, Delivery, Outcome, Place, Reply, Target};

use super::caches::Caches;
use super::chance::Chance;
use super::memory::Memory;
use super::promise::Promise::{CarriesOn, MemoryComesBack, SameBytes};
use super::source::Source;
use super::worker::{Health, Worker};
use crate::core::stream::Path;
use crate::core::*;

/// A budget that no schedule comes near.
pub const ROOMY: usize = 1 << 30;

/// Mistakes for the checker to catch. The node makes them on the core's behalf.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Bug {
    RowsReusedBeforeExit,
    SlotFreedWhileLeased,
    DeathNotReported,
    LostTaskTakenForDone,
    SeekOffByOne,
    BudgetOverspent,
    DropsNotCounted,
    WaitingNotHeard,
    DepartureNotReported,
}

#[derive(Clone, Debug)]
pub struct Setup {
    pub sources: Rc<[Source]>,
    pub workers: usize,
    pub budget: usize,
    pub max_group: usize,
    pub bug: Option<Bug>,
    pub traces: bool,
}

/// How often each kind of thing has happened.
pub type Tally = BTreeMap<&'static str, u64>;

/// What a trainer sees in a slot.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct View {
    /// Each row's source and its index there.
    pub rows: Vec<(u32, u64)>,
    /// Of the header and of every array.
    digest: u64,
}

#[derive(Default)]
struct Link {
    up: VecDeque<Event>,
    down: VecDeque<(ToTrainer, Option<View>)>,
    source: Option<usize>,
}

enum Chore {
    Allocate(StreamId, SegmentId),
    Run(Job),
    Report(Event),
}

pub struct Node {
    pub setup: Setup,
    pub chance: Chance,
    pub tally: Tally,
    core: Core,
    pub memory: Memory,
    caches: Caches,
    /// The source of each trainer with `share`, and the feed that it last got a batch from.
    pub sharers: BTreeMap<StreamId, usize>,
    feeds: BTreeMap<StreamId, StreamId>,
    /// What each slot of a shared ring had when its header was last written.
    views: BTreeMap<(SegmentId, usize), Option<View>>,
    pub workers: BTreeMap<WorkerId, Worker>,
    /// Workers that have yet to start: the daemon's, or those of a crew's seats.
    vacancies: Vec<Option<(StreamId, u32)>>,
    /// How many each crew has.
    pub seats: BTreeMap<StreamId, u32>,
    links: BTreeMap<StreamId, Link>,
    chores: Vec<Chore>,
    ids: u64,
    /// The bad luck so far, which alone may explain an error: deaths in all, deaths on a task with
    /// a sample, and streams that were refused a segment.
    pub deaths: u64,
    pub deaths_on: BTreeMap<(StreamId, u64), u8>,
    pub refused_memory: BTreeSet<StreamId>,
}

/// The spans of caches that unanswered tasks have.
fn lent(workers: &BTreeMap<WorkerId, Worker>) -> impl Iterator<Item = &CacheSpan> + Clone {
    workers.values().flat_map(|worker| &worker.owed).filter_map(|task| task.cache.as_ref())
}

impl Node {
    pub fn new(setup: Setup, seed: u64) -> Node {
        let believed = setup.budget * if setup.bug == Some(Bug::BudgetOverspent) { 2 } else { 1 };
        let (tally, workers, links, chores, deaths_on, refused_memory) = Default::default();
        let (caches, sharers, feeds, views) = Default::default();
        Node {
            caches,
            sharers,
            feeds,
            views,
            chance: Chance::new(seed),
            tally,
            core: Core::new(believed as u64, setup.max_group, None),
            memory: Memory::new(setup.budget, seed as u8),
            workers,
            vacancies: vec![None; setup.workers],
            seats: BTreeMap::new(),
            links,
            chores,
            ids: 0,
            deaths: 0,
            deaths_on,
            refused_memory,
            setup,
        }
    }

    pub fn count(&mut self, what: &'static str) {
        *self.tally.entry(what).or_default() += 1;
    }

    /// Bad luck in any stream of a shared spec may reach all its trainers.
    pub fn company(&self, id: StreamId) -> StreamId {
        self.sharers.get(&id).map_or(id, |&source| StreamId(u64::MAX - source as u64))
    }

    fn has(&self, bug: Bug) -> bool {
        self.setup.bug == Some(bug)
    }

    pub fn trace(&self, what: std::fmt::Arguments<'_>) {
        if self.setup.traces {
            println!("{what}");
        }
    }

    fn tell(&mut self, event: Event) {
        self.trace(format_args!("> {event:?}"));
        self.count("events");
        self.core.handle(event);
    }

    pub fn connect(&mut self, attach: Attach, source: Option<usize>) -> StreamId {
        self.ids += 1;
        let stream = StreamId(self.ids);
        let up = [Event::Attach { stream, pid: 0, user: User::Owner, attach }].into();
        self.links.insert(stream, Link { up, source, ..Link::default() });
        stream
    }

    pub fn send(&mut self, id: StreamId, mut message: FromTrainer) {
        match &mut message {
            FromTrainer::Release(lease) => {
                self.memory.release(id, *lease);
                if self.has(Bug::SlotFreedWhileLeased) {
                    return;
                }
            }
            FromTrainer::Seek { from, .. } if self.has(Bug::SeekOffByOne) => from.mark.offset += 1,
            FromTrainer::Waiting { .. } if self.has(Bug::WaitingNotHeard) => return,
            _ => {}
        }
        self.links.get_mut(&id).unwrap().up.push_back(Event::FromTrainer(id, message));
    }

    pub fn receive(&mut self, id: StreamId) -> Option<(ToTrainer, Option<View>)> {
        self.links.get_mut(&id)?.down.pop_front()
    }

    pub fn hang_up(&mut self, id: StreamId) {
        self.links.get_mut(&id).unwrap().up.push_back(Event::TrainerLeft(id));
    }

    /// The core hears one trainer's oldest message. Like the steps after it, this returns whether
    /// there was anything to do.
    pub fn hear_trainer(&mut self) -> bool {
        let busy = self.links.iter_mut().filter(|(_, link)| !link.up.is_empty());
        let Some((&id, link)) = self.chance.among(busy) else { return false };
        let event = link.up.pop_front().unwrap();
        if let Event::TrainerLeft(_) = event {
            let is_own = |seat: &Option<(StreamId, u32)>| seat.is_some_and(|(of, _)| of == id);
            let crew: Vec<_> = self.workers.extract_if(.., |_, w| is_own(&w.seat)).collect();
            for (worker, _) in crew {
                self.tell(Event::WorkerEnded(worker, String::from("was dismissed").into()));
            }
            self.vacancies.retain(|seat| !is_own(seat));
            self.links.remove(&id);
            // It may still hold batches of a ring that others go on with.
            if !self.sharers.contains_key(&id) {
                self.memory.release_all(id);
            }
            if self.has(Bug::DepartureNotReported) {
                return true;
            }
        }
        self.tell(event);
        true
    }

    pub fn hear_worker(&mut self) -> bool {
        // The daemon closes the link of a worker of its own when it orders it killed.
        let is_heard = |w: &Worker| !w.outbox.is_empty() && (w.seat.is_some() || !w.is_doomed);
        let busy = self.workers.iter().filter(|(_, worker)| is_heard(worker));
        self.chance.among(busy.map(|(&id, _)| id)).map(|id| self.hear(id)).is_some()
    }

    fn hear(&mut self, id: WorkerId) {
        let worker = self.workers.get_mut(&id).unwrap();
        let event = worker.outbox.pop_front().unwrap();
        if let Event::FromWorker(_, FromWorker::Done(_)) = event {
            worker.owed.pop_front();
        }
        if let Event::FromWorker(_, FromWorker::Cached(news)) = event {
            self.caches.filled(news.segment, news.end);
        }
        self.tell(event);
    }

    pub fn work(&mut self, id: WorkerId) -> bool {
        let worker = self.workers.get_mut(&id).unwrap();
        let has_worked = worker.step(&self.setup.sources, &mut self.memory);
        if has_worked && worker.is_doomed && worker.is_writing {
            self.count("writes after the order to kill");
        }
        has_worked
    }

    pub fn start_worker(&mut self) -> bool {
        let Some(at) = self.chance.among(0..self.vacancies.len()) else { return false };
        self.ids += 1;
        let (worker, seat) = (WorkerId(self.ids), self.vacancies.swap_remove(at));
        self.workers.insert(worker, Worker::new(worker, seat, self.chance.pick(&[1, 1, 2, 12])));
        self.tell(match seat {
            Some((stream, seat)) => Event::Hired { stream, seat, worker },
            None => Event::WorkerStarted { worker, pid: 0 },
        });
        true
    }

    /// A worker that has died, or was to be killed, is gone and the core is told.
    pub fn reap(&mut self) -> bool {
        let ending = self.workers.iter().filter(|(_, w)| w.is_doomed || w.health == Health::Dead);
        let Some((&id, worker)) = self.chance.among(ending) else { return false };
        let is_heard = worker.seat.is_some() || !worker.is_doomed;
        let is_reported = self.has(Bug::RowsReusedBeforeExit) && !is_heard;
        while is_heard && !self.workers[&id].outbox.is_empty() {
            self.hear(id);
        }
        let worker = self.workers.remove(&id).unwrap();
        self.vacancies.push(worker.seat);
        self.count("workers replaced");
        let oldest = worker.owed.front();
        if self.has(Bug::LostTaskTakenForDone)
            && oldest.is_some_and(|task| matches!(task.target, Target::Slot { .. }))
            && worker.health == Health::Dead
        {
            let outcome = Outcome::Loaded { shapes: Vec::new(), skipped: Vec::new() };
            self.tell(Event::FromWorker(
                id,
                FromWorker::Done(ringfeed_protocol::message::Done { nanos: 1, outcome }),
            ));
        }
        self.deaths += 1;
        for (task, &sample) in oldest.iter().flat_map(|t| t.samples.iter().map(move |s| (t, s))) {
            let deaths = self.deaths_on.entry((self.company(task.stream), sample)).or_default();
            *deaths = deaths.saturating_add(1);
        }
        if !is_reported && !self.has(Bug::DeathNotReported) {
            self.tell(Event::WorkerEnded(id, String::from("was killed").into()));
        }
        true
    }

    /// A helper thread takes a step. With `fails`, an allocation does.
    pub fn do_chore(&mut self, fails: bool) -> bool {
        let Some(at) = self.chance.among(0..self.chores.len()) else { return false };
        match self.chores.swap_remove(at) {
            Chore::Allocate(stream, segment) => {
                if fails {
                    self.count("allocations failed");
                    self.memory.free(segment);
                    self.refused_memory.insert(self.company(stream));
                }
                let result = if fails { Err("out of memory".into()) } else { Ok(()) };
                self.tell(Event::Allocated { stream, segment, result });
            }
            Chore::Run(Job { stream, batch, fills }) => {
                fills.iter().for_each(|fill| self.memory.collate(stream, fill));
                self.chores.push(Chore::Report(Event::JobDone { stream, batch, nanos: 1 }));
            }
            Chore::Report(event) => self.tell(event),
        }
        true
    }

    pub fn tick(&mut self) -> bool {
        self.core.needs_ticks().then(|| self.tell(Event::Tick)).is_some()
    }

    /// When all is at rest: ticks until the core acts, if it does within any stream's time limit.
    pub fn pass_time(&mut self) -> bool {
        (0..20).any(|_| self.tick() && self.turn())
    }

    /// Carries out what the core makes of the events so far.
    pub fn turn(&mut self) -> bool {
        let is_busy = self.core.is_busy();
        self.core.handle(Event::Turn);
        let commands: Vec<_> = self.core.advance().collect();
        let has_acted = is_busy || !commands.is_empty();
        commands.into_iter().for_each(|command| self.execute(command));
        self.memory.check_budget(self.caches.used(lent(&self.workers)));
        has_acted
    }

    /// Everything in the daemon takes a step, and nothing goes wrong.
    pub fn round(&mut self) -> bool {
        let workers: Vec<_> = self.workers.keys().copied().collect();
        let mut moved = self.reap() | self.start_worker() | self.hear_trainer();
        for id in workers {
            moved |= self.workers.contains_key(&id) && self.work(id);
        }
        moved | self.hear_worker() | self.do_chore(false) | self.turn()
    }

    fn execute(&mut self, command: Command) {
        self.trace(format_args!("< {command:?}"));
        match command {
            Command::ToWorker(id, message) => {
                let Some(worker) = self.workers.get_mut(&id) else { return };
                if let ToWorker::Load(task) = &message {
                    worker.owed.push_back(task.clone());
                }
                worker.inbox.push_back(message);
            }
            Command::ToTrainer(id, message) => {
                match &message {
                    ToTrainer::Invited(_) if self.links.contains_key(&id) => {
                        let seats = self.chance.within(1..=3) as u32;
                        self.seats.insert(id, seats);
                        self.vacancies.extend((0..seats).map(|seat| Some((id, seat))));
                        self.count("crews");
                    }
                    ToTrainer::Attached { .. } => {
                        match self.core.streams.get(&id).map(|stream| stream.path) {
                            Some(Path::Planned) => self.count("streams planned"),
                            Some(Path::ByBatch) => self.count("streams by batch"),
                            Some(Path::ByWindow) => self.count("streams by window"),
                            None => {}
                        }
                    }
                    _ => {}
                }
                self.deliver(id, message, None);
            }
            Command::Publish(id, mut ready, header) => {
                if self.has(Bug::DropsNotCounted) {
                    ready.dropped = Default::default();
                }
                let view = match (&ready.delivery, header) {
                    (&Delivery::Batch { slot, .. }, header) if self.sharers.contains_key(&id) => {
                        self.shared_view(id, slot, header)
                    }
                    (Delivery::Batch { slot, .. }, Some(header)) => self.view(id, *slot, header),
                    _ => None,
                };
                self.deliver(id, ToTrainer::Ready(ready), view);
            }
            Command::Allocate { stream, segment, len } => {
                self.memory.allocate(stream, segment, len);
                self.chores.push(Chore::Allocate(stream, segment));
            }
            Command::Free(segment) => {
                if self.sharers.contains_key(&self.memory.owner(segment)) {
                    self.memory.forget_leases(segment);
                }
                self.memory.free(segment);
            }
            Command::Cache(id, chore) => {
                if matches!(chore, CacheChore::Evict(_)) {
                    self.count("caches evicted from");
                }
                self.caches.tend(id, chore, lent(&self.workers));
            }
            Command::FreeIndex(_) => {}
            Command::Run(job) => self.chores.push(Chore::Run(job)),
            Command::Kill(_, why) | Command::CutOff(_, why) => {
                CarriesOn.broken(format_args!("an honest peer was cut off, because {why}"));
            }
            Command::Hung(id, _) => {
                let Some(worker) = self.workers.get_mut(&id) else { return };
                worker.is_doomed = true;
                if worker.seat.is_none() && self.has(Bug::RowsReusedBeforeExit) {
                    self.deaths += 1;
                    self.tell(Event::WorkerEnded(id, String::from("hung").into()));
                }
                self.count("workers taken for hung");
            }
        }
    }

    fn deliver(&mut self, id: StreamId, message: ToTrainer, view: Option<View>) {
        let is_early = self.has(Bug::SlotFreedWhileLeased);
        let Some(link) = self.links.get_mut(&id) else { return };
        let leased = match &message {
            ToTrainer::Ready(Ready { lease, delivery: Delivery::Batch { slot, .. }, .. })
            | ToTrainer::Answer(_, Reply::Slot { lease, slot, .. }) => {
                match self.sharers.contains_key(&id) {
                    true => self.memory.share(id, *lease, *slot),
                    false => self.memory.lease(id, *lease, *slot),
                }
                Some(*lease)
            }
            ToTrainer::Ready(ready) => Some(ready.lease),
            _ => None,
        };
        if let Some(lease) = leased.filter(|_| is_early) {
            link.up.push_front(Event::FromTrainer(id, FromTrainer::Release(lease)));
        }
        link.down.push_back((message, view));
    }

    fn shared_view(&mut self, id: StreamId, slot: Place, header: Option<Header>) -> Option<View> {
        let feed = self.memory.owner(slot.segment);
        if self.feeds.insert(id, feed).is_some_and(|before| before != feed) {
            self.count("changes of feed");
        }
        match header {
            Some(header) => {
                let view = self.view(id, slot, header);
                self.views.insert((slot.segment, slot.offset), view);
            }
            None => self.count("batches shared"),
        }
        self.views.get(&(slot.segment, slot.offset))?.clone()
    }

    /// Writes the header, and reads the batch as a trainer would.
    fn view(&mut self, id: StreamId, slot: Place, mut header: Header) -> Option<View> {
        let source = &self.setup.sources[self.links.get(&id)?.source?];
        let id = self.memory.owner(slot.segment);
        let room = slot.offset..slot.offset + header.columns[0].offset;
        let fits = header.write(self.memory.write(id, slot.segment, room));
        CarriesOn.needs(fits, format_args!("a header does not fit its room"));
        let sources = header.sources.iter().copied().chain(std::iter::repeat(0));
        let rows: Vec<_> = sources.zip(header.indices.iter().copied()).collect();
        let (bytes, mut digest) = (self.memory.read(id, slot), Digest::default());
        let columns: Vec<_> = header.columns.iter().map(|at| &bytes[at.range().unwrap()]).collect();
        // A quiet run could be wrong in the same way, so `id` is checked against the header too.
        if header.columns[0].shape.len() == 1 {
            let ids = columns[0].as_chunks().0.iter().map(|&id| u64::from_ne_bytes(id));
            let due = rows.iter().map(|&(of, at)| at + u64::from(of) * source.second.unwrap_or(0));
            let agree = ids.take(rows.len()).eq(due);
            SameBytes.needs(agree, format_args!("a slot does not hold its samples, {rows:?}"));
        }
        columns.iter().for_each(|column| digest.bytes(column));
        header.generation = 0;
        let mut written = vec![0; header.columns[0].offset];
        assert!(header.write(&mut written));
        digest.bytes(&written);
        Some(View { rows, digest: digest.0 })
    }

    /// When every trainer has left, and all is at rest.
    pub fn check_empty(&self) {
        let (used, counted) =
            (self.memory.used(), self.core.budget.used() - self.core.budget.cached);
        let Core { trainers, readings, pools, budget, .. } = &self.core;
        let kept = [trainers.len(), readings.len(), pools.crews.len(), pools.guests.len()];
        MemoryComesBack.needs(
            [used, counted, budget.streams, budget.closing] == [0; 4]
                && kept == [0; 4]
                && self.core.companies.is_empty(),
            format_args!(
                "{used} bytes are left, {counted} by the budget, and of trainers, readings, crews \
                 and guests {kept:?}"
            ),
        );
    }
}
