//! The keys of a stream that workers read.

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{Entry, Key, SpecError, Table};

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
    #[serde(with = "json_text")]
    length_field: Value,
    seed: u64,
    shuffle_blocks: Option<u64>,
    is_shared: bool,
    cache_bytes: u64,
    /// Not a `PathBuf`, which serde writes only if it is UTF-8.
    base: OsString,
    roots: Option<Vec<OsString>>,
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

/// The kinds of worker that a trainer may bring.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Crew {
    Python,
    Command,
}

impl Recipe {
    pub(super) fn parse(
        stream: &Table<'_>,
        lengths: LengthsWanted,
        base: PathBuf,
    ) -> Result<Recipe, SpecError> {
        let list =
            |name| stream.get(name).map_or(Value::Array(Vec::new()), |all| all.value.clone());
        let source = stream.require("source")?.value.clone();
        let length_field = stream.require("batch")?.table()?.maybe("length_field", |name| {
            if source["kind"] == "command" {
                return Err(name.error(
                    "cannot go with a source of the kind \"command\"; have that tell its lengths \
                     with Source::extents, or give it a sizes file",
                ));
            }
            name.str()
        })?;
        let cache_bytes = stream.or("cache", 0, |size| match size.size()? {
            1.. if source["kind"] == "command" => Err(size.error(
                "cannot go with a source of the kind \"command\", whose samples may differ in each \
                 epoch",
            )),
            bytes => Ok(bytes),
        })?;
        Ok(Recipe {
            source,
            ops: list("ops"),
            select: list("select"),
            lengths,
            length_field: length_field.into(),
            seed: stream.or("seed", 0, |seed| seed.int(0..=u64::MAX))?,
            shuffle_blocks: super::stream::shuffle_blocks(stream)?,
            is_shared: stream.or("share", false, Entry::bool)?,
            cache_bytes,
            base: base.into(),
            roots: None,
        })
    }

    /// Allows it only the files under `roots`, which are absolute and have no links in them.
    pub fn confine(&mut self, roots: &[PathBuf]) {
        self.roots = Some(roots.iter().map(OsString::from).collect());
    }

    /// The only folders that may be read for it, if it is another user's.
    pub fn roots(&self) -> Option<Vec<PathBuf>> {
        Some(self.roots.as_ref()?.iter().map(PathBuf::from).collect())
    }

    /// The workers that it needs, if it has the user's code, which never runs in the daemon's.
    pub fn crew(&self) -> Option<Crew> {
        if self.source["kind"] == "command" {
            return Some(Crew::Command);
        }
        self.ops.as_array()?.iter().any(|op| op["op"] == "python").then_some(Crew::Python)
    }

    /// The list of index views, which may be empty.
    pub fn select(&self) -> Entry<'_> {
        Entry { key: Key::of(&["select"]), value: &self.select }
    }

    pub fn lengths(&self) -> &LengthsWanted {
        &self.lengths
    }

    /// The name of the source's field that stands in for the lengths. With one, nothing is measured.
    pub fn length_field(&self) -> Option<Entry<'_>> {
        let value = Some(&self.length_field).filter(|name| !name.is_null())?;
        Some(Entry { key: Key::of(&["batch", "length_field"]), value })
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

    /// 0 for a stream that is not shuffled; `None` if the source is to choose.
    pub fn shuffle_blocks(&self) -> Option<u64> {
        self.shuffle_blocks
    }

    pub fn is_shared(&self) -> bool {
        self.is_shared
    }

    /// 0 for a stream with no cache.
    pub fn cache_bytes(&self) -> u64 {
        self.cache_bytes
    }

    /// For comparing recipes whose files are known to be the same.
    pub fn forget_base(&mut self) {
        self.base.clear();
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
