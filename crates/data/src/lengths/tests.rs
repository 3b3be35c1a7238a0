//! Tests of the table, against what loading gives.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::sync::Arc;

use proptest::{collection::vec, prelude::*, test_runner::RngSeed};
use ringfeed_protocol::spec::StreamSpec;
use serde_json::{Value, json};
use tempfile::{TempDir, tempdir};

use super::*;
use crate::sources::testing::{ragged, save};

struct Data(TempDir);

impl Data {
    fn new() -> Data {
        Data(tempdir().unwrap())
    }

    /// A folder of grey images of these heights, each 2 wide.
    fn images(&self, name: &str, heights: &[usize]) -> Value {
        fs::create_dir_all(self.0.path().join(name).join("class")).unwrap();
        for (number, &height) in heights.iter().enumerate() {
            let mut bytes = Vec::new();
            let encoder = jpeg_encoder::Encoder::new(&mut bytes, 90);
            let grey = jpeg_encoder::ColorType::Luma;
            encoder.encode(&vec![9; 2 * height], 2, height as u16, grey).unwrap();
            fs::write(self.0.path().join(format!("{name}/class/{number:04}.jpg")), bytes).unwrap();
        }
        json!({"kind": "image_folder", "path": name})
    }

    fn sized(&self, source: &Value, name: &str, shape: &[usize], sizes: &[i64]) -> Value {
        save(self.0.path(), name, shape, sizes);
        let mut source = source.clone();
        source["sizes"] = name.into();
        source
    }

    fn recipe(&self, source: &Value, ops: &Value, batch: Value) -> (Recipe, Index) {
        let spec = json!({"source": source, "ops": ops, "batch": batch});
        let recipe = StreamSpec::parse(&spec, self.0.path().into()).unwrap().recipe;
        let index = Arc::new(sources::index(&recipe).unwrap());
        (recipe, index)
    }

    fn table(
        &self,
        source: &Value,
        ops: &Value,
        batch: Value,
    ) -> Result<Option<LengthTable>, String> {
        let (recipe, index) = self.recipe(source, ops, batch);
        let table = table_with_cache(&recipe, &index, Some(&self.0.path().join("cache")));
        table.map_err(|error| {
            error.to_string().replace(&format!("{}/", self.0.path().display()), "")
        })
    }

    fn cached(&self) -> Vec<PathBuf> {
        let entries = fs::read_dir(self.0.path().join("cache")).into_iter().flatten();
        entries.map(|entry| entry.unwrap().path()).collect()
    }
}

fn budget() -> Value {
    json!({"max_elements": 1000})
}

/// The shape of `field` in each sample that is kept.
fn shapes(table: &LengthTable, field: usize) -> Vec<Option<Vec<usize>>> {
    let shape = |sample: usize| {
        let extents = table.fields[field].as_ref().unwrap().iter().map(|extent| match *extent {
            Extent::Fixed(extent) => extent,
            Extent::Column(column) => table.columns[column][sample] as usize,
        });
        table.kept.as_ref().is_none_or(|kept| kept[sample]).then(|| extents.collect())
    };
    (0..table.columns[0].len()).map(shape).collect()
}

fn heights(table: Result<Option<LengthTable>, String>) -> Vec<usize> {
    shapes(&table.unwrap().unwrap(), 0).into_iter().flatten().map(|shape| shape[0]).collect()
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(0), cases: 64, ..Default::default() })]

    #[test]
    fn derived_shapes_are_those_that_loading_gives(
        lengths in vec(0usize..12, 1..300),
        steps in vec((0..4, prop::sample::select(&["tokens", "twin"][..]), 1usize..12), 0..6),
    ) {
        let data = Data::new();
        let source = ragged(data.0.path(), "a", &Vec::from_iter(lengths.iter().map(|&n| vec![7; n])));
        let op = |&(kind, field, n): &(i32, &str, usize)| match kind {
            0 => json!({"op": "truncate", "field": field, "max_length": n}),
            1 => json!({"op": "filter", "field": field, "min_length": n / 3}),
            2 => json!({"op": "filter", "field": field, "max_length": n}),
            _ => json!({"op": "cast", "field": field, "dtype": "int16"}),
        };
        let copy = json!({"op": "copy", "output": "twin"});
        let ops = Value::from_iter([copy].into_iter().chain(steps.iter().map(op)));
        let derived = data.table(&source, &ops, json!({"size": 1})).unwrap().unwrap();
        prop_assert!(data.cached().is_empty());
        prop_assert!(derived.columns.len() == 1 || derived.columns[0] != derived.columns[1]);

        let (recipe, index) = data.recipe(&source, &ops, json!({"size": 1}));
        let chain = ops::apply(&recipe, sources::open(&recipe, index.clone()).unwrap()).unwrap();
        let records = measure::records(&recipe, &index, chain.fields(), lengths.len()).unwrap();
        let measured = measure::table(chain.fields(), chain.filters(), &records);
        prop_assert_eq!(&derived.kept, &measured.kept);
        prop_assert_eq!([0, 1].map(|f| shapes(&derived, f)), [0, 1].map(|f| shapes(&measured, f)));
    }
}

#[test]
fn nothing_is_measured_unless_the_key_or_a_filter_needs_it() {
    let (data, decode) = (Data::new(), json!([{"op": "decode_image"}]));
    let (images, text) = (data.images("a", &[3, 9]), ragged(data.0.path(), "t", &[vec![1]]));
    assert_eq!(data.table(&images, &decode, json!({"size": 2})), Ok(None));
    assert_eq!(data.table(&text, &json!([]), json!({"size": 2, "lengths": "on_load"})), Ok(None));
    let fixed = json!({"kind": "npy", "fields": {"x": "t-values"}});
    assert_eq!(data.table(&fixed, &json!([]), budget()), Ok(None));
    assert!(data.cached().is_empty());

    let crop = json!({"op": "random_crop", "size": 2});
    let ops = json!([decode[0], {"op": "filter", "min_length": 4}, crop]);
    let table = data.table(&images, &ops, json!({"size": 2})).unwrap().unwrap();
    assert_eq!((table.kept, table.fields), (Some(vec![false, true]), vec![None, None]));
}

#[test]
fn the_length_index_is_reused_but_never_stale_or_damaged() {
    let (data, decode) = (Data::new(), json!([{"op": "decode_image"}]));
    let source = data.images("a", &[3, 5, 4]);
    let measure = |ops: &Value| heights(data.table(&source, ops, budget()));
    assert_eq!(measure(&decode), [3, 5, 4]);
    let file = data.cached().remove(0);
    let inode = file.metadata().unwrap().ino();
    assert_eq!(measure(&decode), [3, 5, 4]);
    assert_eq!(file.metadata().unwrap().ino(), inode);

    let whole = fs::read(&file).unwrap();
    for damaged in [&whole[..whole.len() - 4], &[&whole[..whole.len() - 1], &[1]].concat(), b""] {
        fs::write(&file, damaged).unwrap();
        assert_eq!(measure(&decode), [3, 5, 4]);
        assert_eq!(fs::read(&file).unwrap(), whole);
    }

    // The same inode, size and modification time, with another picture.
    let image = data.0.path().join("a/class/0000.jpg");
    let before = image.metadata().unwrap();
    data.images("a", &[6]);
    fs::File::open(&image).unwrap().set_modified(before.modified().unwrap()).unwrap();
    assert_eq!(image.metadata().unwrap().len(), before.len());
    assert_eq!(measure(&decode), [6, 5, 4]);
    assert_eq!(data.cached().len(), 1);
    assert_eq!(measure(&json!([decode[0], {"op": "truncate", "max_length": 5}])), [5, 5, 4]);
}

#[test]
fn a_length_index_is_not_shown_to_a_recipe_that_is_confined() {
    let (data, decode) = (Data::new(), json!([{"op": "decode_image"}]));
    let (source, cache) = (data.images("a", &[3]), data.0.path().join("cache"));
    data.images("secret", &[7]);
    std::os::unix::fs::symlink("../../secret/class/0000.jpg", data.0.path().join("a/class/1.jpg"))
        .unwrap();
    let (mut recipe, index) = data.recipe(&source, &decode, budget());
    assert_eq!(heights(Ok(table_with_cache(&recipe, &index, Some(&cache)).unwrap())), [3, 7]);
    recipe.confine(&[data.0.path().join("a").canonicalize().unwrap()]);
    assert_eq!(table_with_cache(&recipe, &index, Some(&cache)), Ok(None));
}

#[test]
fn a_sample_that_fails_leaves_no_table_and_no_file() {
    let data = Data::new();
    let source = data.images("a", &[3; 300]);
    fs::write(data.0.path().join("a/class/0200.jpg"), "junk").unwrap();
    assert_eq!(data.table(&source, &json!([{"op": "decode_image"}]), budget()), Ok(None));
    assert!(data.cached().is_empty());
}

#[test]
fn sizes_stand_in_for_measuring_where_they_tell_enough() {
    let (data, decode) = (Data::new(), json!({"op": "decode_image"}));
    let (a, b) = (data.images("a", &[3, 8]), data.images("b", &[5]));
    let sized_a = data.sized(&a, "sa", &[2, 3], &[3, 2, 3, 8, 2, 3]);
    let sized_b = data.sized(&b, "sb", &[1, 3], &[5, 2, 3]);
    let both = json!({"kind": "mix", "sources": [sized_a, sized_b]});
    let (cut, long) =
        (json!({"op": "truncate", "max_length": 4}), json!({"op": "filter", "min_length": 5}));
    assert_eq!(heights(data.table(&both, &json!([decode]), budget())), [3, 8, 5]);
    assert_eq!(heights(data.table(&both, &json!([decode, long]), budget())), [8, 5]);
    assert_eq!(heights(data.table(&both, &json!([decode, cut]), budget())), [3, 4, 4]);
    assert!(data.cached().is_empty());

    // Sizes of the cut field cannot tell how long it was before.
    assert_eq!(heights(data.table(&both, &json!([decode, long, cut]), budget())), [4, 4]);
    assert_eq!(data.cached().len(), 1);
    let wrong = data.sized(&b, "sb", &[1, 3], &[6, 2, 3]);
    let partly = json!({"kind": "concat", "sources": [a, wrong]});
    assert_eq!(
        data.table(&partly, &json!([decode]), budget()).unwrap_err(),
        "source.sources[1].sizes: row 0 of sb says 6 for axis 0, but \"image\" of b/class/0000.jpg \
         has 5; write the sizes again from the data"
    );
}

#[test]
fn sizes_that_disagree_are_refused() {
    let data = Data::new();
    let text = ragged(data.0.path(), "t", &[vec![1; 2], vec![1; 5]]);
    let cut = json!([{"op": "truncate", "max_length": 3}]);
    assert_eq!(heights(data.table(&data.sized(&text, "s", &[2], &[2, 5]), &cut, budget())), [2, 3]);
    for (shape, sizes, message) in [
        (&[2][..], &[2, 3][..], "row 1 of s says 3 for axis 0, but \"tokens\" of sample 1 of t-"),
        (&[2, 1], &[-2, 5], "row 0 of s says -2 for axis 0, but a size is from 0 to"),
        (&[3], &[2, 5, 1], "there are 3 sizes in s, but the source has 2 samples"),
        (&[2, 2], &[2, 1, 5, 1], "s gives shapes of rank 2, but \"tokens\" has rank 1"),
        (&[2, 0], &[], "s gives shapes of rank 0"),
        (&[2, 1, 1], &[2, 5], "s has int64 rows of shape [1, 1], but sizes are"),
    ] {
        let error = data.table(&data.sized(&text, "s", shape, sizes), &cut, budget()).unwrap_err();
        assert!(error.starts_with(&format!("source.sizes: {message}")), "{error}");
    }
    let images = data.sized(&data.images("a", &[1]), "s", &[1], &[1]);
    let error = data.table(&images, &json!([]), json!({"size": 1})).unwrap_err();
    assert!(error.contains("name it with batch.key"), "{error}");
}
