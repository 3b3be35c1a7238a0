//! The cost of one message through a ring in a real segment, with no wake-up.

use criterion::{Criterion, criterion_group, criterion_main};
use crossbeam::utils::Backoff;
use ringfeed_shm::ring::{Consumer, Producer};
use ringfeed_shm::{Segment, Words};

/// Both ends of a ring, each with a mapping of its own.
fn ring() -> (Producer<Words>, Consumer<Words>) {
    let fd = Segment::allocate(c"bench", 132 << 10).unwrap();
    let [[written, _], [read, _]] = [(); 2].map(|()| Segment::map(&fd).unwrap().into_halves());
    (Producer::new(written).unwrap(), Consumer::new(read).unwrap())
}

fn pop(consumer: &mut Consumer<Words>, message: &mut Vec<u8>) {
    let backoff = Backoff::new();
    while !consumer.pop(message).unwrap() {
        backoff.snooze();
    }
}

fn benchmarks(criterion: &mut Criterion) {
    let mut message = Vec::new();
    for len in [64, 4096] {
        let (mut producer, mut consumer) = ring();
        let payload = vec![7; len];
        criterion.bench_function(&format!("ring/push and pop {len} bytes"), |bencher| {
            bencher.iter(|| {
                producer.push(&payload).unwrap();
                assert!(!producer.disarm());
                pop(&mut consumer, &mut message);
            });
        });
    }

    let ((mut ask, mut asked), (mut answer, mut answered)) = (ring(), ring());
    let echo = std::thread::spawn(move || {
        let mut message = vec![1];
        while !message.is_empty() {
            pop(&mut asked, &mut message);
            answer.push(&message).unwrap();
        }
    });
    criterion.bench_function("ring/round trip between threads", |bencher| {
        bencher.iter(|| {
            ask.push(&[7; 64]).unwrap();
            pop(&mut answered, &mut message);
        });
    });
    ask.push(&[]).unwrap();
    echo.join().unwrap();
}

criterion_group!(benches, benchmarks);
criterion_main!(benches);
