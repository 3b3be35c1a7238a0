use std::collections::{BTreeSet, HashMap};

use proptest::{collection::vec, option, prelude::*, test_runner::RngSeed};

use super::*;
use crate::Permutation;

fn samples(order: &Order, epoch: u64, positions: Range<u64>) -> Vec<u64> {
    order.at(epoch, positions).iter().map(|pick| pick.sample).collect()
}

fn mix(sources: &[(u64, f64)]) -> Order {
    Order::mix(sources.iter().map(|&(len, weight)| (Selection::all(len), weight)).collect())
        .unwrap()
}

/// The indices that `source` gives in the first pass of `epoch`.
fn drawn(order: &Order, epoch: u64, source: u32) -> Vec<u64> {
    let all = samples(order, epoch, 0..order.len()).into_iter().map(|sample| order.locate(sample));
    all.filter(|&(from, _)| from == source).map(|(_, index)| index).collect()
}

#[test]
fn the_first_pass_is_the_keyed_permutation_and_later_ones_differ() {
    let order = Order::of(100).shuffled(Some(7));
    let first = Permutation::new(100, key(Purpose::Shuffle, &[7, 3])).at(0..100);
    assert_eq!(samples(&order, 3, 0..100), first);
    let long = Permutation::new(5000, key(Purpose::Shuffle, &[7, 3])).at(9..5000);
    assert_eq!(samples(&Order::of(5000).shuffled(Some(7)), 3, 9..5000), long);
    assert_ne!(samples(&order, 3, 100..200), first);
    assert_ne!(samples(&order, 3, 100..200), samples(&order, 4, 0..100));
    let unshuffled = Order::of(3).at(5, 2..5).into_iter().map(|p| (p.sample, p.occurrence));
    assert_eq!(Vec::from_iter(unshuffled), [(2, 0), (0, 1), (1, 1)]);
}

#[test]
fn orders_are_the_same_in_every_release() {
    let (plain, mixed) = (Order::of(8).shuffled(Some(1)), mix(&[(3, 0.5), (20, 0.3), (5, 0.2)]));
    let orders = [
        samples(&plain, 2, 8..16),
        samples(&plain.sharded(Rank::new(1, 2).unwrap()), 2, 0..8),
        samples(&mixed, 1, 0..10),
        samples(&mixed.shuffled(Some(1)), 1, 22..32),
    ];
    assert_eq!(orders[..2], [[1, 3, 7, 5, 2, 4, 0, 6], [1, 7, 3, 5, 3, 1, 7, 5]]);
    assert_eq!(orders[2], [2, 11, 0, 12, 1, 24, 2, 13, 0, 25]);
    assert_eq!(orders[3], [1, 5, 1, 24, 2, 11, 0, 26, 0, 10]);
}

#[test]
fn a_large_source_with_a_small_weight_is_read_whole_over_epochs() {
    for seed in [None, Some(3)] {
        let order = mix(&[(10, 0.9), (90, 0.1)]).shuffled(seed);
        let seen: BTreeSet<_> = (0..9).flat_map(|epoch| drawn(&order, epoch, 1)).collect();
        assert_eq!(seen.len(), 90);
    }
    let order = mix(&[(5, 0.99), (5, 0.01)]);
    assert_eq!(Vec::from_iter((0..50).flat_map(|epoch| drawn(&order, epoch, 1))), [0, 1, 2, 3, 4]);
}

#[test]
fn weights_that_match_the_lengths_give_every_sample_once() {
    let order = mix(&[(7, 7.0), (11, 11.0), (13, 13.0)]).shuffled(Some(0));
    for epoch in [0, 1, 1000] {
        assert_eq!(BTreeSet::from_iter(samples(&order, epoch, 0..31)).len(), 31);
    }
}

#[test]
fn empty_sources_and_zero_weights_are_never_drawn() {
    let order = mix(&[(0, 1.0), (2, 0.0), (0, 1.0), (3, 1.0)]);
    assert_eq!(samples(&order, 0, 0..order.len()), [2, 3, 4, 2, 3]);
    assert_eq!([1, 2].map(|sample| order.locate(sample)), [(1, 1), (3, 0)]);
    let beyond = Order::of(2).sharded(Rank::new(2, 3).unwrap());
    for empty in [mix(&[(0, 1.0), (2, 0.0)]), Order::of(0), beyond] {
        assert_eq!((empty.len(), empty.at(0, 0..4)), (0, vec![]));
    }
    for weight in [-1.0, f64::NAN, f64::INFINITY] {
        assert!(Order::mix(vec![(Selection::all(1), weight)]).is_none());
    }
}

#[test]
fn the_largest_numbers_do_not_overflow() {
    let mixed = mix(&[(u64::MAX - 9, 1e300), (4, 1e-300), (5, 1e300)]);
    for order in [Order::of(u64::MAX), mixed] {
        assert_eq!(order.shuffled(Some(0)).at(u64::MAX, u64::MAX - 20..u64::MAX).len(), 20);
    }
}

/// Plain or mixed, and perhaps with repeats.
fn orders() -> impl Strategy<Value = Order> {
    let source =
        (1..30u64, option::of(vec(0..30u64, 1..30)), 0.01..1.0).prop_map(|(len, list, w)| {
            let all = Selection::all(len);
            let list = list.and_then(|list| all.indices(list.iter().map(|at| at % len).collect()));
            (list.unwrap_or(all), w)
        });
    (vec(source, 1..5), any::<Option<u64>>()).prop_map(|(mut sources, seed)| {
        match sources.len() {
            1 => Order::selected(sources.remove(0).0),
            _ => Order::mix(sources).unwrap(),
        }
        .shuffled(seed)
    })
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(0), ..Default::default() })]

    #[test]
    fn any_stretch_agrees_with_the_whole(order in orders(), epoch: u64, cut in 0..=300u64) {
        let pieces = [order.at(epoch, 0..cut), order.at(epoch, cut..300)];
        prop_assert_eq!(pieces.concat(), order.at(epoch, 0..300));
    }

    #[test]
    fn no_rank_or_pass_repeats_an_occurrence(order in orders(), world in 1..4u32, epoch in 0..9u64) {
        let part = |rank| order.clone().sharded(Rank::new(rank, world).unwrap());
        let picks: Vec<_> = (0..world).flat_map(|rank| part(rank).at(epoch, 0..200)).collect();
        let distinct = BTreeSet::from_iter(picks.iter().map(|p| (p.sample, p.occurrence)));
        prop_assert_eq!(distinct.len(), picks.len());
    }

    #[test]
    fn shards_are_disjoint_and_cover_everything(
        lens in vec(1..20u64, 1..4), world in 1..6u32, seed: Option<u64>,
    ) {
        let order = mix(&Vec::from_iter(lens.iter().map(|&len| (len, 1.0)))).shuffled(seed);
        let part = |rank| order.clone().sharded(Rank::new(rank, world).unwrap());
        let seen = (0..world).flat_map(|rank| BTreeSet::from_iter(samples(&part(rank), 1, 0..90)));
        let mut seen = Vec::from_iter(seen);
        seen.sort_unstable();
        prop_assert_eq!(seen, Vec::from_iter(0..order.len()));
    }

    #[test]
    fn a_mix_keeps_its_shares_and_repeats_no_sample_early(
        sources in vec((1..40u64, 0.001..1.0), 2..12), seed: Option<u64>, epoch in 0..4u64,
    ) {
        let order = mix(&sources).shuffled(seed);
        let total: f64 = sources.iter().map(|source| source.1).sum();
        let bound = match sources.len() { 2 => 0.5001, 3 => 1.0, _ => 2.0 };
        let (mut counts, mut turns) = (vec![0; sources.len()], 0.0);
        for sample in (0..3).flat_map(|epoch| samples(&order, epoch, 0..order.len())) {
            counts[order.locate(sample).0 as usize] += 1;
            turns += 1.0;
            for (&count, (_, weight)) in counts.iter().zip(&sources) {
                prop_assert!((f64::from(count) - turns * weight / total).abs() < bound);
            }
        }
        let (mut uses, mut draws) = (HashMap::new(), vec![0; sources.len()]);
        for Pick { sample, occurrence } in order.at(epoch, 0..600) {
            let (source, used) = (order.locate(sample).0 as usize, uses.entry(sample).or_insert(0));
            prop_assert_eq!([*used, draws[source] / sources[source].0], [occurrence; 2]);
            *used += 1;
            draws[source] += 1;
        }
    }

    #[test]
    fn an_order_reads_back_and_damage_stays_in_bounds(
        order in orders(), place: prop::sample::Index, byte: u8,
    ) {
        let read = |bytes: &[u8]| Order::read(Arc::new(bytes.to_vec()), 0..bytes.len());
        let mut bytes = Vec::new();
        order.write(&mut bytes);
        prop_assert_eq!(read(&bytes).unwrap().shuffled(order.seed).at(1, 0..99), order.at(1, 0..99));
        prop_assert!(read(&bytes[..place.index(bytes.len())]).is_none());
        *place.get_mut(&mut bytes) = byte;
        if let Some(damaged) = read(&bytes) {
            prop_assert!(samples(&damaged, 1, 0..99).iter().all(|&s| s < damaged.source_len()));
        }
    }
}
