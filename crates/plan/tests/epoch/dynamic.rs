//! Dynamic batches.

use ringfeed_plan::*;

use crate::drive::*;

fn between(min: u64, max: u64) -> Dynamic {
    Dynamic { min_elements: Some(min), ..budget(max) }
}

#[track_caller]
fn check(rules: Rules, lengths: &[usize], batches: &[&[u64]]) -> Dropped {
    let items = run(&rules, lengths, Rank::ALONE);
    assert_eq!(samples(&items), batches);
    dropped(&items)
}

fn of_shapes(rules: &Rules, shapes: &[&[usize]]) -> Vec<Vec<u64>> {
    let epoch = Epoch::new(rules, shapes.len() as u64, 0, Rank::ALONE, true);
    samples(&drain(epoch, |at| (shapes[at as usize].into(), Fate::Kept)))
}

#[test]
fn a_group_is_emitted_just_before_it_would_exceed_the_maximum() {
    check(dynamic(budget(10)), &[5, 1, 3, 2, 4], &[&[1, 3, 2], &[4, 0]]);
    check(dynamic(budget(6)), &[2, 2, 2, 2], &[&[0, 1, 2], &[3]]);
}

#[test]
fn a_concatenated_key_costs_no_padding_on_that_axis() {
    let along = |axis, max| Rules { concat: Some(axis), ..dynamic(budget(max)) };
    check(along(0, 10), &[5, 1, 3, 2, 4], &[&[1, 3, 2, 4], &[0]]);
    let shapes: [&[usize]; 2] = [&[1, 2], &[3, 1]];
    assert_eq!(of_shapes(&along(0, 8), &shapes), [[0, 1]]);
    assert_eq!(of_shapes(&along(1, 8), &shapes), [[0], [1]]);
    assert_eq!(of_shapes(&along(1, 9), &shapes), [[0, 1]]);
}

#[test]
fn a_group_is_emitted_as_soon_as_it_reaches_the_minimum() {
    check(dynamic(between(4, 10)), &[5, 1, 3, 2, 4], &[&[1, 3], &[2, 4], &[0]]);
}

#[test]
fn a_group_that_jumps_the_maximum_is_settled_or_dropped() {
    let (rules, lengths) = (dynamic(between(8, 10)), [3, 3, 4, 5, 5]);
    check(rules.clone(), &lengths, &[&[3, 4], &[0, 1], &[2]]);
    let dropped = check(Rules { last: Last::Drop, ..rules }, &lengths, &[&[3, 4]]);
    assert_eq!(dropped, Dropped { below_minimum: 3, ..Dropped::default() });
}

#[test]
fn each_window_is_planned_by_itself() {
    let rules = dynamic(Dynamic { window: 3, ..budget(10) });
    check(rules, &[5, 1, 3, 2, 4, 2, 6], &[&[1, 2], &[0], &[3, 5], &[4], &[6]]);
}

#[test]
fn carried_samples_follow_the_next_windows_own() {
    let rules = dynamic(Dynamic { window: 3, ..between(6, 10) });
    check(rules, &[3, 3, 4, 4, 5, 5], &[&[0, 1], &[3, 2], &[4, 5]]);
}

#[test]
fn what_is_carried_is_settled_at_every_eighth_window() {
    let rules = dynamic(Dynamic { window: 1, ..between(100, 100) });
    check(rules, &[1; 10], &[&[7, 6, 5, 4, 3, 2, 1, 0], &[9, 8]]);
}

#[test]
fn every_axis_is_padded() {
    assert_eq!(of_shapes(&dynamic(budget(20)), &[&[1, 6], &[6, 1], &[2, 3]]), [[0], [1], [2]]);
}

#[test]
fn max_samples_emits_a_group_below_the_minimum() {
    let rules = dynamic(Dynamic { max_samples: 2, ..between(9, 10) });
    check(Rules { last: Last::Drop, ..rules }, &[1; 5], &[&[0, 1], &[2, 3]]);
}

#[test]
fn outliers_are_kept_dropped_or_refused() {
    let with = |outliers| dynamic(Dynamic { outliers, ..budget(10) });
    check(with(Outliers::Keep), &[2, 3, 20], &[&[0, 1], &[2]]);
    check(dynamic(between(8, 10)), &[30, 2, 20], &[&[1], &[0], &[2]]);
    let dropped = check(with(Outliers::Drop), &[2, 3, 20, 30, 40], &[&[0, 1]]);
    assert_eq!(dropped, Dropped { outlier: 3, ..Dropped::default() });
    for index in 0..2 {
        let items = run(&with(Outliers::Error), &[2, 3, 20], rank(index, 2));
        let (sample, why) = refusal(&items);
        assert!(sample == Some(2) && why.contains("batch.outliers"), "{why}");
    }
}

#[test]
fn a_window_with_no_batch_does_not_end_the_epoch() {
    let rules = dynamic(Dynamic { window: 1, outliers: Outliers::Drop, ..budget(10) });
    check(rules, &[20, 20, 3], &[&[2]]);
}

#[test]
fn empty_samples_are_delivered() {
    check(dynamic(budget(4)), &[0, 4, 0], &[&[0, 2], &[1]]);
    check(dynamic(between(2, 4)), &[0, 0], &[&[0, 1]]);
}

#[test]
fn a_shape_that_overflows_is_an_outlier() {
    let rules = dynamic(budget(i64::MAX as u64));
    assert_eq!(of_shapes(&rules, &[&[usize::MAX, 9], &[1, 1], &[1, 1]]), [&[1, 2][..], &[0]]);
}

#[test]
fn the_last_step_halves_the_first_largest_batch() {
    let last_step = |world_size, lengths: &[usize]| -> Vec<Vec<u64>> {
        let of = |index| samples(&run(&dynamic(budget(7)), lengths, rank(index, world_size)));
        (0..world_size).flat_map(of).collect()
    };
    assert_eq!(last_step(3, &[1; 7]), [&[0, 1][..], &[2, 3], &[4, 5, 6]]);
    assert_eq!(last_step(3, &[3; 4]), [&[0][..], &[1], &[2, 3]]);
    assert_eq!(last_step(3, &[1; 2]), [&[0][..], &[1], &[]]);
    let dropping = Rules { last: Last::Drop, ..dynamic(budget(7)) };
    assert_eq!(dropped(&run(&dropping, &[3; 6], rank(0, 2))).remainder, 1);
}

#[test]
fn pad_to_counts_in_the_cost_and_refuses_what_it_cannot_hold() {
    let rules = Rules { pad_to: vec![4, 8], ..dynamic(budget(16)) };
    let items = run(&rules, &[1, 1, 1, 5, 6], Rank::ALONE);
    assert_eq!(samples(&items), [&[0, 1, 2][..], &[3, 4]]);
    assert!(chunks(&items).map(|chunk| chunk.length).eq([Some(4), Some(8)]));
    let idle = run(&rules, &[5], rank(1, 2));
    assert!(chunks(&idle).map(|chunk| (chunk.count, chunk.length)).eq([(0, Some(4))]));

    for rules in [rules.clone(), Rules { pad_to: rules.pad_to, ..fixed(1, Last::Keep) }] {
        let items = run(&rules, &[1, 9], Rank::ALONE);
        let (sample, why) = refusal(&items);
        assert!(sample == Some(1) && why.contains("batch.pad_to"), "{why}");
    }
}

#[test]
fn the_published_padding_figures_hold() {
    let lengths = uniform(10_000, 64..1024);
    let padding = |rules: Rules| {
        let merged = |batch: &Vec<u64>| {
            batch.len() * batch.iter().map(|&at| lengths[at as usize]).max().unwrap()
        };
        let merged: usize = samples(&run(&rules, &lengths, Rank::ALONE)).iter().map(merged).sum();
        1.0 - lengths.iter().sum::<usize>() as f64 / merged as f64
    };
    let figures = [
        padding(fixed(16, Last::Keep)),
        padding(dynamic(budget(16_384))),
        padding(dynamic(Dynamic { window: 500, ..budget(16_384) })),
    ];
    println!("padding of fixed batches, one window and windows of 500: {figures:?}");
    assert!((0.42..0.45).contains(&figures[0]) && figures[1] < 0.004 && figures[2] < 0.06);
}

#[test]
fn batches_are_shuffled_the_same_way_in_every_release() {
    let rules = Rules { shuffle: Some(7), ..dynamic(Dynamic { window: 6, ..budget(1) }) };
    let order = |epoch| {
        let epoch = Epoch::new(&rules, 12, epoch, Rank::ALONE, true);
        samples(&drain(epoch, |_| ([1][..].into(), Fate::Kept))).concat()
    };
    assert_eq!(order(0), [0, 3, 5, 1, 2, 4, 10, 8, 7, 11, 6, 9]);
    assert_eq!(order(1), [4, 3, 5, 2, 0, 1, 10, 9, 6, 7, 11, 8]);
}
