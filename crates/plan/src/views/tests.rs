use proptest::{collection::vec, prelude::*, test_runner::RngSeed};

use super::Part::{Training, Validation};
use super::*;

fn samples(selection: &Selection) -> Vec<u64> {
    selection.samples(0..u64::MAX)
}

fn sorted(mut samples: Vec<u64>) -> Vec<u64> {
    samples.sort_unstable();
    samples
}

fn count(selection: &Selection, labels: &[u64], class: u64) -> usize {
    samples(selection).into_iter().filter(|&sample| labels[sample as usize] == class).count()
}

#[test]
fn a_split_rounds_as_python_does() {
    for (len, fraction, first) in
        [(10, 0.7, 7), (15, 0.7, 10), (5, 0.5, 2), (7, 0.5, 4), (3, 1.0, 3)]
    {
        let part = |part| samples(&Selection::all(len).split(fraction, part));
        assert_eq!(part(Training), Vec::from_iter(0..first));
        assert_eq!(part(Validation), Vec::from_iter(first..len));
    }
}

#[test]
fn the_first_folds_are_one_longer() {
    let fold = |index, part| samples(&Selection::all(10).fold(3, index, part));
    let blocks = [0, 1, 2].map(|index| fold(index, Validation));
    assert_eq!(blocks, [&[0, 1, 2, 3][..], &[4, 5, 6], &[7, 8, 9]]);
    assert_eq!(fold(1, Training), [0, 1, 2, 3, 7, 8, 9]);
}

#[test]
fn classes_are_filled_up_or_cut() {
    let labels = b"accab".map(u64::from);
    assert_eq!(samples(&Selection::all(5).oversample(&labels, 0).unwrap()), [0, 1, 2, 3, 4, 4]);
    let cut = Selection::all(5).undersample(&labels, 0);
    assert_eq!(b"abc".map(|class| count(&cut, &labels, class.into())), [1, 1, 1]);
}

#[test]
fn views_keep_the_order_and_count_in_what_is_left() {
    let range = Selection::all(20).range(10..16).unwrap();
    let filtered = range.filter([true, false, true, true, false, true]);
    assert_eq!(samples(&filtered), [10, 12, 13, 15]);
    assert_eq!(samples(&filtered.indices(vec![3, 0, 3]).unwrap()), [15, 10, 15]);
    assert!(filtered.indices(vec![4]).is_none());
    assert!(filtered.range(0..5).is_none());
}

#[test]
fn views_without_a_field_list_nothing() {
    let huge = Selection::all(1 << 60).shuffled(1).split(0.5, Validation).fold(4, 1, Training);
    assert_eq!(huge.len(), 3 << 57);
    let mut bytes = Vec::new();
    huge.write(&mut bytes);
    assert!(bytes.len() < 100);
    assert_eq!(huge.samples(huge.len() - 3..u64::MAX).len(), 3);
}

#[test]
fn oversampling_has_a_limit() {
    let labels: Vec<u64> = (0..40_000).map(|sample| sample.max(19_999)).collect();
    let refused = Selection::all(40_000).oversample(&labels, 0).unwrap_err();
    assert_eq!(refused, TooMany(20_000 * 20_001));
}

#[test]
fn draws_are_the_same_in_every_release() {
    let (all, labels) = (Selection::all(10), [0, 0, 0, 0, 0, 0, 1, 1, 1, 1]);
    let draws = [all.oversample(&labels, 1).unwrap(), all.undersample(&labels, 1), all.shuffled(1)];
    assert_eq!(samples(&draws[0])[10..], [6, 7]);
    assert_eq!(samples(&draws[1]), [0, 3, 4, 5, 6, 7, 8, 9]);
    assert_eq!(samples(&draws[2]), [3, 6, 9, 0, 4, 8, 5, 1, 7, 2]);
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(0), ..Default::default() })]

    #[test]
    fn the_parts_of_a_split_or_a_fold_make_the_whole(
        len in 0..200u64, fraction in 0.0..=1.0, seed: u64, k in 2..9u64, index in 0..9u64,
    ) {
        let all = || Selection::all(len).shuffled(seed);
        let split = [Training, Validation].map(|part| samples(&all().split(fraction, part)));
        let fold = [Training, Validation].map(|part| samples(&all().fold(k, index % k, part)));
        let blocks = (0..k).flat_map(|index| samples(&all().fold(k, index, Validation))).collect();
        for whole in [split.concat(), fold.concat(), blocks] {
            prop_assert_eq!(sorted(whole), Vec::from_iter(0..len));
        }
    }

    #[test]
    fn a_stratified_split_gives_each_class_its_share(
        labels in vec(0..5u64, 1..80), fraction in 0.0..=1.0,
    ) {
        let all = Selection::all(labels.len() as u64);
        let parts = [Training, Validation].map(|part| all.stratified(&labels, fraction, part));
        prop_assert_eq!(parts[0].len(), rounded(all.len(), fraction));
        prop_assert_eq!(sorted(parts.each_ref().map(samples).concat()), samples(&all));
        for class in 0..5 {
            let share = count(&all, &labels, class) as f64 * parts[0].len() as f64;
            let off = count(&parts[0], &labels, class) as f64 - share / all.len() as f64;
            prop_assert!(off.abs() < 1.0);
        }
    }

    #[test]
    fn balanced_classes_are_equal_and_use_their_members_evenly(
        labels in vec(0..4u64, 1..60), seed: u64,
    ) {
        let all = Selection::all(labels.len() as u64);
        let (over, under) = (all.oversample(&labels, seed).unwrap(), all.undersample(&labels, seed));
        let sizes: Vec<_> = labels.iter().map(|&class| count(&all, &labels, class)).collect();
        let (least, most) = (*sizes.iter().min().unwrap(), *sizes.iter().max().unwrap());
        prop_assert!(samples(&under).is_sorted_by(|a, b| a < b));
        for (sample, (&class, size)) in labels.iter().zip(sizes).enumerate() {
            prop_assert_eq!(count(&over, &labels, class), most);
            prop_assert_eq!(count(&under, &labels, class), least);
            let uses = samples(&over).into_iter().filter(|&used| used == sample as u64).count();
            prop_assert!((most / size..=most.div_ceil(size)).contains(&uses));
        }
    }
}
