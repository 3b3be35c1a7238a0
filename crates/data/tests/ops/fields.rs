//! Choosing, naming and delivering fields, and refusing specs that cannot work.

use std::sync::Arc;

use ringfeed_protocol::spec::StreamSpec;
use ringfeed_source::{DType, Field};
use serde_json::json;

use crate::memory::{Array, Memory};
use crate::{images, load, refusal};

/// `x`: 3 floats. `tokens`: n % 5 integers. `label`: an integer.
fn table(len: i64) -> Memory {
    let tokens = |n: i64| Array::new(&[n as usize % 5], &vec![n; n as usize % 5]);
    Memory::default()
        .with(
            Field::fixed("x", DType::F32, &[3]),
            (0..len).map(|n| Array::new(&[3], &[n as f32; 3])),
        )
        .with(Field::array("tokens", DType::I64, vec![None]), (0..len).map(tokens))
        .with(Field::fixed("label", DType::I64, &[]), (0..len).map(|n| Array::new(&[], &[-n])))
}

#[test]
fn fields_are_copied_renamed_and_kept() {
    let mut source = table(9)
        .ops(json!([
            { "op": "copy", "field": "tokens", "output": "labels" },
            { "op": "cast", "field": "tokens", "dtype": "int16" },
            { "op": "cast", "field": "x", "dtype": "uint8", "output": "bytes" },
            { "op": "copy", "field": "bytes", "output": "again" },
            { "op": "keep", "fields": ["labels", "again", "x", "tokens", "bytes"] },
        ]))
        .unwrap();
    let fields: Vec<_> = source.fields().iter().map(|f| (f.name.as_str(), f.dtype)).collect();
    use DType::*;
    assert_eq!(
        fields,
        [("labels", I64), ("again", U8), ("x", F32), ("tokens", I16), ("bytes", U8)]
    );
    let samples = load(&mut *source, &[5, 7]).unwrap();
    assert_eq!(samples[0][0].shape, [0]);
    let bytes = Array::new(&[3], &[7u8; 3]);
    let (x, tokens) = (Array::new(&[3], &[7f32; 3]), Array::new(&[2], &[7i16; 2]));
    assert_eq!(samples[1], [Array::new(&[2], &[7i64; 2]), bytes.clone(), x, tokens, bytes]);
}

#[test]
fn a_large_group_is_loaded_in_parts_that_meet() {
    let row = |n: u32| Array::new(&[500], &[n; 500]);
    let memory = Memory::default()
        .with(Field::fixed("x", DType::U32, &[500]), (0..300).map(row))
        .with(Field::fixed("y", DType::U32, &[]), (0..300).map(|n| Array::new(&[], &[n])));
    let ops = json!([{ "op": "cast", "field": "x", "dtype": "float64", "output": "wide" }]);
    let indices: Vec<u64> = (0..300).rev().collect();
    let samples = load(&mut *memory.ops(ops).unwrap(), &indices).unwrap();
    for (sample, n) in samples.iter().zip((0..300u32).rev()) {
        let wide = Array::new(&[500], &[f64::from(n); 500]);
        assert_eq!(sample[..], [row(n), Array::new(&[], &[n]), wide]);
    }
}

#[test]
fn fields_that_no_op_touches_pass_beside_those_that_are_worked_on() {
    let (memory, indices) = (table(9), [8, 1, 4, 1]);
    let ops = json!([{ "op": "cast", "field": "label", "dtype": "int8" }]);
    let mut expected = load(&mut memory.clone(), &indices).unwrap();
    for (sample, index) in expected.iter_mut().zip(indices) {
        sample[2] = Array::new(&[], &[-(index as i8)]);
    }
    assert_eq!(load(&mut *memory.ops(ops).unwrap(), &indices).unwrap(), expected);
}

#[test]
fn a_profile_names_the_source_and_each_fused_run() {
    let folder = tempfile::tempdir().unwrap();
    let header =
        format!("{:<117}\n", "{'descr': '|u1', 'fortran_order': False, 'shape': (2, 8, 8)}");
    let file = [b"\x93NUMPY\x01\x00\x76\x00", header.as_bytes(), &[0; 128]].concat();
    std::fs::write(folder.path().join("x.npy"), file).unwrap();
    let spec = json!({
        "source": { "kind": "npy", "fields": { "x": "x.npy" } },
        "ops": [
            { "op": "resize", "size": 4 },
            { "op": "random_hflip" },
            { "op": "cast", "dtype": "int8" },
        ],
        "batch": { "size": 1 },
    });
    let recipe = StreamSpec::parse(&spec, folder.path().into()).unwrap().recipe;
    let index = Arc::new(ringfeed_data::index(&recipe).unwrap());
    let stages = ringfeed_data::profile(&recipe, index.clone(), &[1, 0]).unwrap();
    let names: Vec<_> = stages.iter().map(|(name, _)| name).collect();
    assert_eq!(names, ["source", "resize + random_hflip", "cast"]);
    assert!(ringfeed_data::profile(&recipe, index, &[2]).unwrap_err().contains("no sample 2"));
}

#[test]
fn the_first_bad_sample_is_named_whichever_op_refuses_it() {
    let values = [1, 2, 200, 70_000, 300].map(|n: i32| Array::new(&[], &[n]));
    let memory = Memory::default().with(Field::fixed("n", DType::I32, &[]), values);
    let ops = json!([{ "op": "cast", "dtype": "int16" }, { "op": "cast", "dtype": "int8" }]);
    let error = load(&mut *memory.ops(ops).unwrap(), &[0, 4, 3, 2]).unwrap_err().to_string();
    assert!(error.starts_with("cannot cast sample 4: field \"n\" holds 300, which"), "{error}");
}

#[test]
fn shapes_are_fixed_wherever_the_ops_decide_them() {
    let files = Memory::files([vec![]]);
    let decode = json!({ "op": "decode_image" });
    let shape = |memory: &Memory, ops| memory.ops(ops).unwrap().fields()[0].shape.clone();
    assert_eq!(shape(&files, json!([decode])), [None, None, Some(3)]);
    assert_eq!(
        shape(&files, json!([decode, { "op": "resize", "size": 9 }])),
        [None, None, Some(3)]
    );
    let ops = json!([
        { "op": "decode_image", "mode": "L" },
        { "op": "channels_first" },
        { "op": "center_crop", "size": [10, 20] },
        { "op": "resize", "size": 5 },
        { "op": "random_hflip" },
    ]);
    assert_eq!(shape(&files, ops), [Some(1), Some(5), Some(10)]);
    let halve = json!([{ "op": "resize", "size": 4 }]);
    assert_eq!(shape(&images(&[8, 12], 1), halve.clone()), [Some(4), Some(6)]);
    assert_eq!(shape(&images(&[3, 8, 12], 1), halve.clone()), [Some(3), Some(4), Some(6)]);
    assert_eq!(shape(&images(&[8, 12, 7], 1), halve), [Some(4), Some(6), Some(7)]);
}

#[test]
fn specs_that_cannot_work_are_refused_at_their_key() {
    let (table, files, image) = (table(1), Memory::files([vec![]]), images(&[8, 8, 3], 1));
    let normalize = json!({ "op": "normalize", "mean": 0, "std": 1 });
    let crop = |key: &str, value| json!([{ "op": "random_crop", "size": 4, key: value }]);
    let cases = [
        (
            &table,
            json!([{ "op": "rezise" }]),
            "ops[0].op: unknown value \"rezise\"; the nearest is \"resize\"",
        ),
        (
            &table,
            json!([{ "op": "cast", "dtyp": "int8" }]),
            "ops[0].dtyp: unknown key; the nearest is \"dtype\"",
        ),
        (
            &table,
            json!([{ "op": "cast", "dtype": "int8" }]),
            "ops[0]: cast could work on \"x\" or \"tokens\" or",
        ),
        (
            &table,
            json!([{ "op": "copy", "field": "lable" }]),
            "ops[0].field: unknown value \"lable\"; the nearest is \"label\"",
        ),
        (&table, json!([{ "op": "copy", "field": "x" }]), "ops[0].output: this key is required"),
        (
            &table,
            json!([{ "op": "copy", "field": "x", "output": "label" }]),
            "ops[0].output: there is a field",
        ),
        (&table, json!([{ "op": "keep", "fields": [] }]), "ops[0].fields: name at least one"),
        (
            &table,
            json!([{ "op": "keep", "fields": ["x", "x"] }]),
            "ops[0].fields[1]: \"x\" is listed twice",
        ),
        (
            &table,
            json!([{ "op": "decode_image", "field": "x" }]),
            "ops[0].field: \"x\" is float32 of shape [3], but",
        ),
        (
            &files,
            json!([{ "op": "resize", "size": 4 }]),
            "ops[0]: \"image\" is undecoded bytes, but resize needs",
        ),
        (
            &image,
            json!([normalize, { "op": "resize", "size": 4 }]),
            "ops[1]: \"image\" is float32 of shape [8, 8, 3], but",
        ),
        (
            &image,
            json!([{ "op": "channels_first" }, { "op": "channels_first" }]),
            "ops[1]: \"image\" is uint8 of shape [3, 8, 8], with",
        ),
        (
            &image,
            json!([{ "op": "resize", "size": 0 }]),
            "ops[0].size: expected an integer from 1 to 65535",
        ),
        (
            &image,
            json!([{ "op": "resize", "size": [60000, 60000] }]),
            "ops[0].size: 60000 x 60000 is over the limit",
        ),
        (
            &image,
            json!([{ "op": "resize", "size": 4, "max_size": 4 }]),
            "ops[0].max_size: must be more",
        ),
        (
            &image,
            crop("size", json!(9)),
            "ops[0]: an image of 8 x 8 is too small for a crop of 9 x 9",
        ),
        (&image, crop("padding", json!(60000)), "ops[0]: an image of 8 x 8 would grow to"),
        (&image, crop("fill", json!([1, 2, 256])), "ops[0].fill[2]: 256 does not fit"),
        (&image, json!([{ "op": "random_hflip", "p": 50 }]), "ops[0].p: expected a probability"),
        (
            &image,
            json!([{ "op": "random_resized_crop", "size": 4, "ratio": [2, 1] }]),
            "ops[0].ratio: expected [least, most]",
        ),
        (
            &image,
            json!([{ "op": "normalize", "mean": [0, 0], "std": 1 }]),
            "ops[0].mean: has 2 values, but",
        ),
        (
            &image,
            json!([{ "op": "normalize", "mean": 0, "std": [1, 0, 1] }]),
            "ops[0].std: cannot divide",
        ),
    ];
    for (memory, ops, start) in cases {
        let message = refusal(memory, ops);
        assert!(message.starts_with(start), "{message}");
    }
}
