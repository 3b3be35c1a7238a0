//! The built-in sources, and the table that finds one by its `kind`.
//!
//! A source works in two steps. `index` runs in one worker: it checks the spec and the data, and
//! writes down what each sample is. `open` runs in every worker and believes the index, so that
//! they all agree even if the data changes meanwhile.

mod file;
mod folder;
mod npy;
mod order;
mod paths;
mod report;
#[cfg(test)]
mod testing;

use std::path::Path;

use ringfeed_protocol::spec::{Recipe, SpecError, Table};
use ringfeed_source::{Index, Source};
use serde::{Serialize, de::DeserializeOwned};

type Opened = Result<Box<dyn Source>, SpecError>;

#[derive(Clone)]
struct Kind {
    /// Takes the source's table, and the folder at which relative paths start.
    index: fn(&Table, &Path) -> Result<Vec<u8>, SpecError>,
    open: fn(&Table, Index) -> Opened,
}

const KINDS: &[(&str, Kind)] = &[
    ("image_folder", Kind { index: folder::index, open: folder::open }),
    ("npy", Kind { index: npy::index, open: npy::open }),
];

pub fn index(recipe: &Recipe) -> Result<Vec<u8>, SpecError> {
    let table = recipe.source().table()?;
    (table.require("kind")?.choice(KINDS)?.index)(&table, recipe.base())
}

pub fn open(recipe: &Recipe, index: Index) -> Opened {
    let table = recipe.source().table()?;
    (table.require("kind")?.choice(KINDS)?.open)(&table, index)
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
