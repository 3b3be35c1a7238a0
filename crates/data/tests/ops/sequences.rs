//! `truncate` and `filter`, and samples that come more than once.

use proptest::{collection::vec, prelude::*};
use ringfeed_source::{DType, Field};
use serde_json::json;

use crate::memory::{Array, Group, Memory};
use crate::{images, load, refusal, seeded};

fn frames(number: usize, len: usize) -> Vec<u16> {
    (0..2 * len).map(|at| (number * 31 + at) as u16).collect()
}

fn sequences(lengths: &[usize]) -> Memory {
    let samples =
        lengths.iter().enumerate().map(|(n, &len)| Array::new(&[len, 2], &frames(n, len)));
    let ids = (0..lengths.len()).map(|n| Array::new(&[], &[n as i64]));
    let memory =
        Memory::default().with(Field::array("x", DType::U16, vec![None, Some(2)]), samples);
    memory.with(Field::fixed("id", DType::I64, &[]), ids)
}

proptest! {
    #![proptest_config(seeded(48))]

    #[test]
    fn a_group_is_filtered_cut_and_cast_sample_by_sample(
        lengths in vec(prop_oneof![30 => 0usize..20, 1 => Just(70_000)], 1..200),
        (min, cut) in (0usize..9, 1usize..25),
    ) {
        let mut source = sequences(&lengths).ops(json!([
            { "op": "cast", "field": "id", "dtype": "uint8" },
            { "op": "filter", "min_length": min, "max_length": 17 },
            { "op": "truncate", "max_length": cut, "output": "head" },
            { "op": "cast", "field": "head", "dtype": "int64" },
        ])).unwrap();
        prop_assert!(source.filters());
        let indices = Vec::from_iter((0..lengths.len() as u64).rev());
        let mut group = Group::new(source.fields(), indices.len());
        source.get_into(&indices, &mut group).unwrap();
        for (row, (n, &len)) in lengths.iter().enumerate().rev().enumerate() {
            prop_assert_eq!(group.skipped[row], !(min..=17).contains(&len));
            if !group.skipped[row] {
                let head = Vec::from_iter(frames(n, len.min(cut)).into_iter().map(i64::from));
                prop_assert_eq!(group.array(row, 0), Array::new(&[len, 2], &frames(n, len)));
                prop_assert_eq!(group.array(row, 1), Array::new(&[], &[n as u8]));
                prop_assert_eq!(group.array(row, 2), Array::new(&[len.min(cut), 2], &head));
            }
        }
    }
}

#[test]
fn a_fixed_length_stays_fixed_and_needs_no_filter() {
    let rows = [[1u8, 2, 3], [4, 5, 6]].map(|row| Array::new(&[3], &row));
    let memory = Memory::default().with(Field::fixed("x", DType::U8, &[3]), rows);
    let ops = json!([{ "op": "filter", "min_length": 3 }, { "op": "truncate", "max_length": 2 }]);
    let mut source = memory.ops(ops).unwrap();
    assert_eq!(
        (source.fields(), source.filters()),
        (&[Field::fixed("x", DType::U8, &[2])][..], false)
    );
    let loaded = load(&mut *source, &[1, 0]).unwrap().concat();
    assert_eq!(loaded, [[4u8, 5], [1, 2]].map(|row| Array::new(&[2], &row)));
    let error = refusal(&memory, json!([{ "op": "filter", "max_length": 2 }]));
    assert!(error.contains("always has length 3, so no sample would pass"), "{error}");
}

#[test]
fn a_sample_that_is_filtered_out_cannot_fail_later() {
    let ops = json!([{ "op": "filter", "max_length": 9 }, { "op": "cast", "field": "x", "dtype": "uint8" }]);
    let mut source = sequences(&[2, 500, 3]).ops(ops).unwrap();
    let mut group = Group::new(source.fields(), 3);
    source.get_into(&[0, 1, 2], &mut group).unwrap();
    assert_eq!(group.skipped, [false, true, false]);
}

#[test]
fn bounds_that_make_no_sense_are_refused() {
    for (op, message) in [
        (json!({ "op": "filter" }), "ops[0]: filter needs min_length, max_length or both"),
        (
            json!({ "op": "filter", "min_length": 5, "max_length": 4 }),
            "ops[0].max_length: 4 is less",
        ),
        (json!({ "op": "truncate", "max_length": 0 }), "ops[0].max_length: expected an integer"),
        (json!({ "op": "truncate", "max_length": 1, "field": "id" }), "ops[0].field: \"id\" is"),
    ] {
        let error = refusal(&sequences(&[1]), json!([op]));
        assert!(error.starts_with(message), "{error}");
    }
}

#[test]
fn each_occurrence_of_a_sample_has_its_own_draws() {
    let mut source =
        images(&[64, 64, 3], 1).ops(json!([{ "op": "random_crop", "size": 4 }])).unwrap();
    let mut crops = |occurrences: &[u64], count| {
        source.set_occurrences(occurrences);
        load(&mut *source, &vec![0; count]).unwrap()
    };
    let all = crops(&Vec::from_iter(0..50), 50);
    assert!(all[0] != all[1] && all[1] != all[2]);
    assert_eq!(crops(&[49, 1], 2), [all[49].clone(), all[1].clone()]);
    assert_eq!(crops(&[], 2), [all[0].clone(), all[0].clone()]);
}
