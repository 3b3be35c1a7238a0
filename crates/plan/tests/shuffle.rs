//! The shuffle is a fair permutation, and the same one in every release.

use std::collections::HashMap;

use ringfeed_plan::{Permutation, Purpose, key};

fn shuffle(len: u64, seed: u64, epoch: u64) -> Permutation {
    Permutation::new(len, key(Purpose::Shuffle, &[seed, epoch]))
}

/// Whether counts that should be equal are within five deviations by Pearson's test.
fn are_even(counts: &[u64]) -> bool {
    let expected = counts.iter().sum::<u64>() as f64 / counts.len() as f64;
    let statistic: f64 = counts.iter().map(|&n| (n as f64 - expected).powi(2) / expected).sum();
    let freedom = counts.len() as f64 - 1.0;
    (statistic - freedom).abs() < 5.0 * (2.0 * freedom).sqrt()
}

#[test]
fn the_order_never_changes() {
    assert_eq!(shuffle(10, 0, 0).at(0..10), [4, 6, 5, 3, 9, 1, 8, 0, 7, 2]);
    assert_eq!(shuffle(1_281_167, 7, 3).at(1000..1004), [520913, 1045472, 52873, 175080]);
    assert_eq!(
        shuffle(u64::MAX, u64::MAX, 1).at(u64::MAX - 2..u64::MAX),
        [11732881560297002307, 850557601189372083]
    );
}

#[test]
fn every_sample_appears_once_and_any_part_can_be_read_alone() {
    for len in (0..300).chain([4095, 4096, 4097, 100_003]) {
        let permutation = shuffle(len, len, 0);
        let mut order = permutation.at(0..len);
        assert_eq!(permutation.at(len / 3..len / 2), order[len as usize / 3..len as usize / 2]);
        order.sort_unstable();
        assert!(order.into_iter().eq(0..len));
    }
}

#[test]
fn all_orders_of_a_few_samples_are_equally_likely() {
    let mut counts = HashMap::new();
    for epoch in 0..60_000 {
        *counts.entry(shuffle(5, 0, epoch).at(0..5)).or_insert(0) += 1;
    }
    assert_eq!(counts.len(), 120);
    assert!(are_even(&counts.into_values().collect::<Vec<_>>()));
}

#[test]
fn neighbours_are_unrelated_to_each_other_and_to_the_next_epoch() {
    const LEN: u64 = 1_000_000;
    let orders = [0, 1].map(|epoch| shuffle(LEN, 0, epoch).at(0..LEN));
    let positions: Vec<u64> = (0..LEN).collect();
    let bins: [fn(u64) -> u64; 2] = [|sample| sample * 32 / LEN, |sample| sample % 32];
    for other in [&orders[0][1..], &orders[0][1024..], &orders[1], &positions] {
        for bin in bins {
            let mut counts = [0; 1024];
            for (&a, &b) in orders[0].iter().zip(other) {
                counts[(bin(a) * 32 + bin(b)) as usize] += 1;
            }
            assert!(are_even(&counts));
        }
    }
}

#[test]
fn seed_and_epoch_are_not_added_up() {
    assert_ne!(shuffle(100, 1, 0).at(0..100), shuffle(100, 0, 1).at(0..100));
}
