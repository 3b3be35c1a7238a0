//! The built-in sources, and the table that finds one by its `kind`.
//!
//! A source works in two steps. `index` runs in one worker: it checks the spec and the data, and
//! writes down what each sample is. `open` runs in every worker and believes the index, so that
//! they all agree even if the data changes meanwhile.

mod arrays;
pub mod braces;
pub mod cache;
#[cfg(test)]
mod changes;
pub mod file;
mod folder;
pub mod gate;
mod join;
pub mod junk;
pub mod npy;
pub mod order;
mod packed;
pub mod parallel;
pub mod paths;
pub mod probe;
mod ragged;
pub mod report;
pub mod shards;
mod starts;
#[cfg(feature = "arrow")]
mod tables;
mod tar;
#[cfg(test)]
pub mod testing;
#[cfg(test)]
mod tests;
mod text;
mod tokens;

use std::collections::BTreeSet;
use std::path::Path;

use bincode::error::DecodeError;
use ringfeed_plan::Digest;
use ringfeed_protocol::spec::{Entry, Recipe, SpecError, Table};
use ringfeed_source::{Index, Source};
use serde::{Serialize, de::DeserializeOwned};

use self::arrays::{Arrays, Npz, Safetensors};
pub use self::folder::file_names;
use self::gate::Gate;
pub use self::join::members;
use crate::files::Object;

/// The default of `max_file_size`.
pub const DEFAULT_MAX_FILE_SIZE: u64 = 256 << 20;

/// The field that a source's classes are about.
pub const CLASS_FIELD: &str = "label";

/// A source that knows its files, so that what is measured of it can be cached.
pub trait Builtin: Source {
    /// Visits every local file that the samples come from.
    fn files(&self, visit: &mut dyn FnMut(&Path));

    /// The same for those that are not local.
    fn remote_objects(&self, _visit: &mut dyn FnMut(&Object)) {}

    /// Feeds the data's digest what its index tells of the content, wherever that lies.
    fn fingerprint(&self, _digest: &mut Digest) {}

    /// Whether the digest may load a sample. A source with a fingerprint has no need of that.
    fn is_probed(&self, _index: u64) -> bool {
        true
    }
}

type Opened = Result<Box<dyn Builtin>, SpecError>;

#[derive(Clone)]
struct Kind {
    index: fn(&Table, &Gate) -> Result<Vec<u8>, SpecError>,
    open: fn(&Table, Index, &Gate) -> Opened,
}

const fn sharded<F: shards::Format>() -> Kind {
    Kind { index: shards::index::<F>, open: shards::open::<F> }
}

const KINDS: &[(&str, Kind)] = &[
    #[cfg(feature = "arrow")]
    ("arrow", sharded::<tables::Tables<tables::Ipc>>()),
    #[cfg(not(feature = "arrow"))]
    ("arrow", LACKING),
    ("audio_folder", Kind { index: folder::index, open: folder::open }),
    (
        "command",
        Kind { index: |table, _| Err(elsewhere(table)), open: |table, _, _| Err(elsewhere(table)) },
    ),
    ("concat", Kind { index: join::concat, open: join::open }),
    ("csv", sharded::<text::Csv>()),
    ("image_folder", Kind { index: folder::index, open: folder::open }),
    ("jsonl", sharded::<text::Jsonl>()),
    ("lines", sharded::<text::Lines>()),
    ("mix", Kind { index: join::mix, open: join::open }),
    ("npy", Kind { index: npy::index, open: npy::open }),
    ("npz", sharded::<Arrays<Npz>>()),
    #[cfg(feature = "parquet")]
    ("parquet", sharded::<tables::Tables<tables::Parquet>>()),
    #[cfg(not(feature = "parquet"))]
    ("parquet", LACKING),
    ("ragged", Kind { index: ragged::index, open: ragged::open }),
    ("safetensors", sharded::<Arrays<Safetensors>>()),
    ("tar", sharded::<tar::Tar>()),
    ("tokens", Kind { index: tokens::index, open: tokens::open }),
];

/// A kind that the cargo feature of the same name would give.
#[cfg_attr(feature = "parquet", allow(dead_code))]
const LACKING: Kind = {
    fn lacking<T>(table: &Table) -> Result<T, SpecError> {
        let kind = table.require("kind")?;
        Err(kind.error(format!("this build of ringfeed lacks the cargo feature {}", kind.value)))
    }
    Kind { index: |table, _| lacking(table), open: |table, _, _| lacking(table) }
};

/// The kind `command` is in the table only so that it is suggested.
fn elsewhere(table: &Table) -> SpecError {
    table.key.child("kind").error("only its own program can open a source of the kind \"command\"")
}

pub fn index(recipe: &Recipe) -> Result<Vec<u8>, SpecError> {
    index_table(&recipe.source().table()?, &Gate::of(recipe))
}

pub fn open(recipe: &Recipe, index: Index) -> Result<Box<dyn Source>, SpecError> {
    Ok(open_table(&recipe.source().table()?, index, &Gate::of(recipe))?)
}

/// For a mix: each source's length and its weight. The weights add up to 1.
pub fn mix(recipe: &Recipe, index: &Index) -> Result<Option<Vec<(u64, f64)>>, SpecError> {
    join::shares(&recipe.source().table()?, index, &Gate::of(recipe))
}

fn index_table(table: &Table, gate: &Gate) -> Result<Vec<u8>, SpecError> {
    (table.require("kind")?.choice(KINDS)?.index)(table, gate)
}

pub fn open_table(table: &Table, index: Index, gate: &Gate) -> Opened {
    (table.require("kind")?.choice(KINDS)?.open)(table, index, gate)
}

fn is_kind(table: &Table, name: &str) -> bool {
    table.get("kind").is_some_and(|kind| kind.value == name)
}

/// Makes the extents `known` cover `other` too.
fn widen(known: &mut [Option<usize>], other: impl IntoIterator<Item = Option<usize>>) {
    known.iter_mut().zip(other).for_each(|(own, new)| *own = own.filter(|_| *own == new));
}

/// The key `columns`, unless it is left out.
fn columns(table: &Table) -> Result<Option<Vec<String>>, SpecError> {
    table.maybe("columns", distinct_strings)
}

fn distinct_strings(entry: &Entry) -> Result<Vec<String>, SpecError> {
    let (mut strings, mut seen) = (Vec::new(), BTreeSet::new());
    for item in entry.list()? {
        let string = item.str()?;
        if !seen.insert(string) {
            return Err(item.error(format!("{string:?} is in the list twice")));
        }
        strings.push(string.into());
    }
    if strings.is_empty() {
        return Err(entry.error("the list is empty; leave the key out to get the default"));
    }
    Ok(strings)
}

/// Writes the part of an index that does not grow with the number of samples.
fn encode(summary: &impl Serialize) -> Vec<u8> {
    bincode::serde::encode_to_vec(summary, bincode::config::standard())
        .expect("a summary holds only numbers, strings and lists")
}

fn try_decode<T: DeserializeOwned>(bytes: &[u8]) -> Result<T, DecodeError> {
    bincode::serde::decode_from_slice(bytes, bincode::config::standard()).map(|(value, _)| value)
}

fn decode<T: DeserializeOwned>(table: &Table, bytes: &[u8]) -> Result<T, SpecError> {
    try_decode(bytes)
        .map_err(|error| table.key.error(format!("the index is not this source's: {error}")))
}
