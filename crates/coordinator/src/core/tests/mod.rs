//! The core's rules, on a virtual clock.

mod progress;
mod sim;
mod world;

use std::sync::Arc;

use proptest::{collection::vec, prelude::*, test_runner::RngSeed};
use ringfeed_array::{DType, Field};
use ringfeed_plan::{Mark, Order, Rank};
use ringfeed_protocol::message::{Description, Done, Outcome, Progress, SpecText};
use ringfeed_protocol::outline::{self, Extent, LengthTable};
use ringfeed_protocol::spec::StreamSpec;
use serde_json::json;

use super::*;
use world::{Data, SMALL, World, slot};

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
    assert_eq!(slot(&world.next(id).0), Err(Failure::Sample(why.into())));
    assert!(world.next(id).1.unwrap().indices.into_iter().eq(8..16));
}

#[test]
fn a_batch_that_fits_only_at_its_exact_size_comes() {
    let mut world = World::new(2, 34 * 4096);
    let data = Data { len: 10, bytes: 132_000, ragged: true, nanos: 1000 };
    let id = world.attach(data, json!({ "batch": { "size": 1 } }));
    for sample in 0..10 {
        assert_eq!(world.next(id).1.unwrap().indices, [sample]);
    }
}

#[test]
fn an_epoch_that_leaves_windows_unread_ends_under_any_budget() {
    let data = Data { len: 30, bytes: 3000, ragged: true, nanos: 1000 };
    for pages in 8..80 {
        let mut world = World::new(2, pages * 4096);
        let batch = json!({ "max_elements": 1 << 20, "lengths": "on_load" });
        let id = world.attach(data, json!({ "batch": batch, "steps_per_epoch": 1 }));
        for epoch in 0..3 {
            let (ready, _) = world.next(id);
            assert_eq!((ready.epoch, ready.ends_epoch), (epoch, true));
        }
    }
}

#[test]
fn a_relayed_answer_that_fits_only_at_its_exact_size_gets_room() {
    let (mut world, stream, worker) = (World::new(0, 16 * 4096), StreamId(0), WorkerId(0));
    let spec = SpecText::Relay { depth: 1, hang_limit: Duration::MAX };
    let attach = Attach { spec, rank: 0, world_size: 1, job: String::new(), numa_node: None };
    world.workers.insert(worker, [].into());
    world.tell(Event::Attach { stream, pid: 0, user: User::Owner, attach });
    world.tell(Event::Hired { stream, seat: 0, worker });
    for (seen, len) in [(0, 10 * 4096), (1, 4096)] {
        world.tell(Event::FromTrainer(stream, FromTrainer::Request { seat: 0, payload: vec![] }));
        world.tell(Event::FromTrainer(stream, FromTrainer::Waiting { seen }));
        world.tell(Event::FromWorker(worker, FromWorker::Need(len)));
        assert!((0..10).any(|_| !world.do_chore()), "segments are made without end");
        let told = world.workers[&worker].back();
        assert!(matches!(told, Some(ToWorker::Room { room: Some(room), .. }) if room.len == len));
        world.tell(Event::FromWorker(worker, FromWorker::Answered { len, samples: 1, nanos: 1 }));
    }
}

#[test]
fn a_batch_whose_only_sample_is_empty_and_skipped_comes_as_padding() {
    let mut world = World::new(1, 1 << 30);
    world.bad.insert(0, true);
    let spec = json!({ "batch": { "size": 1 }, "on_error": "skip" });
    let id = world.attach(Data { ragged: true, ..SMALL }, spec);
    let (ready, header) = world.next(id);
    assert_eq!(
        (ready.skips.count, header.map(|header| (header.count, header.rows))),
        (1, Some((0, 1)))
    );
}

#[test]
fn an_error_after_a_resume_within_a_step_keeps_the_chunks_that_were_had() {
    let mut world = World::new(1, 1 << 30);
    world.bad.insert(5, true);
    let batch = json!({ "max_elements": 1000, "sizes": [1], "lengths": "on_load" });
    let id = world.attach(Data { ragged: true, ..SMALL }, json!({ "batch": batch }));
    let from = Progress { chunks: 2, ..Progress::default() };
    let ready = world.resume(id, from);
    assert_eq!((slot(&ready), ready.after), (Err(Failure::Sample("it is bad".into())), from));
}

#[test]
fn a_read_that_fails_while_a_resume_plans_its_window_again_is_raised() {
    let mut world = World::new(1, 1 << 30);
    let batch = json!({ "max_elements": 40, "lengths": "on_load" });
    let id = world.attach(Data { ragged: true, ..SMALL }, json!({ "batch": batch }));
    let from = world.next(id).0.after;
    world.settle();
    world.bad.insert(7, false);
    assert_eq!(slot(&world.resume(id, from)), Err(Failure::Sample("it is bad".into())));
}

#[test]
fn a_seek_far_into_a_split_sample_lets_the_event_loop_turn() {
    let mut world = World::new(1, 1 << 20);
    let batch = json!({ "pack": 1, "size": 1000, "overlong": "split" });
    let id = world.attach(
        Data { bytes: 1 << 20, ragged: true, ..SMALL },
        json!({ "batch": batch, "prefetch": 1 }),
    );
    world.settle();
    let mark = Mark { step: 1, units: 300_000, ..Mark::default() };
    world.tell(Event::FromTrainer(
        id,
        FromTrainer::Seek { epoch: 0, from: Progress { mark, chunks: 0 } },
    ));
    world.take(id);
    assert!(world.core.is_busy());
    (0..10).for_each(|_| world.tell(Event::Turn));
    assert!(!world.core.is_busy());
}

#[test]
fn a_length_table_that_disagrees_with_the_fields_is_refused() {
    let spec = json!({ "source": {}, "batch": { "size": 2 } });
    let spec = StreamSpec::parse(&spec, "/".into()).unwrap();
    let is_refused = |shape: &[Option<usize>], axes: &[usize]| {
        let axes = axes.iter().map(|&extent| Extent::Fixed(extent)).collect();
        let table = LengthTable { fields: vec![Some(axes)], ..LengthTable::default() };
        let outline = Outline::read(Arc::new(outline::write(
            &Order::of(4),
            Some(&table),
            Default::default(),
            &[],
        )));
        let fields = vec![Field::array("x", DType::U8, shape.into())];
        let (classes, warnings) = Default::default();
        let mut description = Description {
            len: 4,
            fields,
            filters: false,
            classes,
            warnings,
            lookahead: (false, 0),
        };
        let (id, budget) = (StreamId(0), Budget::new(1 << 20));
        Stream::new(id, &spec, Rank::ALONE, &mut description, outline.unwrap(), &budget).is_err()
    };
    assert!(!is_refused(&[None, Some(3)], &[5, 3]));
    assert!(is_refused(&[None, Some(3)], &[5, 2]));
    assert!(is_refused(&[None, Some(3)], &[5]));
    assert!(is_refused(&[Some(3)], &[3]));
}

#[test]
fn peers_that_break_the_protocol_are_cut_off() {
    let mut world = World::new(2, 1 << 30);
    let id = world.attach(SMALL, json!({ "batch": { "size": 8 }, "prefetch": 1 }));
    let (ready, _) = world.next(id);
    world.settle();
    world.tell(Event::FromTrainer(id, FromTrainer::Release(ready.lease)));
    world.tell(Event::FromTrainer(id, FromTrainer::Stop));
    let done = Done { nanos: u64::MAX, outcome: Outcome::Overflow(usize::MAX) };
    world.tell(Event::FromWorker(WorkerId(0), FromWorker::Done(done)));
    let expected = [
        "it released a slot that it does not hold",
        "it attached twice",
        "it answered a task that it has not",
    ];
    assert_eq!(world.cut_off, expected);
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::with_cases(1000) })]

    /// Whatever the order of things, batches come in step order with their planned samples, memory
    /// is never shared or over the budget, no trainer waits for ever, and all memory comes back.
    #[test]
    fn any_schedule_keeps_order_memory_and_progress(
        pages in prop_oneof![4..20u64, 8..200u64],
        streams in vec((1..9u64, 1..6usize, any::<[bool; 4]>()), 1..4),
        actions in vec((0..100u8, 0..12usize), 0..400),
    ) {
        let describe = |&(size, prefetch, [ragged, on_load, dynamic, cut]): &(u64, usize, [bool; 4])| {
            let mut batch = match dynamic {
                true => json!({ "max_elements": size * 3000, "min_elements": size * 1000, "window": 8 }),
                false => json!({ "size": size, "last": "pad" }),
            };
            batch["lengths"] = if on_load { "on_load" } else { "index" }.into();
            (Data { len: 30, bytes: 3000, ragged, nanos: 3_000_000 }, json!({ "batch": batch, "prefetch": prefetch, "steps_per_epoch": cut.then_some(2) }))
        };
        let mut world = World::new(3, pages * 4096);
        let (mut due, mut epochs) = (Vec::new(), Vec::new());
        for (data, mut spec) in streams.iter().map(describe) {
            due.push((world.attach(data, spec.clone()), 0, 0));
            // What an epoch is on the planned path, with nothing in the way.
            let mut quiet = World::new(1, 1 << 30);
            spec["batch"]["lengths"] = "index".into();
            let id = quiet.attach(data, spec);
            let all = (0..30).map(|_| quiet.next(id)).take_while(|(ready, _)| ready.epoch == 0);
            epochs.push(all.map(|(_, header)| header.unwrap().indices).collect::<Vec<_>>());
        }
        let check = |(id, seeks, next): &mut (StreamId, u64, u64), (ready, header): (Ready, Option<Header>)| {
            let (epoch, [_, on_load, dynamic, _]) = (&epochs[id.0 as usize], streams[id.0 as usize].2);
            if ready.seeks == *seeks && *next != u64::MAX {
                let steps = epoch.len() as u64;
                assert_eq!(ready.epoch, *next / steps);
                assert!(header.as_ref().is_none_or(|header| header.indices == epoch[(*next % steps) as usize]));
                // A window that does not fit changes the batches after it.
                *next = if header.is_none() && on_load && dynamic { u64::MAX } else { *next + 1 };
            }
            slot(&ready).map(drop)
        };
        for (action, choice) in actions {
            let worker = *world.workers.keys().nth(choice % 3).unwrap();
            let trainer = &mut due[choice % streams.len()];
            match action {
                0..2 => world.kill(worker),
                2..4 if world.core.streams.contains_key(&trainer.0) => {
                    *trainer = (trainer.0, trainer.1 + 1, 0);
                    world.tell(Event::FromTrainer(trainer.0, FromTrainer::Seek { epoch: 0, from: Default::default() }));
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
                // Alone, and with room for twice the largest batch and a page for each group, nothing may fail.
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
