//! A simulation of a whole node around the real core. One seed decides a schedule: the jobs, the
//! budget, the order of everything, and who dies when.

mod asker;
mod caches;
mod chance;
mod job;
mod memory;
mod node;
mod promise;
mod quiet;
mod schedule;
mod source;
mod trainer;
mod worker;

use std::collections::BTreeMap;

use node::Bug;
use promise::Promise;

/// How many schedules to run and the first one's seed, which `tests/simulate` sets.
fn setting(name: &str, default: u64) -> u64 {
    std::env::var(name)
        .map_or(default, |text| text.parse().expect("a count and a seed are numbers"))
}

/// One schedule in many thousands retries a shared error, or prefetches into what a batch awaits.
#[test]
fn rare_schedules_come_to_an_end() {
    for seed in [8855, 10_429, 14_784] {
        if let Err(broken) = schedule::run(seed, None, false) {
            panic!("{broken}\n  replay: tests/simulate 1 {seed}");
        }
    }
}

#[test]
fn schedules_keep_every_promise() {
    let (count, first) = (setting("SIMULATE_COUNT", 400), setting("SIMULATE_SEED", 0));
    let (mut totals, mut failures) = (BTreeMap::<_, u64>::new(), Vec::new());
    for seed in (0..count).map(|at| first.wrapping_add(at)) {
        match schedule::run(seed, None, count == 1) {
            Ok(counts) => {
                counts.into_iter().for_each(|(what, n)| *totals.entry(what).or_default() += n)
            }
            Err(broken) => failures.push(format!("{broken}\n  replay: tests/simulate 1 {seed}")),
        }
    }
    totals.iter().for_each(|(what, n)| println!("{n:>10} {what}"));
    let shown = failures[..failures.len().min(20)].join("\n");
    assert!(failures.is_empty(), "{} of {count} schedules failed:\n{shown}", failures.len());
    // Schedules that no longer reach the hard cases would keep every promise too.
    for what in [
        "batches checked",
        "batches held beyond the ring",
        "batches shared",
        "budget errors",
        "caches evicted from",
        "changes of feed",
        "calls to evacuate",
        "daemons killed",
        "epochs audited",
        "relay answers checked",
        "relay requests lost",
        "resumes at another world size",
        "samples skipped",
        "streams by batch",
        "streams by window",
        "streams planned",
        "workers killed in mid-write",
        "writes after the order to kill",
    ] {
        assert!(count < 400 || totals.contains_key(what), "no schedule had {what}");
    }
}

#[test]
fn the_checker_names_the_promise_that_a_planted_bug_breaks() {
    use Promise::*;
    // The promise that must be named, and others that the same bug may break first.
    let planted: [(Bug, Promise, &[Promise]); 9] = [
        (Bug::RowsReusedBeforeExit, HeldBatch, &[SameBytes, CarriesOn, Budget]),
        (Bug::SlotFreedWhileLeased, HeldBatch, &[]),
        (Bug::DeathNotReported, NoEndlessWait, &[MemoryComesBack]),
        (Bug::LostTaskTakenForDone, SameBytes, &[]),
        (Bug::SeekOffByOne, SameBytes, &[Accounted]),
        (Bug::BudgetOverspent, Budget, &[]),
        (Bug::DropsNotCounted, Accounted, &[]),
        (Bug::WaitingNotHeard, NoEndlessWait, &[]),
        (Bug::DepartureNotReported, MemoryComesBack, &[]),
    ];
    for (bug, promise, others) in planted {
        let verdicts = (0..400).filter_map(|seed| schedule::run(seed, Some(bug), false).err());
        let mut named = verdicts.filter(|broken| !others.contains(&broken.promise));
        let first = named.next().unwrap_or_else(|| panic!("{bug:?} was not caught"));
        assert_eq!(first.promise, promise, "{bug:?} was taken for: {first}");
    }
}
