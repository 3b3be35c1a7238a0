use std::collections::BTreeSet;

use proptest::{collection::vec, prelude::*, test_runner::RngSeed};

use super::*;
use crate::Part;

fn samples(order: &Order, epoch: u64, positions: Range<u64>) -> Vec<u64> {
    order.at(epoch, positions).iter().map(|pick| pick.sample).collect()
}

fn blocked(order: Order, sizes: &[u64], run: u64) -> Order {
    order.in_blocks(sizes, run).unwrap().shuffled(Some(1))
}

/// The most blocks that have been begun and not finished at any point of `samples`.
fn most_open(samples: &[u64], sizes: &[u64]) -> usize {
    let blocks: Vec<_> = (0..sizes.len()).flat_map(|at| vec![at; sizes[at] as usize]).collect();
    let of = |some: &[u64]| BTreeSet::from_iter(some.iter().map(|&at| blocks[at as usize]));
    let open = |at: usize| of(&samples[..=at]).intersection(&of(&samples[at..])).count();
    (0..samples.len()).map(open).max().unwrap_or(0)
}

fn sorted(mut samples: Vec<u64>) -> Vec<u64> {
    samples.sort_unstable();
    samples
}

#[test]
fn orders_by_blocks_are_the_same_in_every_release() {
    let sizes = [3, 4, 0, 2, 3, 2];
    let plain = blocked(Order::of(14), &sizes, 2);
    let mixed = Order::mix(vec![(Selection::all(7), 1.0), (Selection::all(7), 1.0)]).unwrap();
    let orders = [
        samples(&plain, 0, 0..14),
        samples(&plain, 3, 14..28),
        samples(&plain.sharded(Rank::new(1, 2).unwrap()), 0, 0..14),
        samples(&blocked(mixed, &sizes, 1), 2, 0..14),
    ];
    assert_eq!(orders[0], [2, 5, 1, 6, 4, 3, 0, 7, 8, 13, 12, 11, 9, 10]);
    assert_eq!(orders[1], [0, 1, 2, 13, 12, 4, 10, 3, 6, 5, 11, 9, 8, 7]);
    assert_eq!(orders[2], [10, 11, 6, 4, 9, 3, 5, 5, 10, 3, 6, 9, 11, 4]);
    assert_eq!(orders[3], [5, 11, 6, 10, 4, 9, 3, 8, 2, 7, 1, 12, 0, 13]);
}

#[test]
fn runs_are_shuffled_within_and_differ_between_epochs() {
    let order = blocked(Order::of(4000), &[100; 40], 4);
    let first_run = |epoch| samples(&order, epoch, 0..400);
    let blocks = |some: &[u64]| BTreeSet::from_iter(some.iter().map(|sample| sample / 100));
    assert_eq!([40, 400].map(|count| blocks(&first_run(0)[..count]).len()), [4, 4]);
    assert_ne!(blocks(&first_run(0)), blocks(&first_run(1)));
}

#[test]
fn ranks_get_whole_blocks_where_they_divide_evenly() {
    let order = blocked(Order::of(60), &[10; 6], 2).sharded(Rank::new(1, 3).unwrap());
    assert!(sorted(samples(&order, 0, 0..order.len())).into_iter().eq((10..20).chain(40..50)));
}

#[test]
fn a_shuffled_view_too_large_to_sort_is_refused_and_others_cost_nothing() {
    let all = Selection::all(u64::MAX);
    let sizes = [1 << 63, (1 << 63) - 1];
    assert!(Order::selected(all.clone().shuffled(0)).in_blocks(&sizes, 1).is_err());
    let order = blocked(Order::selected(all.fold(5, 2, Part::Training)), &sizes, 1);
    assert_eq!(order.at(u64::MAX, u64::MAX - 20..u64::MAX).len(), 20);
}

/// The sizes of blocks, and what some views leave of their samples.
fn selections() -> impl Strategy<Value = (Vec<u64>, Selection)> {
    (vec(0..9u64, 1..12), 0..4u8, vec(0..99u64, 1..40)).prop_map(|(mut sizes, view, list)| {
        sizes[0] += 1;
        let all = Selection::all(sizes.iter().sum());
        let selection = match view {
            0 => all,
            1 => all.fold(3, 1, Part::Training),
            2 => all.shuffled(5).split(0.7, Part::Training),
            _ => all.indices(list.iter().map(|at| at % all.len()).collect()).unwrap(),
        };
        (sizes, selection)
    })
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(0), ..Default::default() })]

    #[test]
    fn each_pass_has_every_selected_sample_and_few_blocks_open(
        (sizes, selection) in selections(), run in 1..5u64, world in 1..4u32, pass in 0..3u64,
    ) {
        let order = blocked(Order::selected(selection.clone()), &sizes, run);
        let mut picks = Vec::new();
        for rank in 0..world {
            let part = order.clone().sharded(Rank::new(rank, world).unwrap());
            let positions = pass * part.len()..(pass + 1) * part.len();
            prop_assert!(part.len().abs_diff(order.len() / u64::from(world)) <= 1);
            prop_assert!(most_open(&samples(&part, 7, positions.clone()), &sizes) <= run as usize);
            picks.extend(part.at(7, positions).iter().map(|pick| (pick.sample, pick.occurrence)));
        }
        prop_assert_eq!(BTreeSet::from_iter(&picks).len(), picks.len());
        let all = sorted(selection.samples(0..selection.len()));
        prop_assert_eq!(sorted(picks.iter().map(|pick| pick.0).collect()), all);
    }

    #[test]
    fn each_source_of_a_mix_keeps_to_its_own_blocks(
        sources in vec((selections(), 0.1..1.0), 2..4), run in 1..4u64, cut in 0..=900u64,
    ) {
        let members = sources.iter().map(|((_, selection), weight)| (selection.clone(), *weight));
        let sizes: Vec<_> = sources.iter().flat_map(|((sizes, _), _)| sizes.clone()).collect();
        let order = blocked(Order::mix(members.collect()).unwrap(), &sizes, run);
        let all = samples(&order, 2, 0..3000);
        prop_assert_eq!(&samples(&order, 2, cut..900), &all[cut as usize..900]);
        for (((sizes, selection), _), member) in sources.iter().zip(0..) {
            let own = all.iter().map(|&at| order.locate(at)).filter(|at| at.0 == member);
            let pass: Vec<_> = own.map(|at| at.1).take(selection.len() as usize).collect();
            prop_assert!(most_open(&pass, sizes) <= run as usize);
            prop_assert_eq!(sorted(pass), sorted(selection.samples(0..selection.len())));
        }
    }

    #[test]
    fn blocks_read_back_and_damage_stays_in_bounds(
        (sizes, selection) in selections(), place: prop::sample::Index, byte: u8,
    ) {
        let order = blocked(Order::selected(selection), &sizes, 2);
        let read = |bytes: &[u8]| Order::read(Arc::new(bytes.to_vec()), 0..bytes.len());
        let mut bytes = Vec::new();
        order.write(&mut bytes);
        prop_assert_eq!(read(&bytes).unwrap().shuffled(Some(1)).at(1, 0..99), order.at(1, 0..99));
        *place.get_mut(&mut bytes) = byte;
        if let Some(damaged) = read(&bytes) {
            prop_assert!(samples(&damaged, 1, 0..99).iter().all(|&s| s < damaged.source_len()));
        }
    }
}
