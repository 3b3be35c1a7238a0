//! Going on from a mark.

use proptest::prelude::*;
use ringfeed_array::Shape;
use ringfeed_plan::*;

use crate::drive::*;
use crate::properties::{Data, any_data, any_rules, batches};

/// Every rank's items from `mark` on. A plan that is not sighted sees neither lengths nor fates.
fn ranks(rules: &Rules, data: &Data, sighted: bool, world_size: u32, mark: Mark) -> Vec<Items> {
    let sighted = sighted || rules.batching.size().is_none() || !rules.pad_to.is_empty();
    let of = |index| {
        let epoch =
            Epoch::resume(rules, data.len() as u64, 3, rank(index, world_size), sighted, mark);
        drain(epoch, |at| match data[at as usize % data.len()] {
            (length, fate) if sighted => ([length][..].into(), fate),
            _ => (Shape::new(), Fate::Kept),
        })
    };
    (0..world_size).map(of).collect()
}

/// The marks within an epoch, each with how many items come before it.
fn marks(items: &Items) -> impl Iterator<Item = (usize, Mark)> {
    (1..)
        .zip(items)
        .filter(|(_, item)| !item.ends_epoch)
        .filter_map(|(at, item)| Some((at, item.after?)))
}

fn failed(items: &[Item<u64>]) -> u64 {
    items.iter().map(|item| item.failed.end - item.failed.start).sum()
}

proptest! {
    #![proptest_config(seeded(400))]

    /// The marks are compared too, so this holds for a resume of a resumed epoch as well.
    #[test]
    fn a_resume_at_any_step_gives_the_same_items(
        data in any_data(), rules in any_rules(), sighted: bool, world_size in 1..4u32,
    ) {
        let whole = ranks(&rules, &data, sighted, world_size, Mark::default());
        for (at, mark) in marks(&whole[0]) {
            let resumed = ranks(&rules, &data, sighted, world_size, mark);
            for (whole, resumed) in whole.iter().zip(&resumed) {
                prop_assert_eq!(whole[at - 1].after, Some(mark));
                let gist = |item: &Item<u64>| (item.content.clone(), item.step, item.ends_epoch, item.after);
                prop_assert_eq!(Vec::from_iter(resumed.iter().map(gist)), Vec::from_iter(whole[at..].iter().map(gist)));
                prop_assert_eq!(failed(resumed), failed(&whole[at..]));
                // Rank by rank, since after a daemon's death each resumes at a step of its own.
                prop_assert_eq!(dropped(resumed), dropped(&whole[at..]));
            }
        }
    }

    #[test]
    fn changing_the_world_size_keeps_the_list_of_samples(
        data in any_data(), rules in any_rules(), sighted: bool, even: bool, stops: [usize; 2],
    ) {
        let rules = Rules { steps_per_epoch: None, last: Last::Keep, even, ..rules };
        let (mut mark, mut dealt) = (Mark::default(), Vec::new());
        for (world_size, stop) in [(4, Some(stops[0])), (3, Some(stops[1])), (8, None)] {
            let mut all = ranks(&rules, &data, sighted, world_size, mark);
            let marks: Vec<_> = marks(&all[0]).collect();
            if let Some(stop) = stop {
                mark = marks.get(stop % marks.len().max(1)).map_or(mark, |found| found.1);
                all.iter_mut().for_each(|items| items.retain(|item| item.step < mark.step));
            }
            dealt.extend(batches(&all).concat());
        }
        prop_assert_eq!(dealt, batches(&ranks(&rules, &data, sighted, 1, Mark::default())).concat());
    }

    #[test]
    fn any_mark_in_range_gives_an_epoch_that_ends(
        data in any_data(), rules in any_rules(), sighted: bool, check: Option<u32>,
        words in prop::array::uniform6(prop_oneof![0..300u64, 0..1u64 << 62]),
    ) {
        let [step, offset, units, elements, dealt, left_out] = words;
        let mark = Mark { step, offset, units, check, elements, dealt, left_out };
        prop_assert!(ranks(&rules, &data, sighted, 2, mark).iter().all(|items| !items.is_empty()));
    }
}

#[test]
fn a_window_that_has_changed_is_refused_unless_the_check_is_off() {
    let mut data: Data =
        uniform(100, 1..30).into_iter().map(|length| (length, Fate::Kept)).collect();
    let rules = dynamic(budget(60));
    let mark = ranks(&rules, &data, true, 1, Mark::default())[0][9].after.unwrap();
    data[..50].iter_mut().for_each(|sample| sample.1 = Fate::Filtered);
    assert!(
        refusal(&ranks(&rules, &data, true, 1, mark)[0]).1.contains("no longer make the batches")
    );
    assert!(chunks(&ranks(&rules, &data, true, 1, Mark { check: None, ..mark })[0]).count() > 0);
}

#[test]
fn a_resume_reads_at_most_eight_windows_again() {
    let rules = dynamic(Dynamic { min_elements: Some(55), window: 20, ..budget(60) });
    let items = run(&rules, &uniform(2000, 1..30), Rank::ALONE);
    let behind = marks(&items)
        .map(|(at, mark)| samples(&items[..at]).concat().iter().max().unwrap() - mark.offset);
    assert!((20..8 * 20).contains(&behind.max().unwrap()));
}
