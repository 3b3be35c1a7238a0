//! Times chains of ops on one core, with the data in memory.
//!
//! `cargo bench -p ringfeed-data --bench ops -- FOLDER [FILTER]` uses up to 500 of the JPEGs under
//! FOLDER, and runs the chains whose names contain FILTER.

#![allow(clippy::disallowed_methods)]

#[expect(dead_code)]
#[path = "../tests/ops/memory.rs"]
mod memory;

use std::time::Instant;

use memory::{Array, Group, Memory};
use ringfeed_source::{DType, Field};
use serde_json::{Value, json};

const ROUNDS: u64 = 5;

/// The median time of a sample over the rounds, in microseconds.
fn time(memory: &Memory, ops: Value, group_len: usize) -> f64 {
    let mut source = memory.ops(ops).unwrap();
    let indices: Vec<_> = (0..source.len()).collect();
    let is_fixed = source.fields().iter().all(Field::is_fixed);
    let mut group = Group::new(source.fields(), group_len);
    let round = |epoch| {
        source.set_epoch(epoch);
        let start = Instant::now();
        for indices in indices.chunks(group_len) {
            if !is_fixed {
                group = Group::new(source.fields(), group_len);
            }
            source.get_into(indices, &mut group).unwrap();
        }
        start.elapsed().as_secs_f64() * 1e6 / indices.len() as f64
    };
    let mut times: Vec<_> = (0..ROUNDS).map(round).collect();
    times.sort_by(f64::total_cmp);
    times[times.len() / 2]
}

fn photos(folder: &str) -> Memory {
    let pattern = format!("{}/**/*.[jJ][pP]*[gG]", glob::Pattern::escape(folder));
    let paths: Vec<_> = glob::glob(&pattern).unwrap().flatten().collect();
    assert!(!paths.is_empty(), "no file matches {pattern}");
    let spread = paths.iter().step_by(paths.len().div_ceil(500));
    Memory::files(spread.map(|path| std::fs::read(path).unwrap()))
}

fn arrays(dtype: DType, shape: &[usize], len: usize) -> Memory {
    let field = Field::fixed("x", dtype, shape);
    let array = Array::new(shape, &vec![1u8; field.fixed_bytes().unwrap()]);
    Memory::default().with(field, vec![array; len])
}

fn main() {
    let mut arguments = std::env::args().skip(1).filter(|argument| !argument.starts_with("--"));
    let photos = arguments.next().map(|folder| photos(&folder));
    let filter = arguments.next().unwrap_or_default();
    let report = |name: &str, memory: &Memory, ops, group_len| {
        if name.contains(&filter) {
            println!("{name:<50}{:>10.3} us", time(memory, ops, group_len));
        }
    };
    let decode = json!({ "op": "decode_image" });
    let crop = json!({ "op": "random_resized_crop", "size": 224 });
    let (flip, split) = (json!({ "op": "random_hflip" }), json!({ "op": "channels_first" }));
    let (mean, std) = ([0.485, 0.456, 0.406], [0.229, 0.224, 0.225]);
    let normalize = json!({ "op": "normalize", "mean": mean, "std": std });
    if let Some(photos) = &photos {
        let (resize, centre) =
            (json!({ "op": "resize", "size": 256 }), json!({ "op": "center_crop", "size": 224 }));
        report("photos: whole decode", photos, json!([decode]), 1);
        report("photos: train, uint8", photos, json!([decode, crop, flip]), 16);
        report("photos: train, float32", photos, json!([decode, crop, flip, split, normalize]), 16);
        report("photos: evaluate, uint8", photos, json!([decode, resize, centre]), 16);
    }
    let pixels = arrays(DType::U8, &[375, 500, 3], 64);
    report("375 x 500 x 3: random_resized_crop, flip", &pixels, json!([crop, flip]), 16);
    let pixels = arrays(DType::U8, &[224, 224, 3], 64);
    report("224 x 224 x 3: no ops", &pixels, json!([]), 16);
    report("224 x 224 x 3: flip", &pixels, json!([{ "op": "random_hflip", "p": 1 }]), 16);
    report("224 x 224 x 3: channels_first", &pixels, json!([split]), 16);
    report("224 x 224 x 3: normalize", &pixels, json!([normalize]), 16);
    let pad = json!({ "op": "random_crop", "size": 32, "padding": 4 });
    let pixels = arrays(DType::U8, &[32, 32, 3], 4096);
    report("32 x 32 x 3: padded random_crop, flip", &pixels, json!([pad, flip]), 256);
    let rows = arrays(DType::F32, &[64], 65_536);
    report("64 floats: no ops", &rows, json!([]), 256);
    for dtype in ["float16", "bfloat16"] {
        let ops = json!([{ "op": "cast", "dtype": dtype }]);
        report(&format!("64 floats: cast to {dtype}"), &rows, ops, 256);
    }
    let ops = json!([{ "op": "normalize", "mean": vec![1.0; 64], "std": vec![2.0; 64] }]);
    report("64 floats: normalize", &rows, ops, 256);
}
