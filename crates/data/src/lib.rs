//! The built-in sources and ops: everything that turns an index into a sample.

mod ops;
mod sources;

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
