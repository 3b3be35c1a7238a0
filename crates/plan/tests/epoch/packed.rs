//! Packing.

use proptest::prelude::*;
use ringfeed_plan::*;

use crate::drive::*;

/// Each row's segments, as the sample, where the segment starts in it, and its length.
fn rows(items: &[Item<u64>]) -> Vec<Vec<(u64, usize, usize)>> {
    let of_chunk = |chunk: &Chunk<u64>| {
        let mut rows = vec![Vec::new(); chunk.count];
        for (&sample, segment) in chunk.samples.iter().zip(&chunk.segments) {
            rows[segment.row].push((sample, segment.from, segment.len));
        }
        rows
    };
    chunks(items).flat_map(of_chunk).collect()
}

fn row_samples(items: &[Item<u64>]) -> Vec<Vec<u64>> {
    rows(items).iter().map(|row| row.iter().map(|segment| segment.0).collect()).collect()
}

#[test]
fn the_longest_goes_first_into_the_row_that_it_fits_best() {
    let items = run(&packed(10, 2, 100, Overlong::Error), &[1, 5, 7, 4, 2, 8], Rank::ALONE);
    assert_eq!(row_samples(&items), [&[5, 4][..], &[2], &[1, 3, 0]]);
    assert_eq!(counts(&items), [(2, 2), (1, 1)]);
    assert!(chunks(&items).map(|chunk| chunk.step_elements).eq([17, 10]));
}

#[test]
fn rows_run_on_across_windows_and_are_spread_like_samples() {
    let rules = packed(4, 2, 3, Overlong::Error);
    assert_eq!(counts(&run(&rules, &[3; 7], Rank::ALONE)), [(2, 2), (2, 2), (2, 2), (1, 1)]);
    assert_eq!(counts(&run(&rules, &[3; 7], rank(1, 2))), [(2, 2), (1, 1)]);
    let padded = Rules { last: Last::Pad, ..rules };
    assert_eq!(counts(&run(&padded, &[3; 5], rank(1, 2))), [(2, 2), (0, 2)]);
}

#[test]
fn an_overlong_sample_is_split_truncated_or_refused() {
    let with = |overlong| run(&packed(4, 8, 100, overlong), &[3, 9, 8], Rank::ALONE);
    let whole_rows = [(1, 0, 4), (1, 4, 4), (2, 0, 4), (2, 4, 4)].map(|segment| vec![segment]);
    let split = [&whole_rows[..], &[vec![(0, 0, 3), (1, 8, 1)]]].concat();
    assert_eq!(rows(&with(Overlong::Split)), split);
    assert_eq!(rows(&with(Overlong::Truncate)), [[(1, 0, 4)], [(2, 0, 4)], [(0, 0, 3)]]);
    let items = with(Overlong::Error);
    let (sample, why) = refusal(&items);
    assert!(sample == Some(1) && why.contains("batch.overlong"), "{why}");
}

#[test]
fn a_split_sample_is_counted_with_its_first_piece() {
    let rules = packed(4, 3, 100, Overlong::Split);
    let dropping = run(&Rules { last: Last::Drop, ..rules.clone() }, &[16, 3], Rank::ALONE);
    assert_eq!(dropped(&dropping), Dropped { remainder: 1, ..Dropped::default() });
    let short = run(&Rules { steps_per_epoch: Some(1), ..rules }, &[16, 9, 3], Rank::ALONE);
    assert_eq!(dropped(&short), Dropped { unread: 2, ..Dropped::default() });
}

#[test]
fn empty_samples_are_segments_too() {
    let rules = packed(4, 8, 100, Overlong::Error);
    assert_eq!(rows(&run(&rules, &[0, 4], Rank::ALONE)), [[(1, 0, 4), (0, 0, 0)]]);
    assert_eq!(rows(&run(&rules, &[0, 0], Rank::ALONE)), [[(0, 0, 0), (1, 0, 0)]]);
}

#[test]
fn short_texts_fill_rows_of_2048() {
    let lengths = uniform(30_000, 64..1024);
    let items = run(&packed(2048, 8, 10_000, Overlong::Error), &lengths, Rank::ALONE);
    let fill = lengths.iter().sum::<usize>() as f64 / (rows(&items).len() * 2048) as f64;
    println!("fill: {fill}");
    assert!(fill >= 0.99);
}

proptest! {
    #![proptest_config(seeded(300))]

    #[test]
    fn rows_are_those_of_a_plain_search(lengths in prop::collection::vec(0..=30usize, 0..120)) {
        let mut order: Vec<usize> = (0..lengths.len()).collect();
        order.sort_by_key(|&at| std::cmp::Reverse(lengths[at]));
        let (mut rooms, mut expected) = (Vec::<usize>::new(), Vec::<Vec<u64>>::new());
        for at in order {
            let fits = (0..rooms.len()).filter(|&row| rooms[row] >= lengths[at]);
            let best = fits.min_by_key(|&row| rooms[row]).unwrap_or_else(|| {
                rooms.push(30);
                expected.push(Vec::new());
                rooms.len() - 1
            });
            rooms[best] -= lengths[at];
            expected[best].push(at as u64);
        }
        let items = run(&packed(30, 3, 1000, Overlong::Error), &lengths, Rank::ALONE);
        prop_assert_eq!(row_samples(&items), expected);
    }

    #[test]
    fn splitting_delivers_every_element_once(
        lengths in prop::collection::vec(0..60usize, 0..60),
        row in 1..20usize,
        window in 1..30u32,
        world_size in 1..4u32,
        shuffle in any::<Option<u64>>(),
    ) {
        let rules = Rules { shuffle, ..packed(row, 3, window, Overlong::Split) };
        let of = |index| rows(&run(&rules, &lengths, rank(index, world_size)));
        let all: Vec<_> = (0..world_size).flat_map(of).collect();
        prop_assert!(all.iter().all(|one| one.iter().map(|piece| piece.2).sum::<usize>() <= row));
        let mut pieces = all.concat();
        pieces.sort_unstable();
        let expected = lengths.iter().zip(0..).flat_map(|(&length, sample)| {
            (0..length.max(1)).step_by(row).map(move |from| (sample, from, row.min(length - from)))
        });
        prop_assert_eq!(pieces, expected.collect::<Vec<_>>());
    }
}
