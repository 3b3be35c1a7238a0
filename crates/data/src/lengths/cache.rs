//! The length index: measured records, kept in the user's cache folder.
//!
//! A file's name is a digest of the source and the ops, and it holds a digest of the data's state
//! followed by the records. So measuring changed data replaces the file.

use std::path::{Path, PathBuf};
use std::thread;

use ringfeed_array::Field;
use ringfeed_protocol::spec::Recipe;
use ringfeed_source::Index;

use super::measure;
use crate::freshness::State;
use crate::sources::gate::Gate;
use crate::sources::{Builtin, cache};

/// Raise the number with any change to the records, or to the shapes that an op makes.
const FORMAT: &str = concat!("ringfeed lengths 1 ", env!("CARGO_PKG_VERSION"));

pub fn folder() -> Option<PathBuf> {
    cache::folder("lengths")
}

/// The records of `source`, which `ops` names and which give `fields`. Unless they are stored,
/// `measure` finds them.
///
/// Give the source's own `index` if the records come of running the ops, and so depend on the files
/// that those load.
pub fn stored_or(
    recipe: &Recipe,
    source: &dyn Builtin,
    index: Option<&Index>,
    (ops, fields): (&str, &[Field]),
    folder: Option<&Path>,
    measure: impl FnOnce() -> Result<Vec<u32>, String>,
) -> Result<Vec<u32>, String> {
    let gate = Gate::of(recipe);
    let (spec, base, scope) = (recipe.source().value, gate.base(), gate.scope());
    let name = cache::name(format!("{FORMAT} {spec} {ops} {base:?} {scope}").as_bytes());
    let (len, before) = (source.len() as usize, State::of(recipe, source, index, &gate));
    let folder = folder.filter(|_| before.settling.is_some());
    let stored = folder.and_then(|folder| cache::read(&folder.join(&name)));
    let stored = stored.as_deref().and_then(|body| body.strip_prefix(&before.digest));
    if let Some(records) =
        stored.filter(|records| records.len() == 4 * len * measure::width(fields))
    {
        return Ok(records.as_chunks().0.iter().map(|word| u32::from_le_bytes(*word)).collect());
    }
    thread::sleep(before.settling.unwrap_or_default());
    let records = measure()?;
    if State::of(recipe, source, index, &gate).digest != before.digest {
        return Err("the data changed while it was measured".into());
    }
    before.gap.inspect(|why| tracing::warn!("every attach measures the lengths: {why}"));
    if folder.is_some() {
        let words = records.iter().flat_map(|word| word.to_le_bytes());
        let body = Vec::from_iter(before.digest.into_iter().chain(words));
        if let Err(warning) = cache::store(folder, &name, &body, "measures the lengths") {
            tracing::warn!("{warning}");
        }
    }
    Ok(records)
}
