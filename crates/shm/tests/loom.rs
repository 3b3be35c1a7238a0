//! Every interleaving of the ring, with loom's atomics in place of the standard ones.
//!
//! Run with `RUSTFLAGS="--cfg loom" cargo test -p ringfeed-shm --test loom`.

#![cfg(loom)]

use std::sync::Arc;

use loom::sync::atomic::AtomicU64;
use loom::thread;
use ringfeed_shm::ring::{CONTROL_WORDS, Consumer, Producer};

type Memory = Arc<[AtomicU64]>;

fn ring(capacity: usize) -> (Producer<Memory>, Consumer<Memory>) {
    let words: Memory = (0..CONTROL_WORDS + capacity).map(|_| AtomicU64::new(0)).collect();
    (Producer::new(words.clone()).unwrap(), Consumer::new(words).unwrap())
}

#[test]
fn messages_arrive_whole_and_in_order_as_the_ring_wraps() {
    const MESSAGES: [&[u8]; 3] = [b"two words", b"one", b"wraps around"];
    loom::model(|| {
        let (mut producer, mut consumer) = ring(4);
        let writer = thread::spawn(move || {
            for message in MESSAGES {
                while !producer.push(message).unwrap() {
                    thread::yield_now();
                }
            }
        });
        let mut received = Vec::new();
        for message in MESSAGES {
            while !consumer.pop(&mut received).unwrap() {
                thread::yield_now();
            }
            assert_eq!(received, message);
        }
        writer.join().unwrap();
    });
}

/// A lost wake-up leaves the consumer waiting on the bell, which loom reports as a deadlock.
#[test]
fn a_sleeping_consumer_is_always_woken() {
    loom::model(|| {
        let (mut producer, mut consumer) = ring(4);
        let (bell, sleep) = loom::sync::mpsc::channel();
        let writer = thread::spawn(move || {
            for message in [b"a", b"b"] {
                assert!(producer.push(message).unwrap());
                if producer.disarm() {
                    bell.send(()).unwrap();
                }
            }
            bell
        });
        let mut received = Vec::new();
        for message in [b"a", b"b"] {
            while !consumer.pop(&mut received).unwrap() {
                if consumer.arm() {
                    sleep.recv().unwrap();
                } else {
                    thread::yield_now();
                }
            }
            assert_eq!(received, message);
        }
        let _bell = writer.join().unwrap();
    });
}
