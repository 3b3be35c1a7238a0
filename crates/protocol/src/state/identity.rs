//! What a saved position is a position in: the spec and the data, as far as they decide the batches.
//!
//! It is made from the spec as written, and not from what a release parses it into. The tables here
//! may gain entries for new keys, but an entry that changes would refuse states that users have.

use std::collections::{BTreeMap, BTreeSet};

use ringfeed_plan::{Digest, Rank};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::outline::Outline;

/// Keys that do not change the batches, or only say where the data lies.
const STREAM_IGNORED: &[&str] =
    &["prefetch", "hang_seconds", "on_error", "max_errors", "share", "on_lag", "cache"];
const SOURCE_IGNORED: &[&str] = &[
    "path",
    "values",
    "offsets",
    "sizes",
    "max_file_size",
    "command",
    "args",
    "workers",
    "max_expansion",
    "max_line_size",
];
const OP_IGNORED: &[&str] = &["tokenizer", "max_file_size"];
const PYTHON_IGNORED: &[&str] = &["fn", "args", "workers", "deterministic"];

/// To write one of these out is no difference.
const DEFAULTS: &[(&str, &str)] = &[
    ("shuffle", "false"),
    ("seed", "0"),
    ("even", "true"),
    ("shard", "batch"),
    ("batch.last", "keep"),
    ("batch.window", "10000"),
    ("batch.outliers", "keep"),
    ("batch.axis", "first"),
    ("batch.overlong", "error"),
    ("batch.accumulate", "1"),
];

/// Longer tables and lists are kept as one value, and a longer value as its digest.
const MAX_PARTS: usize = 16;
const MAX_TEXT: usize = 64;

const MAX_DIFFERENCES: usize = 4;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Identity {
    /// Values as text, by keys such as `ops[1].size`.
    #[serde(with = "one_text")]
    spec: BTreeMap<String, String>,
    samples: u64,
    data: String,
    /// Under `shard = "rank"`: the rank and the world size.
    shard: Option<(u32, u32)>,
}

impl Identity {
    pub fn new(spec: &Value, outline: &Outline, shard: Option<Rank>) -> Identity {
        let mut spec = canonical(spec);
        strip(&mut spec);
        let mut flat = BTreeMap::new();
        for (key, value) in spec.as_object().into_iter().flatten() {
            flatten(key, value, &mut flat);
        }
        flat.retain(|key, text| !DEFAULTS.contains(&(key, text)));
        Identity {
            spec: flat,
            samples: outline.order.len(),
            data: format!("{:016x}", outline.digests.data),
            shard: shard.map(|rank| (rank.index(), rank.world_size())),
        }
    }

    /// How `self` differs from the present one. It reads on after "is from".
    pub fn difference(&self, now: &Identity) -> Option<String> {
        let keys: BTreeSet<_> = self.spec.keys().chain(now.spec.keys()).collect();
        let changed = keys.into_iter().filter(|&key| self.spec.get(key) != now.spec.get(key));
        let tell =
            |key: &String| format!("{key} was {} and is {}", self.value(key), now.value(key));
        let changes: Vec<_> = changed.take(MAX_DIFFERENCES).map(tell).collect();
        Some(match (self.shard, now.shard) {
            _ if !changes.is_empty() => format!("another spec: {}", changes.join(", ")),
            _ if self.samples != now.samples => {
                format!("other data: there were {} samples and are {}", self.samples, now.samples)
            }
            _ if self.data != now.data => format!(
                "other data: there are still {} samples, but their names, types or contents differ",
                now.samples
            ),
            (Some((rank, size)), Some(here)) if (rank, size) != here => format!(
                "rank {rank} at world size {size}, and this is rank {} at world size {}; under \
                 shard = \"rank\" each rank has a state of its own",
                here.0, here.1
            ),
            _ => return None,
        })
    }

    fn value(&self, key: &str) -> &str {
        let default = || DEFAULTS.iter().find(|(name, _)| *name == key).map(|(_, text)| *text);
        self.spec.get(key).map(String::as_str).or_else(default).unwrap_or("not set")
    }
}

/// Checkpoints that store a table key by key read back only the keys that a new loader's state has.
mod one_text {
    use std::collections::BTreeMap;

    use serde::{Deserialize, Deserializer, Serializer, de::Error};

    pub fn serialize<S: Serializer>(
        table: &BTreeMap<String, String>,
        out: S,
    ) -> Result<S::Ok, S::Error> {
        out.serialize_str(&serde_json::json!(table).to_string())
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(
        input: D,
    ) -> Result<BTreeMap<String, String>, D::Error> {
        serde_json::from_str(&String::deserialize(input)?).map_err(D::Error::custom)
    }
}

/// With keys sorted, nulls left out, 1.0 as 1, and other floats as text that no library chooses.
fn canonical(value: &Value) -> Value {
    match value {
        Value::Object(table) => {
            let sorted: BTreeMap<_, _> =
                table.iter().filter(|(_, value)| !value.is_null()).collect();
            Map::from_iter(sorted.into_iter().map(|(key, value)| (key.clone(), canonical(value))))
                .into()
        }
        Value::Array(items) => items.iter().map(canonical).collect(),
        _ => match value.as_f64() {
            Some(float) if value.is_f64() && float == float as i32 as f64 => (float as i32).into(),
            Some(float) if value.is_f64() => float.to_string().into(),
            _ => value.clone(),
        },
    }
}

fn remove(table: &mut Value, keys: &[&str]) {
    if let Some(table) = table.as_object_mut() {
        table.retain(|key, _| !keys.contains(&key.as_str()));
    }
}

fn items<'a>(table: &'a mut Value, key: &str) -> impl Iterator<Item = &'a mut Value> {
    table.get_mut(key).and_then(Value::as_array_mut).into_iter().flatten()
}

fn strip(spec: &mut Value) {
    remove(spec, STREAM_IGNORED);
    spec.get_mut("batch").into_iter().for_each(|batch| remove(batch, &["lengths"]));
    spec.get_mut("source").into_iter().for_each(strip_source);
    items(spec, "ops").for_each(|op| remove(op, OP_IGNORED));
    items(spec, "ops").filter(|op| op["op"] == "python").for_each(|op| remove(op, PYTHON_IGNORED));
}

fn strip_source(source: &mut Value) {
    remove(source, SOURCE_IGNORED);
    if let Some(fields) = source.get_mut("fields")
        && let Some(paths) = fields.as_object()
    {
        *fields = paths.keys().cloned().collect();
    }
    items(source, "sources").for_each(strip_source);
}

fn flatten(key: &str, value: &Value, out: &mut BTreeMap<String, String>) {
    match value {
        Value::Object(table) if table.len() <= MAX_PARTS => {
            table.iter().for_each(|(name, value)| flatten(&format!("{key}.{name}"), value, out));
        }
        Value::Array(items) if items.len() <= MAX_PARTS && items.iter().all(Value::is_object) => {
            items
                .iter()
                .zip(0..)
                .for_each(|(item, at)| flatten(&format!("{key}[{at}]"), item, out));
        }
        _ => {
            let mut text = value.as_str().map_or_else(|| value.to_string(), String::from);
            if text.len() > MAX_TEXT {
                let mut digest = Digest::default();
                digest.bytes(text.as_bytes());
                text = format!("#{:016x}", digest.0);
            }
            out.insert(key.into(), text);
        }
    }
}
