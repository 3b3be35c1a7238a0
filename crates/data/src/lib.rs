//! The built-in sources and ops: everything that turns an index into a sample.

mod buffer;
mod image;
mod ops;
mod simd;
mod sources;

use std::time::Duration;

pub use ops::apply as apply_ops;
use ringfeed_protocol::spec::{Recipe, SpecError};
use ringfeed_source::{Index, Source};

/// Finds out what `recipe`'s source holds. One worker does this, and all get the result.
pub fn index(recipe: &Recipe) -> Result<Vec<u8>, SpecError> {
    sources::index(recipe)
}

/// Opens `recipe`'s source, with its ops applied to every sample.
pub fn open(recipe: &Recipe, index: Index) -> Result<Box<dyn Source>, SpecError> {
    ops::apply(recipe, sources::open(recipe, index)?)
}

/// Loads `samples` in this process, and returns the total time of each stage: "source" for reading
/// them, then each op or fused run of ops, such as "decode_image + resize".
pub fn profile(
    recipe: &Recipe,
    index: Index,
    samples: &[u64],
) -> Result<Vec<(String, Duration)>, String> {
    let source = sources::open(recipe, index).map_err(|error| error.to_string())?;
    ops::profile(recipe, source, samples)
}
