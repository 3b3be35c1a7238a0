//! The cost of handing one batch of one small row to a Rust trainer, through a real daemon.

#[path = "../tests/support/mod.rs"]
mod support;

use std::hint::black_box;
use std::time::{Duration, Instant};

use criterion::{Criterion, criterion_group, criterion_main};
use serde_json::json;

const RING: usize = 1024;

fn benchmarks(criterion: &mut Criterion) {
    let daemon = support::Daemon::start();
    let source = daemon.numbered_rows(1 << 20, 4);
    let mut loader =
        daemon.builder(&json!({ "source": source, "batch": { "size": 1 } })).connect().unwrap();
    // Everything counts here: planning, loading, and every wake-up of every process.
    criterion.bench_function("hand-off/sustained", |bencher| {
        bencher.iter_custom(|mut left| {
            let start = Instant::now();
            while left > 0 {
                let batches = loader.next_epoch().take(left as usize);
                left -= batches.map(|batch| black_box(batch.unwrap()).count() as u64).sum::<u64>();
            }
            start.elapsed()
        });
    });

    // Only the trainer's side, from a full ring: taking a batch, and releasing it.
    let spec = json!({ "source": source, "prefetch": RING, "batch": { "size": 1 } });
    let mut loader = daemon.builder(&spec).connect().unwrap();
    criterion.bench_function("hand-off/ready", |bencher| {
        bencher.iter_custom(|count| {
            let (mut batches, mut total) = (loader.next_epoch(), Duration::ZERO);
            for done in (0..count as usize).step_by(RING / 2) {
                // An epoch's first batch comes after the stale ones of the epoch before.
                if done % (1 << 19) == 0 {
                    batches = loader.next_epoch();
                    batches.next();
                }
                std::thread::sleep(Duration::from_millis(3));
                let start = Instant::now();
                for batch in batches.by_ref().take((RING / 2).min(count as usize - done)) {
                    black_box(batch.unwrap());
                }
                total += start.elapsed();
            }
            total
        });
    });
}

criterion_group!(benches, benchmarks);
criterion_main!(benches);
