//! One life of the daemon: the core, and in place of its event loop a set of queues. Each queue
//! stays in order, and the schedule says which moves next.

mod execute;
mod workers;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::rc::Rc;

use ringfeed_protocol::message::{Attach, CacheSpan};

use super::caches::Caches;
use super::chance::Chance;
use super::memory::Memory;
use super::promise::Promise::MemoryComesBack;
use super::source::Source;
use super::worker::Worker;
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
pub type Counts = BTreeMap<&'static str, u64>;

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
    Run(Collation),
    Report(Event),
}

pub struct Node {
    pub setup: Setup,
    pub chance: Chance,
    pub counts: Counts,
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
        let (counts, workers, links, chores, deaths_on, refused_memory) = Default::default();
        let (caches, sharers, feeds, views) = Default::default();
        Node {
            caches,
            sharers,
            feeds,
            views,
            chance: Chance::new(seed),
            counts,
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
        *self.counts.entry(what).or_default() += 1;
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
            Chore::Run(Collation { stream, batch, fills }) => {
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
