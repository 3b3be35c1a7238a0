//! Pretended workers, threads and trainers around a core.

use std::collections::{BTreeMap, VecDeque};

use ringfeed_array::{DType, Field};
use ringfeed_plan::Order;
use ringfeed_protocol::message::{
    Delivery, Description, Done, Outcome, Place, Progress, SpecText, Target, Task,
};
use ringfeed_protocol::outline::{self, Extent, LengthTable};
use ringfeed_protocol::spec::LengthsWanted;
use serde_json::Value;
use std::sync::Arc;

use crate::core::*;

/// A pretended source. With `ragged`, a sample's size depends on its index.
#[derive(Clone, Copy)]
pub struct Data {
    pub len: u64,
    pub bytes: usize,
    pub ragged: bool,
    pub nanos: u64,
}

impl Data {
    fn size(&self, sample: u64) -> usize {
        self.bytes * (sample as usize * 7 % 10).pow(2) / 81
    }
}

pub const SMALL: Data = Data { len: 100, bytes: 8, ragged: false, nanos: 1000 };

#[derive(Default)]
pub struct Seen {
    pub ready: VecDeque<(Ready, Option<Header>)>,
    count: u64,
    /// The count when it last said that it waits. Like the real client, it says so only once.
    told: u64,
    pub refused: bool,
}

pub fn slot(ready: &Ready) -> Result<Place, Failure> {
    match ready.delivery.clone() {
        Delivery::Batch { slot, .. } => Ok(slot),
        Delivery::Failed { failure, .. } => Err(failure),
        Delivery::Nothing => panic!("every epoch here has a batch"),
    }
}

pub struct World {
    pub core: Core,
    pub data: BTreeMap<StreamId, Data>,
    pub workers: BTreeMap<WorkerId, VecDeque<ToWorker>>,
    chores: VecDeque<Event>,
    pub segments: BTreeMap<SegmentId, usize>,
    pub trainers: BTreeMap<StreamId, Seen>,
    /// Every group that a worker got, in order.
    pub groups: Vec<(StreamId, usize)>,
    pub cut_off: Vec<&'static str>,
    /// Samples that cannot be loaded, and whether the fault is in the data.
    pub bad: BTreeMap<u64, bool>,
}

impl World {
    pub fn new(workers: u64, memory: u64) -> World {
        let (data, chores, segments, trainers, groups, cut_off, bad) = Default::default();
        let core = Core::new(memory, 512, None);
        let mut world = World {
            core,
            data,
            workers: [].into(),
            chores,
            segments,
            trainers,
            groups,
            cut_off,
            bad,
        };
        (0..workers).for_each(|id| world.start(WorkerId(id)));
        world
    }

    fn start(&mut self, worker: WorkerId) {
        self.workers.insert(worker, VecDeque::new());
        self.tell(Event::WorkerStarted { worker, pid: 1 });
    }

    pub fn kill(&mut self, worker: WorkerId) {
        let next = WorkerId(self.workers.keys().last().unwrap().0 + 1);
        self.workers.remove(&worker);
        self.tell(Event::WorkerEnded(worker, String::from("was killed").into()));
        self.start(next);
    }

    pub fn attach(&mut self, data: Data, mut spec: Value) -> StreamId {
        let stream = StreamId(self.data.len() as u64);
        self.data.insert(stream, data);
        self.trainers.insert(stream, Seen::default());
        spec["source"] = stream.0.into();
        let spec = SpecText::Json { text: spec.to_string(), base: "/".into() };
        let attach = Attach { spec, rank: 0, world_size: 1, job: String::new(), numa_node: None };
        self.tell(Event::Attach { stream, pid: 0, user: crate::access::User::Owner, attach });
        stream
    }

    pub fn tell(&mut self, event: Event) {
        self.core.handle(event);
        for command in self.core.advance().collect::<Vec<_>>() {
            match command {
                Command::ToWorker(id, message) => {
                    self.workers.get_mut(&id).unwrap().push_back(message)
                }
                Command::Publish(id, ready, header) => {
                    self.trainers.get_mut(&id).unwrap().ready.push_back((ready, header));
                }
                Command::ToTrainer(id, ToTrainer::Refused(_)) => {
                    self.trainers.entry(id).and_modify(|seen| seen.refused = true);
                }
                Command::Allocate { stream, segment, len } => {
                    self.segments.insert(segment, len);
                    self.chores.push_back(Event::Allocated { stream, segment, result: Ok(()) });
                }
                Command::Free(segment) => _ = self.segments.remove(&segment).unwrap(),
                Command::Run(Collation { stream, batch, .. }) => {
                    self.chores.push_back(Event::JobDone { stream, batch, nanos: 1 });
                }
                Command::Kill(_, why) | Command::CutOff(_, why) => self.cut_off.push(why),
                Command::Hung(..) => self.cut_off.push("it hung"),
                Command::ToTrainer(..) | Command::FreeIndex(_) | Command::Cache(..) => {}
            }
        }
        self.check_memory();
    }

    /// The budget holds, and no two tasks or published slots share a byte or lie outside a segment.
    fn check_memory(&self) {
        assert!(self.segments.values().sum::<usize>() <= self.core.budget.total());
        let slots = self.trainers.values().flat_map(|seen| &seen.ready);
        let mut places: Vec<Place> = slots.filter_map(|(ready, _)| slot(ready).ok()).collect();
        for message in self.workers.values().flatten() {
            let ToWorker::Load(Task { segment, columns, heap, target, .. }) = message else {
                continue;
            };
            let mut ranges = columns.clone();
            match target {
                Target::Ring { .. } => ranges.push(heap.clone()),
                Target::Slot { cells, .. } => {
                    ranges.extend(
                        cells.chunks(3).map(|cell| heap.start + cell[0]..heap.start + cell[1]),
                    );
                }
            }
            let used = ranges.into_iter().filter(|at| !at.is_empty());
            places.extend(used.map(|at| Place {
                segment: *segment,
                offset: at.start,
                len: at.len(),
            }));
        }
        places.sort_by_key(|place| (place.segment, place.offset));
        assert!(places.iter().all(|place| place.range().end <= self.segments[&place.segment]));
        assert!(places.is_sorted_by(|a, b| a.segment != b.segment || a.range().end <= b.offset));
    }

    /// Has a worker deal with its oldest message, if it has one.
    pub fn work(&mut self, worker: WorkerId) -> bool {
        let Some(message) = self.workers.get_mut(&worker).unwrap().pop_front() else {
            return false;
        };
        let answer = match message {
            ToWorker::Index(id, recipe) => {
                let data = self.data[&StreamId(recipe.source().value.as_u64().unwrap())];
                let table = LengthTable {
                    columns: vec![(0..data.len).map(|sample| data.size(sample) as u32).collect()],
                    fields: vec![Some(vec![Extent::Column(0)])],
                    ..LengthTable::default()
                };
                let table =
                    (data.ragged && *recipe.lengths() != LengthsWanted::None).then_some(&table);
                let blob = outline::write(&Order::of(data.len), table, Default::default(), &[]);
                self.tell(Event::Indexed(worker, id, Ok(Outline::read(Arc::new(blob)).unwrap())));
                return true;
            }
            ToWorker::Describe(id) => {
                let Data { len, bytes, ragged, .. } = self.data[&id];
                let fields = vec![Field::array("x", DType::U8, vec![(!ragged).then_some(bytes)])];
                FromWorker::Described(
                    id,
                    Ok(Description {
                        len,
                        fields,
                        filters: false,
                        classes: vec![],
                        warnings: vec![],
                        lookahead: (false, 0),
                    }),
                )
            }
            ToWorker::Load(task) => {
                let data = self.data[&task.stream];
                self.groups.push((task.stream, task.samples.len()));
                let in_ring = matches!(task.target, Target::Ring { .. });
                let (mut shapes, mut end) = (Vec::new(), 0);
                for &sample in task.samples.iter().filter(|_| data.ragged && in_ring) {
                    let len = data.size(sample);
                    shapes.extend([end, len]);
                    end += len.next_multiple_of(8);
                }
                let outcome =
                    if let Some(&in_data) = task.samples.iter().find_map(|at| self.bad.get(at)) {
                        let failure = Failure::Sample("it is bad".into());
                        Outcome::Bad { failure, key: task.samples[0].to_string(), in_data }
                    } else if end > task.heap.len() {
                        Outcome::Overflow(end)
                    } else {
                        Outcome::Loaded { shapes, skipped: vec![] }
                    };
                FromWorker::Done(Done { nanos: data.nanos * task.samples.len() as u64, outcome })
            }
            _ => return true,
        };
        self.tell(Event::FromWorker(worker, answer));
        true
    }

    pub fn do_chore(&mut self) -> bool {
        self.chores.pop_front().map(|event| self.tell(event)).is_some()
    }

    pub fn settle(&mut self) {
        let mut step =
            || self.do_chore() || self.workers.clone().into_keys().any(|id| self.work(id));
        assert!((0..50_000).any(|_| !step()), "the core never comes to rest");
    }

    /// What a trainer does at each step. With nothing ready, it says that it waits.
    pub fn take(&mut self, id: StreamId) -> Option<(Ready, Option<Header>)> {
        let seen = self.trainers.get_mut(&id).filter(|_| self.core.streams.contains_key(&id))?;
        let next = seen.ready.pop_front();
        seen.count += u64::from(next.is_some());
        if next.is_none() && std::mem::replace(&mut seen.told, seen.count) == seen.count {
            return None;
        }
        let waiting = FromTrainer::Waiting { seen: seen.count };
        let message = next.as_ref().map_or(waiting, |(ready, _)| FromTrainer::Release(ready.lease));
        self.tell(Event::FromTrainer(id, message));
        next
    }

    /// Seeks in epoch 0, and returns the first item from there.
    pub fn resume(&mut self, id: StreamId, from: Progress) -> Ready {
        self.settle();
        self.tell(Event::FromTrainer(id, FromTrainer::Seek { epoch: 0, from }));
        std::iter::repeat_with(|| self.next(id).0).find(|ready| ready.seeks > 0).unwrap()
    }

    pub fn next(&mut self, id: StreamId) -> (Ready, Option<Header>) {
        let tries = (0..3).find_map(|_| {
            self.settle();
            self.take(id)
        });
        tries.expect("the trainer would wait for ever")
    }
}
