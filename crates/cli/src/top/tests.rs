//! The arithmetic, the verdicts and the layout, on made-up statuses.

use ringfeed_protocol::status::{Cache, Memory, Stage, Trainer, Worker};
use unicode_width::UnicodeWidthStr;

use super::verdict::{Bottleneck, Verdict};
use super::*;

const MIB: u64 = 1 << 20;

fn workers(count: u32, busy_seconds: f64) -> Vec<Worker> {
    let worker = |pid| Worker { pid, samples_loaded: 0, busy_seconds, numa_node: None };
    (100..100 + count).map(worker).collect()
}

fn stages(times: &[(&str, f64)]) -> Vec<Stage> {
    times.iter().map(|&(name, seconds)| Stage { name: name.into(), seconds }).collect()
}

/// After `seconds` in which it took 1,000 samples a second, waited 40% and had 3.8 workers.
fn trainer(id: u64, seconds: f64) -> Trainer {
    Trainer {
        id,
        feed: id,
        pid: 1000 + id as u32,
        stream: "train".into(),
        world_size: 1,
        path: "planned".into(),
        slots: 4,
        slots_ready: 1,
        slots_filling: 2,
        used_bytes: 40 * MIB,
        samples_loaded: 1000 * seconds as u64,
        samples_sent: 1000 * seconds as u64,
        load_seconds: 3.8 * seconds,
        stages: stages(&[("source", 0.95 * seconds), ("decode_image", 2.85 * seconds)]),
        attached_seconds: seconds,
        wait_seconds: 0.4 * seconds,
        ..Trainer::default()
    }
}

fn status(seconds: f64) -> Status {
    Status {
        pid: 7,
        workers: workers(4, 0.95 * seconds),
        memory: Memory { budget_bytes: 1024 * MIB, used_bytes: 40 * MIB },
        samples_loaded: 1000 * seconds as u64,
        trainers: vec![trainer(1, seconds)],
        uptime_seconds: seconds,
        ..Status::default()
    }
}

fn text(before: Option<&Status>, now: &Status, width: usize) -> String {
    let lines = view::show(&Reading::new(before, now), None, width);
    Vec::from_iter(lines.into_iter().map(|line| line.text)).join("\n")
}

#[track_caller]
fn assert_near(found: &[f64], expected: &[f64]) {
    let is_near = found.iter().zip(expected).all(|(a, b)| (a - b).abs() < 1e-9);
    assert!(is_near && found.len() == expected.len(), "{found:?} is not {expected:?}");
}

#[test]
fn a_reading_counts_only_what_happened_between_its_statuses() {
    let (before, mut now) = (status(100.0), status(102.0));
    let it = &mut now.trainers[0];
    (it.samples_sent, it.wait_seconds, it.collate_seconds) = (100_500, 40.2, 0.5);
    it.stages = stages(&[("source", 95.0 + 3.0), ("decode_image", 285.0 + 1.0)]);
    let reading = Reading::new(Some(&before), &now);
    let (stream, it) = (&reading.streams[0], &reading.streams[0].trainers[0]);
    assert_near(&[it.rate, it.waits, reading.pool.busy, reading.rate], &[250.0, 0.1, 0.95, 1000.0]);
    let (names, cores): (Vec<_>, Vec<_>) = stream.stages.iter().copied().unzip();
    assert_eq!(names, ["source", "decode_image", "collation"]);
    assert_near(&cores, &[2.85, 0.95, 0.25]);
}

#[test]
fn stages_that_were_not_timed_just_now_divide_as_they_have_so_far() {
    let (before, mut now) = (status(100.0), status(102.0));
    now.trainers[0].stages = before.trainers[0].stages.clone();
    let stages = &Reading::new(Some(&before), &now).streams[0].stages;
    assert_near(&[stages[0].1, stages[1].1], &[0.95, 2.85]);
}

#[test]
fn newcomers_count_from_their_own_start() {
    let (before, mut now) = (status(100.0), status(104.0));
    now.trainers = vec![trainer(2, 1.0)];
    now.workers[0] = Worker { pid: 9, busy_seconds: 0.6, ..now.workers[0].clone() };
    let reading = Reading::new(Some(&before), &now);
    let (stream, it) = (&reading.streams[0], &reading.streams[0].trainers[0]);
    assert_near(&[it.rate, it.waits, stream.rate, reading.pool.busy], &[1000.0, 0.4, 1000.0, 0.75]);
}

#[test]
fn work_that_trainers_share_counts_once() {
    let sharing = |seconds| {
        // It has loaded much by itself, before it joined the other.
        let follower = Trainer { feed: 1, attached_seconds: 50.0 + seconds, ..trainer(2, 50.0) };
        Status { trainers: vec![trainer(1, seconds), follower], ..status(seconds) }
    };
    let (before, now) = (sharing(10.0), sharing(12.0));
    let stream = &Reading::new(Some(&before), &now).streams[0];
    assert_near(&[stream.rate, stream.loading], &[1000.0, 3.8]);
    assert!(text(Some(&before), &now, 100).contains("2 trainers sharing 1 feed,"));
}

#[test]
fn caches_and_nodes_are_shown() {
    let with_cache = |seconds, hits, misses| {
        let stream = "train".into();
        let cache = Cache { id: 1, stream, trainers: 1, used_bytes: 3 * MIB, hits, misses };
        Status { caches: vec![cache], ..status(seconds) }
    };
    let (before, mut now) = (with_cache(10.0, 0, 5000), with_cache(11.0, 900, 5100));
    assert!(!text(Some(&before), &now, 100).contains("node"));
    now.workers.iter_mut().for_each(|worker| worker.numa_node = Some(worker.pid % 2));
    now.trainers[0].numa_node = Some(1);
    let text = text(Some(&before), &now, 100);
    for part in [
        "3.0 MiB, 90% hits, 1 trainer: train",
        "4, 2 on node 0, 2 on node 1, 95% busy",
        "1001   0/1       1000    40%      0     0     1  [##++++..] 1/4  train",
        "25%    950 us  source",
    ] {
        assert!(text.contains(part), "{part} is not in\n{text}");
    }
}

#[test]
fn each_bottleneck_is_told_from_the_others() {
    fn idle(it: &mut Status) {
        it.workers = workers(4, 2.0);
        it.trainers[0].load_seconds = 8.0;
    }
    let verdict = |change: fn(&mut Status)| {
        let mut now = status(10.0);
        change(&mut now);
        let reading = Reading::new(None, &now);
        Verdict::new(&reading.streams[0], &reading)
    };
    let found = |change| verdict(change).bottleneck;
    assert_eq!(
        verdict(|_| {}).why,
        "The workers. A trainer waits 40% of its time, with 4 workers 95% busy; 75% of the loading \
         is decode_image."
    );
    assert_eq!(found(|it| it.trainers[0].stages.clear()), Bottleneck::Ops);
    assert_eq!(found(|it| it.trainers[0].stages[0].seconds = 30.0), Bottleneck::Reading);
    assert_eq!(found(|it| it.trainers[0].wait_seconds = 0.4), Bottleneck::Trainers);
    assert_eq!(found(|it| it.trainers[0].path = "opening".into()), Bottleneck::Opening);
    assert_eq!(found(|it| it.trainers[0].load_seconds = 10.0), Bottleneck::Neighbours);
    assert_eq!(found(idle), Bottleneck::Bursts);
    let paused =
        |it: &mut Status| (it.trainers[0].wait_seconds, it.trainers[0].samples_sent) = (0.0, 0);
    assert_eq!(found(paused), Bottleneck::Paused);
    let stalled = |it: &mut Status| {
        idle(it);
        (it.trainers[0].samples_loaded, it.trainers[0].samples_sent) = (0, 0);
    };
    assert_eq!(found(stalled), Bottleneck::Stalled);
    let own = |it: &mut Status| {
        idle(it);
        it.trainers[0].workers = workers(1, 8.0);
    };
    assert_eq!(found(own), Bottleneck::OwnWorkers);
    let collating = |it: &mut Status| {
        idle(it);
        it.trainers[0].collate_seconds = 9.0;
    };
    assert_eq!(found(collating), Bottleneck::Collation);
    let short_by_choice = |it: &mut Status| {
        idle(it);
        it.trainers[0].slots = 1;
    };
    assert_eq!(found(short_by_choice), Bottleneck::Bursts);
    let cramped = |it: &mut Status| {
        idle(it);
        (it.trainers[0].slots, it.memory.budget_bytes) = (1, 64 * MIB);
    };
    assert_eq!(found(cramped), Bottleneck::Memory);
}

#[test]
fn the_first_line_is_about_the_stream_that_waits_most() {
    let mut now = status(10.0);
    now.trainers.push(Trainer { stream: "val".into(), wait_seconds: 9.0, ..trainer(2, 10.0) });
    now.trainers.push(Trainer { stream: "zoo".into(), wait_seconds: 0.0, ..trainer(3, 10.0) });
    let text = text(None, &now, 200);
    let verdicts = Vec::from_iter(text.lines().filter(|line| line.starts_with("bottleneck")));
    assert!(verdicts[0].contains("90% of its time") && verdicts[0].ends_with("is val"), "{text}");
    assert!(verdicts[1].contains("40% of its time") && verdicts.len() == 2, "{text}");
}

#[test]
fn a_new_daemon_or_a_silence_starts_the_history_again() {
    let mut history = History::default();
    let mut span = |answer: std::result::Result<Status, &str>| {
        history.add(answer.map(|status| (status, None)).map_err(String::from));
        history.reading().and_then(|reading| reading.seconds)
    };
    let spans = Vec::from_iter((1..=8).map(|second| span(Ok(status(f64::from(second))))));
    assert_eq!(spans[..2], [None, Some(1.0)]);
    assert_eq!(spans[5..], [Some(5.0); 3]);
    assert_eq!([span(Ok(status(2.0))), span(Ok(status(3.0)))], [None, Some(1.0)]);
    assert_eq!(span(Ok(Status { pid: 8, ..status(4.0) })), None);
    assert_eq!([span(Err("gone")), span(Ok(Status { pid: 8, ..status(5.0) }))], [None; 2]);
    assert_eq!(span(Ok(Status { pid: 8, state: State::Unresponsive, ..status(6.0) })), None);
}

#[test]
fn any_status_at_any_width_is_plain_text() {
    let name = "\x1b[2J\n\"犬と猫\"".repeat(20);
    let mut odd = status(10.0);
    odd.trainers.push(Trainer { stream: name.clone(), job: name.clone(), ..trainer(2, 10.0) });
    odd.trainers[1].stages[1].name = "\x1b[2J".into();
    odd.trainers.push(Trainer { slots_ready: usize::MAX, slots_filling: 1, ..Trainer::default() });
    odd.caches.push(Cache { stream: name, ..Cache::default() });
    for width in 1..130 {
        for (before, now) in [(None, &odd), (Some(&status(20.0)), &odd), (Some(&odd), &odd)] {
            let text = text(before, now, width);
            let is_wrong = |word| text.contains(word);
            assert!(!["\x1b", "NaN", "inf", "-0"].into_iter().any(is_wrong), "{text}");
            assert!(
                width < 40 || text.lines().all(|line| line.width() <= width),
                "{width}\n{text}"
            );
        }
    }
}

#[test]
fn a_job_that_shares_and_takes_no_batch_is_named() {
    let mut now = Status { workers: workers(4, 0.0), ..status(10.0) };
    now.trainers.push(Trainer { feed: 1, slots_ready: 4, wait_seconds: 0.0, ..trainer(2, 10.0) });
    let reading = Reading::new(None, &now);
    let verdict = Verdict::new(&reading.streams[0], &reading);
    assert_eq!((verdict.bottleneck, verdict.why.contains("1002")), (Bottleneck::Partner, true));
}
