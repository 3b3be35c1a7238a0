//! The ring against a plain queue, and against a peer that scribbles on it.

#![cfg(not(loom))]

use std::collections::VecDeque;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use proptest::{collection::vec, option, prelude::*, test_runner::RngSeed};
use ringfeed_shm::ring::{CONTROL_WORDS, Consumer, Corrupt, Producer};

const CAPACITY: usize = 16;

fn memory() -> Vec<AtomicU64> {
    (0..CONTROL_WORDS + CAPACITY).map(|_| AtomicU64::new(0)).collect()
}

#[test]
fn a_busy_consumer_is_not_woken_and_a_sleeping_one_once() {
    let words = memory();
    let mut producer = Producer::new(&words[..]).unwrap();
    let mut consumer = Consumer::new(&words[..]).unwrap();
    producer.push(b"a").unwrap();
    assert!(!producer.disarm());
    consumer.pop(&mut Vec::new()).unwrap();
    assert!(consumer.arm());
    producer.push(b"b").unwrap();
    assert_eq!([producer.disarm(), producer.disarm()], [true, false]);
    assert!(!consumer.arm());
}

#[test]
fn memory_too_small_for_a_ring_is_refused() {
    assert_eq!(Producer::new(&memory()[..CONTROL_WORDS]).unwrap_err(), Corrupt);
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn it_is_a_queue_that_is_full_only_when_out_of_words(
        steps in vec(option::of(vec(any::<u8>(), 0..140)), 0..200),
    ) {
        let words = memory();
        let mut producer = Producer::new(&words[..]).unwrap();
        let mut consumer = Consumer::new(&words[..]).unwrap();
        let (mut queue, mut received) = (VecDeque::<Vec<u8>>::new(), Vec::new());
        for step in steps {
            if let Some(message) = step {
                let needed: usize = queue.iter().chain([&message]).map(|m| 1 + m.len().div_ceil(8)).sum();
                prop_assert_eq!(producer.push(&message), Ok(needed <= CAPACITY));
                queue.extend((needed <= CAPACITY).then_some(message));
            } else {
                let popped = consumer.pop(&mut received).unwrap().then(|| received.clone());
                prop_assert_eq!(popped, queue.pop_front());
            }
        }
    }

    #[test]
    fn junk_never_yields_more_than_the_ring_holds(
        junk in vec((0..CONTROL_WORDS + CAPACITY, prop_oneof![0..200u64, any::<u64>(), Just(u64::MAX)]), 1..60),
    ) {
        let words = memory();
        let mut producer = Producer::new(&words[..]).unwrap();
        let mut consumer = Consumer::new(&words[..]).unwrap();
        let mut received = Vec::new();
        for (at, value) in junk {
            let _ = producer.push(b"a message");
            words[at].store(value, Relaxed);
            let _ = consumer.pop(&mut received);
            prop_assert!(received.len() < CAPACITY * 8);
        }
    }
}
