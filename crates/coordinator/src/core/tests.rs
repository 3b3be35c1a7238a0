//! The core among pretended workers, threads and trainers, on a virtual clock.

use std::collections::{BTreeMap, VecDeque};

use proptest::{collection::vec, prelude::*, test_runner::RngSeed};
use ringfeed_array::{DType, Field};
use ringfeed_protocol::message::{Description, Failure, Outcome, Place, SpecText, Task};
use serde_json::{Value, json};

use super::*;

/// A pretended source. With `ragged`, a sample's size depends on its index.
#[derive(Clone, Copy)]
struct Data {
    len: u64,
    bytes: usize,
    ragged: bool,
    nanos: u64,
}

const SMALL: Data = Data { len: 100, bytes: 8, ragged: false, nanos: 1000 };

#[derive(Default)]
struct Seen {
    ready: VecDeque<(Ready, Option<Header>)>,
    count: u64,
    refused: bool,
}

struct World {
    core: Core,
    data: BTreeMap<StreamId, Data>,
    workers: BTreeMap<WorkerId, VecDeque<ToWorker>>,
    chores: VecDeque<Event>,
    segments: BTreeMap<SegmentId, usize>,
    trainers: BTreeMap<StreamId, Seen>,
    /// Every group that a worker got, in order.
    groups: Vec<(StreamId, usize)>,
    cut_off: Vec<&'static str>,
}

impl World {
    fn new(workers: u64, memory: u64) -> World {
        let (data, chores, segments, trainers, groups, cut_off) = Default::default();
        let core = Core::new(memory, 512, None);
        let mut world =
            World { core, data, workers: [].into(), chores, segments, trainers, groups, cut_off };
        (0..workers).for_each(|id| world.start(WorkerId(id)));
        world
    }

    fn start(&mut self, worker: WorkerId) {
        self.workers.insert(worker, VecDeque::new());
        self.tell(Event::WorkerStarted { worker, pid: 0 });
    }

    fn kill(&mut self, worker: WorkerId) {
        let next = WorkerId(self.workers.keys().last().unwrap().0 + 1);
        self.workers.remove(&worker);
        self.tell(Event::WorkerEnded(worker, "was killed".into()));
        self.start(next);
    }

    fn attach(&mut self, data: Data, mut spec: Value) -> StreamId {
        let stream = StreamId(self.data.len() as u64);
        self.data.insert(stream, data);
        self.trainers.insert(stream, Seen::default());
        spec["source"] = json!({});
        let spec = SpecText::Json { text: spec.to_string(), base: "/".into() };
        let attach = Attach { spec, rank: 0, world_size: 1, job: String::new() };
        self.tell(Event::Attach { stream, pid: 0, attach });
        stream
    }

    fn tell(&mut self, event: Event) {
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
                Command::Run(Job { stream, batch, .. }) => {
                    self.chores.push_back(Event::JobDone { stream, batch, nanos: 1 });
                }
                Command::Kill(_, why) | Command::CutOff(_, why) => self.cut_off.push(why),
                Command::ToTrainer(..) | Command::FreeIndex(_) => {}
            }
        }
        self.check_memory();
    }

    /// The budget holds, and no two tasks or published slots share a byte or lie outside a segment.
    fn check_memory(&self) {
        assert!(self.segments.values().sum::<usize>() <= self.core.budget.total());
        let slots = self.trainers.values().flat_map(|seen| &seen.ready);
        let mut places: Vec<Place> =
            slots.filter_map(|(ready, _)| ready.slot.clone().ok()).collect();
        for message in self.workers.values().flatten() {
            if let ToWorker::Load(Task { segment, columns, heap, .. }) = message {
                let place = |at: &std::ops::Range<_>| Place {
                    segment: *segment,
                    offset: at.start,
                    len: at.len(),
                };
                places.extend(columns.iter().chain([heap]).filter(|at| !at.is_empty()).map(place));
            }
        }
        places.sort_by_key(|place| (place.segment, place.offset));
        assert!(places.iter().all(|place| place.range().end <= self.segments[&place.segment]));
        assert!(places.is_sorted_by(|a, b| a.segment != b.segment || a.range().end <= b.offset));
    }

    /// Has a worker deal with its oldest message, if it has one.
    fn work(&mut self, worker: WorkerId) -> bool {
        let Some(message) = self.workers.get_mut(&worker).unwrap().pop_front() else {
            return false;
        };
        let answer = match message {
            ToWorker::Index(id, _) => FromWorker::Indexed(id, Ok(())),
            ToWorker::Describe(id) => {
                let Data { len, bytes, ragged, .. } = self.data[&id];
                let fields = vec![Field::array("x", DType::U8, vec![(!ragged).then_some(bytes)])];
                FromWorker::Described(
                    id,
                    Ok(Description { len, fields, classes: vec![], warnings: vec![] }),
                )
            }
            ToWorker::Load(task) => {
                let data = self.data[&task.stream];
                self.groups.push((task.stream, task.samples.len()));
                let (mut shapes, mut end) = (Vec::new(), 0);
                for &sample in task.samples.iter().filter(|_| data.ragged) {
                    let len = data.bytes * (sample as usize * 7 % 10).pow(2) / 81;
                    shapes.extend([end, len]);
                    end += len.next_multiple_of(8);
                }
                let outcome = if end > task.heap.len() {
                    Outcome::Overflow(end)
                } else {
                    Outcome::Loaded(shapes)
                };
                FromWorker::Done(Done { nanos: data.nanos * task.samples.len() as u64, outcome })
            }
            _ => return true,
        };
        self.tell(Event::FromWorker(worker, answer));
        true
    }

    fn do_chore(&mut self) -> bool {
        self.chores.pop_front().map(|event| self.tell(event)).is_some()
    }

    fn settle(&mut self) {
        while self.do_chore() || self.workers.clone().into_keys().any(|id| self.work(id)) {}
    }

    /// What a trainer does at each step. With nothing ready, it says that it waits.
    fn take(&mut self, id: StreamId) -> Option<(Ready, Option<Header>)> {
        let seen = self.trainers.get_mut(&id).filter(|_| self.core.streams.contains_key(&id))?;
        let next = seen.ready.pop_front();
        seen.count += u64::from(next.is_some());
        let waiting = FromTrainer::Waiting { seen: seen.count };
        let message = next.as_ref().map_or(waiting, |(ready, _)| FromTrainer::Release(ready.lease));
        self.tell(Event::FromTrainer(id, message));
        next
    }

    fn next(&mut self, id: StreamId) -> (Ready, Option<Header>) {
        let tries = (0..3).find_map(|_| {
            self.settle();
            self.take(id)
        });
        tries.expect("the trainer would wait for ever")
    }
}

#[test]
fn groups_are_bounded() {
    let mut world = World::new(1, 1 << 30);
    let id = world
        .attach(Data { len: 1025, ..SMALL }, json!({ "batch": { "size": 1025 }, "prefetch": 1 }));
    world.next(id);
    world.groups.clear();
    world.settle();
    assert_eq!(world.groups, [(id, 512), (id, 512), (id, 1)]);
}

#[test]
fn a_first_batch_is_shared_between_the_workers() {
    let mut world = World::new(4, 1 << 30);
    let id = world.attach(
        Data { nanos: 2_000_000, ..SMALL },
        json!({ "batch": { "size": 32 }, "prefetch": 1 }),
    );
    world.settle();
    assert_eq!(world.trainers[&id].ready.len(), 1);
    assert!(world.core.status().workers.iter().all(|worker| worker.samples_loaded == 8));
}

#[test]
fn hungry_streams_get_equal_time_however_late_they_come_and_whatever_a_sample_costs() {
    let mut world = World::new(1, 1 << 30);
    let mut streams = Vec::new();
    for nanos in [5_000_000, 100_000, 1_000_000] {
        streams.push(world.attach(
            Data { len: 1 << 20, nanos, ..SMALL },
            json!({ "batch": { "size": 64 }, "prefetch": 16 }),
        ));
        world.groups.clear();
        for _ in 0..1500 {
            while world.do_chore() {}
            world.work(WorkerId(0));
            streams.iter().for_each(|&id| _ = world.take(id));
        }
    }
    let time = |id: &StreamId| {
        let groups = world.groups.iter().filter(|(stream, _)| stream == id);
        groups.map(|&(_, count)| count as u64 * world.data[id].nanos).sum()
    };
    let times: Vec<u64> = streams.iter().map(time).collect();
    assert!(times.iter().max().unwrap() * 100 < times.iter().min().unwrap() * 105, "{times:?}");
}

#[test]
fn a_sample_that_kills_every_worker_is_named_and_the_next_batch_comes() {
    let mut world = World::new(1, 1 << 30);
    let id = world.attach(SMALL, json!({ "batch": { "size": 8 }, "prefetch": 2 }));
    while world.trainers[&id].ready.len() < 2 {
        let (&worker, queue) = world.workers.first_key_value().unwrap();
        match queue.front() {
            Some(ToWorker::Load(task)) if task.samples.contains(&5) => world.kill(worker),
            _ => assert!(world.work(worker) || world.do_chore()),
        }
    }
    let why = "3 workers died loading sample 5; the last was killed";
    assert_eq!(world.next(id).0.slot, Err(Failure::Sample(why.into())));
    assert!(world.next(id).1.unwrap().indices.into_iter().eq(8..16));
}

#[test]
fn peers_that_break_the_protocol_are_cut_off() {
    let mut world = World::new(2, 1 << 30);
    let id = world.attach(SMALL, json!({ "batch": { "size": 8 }, "prefetch": 1 }));
    let (ready, _) = world.next(id);
    world.settle();
    world.tell(Event::FromTrainer(id, FromTrainer::Release(ready.lease)));
    world.tell(Event::FromTrainer(id, FromTrainer::Seek { epoch: 0, step: 13 }));
    let done = Done { nanos: u64::MAX, outcome: Outcome::Overflow(usize::MAX) };
    world.tell(Event::FromWorker(WorkerId(0), FromWorker::Done(done)));
    let expected = [
        "it released a slot that it does not hold",
        "it asked for a step past the epoch's end",
        "it answered a task that it has not",
    ];
    assert_eq!(world.cut_off, expected);
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::with_cases(300) })]

    /// Whatever the order of things, batches come in step order with their planned samples, memory
    /// is never shared or over the budget, no trainer waits for ever, and all memory comes back.
    #[test]
    fn any_schedule_keeps_order_memory_and_progress(
        pages in 8..200u64,
        streams in vec((1..9u64, 1..6usize, any::<bool>(), any::<bool>()), 1..4),
        actions in vec((0..100u8, 0..12usize), 0..400),
    ) {
        let mut world = World::new(3, pages * 4096);
        let mut due = Vec::new();
        for &(size, prefetch, ragged, on_load) in &streams {
            let batch = json!({ "size": size, "last": "pad", "lengths": if on_load { "on_load" } else { "index" } });
            let data = Data { len: 30, bytes: 3000, ragged, nanos: 3_000_000 };
            due.push((world.attach(data, json!({ "batch": batch, "prefetch": prefetch })), 0, 0));
        }
        let check = |(id, seeks, next): &mut (StreamId, u64, u64), (ready, header): (Ready, Option<Header>)| {
            let size = streams[id.0 as usize].0;
            if ready.seeks == *seeks {
                let steps = 30u64.div_ceil(size);
                assert_eq!((ready.epoch, ready.step), (*next / steps, *next % steps));
                let planned = ready.step * size..(ready.step * size + size).min(30);
                assert!(header.is_none_or(|header| header.indices.into_iter().eq(planned)));
                *next += 1;
            }
            ready.slot.map(drop)
        };
        for (action, choice) in actions {
            let worker = *world.workers.keys().nth(choice % 3).unwrap();
            let trainer = &mut due[choice % streams.len()];
            match action {
                0..2 => world.kill(worker),
                2..4 if world.core.streams.contains_key(&trainer.0) => {
                    *trainer = (trainer.0, trainer.1 + 1, 0);
                    world.tell(Event::FromTrainer(trainer.0, FromTrainer::Seek { epoch: 0, step: 0 }));
                }
                4..25 => _ = world.take(trainer.0).map(|next| check(trainer, next)),
                25..45 => _ = world.do_chore(),
                _ => _ = world.work(worker),
            }
        }
        world.settle();
        for (position, trainer) in due.iter_mut().enumerate() {
            for step in (0..20).filter(|_| !world.trainers[&trainer.0].refused).collect::<Vec<_>>() {
                let outcome = check(trainer, world.next(trainer.0));
                // Alone, with twice the largest batch and a page for each group, nothing may fail.
                if step > 10 && position + 1 == streams.len() && pages > 22 {
                    prop_assert_eq!(outcome, Ok(()));
                }
            }
            world.trainers.remove(&trainer.0);
            world.tell(Event::TrainerLeft(trainer.0));
        }
        world.settle();
        prop_assert!(world.cut_off.is_empty() && world.segments.is_empty());
        prop_assert!(world.core.budget.used() == 0 && world.core.trainers.is_empty() && world.core.readings.is_empty());
    }
}
