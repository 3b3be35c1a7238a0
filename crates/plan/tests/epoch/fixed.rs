//! Fixed batches and ranks.

use proptest::prelude::*;
use ringfeed_array::Shape;
use ringfeed_plan::*;

use crate::drive::*;

fn epoch(rules: &Rules, len: u64, rank: Rank) -> Items {
    plain(rules, len, rank, false)
}

#[test]
fn ten_samples_in_threes() {
    let (ten, full) = (|last| epoch(&fixed(3, last), 10, Rank::ALONE), (3, 3));
    assert_eq!(counts(&ten(Last::Keep)), [full, full, full, (1, 1)]);
    assert_eq!(counts(&ten(Last::Drop)), [full, full, full]);
    assert_eq!(dropped(&ten(Last::Drop)), Dropped { remainder: 1, ..Dropped::default() });
    assert_eq!(counts(&ten(Last::Pad)), [full, full, full, (1, 3)]);
}

#[test]
fn the_last_step_is_spread_with_lower_ranks_first() {
    let of = |index| samples(&epoch(&fixed(4, Last::Keep), 21, rank(index, 2)));
    assert_eq!(of(0), [&[0, 1, 2, 3][..], &[8, 9, 10, 11], &[16, 17, 18]]);
    assert_eq!(of(1), [&[4, 5, 6, 7][..], &[12, 13, 14, 15], &[19, 20]]);
}

#[test]
fn a_rank_with_no_sample_left_gets_padding_or_ends_early() {
    assert_eq!(counts(&epoch(&fixed(4, Last::Keep), 9, rank(1, 2))), [(4, 4), (0, 1)]);
    assert_eq!(counts(&epoch(&fixed(4, Last::Pad), 9, rank(1, 2))), [(4, 4), (0, 4)]);
    let uneven = Rules { even: false, ..fixed(4, Last::Keep) };
    assert_eq!(counts(&epoch(&uneven, 9, rank(0, 2))), [(4, 4), (1, 1)]);
    assert_eq!(counts(&epoch(&uneven, 9, rank(1, 2))), [(4, 4)]);
}

#[test]
fn an_epoch_with_no_batch_still_ends_and_counts_its_samples() {
    let items = epoch(&fixed(4, Last::Drop), 3, Rank::ALONE);
    assert_eq!((items.len(), &items[0].content), (1, &Content::Nothing));
    assert_eq!(items[0].dropped.remainder, 3);
}

#[test]
fn a_rank_outside_the_world_is_refused() {
    assert!(Rank::new(2, 2).is_err());
    assert!(Rank::new(0, 0).is_err());
}

#[test]
fn step_elements_sum_over_ranks_and_accumulated_steps() {
    let rules = Rules { accumulate: 2, ..fixed(2, Last::Keep) };
    let sums = |items: Items| chunks(&items).map(|chunk| chunk.step_elements).collect::<Vec<_>>();
    assert_eq!(sums(epoch(&rules, 11, rank(1, 2))), [8, 8, 3]);
    assert_eq!(sums(run(&rules, &[1, 2, 3, 4, 5, 6, 7, 8, 9], rank(1, 2))), [36, 36, 9]);
}

#[test]
fn batches_close_up_over_filtered_and_failed_samples() {
    let fate = |at| match at {
        1 | 6 | 7 => Fate::Filtered,
        3 => Fate::Failed,
        _ => Fate::Kept,
    };
    let epoch = Epoch::new(&fixed(2, Last::Keep), 8, 0, Rank::ALONE, true);
    let items = drain(epoch, |at| (Shape::new(), fate(at)));
    assert_eq!(samples(&items), [[0, 2], [4, 5]]);
    assert_eq!(items.len(), 2);
    assert_eq!(dropped(&items), Dropped { filtered: 3, ..Dropped::default() });
}

#[test]
fn an_unsighted_rank_asks_only_for_its_own_positions() {
    let (rules, last) = (fixed(MAX_ROWS, Last::Keep), rank(u32::MAX - 1, u32::MAX));
    let start = u64::from(MAX_ROWS) * u64::from(u32::MAX - 1);
    let mut windows = Epoch::<u64>::new(&rules, u64::MAX, 0, last, false).windows();
    assert_eq!(windows.next(), Some(start..start + u64::from(MAX_ROWS)));
    assert_eq!(unsighted_items(&rules, u64::MAX, last, Mark::default()), 257);
}

proptest! {
    #![proptest_config(seeded(600))]

    #[test]
    fn ranks_deal_out_one_list_whether_or_not_they_see_it(
        len in prop_oneof![0..40u64, 0..2500u64],
        size in 1..20u32,
        world_size in 1..7u32,
        last in prop::sample::select(vec![Last::Keep, Last::Drop, Last::Pad]),
        even in any::<bool>(),
        accumulate in 1..5u64,
        steps_per_epoch in prop::option::of(1..30u64),
        chunks in prop::option::of(crate::chunks::any_chunks()),
    ) {
        let rules = Rules { even, accumulate, steps_per_epoch, chunks, ..fixed(size, last) };
        let (mut dealt, mut left_out) = (Vec::new(), 0);
        for index in 0..world_size {
            let rank = rank(index, world_size);
            let items = epoch(&rules, len, rank);
            prop_assert_eq!(&items, &plain(&rules, len, rank, true));
            prop_assert_eq!(counts(&items).len() as u64, unsighted_items(&rules, len, rank, Mark::default()));
            let steps = crate::drive::chunks(&items).filter(|chunk| chunk.last_chunk).count();
            prop_assert_eq!(steps as u64, unsighted_steps(&rules, len, rank, Mark::default()));
            left_out += dropped(&items).total();
            dealt.extend(items.iter().map(|item| item.step).zip(samples(&items)));
        }
        dealt.sort_by_key(|&(step, _)| step);
        let dealt: Vec<u64> = dealt.into_iter().flat_map(|(_, samples)| samples).collect();
        prop_assert!(dealt.iter().copied().eq(0..dealt.len() as u64));
        prop_assert_eq!((dealt.len() as u64).min(len) + left_out, len);
    }
}
