//! The built-in sources and ops: everything that turns an index into a sample.

#![cfg_attr(test, allow(clippy::disallowed_methods))]

#[cfg(feature = "audio")]
mod audio;
mod buffer;
mod digest;
mod files;
pub mod foreign;
mod freshness;
mod image;
mod lengths;
mod ops;
mod progress;
mod select;
mod simd;
mod sources;
mod stamps;

use std::sync::Arc;
use std::time::Duration;

pub use ops::tokenize::{Detokenizer, detokenizer};
pub use ops::{apply as apply_ops, python};
use ringfeed_protocol::outline;
use ringfeed_protocol::spec::{Recipe, SpecError};
use ringfeed_source::{Index, Source};
use sources::gate::Gate;
pub use sources::shards::{bad_files, tolerate_bad_files};

/// Finds out what `recipe`'s source holds, and returns its [`outline`] followed by the source's own
/// index. One worker does this, and all get the result.
pub fn index(recipe: &Recipe) -> Result<Vec<u8>, SpecError> {
    let (own, order, digest) = list(recipe)?;
    Ok(outline::write(&order, lengths::table(recipe, &own)?.as_ref(), digest, (*own).as_ref()))
}

/// The source's own index, the samples that the views select, and the data's digest.
fn list(recipe: &Recipe) -> Result<(Index, ringfeed_plan::Order, outline::Digests), SpecError> {
    // First, so that a slip in the views does not wait for a large folder to be listed.
    let views = select::Views::parse(&recipe.select())?;
    let own: Index = Arc::new(sources::index(recipe)?);
    let (table, gate) = (recipe.source().table()?, Gate::of(recipe));
    let mut source = sources::open_table(&table, Arc::clone(&own), &gate)?;
    let order = views.order(&mut *source, sources::mix(recipe, &own)?)?;
    let order = outline::in_blocks(recipe, order, source.shuffle_blocks(), || source.blocks())?;
    let digest = digest::of(recipe, &own, &mut *source)?;
    let stamps = stamps::of(recipe, &own, &*source, &order);
    Ok((own, order, outline::Digests { stamps, ..digest }))
}

/// Opens `recipe`'s source, with its ops applied to every sample. Views do not change it: they only
/// decide which of its samples are asked for.
pub fn open(recipe: &Recipe, index: Index) -> Result<Box<dyn Source>, SpecError> {
    let source = ops::apply(recipe, open_source(recipe, index.clone())?)?;
    ops::inputs::confirm(recipe, &index).map(|()| source)
}

/// Loads `samples` in this process, and returns the total time of each stage: "source" for reading
/// them, then each op or fused run of ops, such as "decode_image + resize".
pub fn profile(
    recipe: &Recipe,
    index: Index,
    samples: &[u64],
) -> Result<Vec<(String, Duration)>, String> {
    let source = open_source(recipe, index).map_err(|error| error.to_string())?;
    ops::profile(recipe, source, samples)
}

fn open_source(recipe: &Recipe, index: Index) -> Result<Box<dyn Source>, SpecError> {
    let own = outline::source_index(index);
    sources::open(recipe, own.ok_or_else(|| recipe.source().error("the index is damaged"))?)
}
