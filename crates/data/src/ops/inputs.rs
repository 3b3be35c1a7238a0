//! The files that ops are made from, such as a tokenizer. Their content counts as part of the data.

use std::path::PathBuf;

use ringfeed_plan::Digest;
use ringfeed_protocol::outline;
use ringfeed_protocol::spec::{Entry, Recipe, SpecError};
use ringfeed_source::Index;

use crate::files::{self, Limit};
use crate::sources::gate::Gate;

/// An op, its key that names a file, and the file's name if the key names a folder.
const INPUTS: &[(&str, &str, &str)] = &[("tokenize", "tokenizer", "tokenizer.json")];

const LIMIT: Limit = Limit { bytes: 256 << 20, key: None };

/// The path and the content of the file that `entry` names, or of `usual` in that folder.
pub fn read(entry: &Entry, usual: &str, gate: &Gate) -> Result<(PathBuf, Vec<u8>), SpecError> {
    let mut path = files::from_base(gate.base(), entry.str()?);
    if !files::is_url(&path) && gate.metadata(&path).is_ok_and(|found| found.is_dir()) {
        path.push(usual);
    }
    let mut bytes = Vec::new();
    let into = &mut bytes;
    let room = |size| {
        let into = into;
        into.resize(size, 0);
        Ok(&mut into[..])
    };
    files::read_whole(&path, gate, LIMIT, room).map_err(|error| entry.error(error))?;
    Ok((path, bytes))
}

/// A digest of all such files, or 0 if there is none. Saved states hold it. One that cannot be read
/// is left to its op, which says more about it.
pub fn digest(recipe: &Recipe) -> Result<u64, SpecError> {
    let (gate, mut digest) = (Gate::of(recipe), Digest::default());
    for op in recipe.ops().list()? {
        for (_, key, usual) in INPUTS.iter().filter(|(name, ..)| op.value["op"] == *name) {
            if let Some((_, bytes)) =
                op.table()?.get(key).and_then(|it| read(&it, usual, &gate).ok())
            {
                digest.bytes(&bytes);
            }
        }
    }
    Ok(digest.0)
}

/// Refuses files that are not those from when `index` was made. Call it after making the ops.
pub fn confirm(recipe: &Recipe, index: &Index) -> Result<(), SpecError> {
    let now = digest(recipe)?;
    if outline::digests(index).is_none_or(|earlier| earlier.ops == now) {
        return Ok(());
    }
    Err(recipe.ops().error(
        "the tokenizer's file was changed after the loader attached; make a new loader to use it",
    ))
}
