//! What holds for any lengths, rules and world size.

use std::collections::BTreeMap;

use proptest::prelude::{Strategy, *};
use proptest::{option, sample::select};
use ringfeed_plan::*;

use crate::chunks::any_chunks;
use crate::drive::*;

/// Each sample's length and fate.
pub type Data = Vec<(usize, Fate)>;

pub fn any_data() -> impl Strategy<Value = Data> {
    let fate =
        prop_oneof![10 => Just(Fate::Kept), 1 => Just(Fate::Filtered), 1 => Just(Fate::Failed)];
    prop::collection::vec((0..40usize, fate), 0..200)
}

fn any_budget() -> impl Strategy<Value = Dynamic> {
    let outliers = select(vec![Outliers::Keep, Outliers::Drop]);
    (1..150u64, option::of(1..150u64), 1..30u32, 1..60u32, outliers).prop_map(
        |(max_elements, min, max_samples, window, outliers)| {
            let min_elements = min.map(|min| min.min(max_elements));
            Dynamic { max_elements, min_elements, max_samples, window, outliers }
        },
    )
}

pub fn any_rules() -> impl Strategy<Value = Rules> {
    let packing = |(length, size, window)| {
        Batching::Packed(Packing { length, size, window, overlong: Overlong::Truncate })
    };
    let batching = prop_oneof![
        1 => (1..9u32).prop_map(|size| Batching::Fixed { size }),
        3 => any_budget().prop_map(Batching::Dynamic),
        1 => (1..80usize, 1..5u32, 1..60u32).prop_map(packing),
    ];
    let last = select(vec![Last::Keep, Last::Drop]);
    let shapes = (option::of(any_chunks()), any::<bool>());
    (batching, last, any::<Option<u64>>(), 1..4u64, option::weighted(0.3, 1..20u64), shapes)
        .prop_map(|(batching, last, shuffle, accumulate, steps_per_epoch, (chunks, pads))| {
            let pads = pads && !matches!(batching, Batching::Packed(_));
            let pad_to = if pads { vec![4, 16, 40] } else { Vec::new() };
            let rules = Rules::of(batching);
            Rules { last, shuffle, accumulate, steps_per_epoch, chunks, pad_to, ..rules }
        })
}

fn ranks(rules: &Rules, data: &Data, world_size: u32) -> Vec<Items> {
    let of = |index| {
        drain(Epoch::new(rules, data.len() as u64, 3, rank(index, world_size), true), |at| {
            let (length, fate) = data[at as usize % data.len()];
            ([length][..].into(), fate)
        })
    };
    (0..world_size).map(of).collect()
}

/// The samples of each batch, step by step and rank by rank.
pub fn batches(ranks: &[Items]) -> Vec<Vec<u64>> {
    let mut batches = BTreeMap::<_, Vec<u64>>::new();
    for (rank, items) in ranks.iter().enumerate() {
        for (item, chunk) in items.iter().zip(chunks(items)) {
            batches.entry((item.step, rank)).or_default().extend(&chunk.samples);
        }
    }
    batches.into_values().collect()
}

proptest! {
    #![proptest_config(seeded(1000))]

    #[test]
    fn each_sample_is_delivered_once_or_counted(
        data in any_data(), rules in any_rules(), world_size in 1..6u32,
    ) {
        let ranks = ranks(&rules, &data, world_size);
        let mut delivered = batches(&ranks).concat();
        delivered.sort_unstable();
        prop_assert!(delivered.is_sorted_by(|a, b| a < b));
        prop_assert!(delivered.iter().all(|&at| data[at as usize % data.len()].1 == Fate::Kept));

        let of_fate = |fate| data.iter().filter(|sample| sample.1 == fate).count() as u64;
        let (len, dropped) = (data.len() as u64, dropped(ranks.iter().flatten()));
        let accounted = delivered.len() as u64 + dropped.total();
        if rules.steps_per_epoch.is_none() {
            prop_assert_eq!(accounted + of_fate(Fate::Failed), len);
            prop_assert_eq!((dropped.filtered, dropped.unread), (of_fate(Fate::Filtered), 0));
        } else if delivered.last().is_none_or(|&last| last < len) {
            // A sample that would fail is unread like any other if its turn never comes.
            prop_assert!((len - of_fate(Fate::Failed)..=len).contains(&accounted));
        }
    }

    #[test]
    fn ranks_agree_on_steps_chunks_and_step_elements(
        data in any_data(), rules in any_rules(), world_size in 1..6u32,
    ) {
        let ranks = ranks(&rules, &data, world_size);
        let beats = |items: &Items| -> Vec<_> {
            let beat = |(item, chunk): (&Item<u64>, &Chunk<u64>)| {
                (item.step, chunk.last_chunk, chunk.step_elements)
            };
            items.iter().zip(chunks(items)).map(beat).collect()
        };
        let first = beats(&ranks[0]);
        prop_assert!(ranks.iter().all(|items| beats(items) == first));
        let steps: Vec<_> = first.iter().filter(|beat| beat.1).map(|beat| beat.0).collect();
        prop_assert!(steps.iter().copied().eq(0..steps.len() as u64));
        if let Some(wanted) = rules.steps_per_epoch.filter(|_| !steps.is_empty()) {
            prop_assert_eq!(steps.len() as u64, wanted);
        }

        let mut sums = BTreeMap::<u64, usize>::new();
        for (item, chunk) in ranks.iter().flat_map(|items| items.iter().zip(chunks(items))) {
            let lengths = chunk.samples.iter().map(|&at| data[at as usize % data.len()].0);
            *sums.entry(item.step / rules.accumulate).or_default() += match rules.batching {
                Batching::Packed(_) => chunk.segments.iter().map(|segment| segment.len).sum(),
                _ => lengths.clone().sum::<usize>(),
            };
            prop_assert!(chunk.count <= chunk.rows && chunk.rows >= 1);
            prop_assert!(rules.chunks.as_ref().is_none_or(|all| all.cut(chunk.rows) == [chunk.rows]));
            let longest = lengths.max().unwrap_or(0);
            prop_assert_eq!(chunk.length, rules.pad_to.iter().copied().find(|&n| n >= longest));
        }
        for (step, _, step_elements) in first {
            prop_assert_eq!(step_elements, sums[&(step / rules.accumulate)] as u64);
        }
    }

    #[test]
    fn only_a_kept_outlier_exceeds_the_budget(
        data in any_data(),
        budget in any_budget(),
        pad_to in select(vec![vec![], vec![4, 16, 40]]),
        last in select(vec![Last::Keep, Last::Drop]),
        world_size in 1..6u32,
    ) {
        let rules = Rules { pad_to, last, ..dynamic(budget) };
        for batch in batches(&ranks(&rules, &data, world_size)) {
            let longest = batch.iter().map(|&at| data[at as usize].0).max().unwrap_or(0);
            let length = rules.pad_to.iter().copied().find(|&n| n >= longest).unwrap_or(longest);
            let cost = (length * batch.len()) as u64;
            let is_kept_outlier = batch.len() == 1 && budget.outliers == Outliers::Keep;
            prop_assert!(cost <= budget.max_elements || is_kept_outlier);
            prop_assert!(batch.len() <= budget.max_samples as usize);
            if last == Last::Drop && batch.len() < budget.max_samples as usize {
                prop_assert!(cost >= budget.min_elements.unwrap_or(0));
            }
        }
    }

    #[test]
    fn the_list_of_batches_is_the_same_at_any_world_size(
        data in any_data(), rules in any_rules(), world_size in 2..6u32,
    ) {
        let rules = Rules { steps_per_epoch: None, last: Last::Keep, ..rules };
        let alone = batches(&ranks(&rules, &data, 1));
        let dealt = batches(&ranks(&rules, &data, world_size));
        let whole_steps = dealt.len().saturating_sub(world_size as usize);
        prop_assert_eq!(&dealt[..whole_steps], &alone[..whole_steps]);
        prop_assert_eq!(dealt.concat(), alone.concat());

        let uneven = batches(&ranks(&Rules { even: false, ..rules }, &data, world_size));
        prop_assert!(uneven.iter().eq(dealt.iter().filter(|batch| !batch.is_empty())));
    }
}
