//! Fixed batches and ranks: worked examples, and what holds for any sizes.

use proptest::{prelude::*, test_runner::RngSeed};
use ringfeed_plan::{BatchPlan, FixedPlan, Last, Rank};

fn plan(len: u64, size: u32, last: Last, rank: u32, world_size: u32) -> FixedPlan {
    let rank = Rank::new(rank, world_size).unwrap();
    FixedPlan { len, size, last, even: true, shuffle: None, rank }
}

fn epoch(plan: &FixedPlan) -> Vec<BatchPlan> {
    (0..).map_while(|step| plan.batch(0, step)).collect()
}

/// Each batch's real rows and all its rows.
fn counts(plan: &FixedPlan) -> Vec<(usize, usize)> {
    epoch(plan).iter().map(|batch| (batch.samples.len(), batch.rows)).collect()
}

#[test]
fn ten_samples_in_threes() {
    let full = (3, 3);
    assert_eq!(counts(&plan(10, 3, Last::Keep, 0, 1)), [full, full, full, (1, 1)]);
    assert_eq!(counts(&plan(10, 3, Last::Drop, 0, 1)), [full, full, full]);
    assert_eq!(plan(10, 3, Last::Drop, 0, 1).dropped(), 1);
    assert_eq!(counts(&plan(10, 3, Last::Pad, 0, 1)), [full, full, full, (1, 3)]);
}

#[test]
fn the_last_step_is_spread_with_lower_ranks_first() {
    let samples = |rank| -> Vec<Vec<u64>> {
        epoch(&plan(21, 4, Last::Keep, rank, 2)).into_iter().map(|batch| batch.samples).collect()
    };
    assert_eq!(samples(0), [&[0, 1, 2, 3][..], &[8, 9, 10, 11], &[16, 17, 18]]);
    assert_eq!(samples(1), [&[4, 5, 6, 7][..], &[12, 13, 14, 15], &[19, 20]]);
}

#[test]
fn a_rank_with_no_sample_left_gets_padding_or_ends_early() {
    assert_eq!(counts(&plan(9, 4, Last::Keep, 1, 2)), [(4, 4), (0, 1)]);
    assert_eq!(counts(&plan(9, 4, Last::Pad, 1, 2)), [(4, 4), (0, 4)]);
    let uneven = |rank| FixedPlan { even: false, ..plan(9, 4, Last::Keep, rank, 2) };
    assert_eq!(counts(&uneven(0)), [(4, 4), (1, 1)]);
    assert_eq!(counts(&uneven(1)), [(4, 4)]);
}

#[test]
fn a_rank_outside_the_world_is_refused() {
    assert!(Rank::new(2, 2).is_err());
    assert!(Rank::new(0, 0).is_err());
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::with_cases(2000) })]

    #[test]
    fn ranks_deal_out_one_list_in_equal_steps(
        len in 0..300u64,
        size in 1..20u32,
        world_size in 1..10u32,
        last in prop::sample::select(vec![Last::Keep, Last::Drop, Last::Pad]),
        shuffle in any::<Option<u64>>(),
    ) {
        let ranks: Vec<_> = (0..world_size)
            .map(|rank| FixedPlan { shuffle, ..plan(len, size, last, rank, world_size) })
            .collect();
        prop_assert!(ranks.iter().all(|rank| rank.steps() == ranks[0].steps()));

        for rank in ranks.iter().filter(|rank| rank.steps() > 0) {
            prop_assert_eq!(epoch(rank).iter().map(|batch| batch.rows).max(), Some(rank.max_rows()));
        }

        let dealt: Vec<u64> = (0..ranks[0].steps())
            .flat_map(|step| ranks.iter().flat_map(move |rank| rank.batch(0, step).unwrap().samples))
            .collect();
        let alone = FixedPlan { shuffle, ..plan(len, size, Last::Keep, 0, 1) };
        let mut list: Vec<u64> = epoch(&alone).into_iter().flat_map(|batch| batch.samples).collect();
        prop_assert!(list.starts_with(&dealt));
        prop_assert_eq!(dealt.len() as u64 + ranks.iter().map(FixedPlan::dropped).sum::<u64>(), len);
        list.sort_unstable();
        prop_assert!(list.into_iter().eq(0..len));
    }
}
