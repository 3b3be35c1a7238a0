//! The built-in sources, and the table that finds one by its `kind`.
//!
//! A source works in two steps. `index` runs in one worker: it checks the spec and the data, and
//! writes down what each sample is. `open` runs in every worker and believes the index, so that
//! they all agree even if the data changes meanwhile.

pub mod cache;
#[cfg(test)]
mod changes;
pub mod file;
mod folder;
pub mod gate;
mod join;
pub mod npy;
mod order;
mod packed;
pub mod parallel;
mod paths;
pub mod probe;
mod ragged;
pub mod report;
mod starts;
#[cfg(test)]
pub mod testing;
#[cfg(test)]
mod tests;
mod tokens;

use std::path::Path;

use ringfeed_protocol::spec::{Recipe, SpecError, Table};
use ringfeed_source::{Index, Source};
use serde::{Serialize, de::DeserializeOwned};

pub use self::folder::file_names;
use self::gate::Gate;
pub use self::join::members;

/// A source that knows its files, so that what is measured of it can be cached.
pub trait Builtin: Source {
    /// Visits every file that the samples come from.
    fn files(&self, visit: &mut dyn FnMut(&Path));
}

type Opened = Result<Box<dyn Builtin>, SpecError>;

#[derive(Clone)]
struct Kind {
    index: fn(&Table, &Gate) -> Result<Vec<u8>, SpecError>,
    open: fn(&Table, Index, &Gate) -> Opened,
}

const KINDS: &[(&str, Kind)] = &[
    (
        "command",
        Kind { index: |table, _| Err(elsewhere(table)), open: |table, _, _| Err(elsewhere(table)) },
    ),
    ("concat", Kind { index: join::concat, open: join::open }),
    ("image_folder", Kind { index: folder::index, open: folder::open }),
    ("mix", Kind { index: join::mix, open: join::open }),
    ("npy", Kind { index: npy::index, open: npy::open }),
    ("ragged", Kind { index: ragged::index, open: ragged::open }),
    ("tokens", Kind { index: tokens::index, open: tokens::open }),
];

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
pub(crate) fn mix(recipe: &Recipe, index: &Index) -> Result<Option<Vec<(u64, f64)>>, SpecError> {
    join::shares(&recipe.source().table()?, index, &Gate::of(recipe))
}

fn index_table(table: &Table, gate: &Gate) -> Result<Vec<u8>, SpecError> {
    (table.require("kind")?.choice(KINDS)?.index)(table, gate)
}

pub fn open_table(table: &Table, index: Index, gate: &Gate) -> Opened {
    (table.require("kind")?.choice(KINDS)?.open)(table, index, gate)
}

/// Writes the part of an index that does not grow with the number of samples.
fn encode(summary: &impl Serialize) -> Vec<u8> {
    bincode::serde::encode_to_vec(summary, bincode::config::standard())
        .expect("a summary holds only numbers, strings and lists")
}

fn decode<T: DeserializeOwned>(table: &Table, bytes: &[u8]) -> Result<T, SpecError> {
    bincode::serde::decode_from_slice(bytes, bincode::config::standard())
        .map(|(summary, _)| summary)
        .map_err(|error| table.key.error(format!("the index is not this source's: {error}")))
}
