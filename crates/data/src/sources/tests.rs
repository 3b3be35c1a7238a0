//! Tests of `ragged`, `tokens`, `concat` and `mix`. The Python tests compare with NumPy itself.

use std::fs;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use proptest::{collection::vec, prelude::*, sample, test_runner::RngSeed};
use serde_json::{Value, json};
use tempfile::tempdir;

use super::testing::{numbers, ragged, save, table};
use super::*;

fn indexed(folder: &Path, source: &Value) -> Result<Index, String> {
    Ok(Arc::new(
        index_table(&table(source), &Gate::unconfined(folder))
            .map_err(|error| error.to_string())?,
    ))
}

fn opened(folder: &Path, source: &Value) -> Box<dyn Builtin> {
    open_table(&table(source), indexed(folder, source).unwrap(), &Gate::unconfined(folder)).unwrap()
}

fn refusal(folder: &Path, source: Value) -> String {
    indexed(folder, &source).err().unwrap().replace(&format!("{}/", folder.display()), "")
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(0), cases: 64, ..Default::default() })]

    #[test]
    fn joined_sources_read_as_their_samples_end_to_end(
        lists in vec(vec(vec(any::<i64>(), 0..9), 0..6), 3),
        flat in vec(any::<i64>(), 4..20),
        (length, stride) in (1usize..5, 1usize..6),
        picks in vec(any::<sample::Index>(), 0..50),
    ) {
        let temp = tempdir().unwrap();
        let [_, _, last] = [0, 1, 2].map(|n| ragged(temp.path(), ["a0", "a1", "b"][n], &lists[n]));
        let shards = json!({"kind": "ragged", "values": "a*-values", "offsets": "a*-offsets"});
        fs::write(temp.path().join("raw"), bytemuck::cast_slice(&flat)).unwrap();
        let tokens = json!({
            "kind": "tokens", "path": ["raw", "raw"], "dtype": "int64", "length": length, "stride": stride
        });
        let inner = json!({"kind": "concat", "sources": [tokens, last]});
        let mut source = opened(temp.path(), &json!({"kind": "concat", "sources": [shards, inner]}));

        let windows: Vec<_> = flat.windows(length).step_by(stride).map(<[_]>::to_vec).collect();
        let all = [&lists[0][..], &lists[1], &windows, &windows, &lists[2]].concat();
        prop_assert_eq!(source.len(), all.len() as u64);
        let indices: Vec<_> = picks.iter().map(|pick| pick.index(all.len()) as u64).collect();
        let expected: Vec<_> = indices.iter().map(|&at| vec![all[at as usize].clone()]).collect();
        prop_assert_eq!(numbers(&mut *source, &indices).unwrap(), expected);
        let extents = source.extents(0, 0).unwrap().unwrap();
        prop_assert!(extents.iter().map(|&extent| extent as usize).eq(all.iter().map(Vec::len)));
    }
}

#[test]
fn offsets_are_checked_and_measured_across_the_pieces_of_a_scan() {
    let temp = tempdir().unwrap();
    let mut offsets: Vec<i64> = (0..40_000).map(|n| n * 3 / 2).collect();
    save(temp.path(), "v", &[60_000], &Vec::from_iter(0..60_000));
    save(temp.path(), "o", &[offsets.len()], &offsets);
    let spec = json!({"kind": "ragged", "values": "v", "offsets": "o"});
    let mut source = opened(temp.path(), &spec);
    let extents = source.extents(0, 0).unwrap().unwrap();
    assert!(extents.into_iter().eq((0..39_999).map(|n| 1 + n % 2)));
    let loaded = numbers(&mut *source, &Vec::from_iter(0..39_999)).unwrap();
    assert!(loaded.concat().concat().into_iter().eq(0..offsets[39_999]));
    assert!(source.warnings()[0].contains("are in no sample"));

    offsets[16_384] = 5;
    save(temp.path(), "o", &[offsets.len()], &offsets);
    let error = refusal(temp.path(), spec);
    assert!(error.contains("offset 16384 of o is 5, so the offsets go backwards"), "{error}");
}

#[test]
fn offsets_that_change_unseen_cannot_reach_outside_the_values() {
    let temp = tempdir().unwrap();
    let mut source = opened(temp.path(), &ragged(temp.path(), "a", &[vec![1, 2]]));
    let file = fs::File::options().write(true).open(temp.path().join("a-offsets")).unwrap();
    let before = file.metadata().unwrap();
    file.write_all_at(&i64::MAX.to_ne_bytes(), before.len() - 8).unwrap();
    file.set_modified(before.modified().unwrap()).unwrap();
    let error = numbers(&mut *source, &[0]).unwrap_err().to_string();
    assert!(error.contains("a-offsets: the file was changed"), "{error}");
}

#[test]
fn fixed_fields_are_matched_by_name_and_reach_their_rows() {
    let temp = tempdir().unwrap();
    // The wide rows are loaded one at a time, and the narrow ones together.
    for width in [0, 2, 20_000] {
        let row = |n: i64| Vec::from_iter(n..n + width as i64);
        for (name, first) in [("a", 0), ("b", 3)] {
            let rows: Vec<_> = (first..first + 3).flat_map(row).collect();
            save(temp.path(), &format!("{name}x"), &[3, width], &rows);
            save(temp.path(), &format!("{name}y"), &[3], &[first, first + 1, first + 2]);
        }
        let fields = [json!({"x": "ax", "y": "ay"}), json!({"y": "by", "x": "bx"})];
        let sources = fields.map(|fields| json!({"kind": "npy", "fields": fields}));
        let mut source = opened(temp.path(), &json!({"kind": "mix", "sources": sources}));
        for indices in [&[4, 0, 5, 2, 2, 3][..], &[1, 2, 3, 4], &[5]] {
            let expected = indices.iter().map(|&n| vec![row(n as i64), vec![n as i64]]);
            assert!(numbers(&mut *source, indices).unwrap().into_iter().eq(expected));
        }
    }
}

#[test]
fn joined_folders_share_their_classes_and_blame_the_first_sample() {
    let temp = tempdir().unwrap();
    for class in ["a/cat", "a/dog", "b/ant", "b/dog"] {
        fs::create_dir_all(temp.path().join(class)).unwrap();
        fs::write(temp.path().join(class).join("1.jpg"), "x").unwrap();
    }
    let sources = ["a", "b"].map(|path| json!({"kind": "image_folder", "path": path}));
    let mut source = opened(temp.path(), &json!({"kind": "concat", "sources": sources}));
    assert_eq!(source.classes(), ["ant", "cat", "dog"]);
    let loaded = numbers(&mut *source, &[3, 0, 2, 1]).unwrap();
    assert_eq!(Vec::from_iter(loaded.iter().map(|fields| fields[1][0])), [2, 1, 0, 2]);

    fs::remove_file(temp.path().join("a/cat/1.jpg")).unwrap();
    fs::remove_file(temp.path().join("b/dog/1.jpg")).unwrap();
    let error = numbers(&mut *source, &[1, 3, 0]).unwrap_err().to_string();
    assert!(error.contains("b/dog/1.jpg"), "{error}");
}

#[test]
fn a_mix_tells_its_lengths_and_normalised_weights() {
    let temp = tempdir().unwrap();
    let [a, b] = [("a", 2), ("b", 5)].map(|(name, n)| ragged(temp.path(), name, &vec![vec![1]; n]));
    let shares = |source: Value| {
        join::shares(
            &table(&source),
            &indexed(temp.path(), &source).unwrap(),
            &Gate::unconfined(temp.path()),
        )
        .unwrap()
    };
    let weighted = json!({"kind": "mix", "sources": [a, b], "weights": [3, 1]});
    assert_eq!(shares(weighted).unwrap(), [(2, 0.75), (5, 0.25)]);
    assert_eq!(shares(json!({"kind": "mix", "sources": [a, b]})).unwrap(), [(2, 0.5), (5, 0.5)]);
    assert_eq!(shares(json!({"kind": "concat", "sources": [a, b]})), None);
}

#[test]
fn sources_that_cannot_be_joined_are_refused() {
    let temp = tempdir().unwrap();
    let (a, empty) = (ragged(temp.path(), "a", &[vec![1]]), ragged(temp.path(), "e", &[]));
    let npy = |name: &str| json!({"kind": "npy", "fields": {name: "a-values"}});
    let mix = |second: &Value, weights| json!({"kind": "mix", "sources": [a, second], "weights": weights});
    for (source, message) in [
        (
            mix(&npy("x"), json!(null)),
            "sources[1]: this source has the fields \"x\", but source.so",
        ),
        (mix(&npy("tokens"), json!(null)), "sources[1]: field \"tokens\" is int64 of rank 0 here"),
        (mix(&mix(&a, json!(null)), json!(null)), "sources[1].kind: a mix cannot be inside"),
        (mix(&empty, json!([1, 1])), "sources[1]: this source has no samples"),
        (mix(&a, json!([1])), "weights: expected one for each of 2 sources, found 1"),
        (mix(&a, json!([1, -1])), "weights[1]: expected a finite number that is not negative"),
        (mix(&a, json!([0, 0])), "weights: the sum is 0"),
        (mix(&a, json!([1e308, 1e308])), "weights: the sum is inf"),
        (json!({"kind": "concat", "sources": []}), "sources: the list is empty"),
    ] {
        let error = refusal(temp.path(), source);
        assert!(error.starts_with(&format!("source.{message}")), "{error}");
    }
}
