//! Runs epochs over made-up samples, whose tags are their positions.

use proptest::test_runner::{Config, RngSeed};
use ringfeed_array::Shape;
use ringfeed_plan::*;

pub type Items = Vec<Item<u64>>;

pub fn seeded(cases: u32) -> Config {
    Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::with_cases(cases) }
}

pub fn fixed(size: u32, last: Last) -> Rules {
    Rules { last, ..Rules::of(Batching::Fixed { size }) }
}

pub fn budget(max_elements: u64) -> Dynamic {
    Dynamic {
        max_elements,
        min_elements: None,
        max_samples: MAX_ROWS,
        window: 10_000,
        outliers: Outliers::Keep,
    }
}

pub fn dynamic(budget: Dynamic) -> Rules {
    Rules::of(Batching::Dynamic(budget))
}

pub fn packed(length: usize, size: u32, window: u32, overlong: Overlong) -> Rules {
    Rules::of(Batching::Packed(Packing { length, size, window, overlong }))
}

pub fn rank(index: u32, world_size: u32) -> Rank {
    Rank::new(index, world_size).unwrap()
}

/// `count` lengths, uniform in `range`.
pub fn uniform(count: u64, range: std::ops::Range<usize>) -> Vec<usize> {
    (0..count).map(|n| range.start + key(Purpose::Op, &[n]) as usize % range.len()).collect()
}

/// All of `epoch`'s items. It checks that the epoch ends once, and within its windows.
pub fn drain(mut epoch: Epoch<u64>, sample: impl Fn(u64) -> (Shape, Fate)) -> Items {
    let (mut windows, mut items) = (epoch.windows(), Items::new());
    while items.last().is_none_or(|item| !item.ends_epoch) {
        if let Some(item) = epoch.pop() {
            items.push(item);
            continue;
        }
        let window = windows.next().expect("the windows ran out before the epoch ended");
        assert!(!window.is_empty());
        let candidate = |tag| {
            let (shape, fate) = sample(tag);
            Candidate { tag, shape, fate }
        };
        epoch.feed(window.map(candidate).collect());
    }
    assert_eq!(epoch.pop(), None);
    items
}

/// An epoch over `len` samples with no key, none of them filtered.
pub fn plain(rules: &Rules, len: u64, rank: Rank, sighted: bool) -> Items {
    drain(Epoch::new(rules, len, 0, rank, sighted), |_| (Shape::new(), Fate::Kept))
}

/// An epoch over sequences of `lengths`.
pub fn run(rules: &Rules, lengths: &[usize], rank: Rank) -> Items {
    let epoch = Epoch::new(rules, lengths.len() as u64, 0, rank, true);
    drain(epoch, |at| ([lengths[at as usize % lengths.len()]][..].into(), Fate::Kept))
}

pub fn chunks(items: &[Item<u64>]) -> impl Iterator<Item = &Chunk<u64>> {
    items.iter().filter_map(|item| match &item.content {
        Content::Chunk(chunk) => Some(chunk),
        _ => None,
    })
}

pub fn samples(items: &[Item<u64>]) -> Vec<Vec<u64>> {
    chunks(items).map(|chunk| chunk.samples.clone()).collect()
}

/// Each chunk's real rows and all its rows.
pub fn counts(items: &[Item<u64>]) -> Vec<(usize, usize)> {
    chunks(items).map(|chunk| (chunk.count, chunk.rows)).collect()
}

pub fn dropped<'a>(items: impl IntoIterator<Item = &'a Item<u64>>) -> Dropped {
    let mut sum = Dropped::default();
    items.into_iter().for_each(|item| sum += item.dropped);
    sum
}

/// The sample that ended the epoch, and why.
pub fn refusal(items: &[Item<u64>]) -> (Option<u64>, &str) {
    match &items.last().unwrap().content {
        Content::Refused { tag, why } => (*tag, why),
        other => panic!("the epoch ended with {other:?}"),
    }
}
