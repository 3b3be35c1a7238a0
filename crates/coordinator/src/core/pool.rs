//! The workers, and what each has been given to do.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use ringfeed_protocol::message::StreamId;
use ringfeed_protocol::status;

use super::WorkerId;
use super::questions::{Question, Topic};
use super::stream::{GROUP_NANOS, Ticket};

/// A worker always has a task to go on with, and more while they add up to less than this. Tasks
/// are not taken back, so a longer queue would keep a new stream waiting.
const BACKLOG_NANOS: u64 = 2 * GROUP_NANOS;
const MIN_TASKS: usize = 2;
const MAX_TASKS: usize = 256;

/// Less work than this is not worth waking a second worker for.
const WAKE_NANOS: u64 = 200_000;

/// The daemon's workers, and those that trainers brought.
#[derive(Default)]
pub struct Pools {
    pub shared: Pool,
    /// A stream with a crew uses no other worker, and its crew serves no other stream.
    pub crews: BTreeMap<StreamId, Pool>,
    /// The stream of each worker that a trainer brought. It may outlast its crew.
    pub guests: BTreeMap<WorkerId, StreamId>,
}

impl Pools {
    /// The pool that serves `stream`.
    pub fn of(&mut self, stream: StreamId) -> &mut Pool {
        self.crews.get_mut(&stream).unwrap_or(&mut self.shared)
    }

    /// The pool that `worker` is in.
    pub fn with(&mut self, worker: WorkerId) -> Option<&mut Pool> {
        match self.guests.get(&worker) {
            Some(stream) => self.crews.get_mut(stream),
            None => Some(&mut self.shared),
        }
    }

    pub fn all(&mut self) -> impl Iterator<Item = &mut Pool> {
        self.crews.values_mut().chain([&mut self.shared])
    }
}

#[derive(Default)]
pub struct Pool {
    workers: BTreeMap<WorkerId, Worker>,
    /// Those that have room for a task, by NUMA node and backlog.
    free: BTreeSet<(Option<u32>, u64, WorkerId)>,
    /// How many are pinned to each node.
    nodes: BTreeMap<u32, usize>,
    /// The worker that got the latest task.
    latest: Option<WorkerId>,
    /// Questions that no worker has at present.
    pub unasked: VecDeque<Question>,
}

#[derive(Default)]
struct Worker {
    pid: u32,
    node: Option<u32>,
    /// It broke the protocol and is being killed: it gets nothing, and is not listened to.
    distrusted: bool,
    /// It hung and is being killed: it gets nothing, but what it still finishes counts.
    condemned: bool,
    /// Since it last answered, while it owed an answer.
    silent_ticks: u32,
    tasks: VecDeque<Ticket>,
    /// The estimated time of those tasks.
    backlog: u64,
    questions: Vec<Question>,
    streams: BTreeSet<StreamId>,
    samples_loaded: u64,
    busy_nanos: u64,
}

impl Worker {
    fn is_fit(&self) -> bool {
        !self.distrusted && !self.condemned
    }

    fn has_room(&self) -> bool {
        let tasks = self.tasks.len();
        self.is_fit() && (tasks < MIN_TASKS || (tasks < MAX_TASKS && self.backlog < BACKLOG_NANOS))
    }
}

impl Pool {
    pub fn len(&self) -> usize {
        self.workers.len()
    }

    pub fn add(&mut self, id: WorkerId, pid: u32) {
        self.workers.insert(id, Worker { pid, ..Worker::default() });
        self.change(id, |_| {});
    }

    /// Every change to a worker's room goes through this.
    fn change(&mut self, id: WorkerId, change: impl FnOnce(&mut Worker)) {
        let Some(worker) = self.workers.get_mut(&id) else { return };
        self.free.remove(&(worker.node, worker.backlog, id));
        change(worker);
        if worker.has_room() {
            self.free.insert((worker.node, worker.backlog, id));
        }
    }

    pub fn pin(&mut self, id: WorkerId, node: u32) {
        if self.workers.get(&id).is_some_and(|worker| worker.node.is_none()) {
            self.change(id, |worker| worker.node = Some(node));
            *self.nodes.entry(node).or_default() += 1;
        }
    }

    pub fn has_node(&self, node: u32) -> bool {
        self.nodes.get(&node).is_some_and(|&count| count > 0)
    }

    pub fn set_pid(&mut self, id: WorkerId, pid: u32) {
        self.workers.entry(id).and_modify(|worker| worker.pid = pid);
    }

    /// Returns what the worker left undone, oldest first.
    pub fn remove(&mut self, id: WorkerId) -> (VecDeque<Ticket>, Vec<Question>) {
        self.condemn(id);
        let Worker { node, tasks, questions, .. } = self.workers.remove(&id).unwrap_or_default();
        node.and_then(|node| self.nodes.get_mut(&node)).into_iter().for_each(|count| *count -= 1);
        (tasks, questions)
    }

    pub fn distrust(&mut self, id: WorkerId) {
        self.change(id, |worker| worker.distrusted = true);
    }

    pub fn condemn(&mut self, id: WorkerId) {
        self.change(id, |worker| worker.condemned = true);
    }

    /// The workers that have a task, each with the stream of its oldest.
    pub fn loading(&self) -> impl Iterator<Item = (WorkerId, StreamId)> {
        self.workers.iter().filter_map(|(&id, worker)| Some((id, worker.tasks.front()?.stream)))
    }

    pub fn hear(&mut self, id: WorkerId) {
        self.workers.entry(id).and_modify(|worker| worker.silent_ticks = 0);
    }

    /// Counts a tick of silence, and returns how many there are, unless it is being killed.
    pub fn tick(&mut self, id: WorkerId) -> Option<u32> {
        let worker = self.workers.get_mut(&id).filter(|worker| worker.is_fit())?;
        worker.silent_ticks = worker.silent_ticks.saturating_add(1);
        Some(worker.silent_ticks)
    }

    fn trusted(&mut self, id: WorkerId) -> Option<&mut Worker> {
        self.workers.get_mut(&id).filter(|worker| !worker.distrusted)
    }

    /// The worker that should get the next task, on `node` or anywhere, if any has room for one.
    pub fn free_worker(&self, node: Option<u32>) -> Option<WorkerId> {
        let is_light = |worker: &Worker| {
            worker.backlog < WAKE_NANOS
                && worker.has_room()
                && (node.is_none() || worker.node == node)
        };
        let best =
            |node| self.free.range((node, 0, WorkerId(0))..).next().filter(|it| it.0 == node);
        self.latest.filter(|id| self.workers.get(id).is_some_and(is_light)).or_else(|| {
            let others = self.nodes.keys().filter(|_| node.is_none()).map(|&other| Some(other));
            let bests = others.chain([node]).filter_map(best);
            bests.min_by_key(|(_, backlog, _)| backlog).map(|&(.., id)| id)
        })
    }

    pub fn assign(&mut self, id: WorkerId, ticket: Ticket) {
        self.latest = Some(id);
        self.change(id, |worker| {
            worker.backlog += ticket.estimate;
            worker.tasks.push_back(ticket);
        });
    }

    pub fn oldest_task(&mut self, id: WorkerId) -> Option<Ticket> {
        self.trusted(id)?.tasks.front().cloned()
    }

    /// Takes the oldest task from the worker, if it has one, and counts its work.
    pub fn finish(&mut self, id: WorkerId, samples: usize, nanos: u64) {
        self.change(id, |worker| {
            worker.backlog -= worker.tasks.pop_front().map_or(0, |ticket| ticket.estimate);
            worker.silent_ticks = 0;
            worker.samples_loaded += samples as u64;
            worker.busy_nanos = worker.busy_nanos.saturating_add(nanos);
        });
    }

    /// Gives the oldest unasked question to the least busy worker.
    pub fn ask(&mut self) -> Option<(WorkerId, Topic)> {
        let topic = self.unasked.front()?.topic;
        let fit = self.workers.iter_mut().filter(|(_, worker)| worker.is_fit());
        let (&id, worker) = fit.min_by_key(|(_, w)| (w.questions.len(), w.backlog))?;
        worker.questions.extend(self.unasked.pop_front());
        Some((id, topic))
    }

    pub fn has_asked(&mut self, id: WorkerId, topic: Topic) -> bool {
        self.trusted(id).is_some_and(|worker| worker.questions.iter().any(|q| q.topic == topic))
    }

    pub fn answered(&mut self, id: WorkerId, topic: Topic) -> Result<(), &'static str> {
        let asked = self.trusted(id).and_then(|worker| {
            let at = worker.questions.iter().position(|question| question.topic == topic)?;
            Some(worker.questions.swap_remove(at))
        });
        asked.map(drop).ok_or("it answered a question that it was not asked")
    }

    /// Notes that the worker has the stream open. Returns false if it had already.
    pub fn open(&mut self, id: WorkerId, stream: StreamId) -> bool {
        self.trusted(id).is_some_and(|worker| worker.streams.insert(stream))
    }

    /// Returns the workers that had the stream open.
    pub fn close(&mut self, stream: StreamId) -> impl Iterator<Item = WorkerId> {
        let workers = self.workers.iter_mut();
        workers.filter_map(move |(&id, worker)| worker.streams.remove(&stream).then_some(id))
    }

    pub fn status(&self) -> Vec<status::Worker> {
        let status = |worker: &Worker| status::Worker {
            pid: worker.pid,
            samples_loaded: worker.samples_loaded,
            busy_seconds: worker.busy_nanos as f64 / 1e9,
            numa_node: worker.node,
        };
        // A trainer's own worker has no pid until it has spoken, and `kill 0` means something else.
        self.workers.values().filter(|worker| worker.pid != 0).map(status).collect()
    }
}
