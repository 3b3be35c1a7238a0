//! The rest of a recipe, for a user's source. Ops, views and sizes are `ringfeed-data`'s, which
//! brings the decoders along and so is behind the feature `ops`.

use ringfeed_plan::{Digest, Order};
use ringfeed_protocol::outline::{self, Extent, LengthTable};
use ringfeed_protocol::spec::{Key, LengthsWanted, Recipe, SpecError};

use super::guard::Opened;
use super::{SampleError, Source};

/// The first key that needs the feature.
fn needs_feature(recipe: &Recipe) -> Result<Option<Key>, SpecError> {
    let is_used = |list: &serde_json::Value| list.as_array().is_none_or(|items| !items.is_empty());
    let lists = [recipe.ops(), recipe.select()].into_iter().filter(|list| is_used(list.value));
    Ok(lists.chain(recipe.source().table()?.get("sizes")).next().map(|entry| entry.key))
}

/// Refuses what this build cannot do, and what is wrong whatever the data.
pub fn check(recipe: &Recipe) -> Result<(), SpecError> {
    #[cfg(feature = "ops")]
    return ringfeed_data::foreign::check(recipe);
    #[cfg(not(feature = "ops"))]
    needs_feature(recipe)?.map_or(Ok(()), |key| {
        Err(key.error(
            "this needs a worker that is built with ringfeed's cargo feature \"ops\"; add \
             features = [\"ops\"] to the dependency in its Cargo.toml",
        ))
    })
}

/// The index blob of `source`, whose own part is `own`.
pub fn index(recipe: &Recipe, source: &mut dyn Source, own: &[u8]) -> Result<Vec<u8>, SpecError> {
    // No sample is read for it, since that could cost anything.
    let mut digest = Digest::default();
    ringfeed_source::outward(source, &mut |bytes| digest.bytes(bytes));
    let digests = outline::Digests { data: digest.0, ..Default::default() };
    #[cfg(feature = "ops")]
    if needs_feature(recipe)?.is_some() {
        return ringfeed_data::foreign::index(recipe, source, digests, own);
    }
    let all = Order::of(source.len());
    let order = outline::in_blocks(recipe, all, source.shuffle_blocks(), || source.blocks())?;
    let lengths = match recipe.lengths() {
        LengthsWanted::None => None,
        _ => lengths(source).map_err(|error| recipe.source().error(error))?,
    };
    Ok(outline::write(&order, lengths.as_ref(), digests, own))
}

/// The shapes that `source` tells, if any.
fn lengths(source: &mut dyn Source) -> Result<Option<LengthTable>, SampleError> {
    let mut table = LengthTable::default();
    for (position, field) in source.fields().to_vec().into_iter().enumerate() {
        let extent = |(axis, fixed): (usize, &Option<usize>)| match *fixed {
            Some(fixed) => Ok(Some(Extent::Fixed(fixed))),
            None => Ok(source.extents(position, axis)?.map(|column| table.add_column(column))),
        };
        let axes: Result<Option<_>, SampleError> =
            field.shape.iter().enumerate().map(extent).collect();
        table.fields.push(axes?.filter(|_| !field.is_fixed()));
    }
    Ok(table.fields.iter().any(Option::is_some).then_some(table))
}

/// `source` with the ops.
#[cfg(feature = "ops")]
pub fn apply(recipe: &Recipe, source: Box<dyn Source>) -> Opened {
    ringfeed_data::apply_ops(recipe, source)
}

#[cfg(not(feature = "ops"))]
pub fn apply(recipe: &Recipe, source: Box<dyn Source>) -> Opened {
    check(recipe).map(|()| source)
}
