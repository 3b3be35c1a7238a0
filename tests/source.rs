//! Users' own Rust workers, and the Rust examples, against the real binary.

#[expect(dead_code, reason = "it also serves other tests")]
mod support;

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Once;
use std::time::{Duration, Instant};
use std::{fs, thread};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use ringfeed::{Batch, Error, Loader, Spec};
use serde_json::{Value, json};
use support::Daemon;

const BINARY: &str = env!("CARGO_BIN_EXE_ringfeed");

fn example(name: &str) -> PathBuf {
    // A run of all tests has built them already, but not a run of this file alone.
    static BUILD: Once = Once::new();
    BUILD.call_once(|| {
        let words = "build -q --locked --workspace --exclude ringfeed-python --examples";
        assert!(Command::new(env!("CARGO")).args(words.split(' ')).status().unwrap().success());
    });
    Path::new(env!("CARGO_TARGET_TMPDIR")).with_file_name("debug/examples").join(name)
}

/// A shuffled stream from the faulty worker, with `keys` added.
fn spec(args: Value, keys: Value) -> Value {
    let source =
        json!({ "kind": "command", "command": [example("faulty")], "workers": 2, "args": args });
    let mut spec = json!({ "source": source, "shuffle": true, "batch": { "size": 8 } });
    spec.as_object_mut().unwrap().extend(keys.as_object().unwrap().clone());
    spec
}

/// The same through the sequential trait, with 30 parts of 20 samples.
fn sequential(daemon: &Daemon, fault: Value, keys: Value) -> Value {
    let log = daemon.folder().join("log");
    let args = json!({ "blocks": vec![20; 30], "ragged": true, "log": log, "fault": fault });
    let mut spec = spec(args, keys);
    spec["source"]["command"] = json!([example("faulty"), "--sequential"]);
    spec
}

fn status(daemon: &Daemon) -> Value {
    let mut command = Command::new(BINARY);
    command.args(["status", "--json", "--socket"]).arg(daemon.socket());
    serde_json::from_slice(&command.output().unwrap().stdout).unwrap()
}

/// Waits until the only trainer has `count` workers.
fn workers(daemon: &Daemon, count: usize) -> Vec<Pid> {
    let start = Instant::now();
    loop {
        let status = status(daemon);
        let all = status["trainers"][0]["workers"].as_array().unwrap().iter();
        let pids: Vec<_> =
            all.map(|one| Pid::from_raw(one["pid"].as_i64().unwrap() as i32)).collect();
        if pids.len() == count {
            return pids;
        }
        assert!(start.elapsed() < Duration::from_secs(30), "{status}");
        thread::sleep(Duration::from_millis(10));
    }
}

/// Checks every element of a batch, and returns its samples.
fn checked(batch: Result<Batch, Error>, width: fn(u64) -> u64) -> Vec<u64> {
    let batch = batch.unwrap();
    let (x, odd) = (batch.array::<i32>("x").unwrap(), batch.array::<bool>("odd").unwrap());
    for ((row, &odd), &index) in x.rows().into_iter().zip(&odd).zip(batch.indices()) {
        let element = |at| if at < width(index) { (index * 10 + at) as i32 } else { 0 };
        assert_eq!(row.to_vec(), Vec::from_iter((0..row.len() as u64).map(element)));
        assert!(row.len() as u64 >= width(index) && odd == (index % 2 == 1));
    }
    batch.indices().into()
}

fn fixed(_: u64) -> u64 {
    3
}

fn ragged(index: u64) -> u64 {
    1 + index % 7
}

fn epoch(loader: &mut Loader, width: fn(u64) -> u64) -> Vec<Vec<u64>> {
    loader.next_epoch().map(|batch| checked(batch, width)).collect()
}

fn sorted(batches: &[Vec<u64>]) -> Vec<u64> {
    let mut samples = batches.concat();
    samples.sort_unstable();
    samples
}

fn refusal(daemon: &Daemon, spec: &Value) -> String {
    daemon.builder(spec).connect().unwrap_err().to_string()
}

#[track_caller]
fn assert_has(text: &str, part: &str) {
    assert!(text.contains(part), "{part:?} is not in {text:?}");
}

#[test]
fn a_users_rust_worker_feeds_a_trainer_and_goes_with_it() {
    let daemon = Daemon::start();
    let builder = daemon.builder(&spec(json!({ "len": 100 }), json!({})));
    // The workers must outlast the thread that connected.
    let mut loader = thread::spawn(|| builder.connect().unwrap()).join().unwrap();
    assert_eq!(loader.steps(0), Some(13));
    let [first, second] = [(); 2].map(|()| epoch(&mut loader, fixed));
    assert!(sorted(&first).into_iter().eq(0..100) && sorted(&second) == sorted(&first));
    assert_ne!(first, second);

    let (pids, status) = (workers(&daemon, 2), status(&daemon));
    assert_eq!(status["trainers"][0]["path"], "planned");
    assert!(status["samples_loaded"].as_u64().unwrap() >= 200);
    assert!(status["workers"].as_array().unwrap().iter().all(|own| own["samples_loaded"] == 0));
    drop(loader);
    assert!(pids.iter().all(|&pid| kill(pid, None).is_err()), "a worker or a zombie is left");
}

#[test]
fn shapes_told_beforehand_give_the_planned_path_and_the_same_batches() {
    let run = |tells: bool| {
        let (daemon, args) =
            (Daemon::start(), json!({ "len": 500, "ragged": true, "tells": tells }));
        let spec = spec(args, json!({ "batch": { "max_elements": 40, "window": 100 } }));
        let mut loader = daemon.builder(&spec).connect().unwrap();
        (loader.steps(0), epoch(&mut loader, ragged), status(&daemon)["trainers"][0]["path"].take())
    };
    let ((steps, batches, path), untold) = (run(true), run(false));
    assert_eq!((steps, path), (Some(batches.len() as u64), json!("planned")));
    assert!(sorted(&batches).into_iter().eq(0..500));
    assert_eq!(untold, (None, batches, json!("windowed")));
}

#[test]
fn killed_workers_are_replaced_and_change_no_byte() {
    for tells in [true, false] {
        let (daemon, args) =
            (Daemon::start(), json!({ "len": 900, "ragged": true, "tells": tells }));
        let spec = spec(args, json!({ "prefetch": 2 }));
        let mut loader = daemon.builder(&spec).connect().unwrap();
        let (calm, mut stormy) = (epoch(&mut loader, ragged), Vec::new());
        let victims = workers(&daemon, 2);
        loader.set_epoch(0);
        for batch in loader.next_epoch() {
            stormy.push(checked(batch, ragged));
            if stormy.len() == 5 {
                victims.iter().for_each(|&pid| kill(pid, Signal::SIGKILL).unwrap());
            }
        }
        assert_eq!(stormy, calm);
        assert!(workers(&daemon, 2).iter().all(|pid| !victims.contains(pid)));
    }
}

#[test]
fn a_fault_names_its_sample_and_costs_only_its_batch() {
    let daemon = Daemon::start();
    for (fault, why) in [
        ("error", "cannot load sample 13: invalid digit found in string"),
        ("panic", "cannot load sample 13: the worker panicked: sample of doom"),
        ("abort", "died loading sample 13; the last was killed by SIGABRT"),
        ("exit", "died loading sample 13; the last ended with exit code 3"),
        ("dtype", "cannot load sample 13: \"odd\" is bool, not uint8"),
        ("shape", "cannot load sample 13: \"x\" has shape [4], but the field's is [3]"),
        ("forget", "cannot load sample 13: the source did not write \"x\""),
        ("skip", "cannot load sample 13: it was skipped, so the source's `filters` must"),
    ] {
        let spec = spec(json!({ "len": 40, "fault": [fault, 13] }), json!({ "shuffle": false }));
        let mut batches: Vec<_> = daemon.builder(&spec).connect().unwrap().next_epoch().collect();
        let Err(Error::Sample(error)) = batches.remove(1) else { panic!("{fault} passed") };
        assert_has(&error, why);
        let others = batches.into_iter().flat_map(|batch| checked(batch, fixed));
        assert!(others.eq((0..8).chain(16..40)));
    }
    let args = json!({ "len": 8, "ragged": true, "tells": true, "fault": ["shape", 2] });
    let mut loader = daemon.builder(&spec(args, json!({}))).connect().unwrap();
    let error = loader.next_epoch().next().unwrap().unwrap_err().to_string();
    assert_has(&error, "sample 2 has shape [4], but [3]");
}

#[test]
fn a_program_that_cannot_serve_is_refused_at_connect() {
    let daemon = Daemon::start();
    for (key, value, why) in [
        ("command", json!(["./absent"]), "/absent cannot be run: No such file"),
        ("command", json!(["ringfeed-absent"]), "looked for in PATH"),
        ("command", json!(["true"]), "true ended with exit code 0 before it answered"),
        ("command", json!(["sleep", "60"]), "sleep did not answer within 2s"),
        ("command", json!("true"), "source.command: expected a program and its arguments"),
        ("command", json!([]), "source.command: the list is empty"),
        ("workers", json!(0), "source.workers: expected an integer from 1 to 1024"),
        ("worker", json!(1), "the nearest is \"workers\""),
        ("args", json!({ "lem": 1 }), "source.args: unknown field `lem`"),
        ("args", json!({ "fault": ["open", 0] }), "cannot open its source: No such file"),
        ("args", json!({ "fault": ["panic at open", 0] }), "panicked: no opening today"),
        ("args", json!({ "fault": ["abort at open", 0] }), "the last was killed by SIGABRT"),
        (
            "args",
            json!({ "len": 9, "blocks": [4, 4] }),
            "9 samples, but says that its blocks have 8",
        ),
        (
            "args",
            json!({ "len": 9, "ragged": true, "tells": true, "fault": ["extents", 0] }),
            "9 samples, but tells 8 extents of \"x\"",
        ),
    ] {
        let mut spec = spec(json!({}), json!({ "shuffle_blocks": 1 }));
        spec["source"][key] = value;
        let builder = daemon.builder(&spec).timeout(Duration::from_secs(2));
        assert_has(&builder.connect().unwrap_err().to_string(), why);
    }
    let own = spec(json!({}), json!({ "ops": [{ "op": "python", "fn": "a:b" }] }));
    assert_has(&refusal(&daemon, &own), "ops[0]: the op \"python\" cannot follow");
    let joined = json!({ "source": { "kind": "concat", "sources": [own["source"]] } });
    assert_has(&refusal(&daemon, &spec(json!({}), joined)), "cannot be inside another source");

    let by_hand = Command::new(example("worker")).output().unwrap();
    assert_eq!(by_hand.status.code(), Some(2));
    assert_has(&String::from_utf8_lossy(&by_hand.stderr), "This program is a ringfeed worker");
}

#[test]
fn a_program_that_vanishes_ends_the_stream_with_an_error() {
    let daemon = Daemon::start();
    let (link, mut spec) =
        (daemon.folder().join("program"), spec(json!({ "len": 9999 }), json!({})));
    std::os::unix::fs::symlink(example("faulty"), &link).unwrap();
    spec["source"]["command"] = json!([link]);
    let mut loader = daemon.builder(&spec).connect().unwrap();
    let pids = workers(&daemon, 2);
    fs::remove_file(link).unwrap();
    pids.into_iter().for_each(|pid| kill(pid, Signal::SIGKILL).unwrap());
    let error = loader.next_epoch().last().unwrap().unwrap_err();
    assert_has(&error.to_string(), "program cannot be run: No such file");
}

#[test]
fn views_ops_and_filters_apply_to_a_users_source() {
    let daemon = Daemon::start();
    let keys = json!({
        "select": [{ "view": "filter", "field": "odd", "values": [true] }],
        "ops": [{ "op": "filter", "field": "x", "min_length": 2 }, { "op": "truncate", "field": "x", "max_length": 4 }],
    });
    let args = json!({ "len": 200, "ragged": true, "tells": true });
    let mut loader = daemon.builder(&spec(args, keys)).connect().unwrap();
    let (steps, batches) = (loader.steps(0), epoch(&mut loader, |index| ragged(index).min(4)));
    assert_eq!(steps, Some(batches.len() as u64));
    assert!(sorted(&batches).into_iter().eq((0..200).filter(|at| at % 2 == 1 && at % 7 > 0)));

    let spec = spec(json!({ "len": 30, "fault": ["filter", 4] }), json!({}));
    let batches = epoch(&mut daemon.builder(&spec).connect().unwrap(), fixed);
    assert!(sorted(&batches).into_iter().eq((0..30).filter(|&at| at != 4)));
}

#[test]
fn sequential_data_is_shuffled_by_blocks_on_any_ranks_and_workers() {
    let daemon = Daemon::start();
    let run = |spec: &Value, rank| {
        epoch(&mut daemon.builder(spec).rank(rank, 2).connect().unwrap(), ragged)
    };
    let mut own = sequential(&daemon, json!(["", 0]), json!({}));
    let ranks = [0, 1].map(|rank| run(&own, rank));
    assert!(sorted(&ranks.concat()).into_iter().eq(0..600));
    let parts =
        |batches: &[Vec<u64>]| BTreeSet::from_iter(batches.concat().iter().map(|at| at / 20));
    // The default run of 8 parts is 10 steps.
    assert_eq!(parts(&ranks[0][..10]).len(), 8);
    assert!(parts(&ranks[0][..10]).is_disjoint(&parts(&ranks[1][10..])));
    for workers in [1, 3] {
        own["source"]["workers"] = json!(workers);
        assert_eq!(run(&own, 1), ranks[1]);
    }
    let args = json!({ "len": 600, "ragged": true, "blocks": vec![20; 30] });
    assert_eq!(run(&spec(args, json!({ "shuffle_blocks": 8 })), 0), ranks[0]);

    let keys = json!({ "shard": "rank", "steps_per_epoch": 15, "batch": { "size": 20 } });
    let part = run(&sequential(&daemon, json!(["", 0]), keys), 1);
    assert!(sorted(&part).into_iter().eq((0..600).filter(|at| at / 20 % 2 == 1)));

    let broken = sequential(&daemon, json!(["part", 17]), json!({}));
    assert_has(&refusal(&daemon, &broken), "cannot read part 17: it ends too early");
    let mut loader =
        daemon.builder(&sequential(&daemon, json!(["panic", 45]), json!({}))).connect();
    let errors: Vec<_> = loader.as_mut().unwrap().next_epoch().filter_map(Result::err).collect();
    assert_eq!(errors.len(), 1);
    assert_has(&errors[0].to_string(), "cannot load record 5 of part 2: the worker panicked");
}

#[test]
fn no_order_has_a_part_read_for_every_sample() {
    let split = json!([{ "view": "split", "fraction": 0.9, "part": 0, "shuffle": true }]);
    // In each pass over the parts, the one worker reads them all.
    for (keys, passes) in [
        (json!({}), 2),
        (json!({ "select": split }), 2),
        (json!({ "select": split, "shuffle": false }), 3),
        (json!({ "shuffle_blocks": 0 }), 3),
        (json!({ "batch": { "max_elements": 30, "window": 50 } }), 2),
    ] {
        let daemon = Daemon::start();
        let mut spec = sequential(&daemon, json!(["", 0]), keys);
        (spec["source"]["workers"], spec["prefetch"]) = (json!(1), json!(2));
        assert!(epoch(&mut daemon.builder(&spec).connect().unwrap(), ragged).concat().len() >= 540);
        let reads = fs::read_to_string(daemon.folder().join("log")).unwrap().lines().count();
        // Prefetching has begun the next epoch's first run.
        assert!(reads <= passes * 30 + 8, "{reads} reads for {spec}");
    }
}

#[test]
fn the_example_worker_serves_its_job_file() {
    let (daemon, folder) =
        (Daemon::start(), Path::new(env!("CARGO_MANIFEST_DIR")).join("../examples/rust"));
    let job = fs::read_to_string(folder.join("job.toml")).unwrap();
    let mut lines = Vec::new();
    for name in ["trainer.rs", "worker.rs", "gzip_worker.rs"] {
        fs::copy(folder.join(name), daemon.folder().join(name)).unwrap();
        lines.extend(fs::read_to_string(folder.join(name)).unwrap().lines().map(String::from));
    }
    // The target folder may be anywhere, and a relative path must start at the file.
    std::os::unix::fs::symlink(example(""), daemon.folder().join("bin")).unwrap();
    let path = daemon.folder().join("job.toml");
    fs::write(&path, job.replace("../../target/debug/examples", "bin")).unwrap();

    let builder = Loader::builder(Spec::from_file(&path, "lines").unwrap());
    let mut loader = builder.rank(0, 1).socket(daemon.socket()).connect().unwrap();
    assert_eq!(loader.classes().len(), 3);
    for batch in loader.next_epoch().map(Result::unwrap) {
        let (tokens, lengths) =
            (batch.array::<u8>("tokens").unwrap(), batch.lengths("tokens").unwrap());
        for ((row, len), &index) in tokens.rows().into_iter().zip(lengths).zip(batch.indices()) {
            assert_eq!(&row.to_vec()[..len as usize], lines[index as usize].as_bytes());
        }
    }
    assert_eq!(loader.stats().delivered, lines.len() as u64);

    let mut bench = Command::new(BINARY);
    let bench =
        bench.args(["bench", "--seconds=0.1"]).arg(&path).env("XDG_CACHE_HOME", daemon.folder());
    let output = bench.output().unwrap();
    assert!(output.status.success(), "{output:?}");
    assert_has(&String::from_utf8_lossy(&output.stdout), "planned, on 2 workers");
}

#[test]
fn the_example_trainer_learns() {
    let daemon = Daemon::start();
    let output = Command::new(example("trainer")).env("RINGFEED_SOCKET", daemon.socket()).output();
    let text = String::from_utf8(output.unwrap().stdout).unwrap();
    let accuracy: f32 = text.split_whitespace().last().unwrap().parse().unwrap();
    assert!(accuracy > 0.95, "{text}");
    assert!(status(&daemon)["samples_loaded"].as_u64().unwrap() >= 20 * 6000);
}
