//! Tests of the views' keys and errors, on a source made of letters.

use ringfeed_source::{DType, Field, Rows, SampleError};
use serde_json::{Value, json};

use super::*;

/// Samples with a class, and a score that is half the index, or NaN for sample 3. It writes its
/// bytes whether they are wanted or not.
struct Letters {
    letters: &'static [u8],
    fields: [Field; 3],
    classes: [String; 3],
}

impl Source for Letters {
    fn fields(&self) -> &[Field] {
        &self.fields
    }

    fn len(&self) -> u64 {
        self.letters.len() as u64
    }

    fn get_into(&mut self, indices: &[u64], rows: &mut dyn Rows) -> Result<(), SampleError> {
        for (row, &index) in indices.iter().enumerate() {
            let letter = self.letters[index as usize];
            let unreadable = || SampleError::new(format!("cannot read sample {index}"));
            rows.column(0)[row] = letter.checked_sub(b'a').ok_or_else(unreadable)?;
            let score = if index == 3 { f32::NAN } else { index as f32 / 2.0 };
            rows.row(row, 1, &[1])?.copy_from_slice(&score.to_ne_bytes());
            rows.row(row, 2, &[row])?.fill(letter);
        }
        Ok(())
    }

    fn classes(&self) -> &[String] {
        &self.classes
    }
}

fn order(letters: &'static str, mix: &[(u64, f64)], views: Value) -> Result<Order, String> {
    let fields = [
        Field::fixed("label", DType::U8, &[]),
        Field::fixed("score", DType::F32, &[1]),
        Field::bytes("text"),
    ];
    let classes = ["a", "b", "c"].map(String::from);
    let mut source = Letters { letters: letters.as_bytes(), fields, classes };
    let views = Views::parse(&Entry { key: Key::of(&["select"]), value: &views });
    let mix = (!mix.is_empty()).then(|| mix.to_vec());
    views.and_then(|views| views.order(&mut source, mix)).map_err(|error| error.to_string())
}

fn pass(order: Order) -> Vec<u64> {
    order.at(0, 0..order.len()).iter().map(|pick| pick.sample).collect()
}

fn selected(letters: &'static str, views: Value) -> Vec<u64> {
    pass(order(letters, &[], views).unwrap())
}

#[test]
fn each_view_reads_its_keys() {
    for (view, samples) in [
        (json!({"view": "split", "fraction": 0.7, "part": 1}), &[4][..]),
        (json!({"view": "split", "fraction": 0.4, "part": 0, "stratify": "label"}), &[0, 1]),
        (json!({"view": "split", "fraction": 0.6, "part": 1, "stratify": "label"}), &[2, 3]),
        (json!({"view": "fold", "k": 3, "index": 1, "part": 0}), &[0, 1, 4]),
        (json!({"view": "oversample", "field": "label"}), &[0, 1, 2, 3, 4, 4]),
        (json!({"view": "filter", "field": "label", "values": [0, "b"]}), &[0, 3, 4]),
        (json!({"view": "filter", "field": "score", "min": 0.5}), &[1, 2, 4]),
        (json!({"view": "filter", "field": "score", "max": 1, "values": [1, 2]}), &[2]),
        (json!({"view": "range", "start": 3}), &[3, 4]),
        (json!({"view": "range", "stop": 0}), &[]),
        (json!({"view": "indices", "indices": [4, 0, 4]}), &[4, 0, 4]),
    ] {
        assert_eq!(selected("accab", json!([view])), samples, "{view}");
    }
    assert_eq!(selected("accab", json!([{"view": "undersample", "field": "label"}])).len(), 3);
}

#[test]
fn a_view_reads_only_the_samples_that_it_is_given() {
    let oversample = json!({"view": "oversample", "field": "label"});
    assert_eq!(selected("!aab", json!([{"view": "range", "start": 1}, oversample])), [1, 2, 3, 3]);
    let error = order("!aab", &[], json!([oversample])).unwrap_err();
    assert_eq!(error, "select[0].field: cannot read sample 0");
}

#[test]
fn views_apply_to_each_source_of_a_mix() {
    let only = |class| json!([{"view": "filter", "field": "label", "values": [class]}]);
    let shares = [(3, 0.5), (0, 0.0), (4, 0.5)];
    assert_eq!(pass(order("abacaca", &shares, only("a")).unwrap()), [0, 4, 2, 6]);
    let error = order("abacaca", &shares, only("b")).unwrap_err();
    assert!(error.starts_with("select: no sample of source.sources[2] is left"), "{error}");
    let error = order("abacaca", &shares, json!([{"view": "range", "stop": 4}])).unwrap_err();
    assert!(error.starts_with("select[0].stop: in source.sources[0], 4 is too large"), "{error}");
}

#[test]
fn bad_input_names_its_key() {
    for (view, start) in [
        (json!("split"), ": expected a table"),
        (json!({"fraction": 0.5}), ".view: this key is required"),
        (json!({"view": "spilt"}), ".view: unknown value \"spilt\"; the nearest is \"split\""),
        (json!({"view": "split", "fracton": 0.5}), ".fracton: unknown key"),
        (json!({"view": "split", "fraction": 90, "part": 0}), ".fraction: expected a number from"),
        (json!({"view": "split", "fraction": 0.5, "part": 2}), ".part: expected 0 for"),
        (json!({"view": "split", "fraction": 0.5, "part": 0, "seed": 1}), ".seed: a seed does"),
        (json!({"view": "split", "fraction": 0.5, "part": 0, "stratify": true}), ".stratify: exp"),
        (json!({"view": "fold", "k": 0, "index": 0, "part": 0}), ".k: expected an integer from 2"),
        (json!({"view": "fold", "k": 3, "index": 3, "part": 0}), ".index: expected an integer"),
        (json!({"view": "fold", "k": 6, "index": 0, "part": 0}), ".k: 6 is too large for the 5"),
        (json!({"view": "oversample", "field": "lable"}), ".field: unknown value \"lable\""),
        (json!({"view": "undersample", "field": "text"}), ".field: \"text\" is not a single"),
        (json!({"view": "filter", "field": "label"}), ": say which samples"),
        (json!({"view": "filter", "field": "label", "values": [-1]}), ".values[0]: -1 does not"),
        (json!({"view": "filter", "field": "label", "values": ["d"]}), ".values[0]: unknown"),
        (json!({"view": "filter", "field": "score", "min": 2, "max": 1}), ".max: 1 is less than"),
        (json!({"view": "range", "start": 3, "stop": 2}), ".stop: expected an integer from 3"),
        (json!({"view": "range", "start": 6}), ".start: 6 is too large"),
        (json!({"view": "indices", "indices": [0, -1]}), ".indices[1]: expected an integer"),
        (json!({"view": "indices", "indices": [0, 5]}), ".indices[1]: 5 is too large"),
    ] {
        let error = order("accab", &[], json!([view])).unwrap_err();
        assert!(error.starts_with(&format!("select[0]{start}")), "{error}");
    }
    for views in [json!({"view": "range"}), json!(vec![json!({"view": "range"}); MAX_VIEWS + 1])] {
        assert!(order("accab", &[], views).unwrap_err().starts_with("select: "));
    }
}
