//! The ops, on sources in memory. tests/python compares them with Pillow and torchvision.

mod faults;
mod fields;
mod files;
mod geometry;
mod memory;
mod numbers;
mod sequences;

use memory::{Array, Group, Memory};
use proptest::test_runner::{Config, RngSeed};
use ringfeed_source::{DType, Field, SampleError, Source};
use serde_json::Value;

fn seeded(cases: u32) -> Config {
    Config { cases, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}

/// The fields of each of `indices`, loaded as one group.
fn load(source: &mut dyn Source, indices: &[u64]) -> Result<Vec<Vec<Array>>, SampleError> {
    let (mut group, fields) = (Group::new(source.fields(), indices.len()), source.fields().len());
    source.get_into(indices, &mut group)?;
    Ok((0..indices.len()).map(|row| (0..fields).map(|f| group.array(row, f)).collect()).collect())
}

/// The first field of the first sample after `ops`.
fn first(memory: &Memory, ops: Value) -> Result<Array, SampleError> {
    Ok(load(&mut *memory.ops(ops).unwrap(), &[0])?.remove(0).remove(0))
}

fn refusal(memory: &Memory, ops: Value) -> String {
    memory.ops(ops).err().expect("the spec is refused").to_string()
}

/// Bytes that look random, and depend on `seed` alone.
fn noise(len: usize, seed: u64) -> Vec<u8> {
    let byte = |at| ringfeed_plan::key(ringfeed_plan::Purpose::Op, &[seed, at]) as u8;
    (0..len as u64).map(byte).collect()
}

/// `count` uint8 arrays of noise, in the field `image`.
fn images(shape: &[usize], count: u64) -> Memory {
    let image = |seed| Array::new(shape, &noise(shape.iter().product(), seed));
    Memory::default().with(Field::fixed("image", DType::U8, shape), (0..count).map(image))
}

/// `ops`, with a copy of `image` after each, which keeps them from being fused. The copies stand
/// where `fused` has ops that do nothing, so random ops have the same places in both lists.
fn fused_and_unfused(ops: &[Value]) -> [Value; 2] {
    let with = |between: &dyn Fn(usize) -> Value| {
        let pairs = ops.iter().enumerate().flat_map(|(n, op)| {
            let mut op = op.clone();
            op["field"] = "image".into();
            [op, between(n)]
        });
        Value::Array(pairs.collect())
    };
    [
        with(&|_| serde_json::json!({ "op": "keep", "fields": ["image"] })),
        with(&|n| serde_json::json!({ "op": "copy", "field": "image", "output": format!("{n}") })),
    ]
}
