//! Views, ops and sizes for a source that is not built in, in a worker of the user's own.

use ringfeed_protocol::outline;
use ringfeed_protocol::spec::{Recipe, SpecError};
use ringfeed_source::Source;

use crate::lengths;
use crate::select::Views;

/// Refuses views that are wrong whatever the data.
pub fn check(recipe: &Recipe) -> Result<(), SpecError> {
    Views::parse(&recipe.select()).map(drop)
}

/// As [`crate::index`], for `source`, whose own index is `own`.
pub fn index(
    recipe: &Recipe,
    source: &mut dyn Source,
    digest: outline::Digests,
    own: &[u8],
) -> Result<Vec<u8>, SpecError> {
    let order = Views::parse(&recipe.select())?.order(source, None)?;
    let order = outline::in_blocks(recipe, order, source.shuffle_blocks(), || source.blocks())?;
    Ok(outline::write(&order, lengths::foreign(recipe, source)?.as_ref(), digest, own))
}
