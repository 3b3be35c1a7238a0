//! What an epoch holds on to, and for how long.

use std::rc::Rc;

use proptest::prelude::*;
use ringfeed_plan::*;

use crate::drive::*;

/// The samples that an epoch holds after each window of its first pass, once its items are taken.
fn held(rules: &Rules, lengths: &[usize]) -> Vec<usize> {
    let (counter, len) = (Rc::new(()), lengths.len() as u64);
    let mut epoch = Epoch::new(rules, len, 0, Rank::ALONE, true);
    let first_pass = epoch.windows().take_while(|window| window.end <= len);
    let after = |window: std::ops::Range<u64>| {
        let candidate = |at: u64| {
            let shape = [lengths[at as usize]][..].into();
            Candidate { tag: counter.clone(), shape, fate: Fate::Kept }
        };
        epoch.feed(window.map(candidate).collect());
        while epoch.pop().is_some() {}
        Rc::strong_count(&counter) - 1
    };
    first_pass.map(after).collect()
}

#[test]
fn other_ranks_samples_are_let_go_as_the_window_is_fed() {
    let counter = Rc::new(());
    let mut epoch = Epoch::new(&dynamic(budget(10)), 400, 0, rank(1, 4), true);
    let candidate = Candidate { tag: counter.clone(), shape: [5][..].into(), fate: Fate::Kept };
    epoch.feed(vec![candidate; 400]);
    assert_eq!(Rc::strong_count(&counter) - 1, 100);
}

#[test]
fn only_the_newest_batch_or_the_open_group_is_held_back() {
    let rules = dynamic(Dynamic { window: 6, ..budget(2) });
    assert_eq!(held(&rules, &[1; 18]), [2, 2, 0]);
    assert_eq!(held(&Rules { accumulate: 4, ..rules }, &[1; 18]), [6, 4, 0]);
}

#[test]
fn the_rows_of_a_huge_sample_are_made_as_they_are_taken() {
    let rules = Rules { shuffle: Some(1), ..packed(2, 4, 10, Overlong::Split) };
    let mut epoch = Epoch::new(&rules, 1, 0, Rank::ALONE, true);
    epoch.feed(vec![Candidate { tag: 0, shape: [1 << 32][..].into(), fate: Fate::Kept }]);
    assert_eq!(counts(&[epoch.pop().unwrap()]), [(4, 4)]);
    assert_eq!(refusal(&run(&rules, &[usize::MAX], Rank::ALONE)).0, Some(0));
}

#[test]
fn the_last_step_costs_no_more_in_a_huge_world() {
    let items = run(&dynamic(budget(100)), &[1; 50], rank(49, u32::MAX));
    assert_eq!(samples(&items), [[49]]);
}

proptest! {
    #![proptest_config(seeded(200))]

    #[test]
    fn carried_samples_stay_bounded(
        lengths in prop::collection::vec(0..20usize, 1..400),
        min in 1..60u64,
        slack in 0..4u64,
        window in 1..12u32,
    ) {
        let budget = Dynamic { min_elements: Some(min), window, ..budget(min + slack) };
        // With `steps_per_epoch` no batch is held back, so what is held is what is carried.
        let rules = Rules { steps_per_epoch: Some(1000), ..dynamic(budget) };
        let carried = held(&rules, &lengths);
        for (&carried, number) in carried.iter().zip(1..) {
            prop_assert!(carried <= number % 8 * window as usize);
        }
        prop_assert_eq!(carried.last(), Some(&0));
    }
}
