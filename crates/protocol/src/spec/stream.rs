//! The keys of a stream.

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use ringfeed_array::{Field, FieldKind, Number, Scalar};
use ringfeed_plan::{FixedPlan, Last, Rank};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::table::suggest;
use super::{Entry, Key, SpecError};

/// The most slots that a ring may have.
pub const MAX_PREFETCH: usize = 1024;

/// The most samples that a batch may have. Its indices alone then take 128 MiB.
const MAX_BATCH: u32 = 1 << 24;

/// The part of a spec that workers read: how an index becomes a sample.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Recipe {
    #[serde(with = "json_text")]
    source: Value,
    #[serde(with = "json_text")]
    ops: Value,
    #[serde(with = "json_text")]
    select: Value,
    lengths: LengthsWanted,
    seed: u64,
    /// Not a `PathBuf`, which serde writes only if it is UTF-8.
    base: OsString,
}

/// What the plan wants to know of the samples' shapes before they are loaded.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum LengthsWanted {
    /// `lengths = "on_load"`.
    None,
    /// Whatever the source can tell without loading, and which samples the ops filter out.
    IfKnown,
    /// Also the shapes of the key field, even if they must be measured. With no name, the key is
    /// the only array whose shape varies, or else the only field.
    Key(Option<String>),
}

impl Recipe {
    /// The list of index views, which may be empty.
    pub fn select(&self) -> Entry<'_> {
        Entry { key: Key::of(&["select"]), value: &self.select }
    }

    pub fn lengths(&self) -> &LengthsWanted {
        &self.lengths
    }

    pub fn source(&self) -> Entry<'_> {
        Entry { key: Key::of(&["source"]), value: &self.source }
    }

    /// The list of ops, which may be empty.
    pub fn ops(&self) -> Entry<'_> {
        Entry { key: Key::of(&["ops"]), value: &self.ops }
    }

    pub fn seed(&self) -> u64 {
        self.seed
    }

    /// The absolute folder at which relative paths start.
    pub fn base(&self) -> &Path {
        Path::new(&self.base)
    }
}

/// bincode cannot read a value that describes itself, so JSON crosses as text.
mod json_text {
    use serde::{Deserialize, Deserializer, Serializer, de::Error};
    use serde_json::Value;

    pub fn serialize<S: Serializer>(value: &Value, out: S) -> Result<S::Ok, S::Error> {
        out.serialize_str(&value.to_string())
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(input: D) -> Result<Value, D::Error> {
        serde_json::from_str(&String::deserialize(input)?).map_err(D::Error::custom)
    }
}

/// A stream's spec, checked as far as is possible without opening its data.
#[derive(Clone, Debug, PartialEq)]
pub struct StreamSpec {
    pub recipe: Recipe,
    pub prefetch: Option<usize>,
    /// `lengths = "on_load"`: take the windowed path even where shapes are known.
    pub on_load: bool,
    shuffle: bool,
    even: bool,
    size: u32,
    last: Last,
    pad: Vec<(String, Number)>,
}

impl StreamSpec {
    pub fn parse(spec: &Value, base: PathBuf) -> Result<StreamSpec, SpecError> {
        let stream = Entry { key: Key::default(), value: spec }.table()?;
        stream.allow(&["source", "ops", "batch", "shuffle", "seed", "even", "prefetch"])?;
        let recipe = Recipe {
            source: stream.require("source")?.value.clone(),
            ops: stream.get("ops").map_or(Value::Array(Vec::new()), |ops| ops.value.clone()),
            select: stream.get("select").map_or(Value::Array(Vec::new()), |all| all.value.clone()),
            lengths: LengthsWanted::IfKnown,
            seed: stream.or("seed", 0, |seed| seed.int(0..=u64::MAX))?,
            base: base.into(),
        };
        let batch = stream.require("batch")?.table()?;
        batch.allow(&["size", "last", "lengths", "pad"])?;
        let lasts = [("keep", Last::Keep), ("drop", Last::Drop), ("pad", Last::Pad)];
        let lengths = [("index", false), ("on_load", true)];
        Ok(StreamSpec {
            recipe,
            prefetch: stream.or("prefetch", None, |n| n.int(1..=MAX_PREFETCH).map(Some))?,
            on_load: batch.or("lengths", false, |word| word.choice(&lengths))?,
            shuffle: stream.or("shuffle", false, Entry::bool)?,
            even: stream.or("even", true, Entry::bool)?,
            size: batch.require("size")?.int(1..=MAX_BATCH)?,
            last: batch.or("last", Last::Keep, |word| word.choice(&lasts))?,
            pad: batch.or("pad", Vec::new(), |pad| {
                pad.table()?.entries().map(|(name, n)| Ok((name.into(), n.number()?))).collect()
            })?,
        })
    }

    /// The batches that `rank` gets from a source of `len` samples.
    pub fn plan(&self, len: u64, rank: Rank) -> FixedPlan {
        let shuffle = self.shuffle.then_some(self.recipe.seed);
        FixedPlan { len, size: self.size, last: self.last, even: self.even, shuffle, rank }
    }

    /// The pad value of each of `fields`.
    pub fn pad_values(&self, fields: &[Field]) -> Result<Vec<Scalar>, SpecError> {
        let mut values: Vec<_> = fields.iter().map(|field| Scalar::zero(field.dtype)).collect();
        for (name, number) in &self.pad {
            let key = Key::of(&["batch", "pad", name]);
            let Some(position) = fields.iter().position(|field| field.name == *name) else {
                let names = fields.iter().map(|field| field.name.as_str());
                return Err(key.error(format!("no such field; {}", suggest(name, names))));
            };
            let Field { dtype, kind, .. } = fields[position];
            if kind != FieldKind::Array {
                return Err(key.error("this field holds bytes, which are never padded"));
            }
            values[position] = Scalar::new(dtype, *number)
                .ok_or_else(|| key.error(format!("{number} does not fit the field's {dtype}")))?;
        }
        Ok(values)
    }
}
