//! Stream specs: what their keys set, and that each contradiction is refused at its key.

use ringfeed_array::{DType, Field, Number, Scalar};
use ringfeed_plan::{Batching, Dynamic, Last, Outliers, Overlong, Packing, Rules};
use ringfeed_protocol::spec::{LayoutKeys, LengthsWanted, SpecError, StreamSpec};
use serde_json::{Value, json};

/// A stream with the batch keys `batch` and the lines `stream`, both in TOML.
fn parse(stream: &str, batch: &str) -> Result<StreamSpec, SpecError> {
    let text = format!("source = {{}}\n{stream}\nbatch = {{ {batch} }}");
    StreamSpec::parse(&toml::from_str::<Value>(&text).unwrap(), "/".into())
}

fn batch(keys: &str) -> StreamSpec {
    parse("", keys).unwrap()
}

fn fields() -> Vec<Field> {
    vec![
        Field::fixed("label", DType::U8, &[]),
        Field::array("tokens", DType::I32, vec![None]),
        Field::fixed("image", DType::F32, &[2, 2]),
        Field::fixed("weights", DType::F32, &[8]),
        Field::bytes("text"),
    ]
}

fn layout(keys: &str, fields: &[Field]) -> Result<LayoutKeys, SpecError> {
    batch(keys).layout_keys(fields)
}

#[track_caller]
fn assert_refused<T: std::fmt::Debug>(result: Result<T, SpecError>, key: &str, mentions: &str) {
    let error = result.expect_err(key);
    assert!(error.key.to_string() == key && error.message.contains(mentions), "{error}");
}

#[test]
fn keys_become_rules() {
    assert_eq!(batch("size = 4").rules, Rules::of(Batching::Fixed { size: 4 }));

    let stream = "shuffle = true\nseed = 5\neven = false\nsteps_per_epoch = 9\nselect = [1]";
    let keys = "max_elements = 64, min_elements = 8, max_samples = 3, window = 7, last = 'drop', \
                outliers = 'error', accumulate = 2, pad_to = [32, 16, 32], axis = 'last'";
    let spec = parse(stream, keys).unwrap();
    let budget = Dynamic {
        max_elements: 64,
        min_elements: Some(8),
        max_samples: 3,
        window: 7,
        outliers: Outliers::Error,
    };
    let expected = Rules {
        last: Last::Drop,
        even: false,
        shuffle: Some(5),
        steps_per_epoch: Some(9),
        accumulate: 2,
        pad_to: vec![16, 32],
        ..Rules::of(Batching::Dynamic(budget))
    };
    assert_eq!(spec.rules, expected);
    assert_eq!(spec.recipe.select().value, &json!([1]));
    assert!(spec.batch_last && !spec.hf && !spec.shard_by_rank);

    let keys = "size = 2, pack = 8, format = 'hf', axis = 'first', concat = {}";
    let spec = parse("shard = 'rank'\nsteps_per_epoch = 1", keys).unwrap();
    let packing = Packing { length: 8, size: 2, window: 10_000, overlong: Overlong::Error };
    assert_eq!(spec.rules.batching, Batching::Packed(packing));
    assert!(spec.hf && spec.shard_by_rank && !spec.batch_last);
}

#[test]
fn sizes_rules_and_strategy_cut_batches() {
    let cut =
        |keys: &str, rows| batch(&format!("size = 9, {keys}")).rules.chunks.unwrap().cut(rows);
    assert_eq!(cut("sizes = [4, 1, 2], strategy = 'fewest'", 6), [4, 2]);
    assert_eq!(cut("sizes = [2, 8], rules = ['5:2,2,2', '5:8']", 5), [8]);
    assert_eq!(cut("rules = ['9:8,2']", 3), [2, 2]);
}

#[test]
fn lengths_are_wanted_where_there_is_a_key() {
    let wanted = |keys| batch(keys).recipe.lengths().clone();
    assert_eq!(wanted("size = 1"), LengthsWanted::IfKnown);
    assert_eq!(wanted("size = 1, key = 'x'"), LengthsWanted::Key(Some("x".into())));
    assert_eq!(wanted("max_elements = 9, lengths = 'on_load'"), LengthsWanted::None);
    for keys in ["max_elements = 9", "size = 1, pack = 9", "size = 1, pad_to = [9]"] {
        assert_eq!(wanted(keys), LengthsWanted::Key(None));
    }
}

#[test]
fn contradictory_batch_keys_are_refused() {
    for (keys, key, mentions) in [
        ("", "size", "max_elements"),
        ("pack = 8", "size", "batch.pack"),
        ("max_element = 8", "max_element", "\"max_elements\""),
        ("max_elements = 512, min_elements = 1024", "max_elements", "min_elements (1024)"),
        ("max_elements = 8, pack = 8, size = 1", "pack", "max_elements"),
        ("max_elements = 8, size = 1", "size", "max_samples"),
        ("max_elements = 8, last = 'pad'", "last", "batch.size"),
        ("max_elements = 8, pad_to = [16]", "pad_to", "outlier"),
        ("max_elements = 0", "max_elements", "from 1"),
        ("max_elements = 8, window = 16777217", "window", "16777216"),
        ("size = 65536, pack = 65536", "pack", "cu_seqlens"),
    ] {
        assert_refused(parse("", keys), &format!("batch.{key}"), mentions);
    }
    for (keys, key, mentions) in [
        ("min_elements = 1", "min_elements", "no effect"),
        ("max_samples = 1", "max_samples", "no effect"),
        ("outliers = 'drop'", "outliers", "no effect"),
        ("window = 5", "window", "max_elements or batch.pack"),
        ("overlong = 'split'", "overlong", "batch.pack"),
        ("pack_fields = ['x']", "pack_fields", "batch.pack"),
        ("strategy = 'fewest'", "strategy", "batch.sizes"),
        ("pack = 8, concat = { x = 0 }", "concat", "batch.pack"),
        ("sizes = [4], concat = { x = 0 }", "concat", "batch.sizes"),
        ("axis = 'last', concat = { x = 0 }", "concat", "batch.axis"),
        ("format = 'hf', concat = { x = 0 }", "concat", "batch.format"),
        ("pack = 8, axis = 'last'", "axis", "batch.pack"),
        ("format = 'hf', axis = 'last'", "axis", "batch.format"),
        ("pack = 8, pad_to = [8]", "pad_to", "batch.pack"),
        ("concat = { x = -1 }", "concat.x", "from 0"),
        ("sizes = []", "sizes", "found 0"),
        ("sizes = [4, 0]", "sizes[1]", "from 1"),
        ("pad_to = [-4]", "pad_to[0]", "from 1"),
        ("sizes = [1, 16777216], strategy = 'fewest'", "sizes", "fewest"),
        ("sizes = [4], rules = ['4:4', 'junk']", "rules[1]", "junk"),
        ("sizes = [4], rules = ['5:2,2,2']", "rules[0]", "batch.sizes"),
        ("rules = []", "rules", "at least one"),
        ("format = 'tf'", "format", "hf"),
        ("accumulate = 0", "accumulate", "from 1"),
    ] {
        assert_refused(parse("", &format!("size = 4, {keys}")), &format!("batch.{key}"), mentions);
    }
}

#[test]
fn ranks_that_shard_cannot_count_on_each_other() {
    assert_refused(parse("shard = 'rank'", "size = 4"), "shard", "steps_per_epoch");
    assert_refused(parse("steps_per_epoch = 0", "size = 4"), "steps_per_epoch", "from 1");
    let sharded = |keys| parse("shard = 'rank'\nsteps_per_epoch = 5", keys);
    assert_refused(sharded("size = 4, sizes = [4]"), "shard", "batch.sizes");
    assert_refused(sharded("size = 4, accumulate = 2"), "shard", "batch.accumulate");
}

#[test]
fn the_key_is_inferred_only_where_one_is_needed() {
    let key = |keys, fields: &[Field]| layout(keys, fields).map(|layout| layout.key);
    assert_eq!(key("size = 4", &fields()), Ok(None));
    assert_eq!(key("size = 4, key = 'image'", &fields()), Ok(Some(2)));
    assert_eq!(key("max_elements = 4", &fields()), Ok(Some(1)));
    assert_eq!(key("max_elements = 4", &fields()[2..3]), Ok(Some(0)));
    assert_refused(key("max_elements = 4", &fields()[2..]), "batch.key", "image, weights");
}

#[test]
fn fields_get_their_pads_axes_and_packing() {
    let keys = "max_elements = 9, pad = { tokens = -1 }, concat = { tokens = 0, image = 1 }";
    assert_eq!(batch(keys).rules.concat, Some(0));
    let keys = layout(keys, &fields()).unwrap();
    assert_eq!(keys.concat, [None, Some(0), Some(1), None, None]);
    assert_eq!(Some(keys.pads[1]), Scalar::new(DType::I32, Number::Int(-1)));
    assert_eq!(keys.packed, [false; 5]);

    let packed = layout("size = 1, pack = 9, pack_fields = ['weights']", &fields());
    assert_eq!(packed.unwrap().packed, [false, true, false, true, false]);
    let labelled = ["labels", "tokens"].map(|name| Field::array(name, DType::I64, vec![None]));
    let hf = layout("size = 1, pack = 9, key = 'tokens', format = 'hf'", &labelled);
    assert_eq!(hf.unwrap().packed, [true, true]);
}

#[test]
fn keys_that_do_not_fit_the_fields_are_refused() {
    for (keys, key, mentions) in [
        ("key = 'token'", "key", "\"tokens\""),
        ("key = 'text'", "key", "bytes"),
        ("pad = { label = -1 }", "pad.label", "uint8"),
        ("pad = { text = 0 }", "pad.text", "bytes"),
        ("concat = { label = 0 }", "concat.label", "no axis 0"),
        ("key = 'label', pad_to = [4]", "pad_to", "label"),
        ("concat = { tokens = 0 }, pad_to = [4]", "pad_to", "concat"),
        ("concat = { image = 0 }, pad_to = [4]", "key", "\"tokens\""),
        ("key = 'image', pack = 4", "pack", "one axis"),
        ("pack = 4, pack_fields = ['label']", "pack_fields[0]", "one axis"),
        ("pack = 4, pack_fields = ['weights'], format = 'hf'", "pack_fields[0]", "deliver"),
        ("key = 'weights', format = 'hf'", "format", "float32"),
        ("key = 'label', format = 'hf'", "format", "one axis"),
    ] {
        let result = layout(&format!("size = 4, {keys}"), &fields());
        assert_refused(result, &format!("batch.{key}"), mentions);
    }
    let taken = [Field::array("position_ids", DType::I32, vec![None])];
    assert_refused(layout("size = 4, pack = 4", &taken), "batch.pack", "position_ids");
}
