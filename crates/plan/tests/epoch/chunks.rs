//! Rules and chunks for compiled models.

use proptest::prelude::{Strategy as Arbitrary, *};
use ringfeed_plan::{Strategy, *};

use crate::drive::*;

fn allowed(sizes: &[usize], strategy: Strategy) -> Chunks {
    Chunks::new(sizes.to_vec(), strategy).unwrap()
}

pub fn any_chunks() -> impl Arbitrary<Value = Chunks> {
    let strategy = prop::sample::select(vec![Strategy::Smallest, Strategy::Fewest]);
    (prop::collection::vec(1..10usize, 1..4), strategy)
        .prop_map(|(sizes, strategy)| allowed(&sizes, strategy))
}

#[test]
fn rule_text_is_read_and_printed() {
    let rule = |text: &str| text.parse::<BatchRule>().unwrap();
    assert_eq!(rule("5:2,2,2").to_string(), "BatchRule(batchSize=5, sizes=2,2,2, lastPadding=1)");
    assert_eq!(["4:4", "1:8", "7:4,2,1", "3:1,4"].map(|text| rule(text).padding()), [0, 7, 0, 2]);
}

#[test]
fn bad_rule_text_is_refused() {
    let error = |text: &str| text.parse::<BatchRule>().unwrap_err();
    for text in ["5", "3:", ""] {
        assert_eq!(error(text), ChunksError::Syntax, "{text}");
    }
    assert_eq!(error("5:2,2"), ChunksError::Short { batch: 5, sum: 4 });
    assert_eq!(error("2:2,2"), ChunksError::Padding { padding: 2, last: 2 });
    assert_eq!(error("3:4,1"), ChunksError::Padding { padding: 2, last: 1 });
    for text in ["0:1", "4:0,4", "4:-1,5", "4:+4", "4:4x", "4:4,", "4:4:4", ":4", "1:16777217"] {
        assert_eq!(error(text), ChunksError::Number, "{text}");
    }
}

#[test]
fn a_later_rule_replaces_an_earlier_one_and_keeps_to_the_sizes() {
    let mut chunks = allowed(&[2, 8], Strategy::Smallest);
    let mut add = |text: &str| chunks.add_rule(text.parse().unwrap());
    assert_eq!([add("5:2,2,2"), add("5:8")], [Ok(()), Ok(())]);
    assert_eq!(add("5:4,2"), Err(ChunksError::NotAllowed(4)));
    assert_eq!(chunks.cut(5), [8]);
}

#[test]
fn the_default_is_the_size_itself_or_the_smallest_repeated() {
    assert_eq!(allowed(&[4, 8], Strategy::Smallest).cut(8), [8]);
    assert_eq!(allowed(&[4, 8], Strategy::Smallest).cut(10), [4, 4, 4]);
    assert_eq!(allowed(&[1, 2, 4], Strategy::Smallest).cut(7), [1; 7]);
}

#[test]
fn fewest_then_takes_the_least_padding() {
    let chunks = allowed(&[1, 2, 4], Strategy::Fewest);
    assert_eq!([chunks.cut(7), chunks.cut(6)], [[4, 4], [4, 2]]);
}

#[test]
fn sizes_that_are_missing_or_too_costly_to_search_are_refused() {
    let error = |sizes: &[usize]| Chunks::new(sizes.to_vec(), Strategy::Fewest).unwrap_err();
    for sizes in [&[][..], &[0, 4], &[usize::MAX]] {
        assert_eq!(error(sizes), ChunksError::Sizes);
    }
    assert_eq!(error(&[3, 1 << 24]), ChunksError::Search);
}

#[test]
fn a_rank_with_fewer_chunks_gets_empty_ones() {
    let rules = Rules { chunks: Some(allowed(&[2, 4], Strategy::Smallest)), ..fixed(8, Last::Pad) };
    let of = |index| plain(&rules, 9, rank(index, 2), false);
    assert_eq!(counts(&of(0)), [(2, 2), (2, 2), (1, 2)]);
    assert_eq!(counts(&of(1)), [(4, 4), (0, 2), (0, 2)]);
    assert!(chunks(&of(1)).map(|chunk| chunk.last_chunk).eq([false, false, true]));
    assert!(of(1).iter().all(|item| item.step == 0));
}

/// Every descending list of `count` of `sizes`, which ascend.
fn lists(sizes: &[usize], count: usize) -> Vec<Vec<usize>> {
    let from = |first: usize| {
        let rests = lists(&sizes[..=first], count - 1).into_iter();
        rests.map(move |rest| [vec![sizes[first]], rest].concat())
    };
    if count == 0 { vec![Vec::new()] } else { (0..sizes.len()).flat_map(from).collect() }
}

proptest! {
    #![proptest_config(seeded(500))]

    #[test]
    fn fewest_agrees_with_trying_everything(
        sizes in prop::collection::btree_set(1..14usize, 1..6),
        batch in 1..50usize,
    ) {
        let sizes = Vec::from_iter(sizes);
        let sum = |list: &Vec<usize>| list.iter().sum::<usize>();
        let best = (1..).find_map(|count| {
            let enough = lists(&sizes, count).into_iter().filter(|list| sum(list) >= batch);
            enough.min_by_key(|list| (sum(list), std::cmp::Reverse(list.clone())))
        });
        let chunks = allowed(&sizes, Strategy::Fewest);
        prop_assert_eq!(chunks.count(batch), chunks.cut(batch).len());
        prop_assert_eq!(Some(chunks.cut(batch)), best);
    }
}
