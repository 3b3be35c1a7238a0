//! Epochs of `steps_per_epoch` steps.

use ringfeed_plan::*;

use crate::drive::*;

fn lasting(steps: u64, rules: Rules) -> Rules {
    Rules { steps_per_epoch: Some(steps), ..rules }
}

#[test]
fn positions_run_on_into_further_passes() {
    let items = plain(&lasting(3, fixed(2, Last::Drop)), 3, Rank::ALONE, false);
    assert_eq!(samples(&items), [[0, 1], [2, 3], [4, 5]]);
    assert_eq!(dropped(&items).total(), 0);
}

#[test]
fn no_dynamic_batch_spans_two_passes() {
    let items = run(&lasting(3, dynamic(budget(100))), &[2, 1], Rank::ALONE);
    assert_eq!(samples(&items), [[1, 0], [3, 2], [5, 4]]);
}

#[test]
fn what_stays_unread_is_dropped() {
    let unread = |unread| Dropped { unread, ..Dropped::default() };
    let items = plain(&lasting(2, fixed(4, Last::Keep)), 10, Rank::ALONE, false);
    assert_eq!(dropped(&items), unread(2));
    let rules = lasting(1, dynamic(Dynamic { window: 5, ..budget(4) }));
    assert_eq!(dropped(&run(&rules, &[2; 20], Rank::ALONE)), unread(18));
}

#[test]
fn a_source_that_gives_no_batch_is_refused() {
    let all_of = |fate, len, rules: Rules, sighted| {
        let epoch = Epoch::new(&lasting(5, rules), len, 0, Rank::ALONE, sighted);
        drain(epoch, |_| ([3][..].into(), fate))
    };
    let never_enough = dynamic(Dynamic { min_elements: Some(100), ..budget(100) });
    for items in [
        all_of(Fate::Kept, 0, fixed(2, Last::Keep), false),
        all_of(Fate::Kept, 0, dynamic(budget(10)), true),
        all_of(Fate::Filtered, 3000, fixed(2, Last::Keep), true),
        all_of(Fate::Failed, 7, packed(8, 2, 3, Overlong::Error), true),
        all_of(Fate::Kept, 7, dynamic(Dynamic { outliers: Outliers::Drop, ..budget(2) }), true),
        all_of(Fate::Kept, 7, Rules { last: Last::Drop, ..never_enough }, true),
    ] {
        let (sample, why) = refusal(&items);
        assert!(items.len() == 1 && sample.is_none() && why.contains("steps_per_epoch"), "{why}");
    }
}

#[test]
fn a_step_too_large_to_gather_is_refused() {
    let items = plain(&lasting(1, fixed(1000, Last::Keep)), 5, rank(0, u32::MAX), true);
    assert!(refusal(&items).1.contains("batch.size"));
}
