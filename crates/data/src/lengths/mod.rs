//! Finding each sample's shapes, and whether the ops keep it, before any is loaded for a batch.
//!
//! The source is asked first, then its `sizes` file. What the plan needs beyond those is measured,
//! unless `batch.length_field` stands in for it.

mod cache;
mod column;
mod derive;
mod forked;
mod measure;
mod sizes;
#[cfg(test)]
mod tests;

use std::path::Path;

use ringfeed_array::Field;
use ringfeed_protocol::outline::{Extent, LengthTable};
use ringfeed_protocol::spec::{LengthsWanted, Recipe, SpecError, implied_key};
use ringfeed_source::{Index, Source};

use self::derive::Facts;
pub use self::forked::Forked;
use self::sizes::Sizes;
use crate::sources::gate::Gate;
use crate::{ops, sources};

/// A table that would take more than this part of the memory is not made.
const MEMORY_SHARE: u64 = 4;

/// What is known of the samples' shapes after the ops. `index` is the source's own.
pub fn table(recipe: &Recipe, index: &Index) -> Result<Option<LengthTable>, SpecError> {
    let shapes = table_with_cache(recipe, index, cache::folder().as_deref())?;
    with_stand_ins(recipe, index, shapes)
}

/// `shapes`, with the values of `batch.length_field` if there is one.
pub fn with_stand_ins(
    recipe: &Recipe,
    index: &Index,
    shapes: Option<LengthTable>,
) -> Result<Option<LengthTable>, SpecError> {
    let Some(name) = recipe.length_field() else { return Ok(shapes) };
    let stand_ins = Some(column::stand_ins(recipe, index, &name)?);
    Ok(Some(LengthTable { stand_ins, kept: None, ..shapes.unwrap_or_default() }))
}

fn table_with_cache(
    recipe: &Recipe,
    index: &Index,
    cache: Option<&Path>,
) -> Result<Option<LengthTable>, SpecError> {
    let (spec, gate) = (recipe.source().table()?, Gate::of(recipe));
    let mut source = sources::open_table(&spec, index.clone(), &gate)?;
    let sizes = Sizes::find(&spec, index, &gate)?;
    table_of(recipe, &mut *source, &sizes, |fields| {
        let source = sources::open_table(&spec, index.clone(), &gate).ok()?;
        let ops = recipe.ops().value.to_string();
        let measure = || measure::records(recipe, index, fields, source.len() as usize);
        cache::stored_or(recipe, &*source, Some(index), (&ops, fields), cache, measure)
            .inspect_err(|why| tracing::warn!("{}", no_index(why)))
            .ok()
    })
}

/// [`table`] for a source of the user's own. Nothing shows when its data changes, so a measurement
/// could not be kept, and none is made.
pub fn foreign(recipe: &Recipe, source: &mut dyn Source) -> Result<Option<LengthTable>, SpecError> {
    let mut sizes = Sizes::default();
    sizes.add(&recipe.source().table()?, &Gate::of(recipe), 0, source.len())?;
    table_of(recipe, source, &sizes, |_| None)
}

/// `measured` takes the fields after the ops, and gives their records.
fn table_of(
    recipe: &Recipe,
    source: &mut dyn Source,
    sizes: &Sizes,
    measured: impl FnOnce(&[Field]) -> Option<Vec<u32>>,
) -> Result<Option<LengthTable>, SpecError> {
    let (name, needs_key) = match recipe.lengths() {
        LengthsWanted::None => return Ok(None),
        LengthsWanted::IfKnown => (None, false),
        LengthsWanted::Key(name) => (name.as_deref(), true),
    };
    let trace = ops::trace(recipe, source.fields())?;
    let fields: Vec<_> = trace.fields.iter().map(|(field, _)| field.clone()).collect();
    let key = match name {
        Some(name) => fields.iter().position(|field| field.name == name),
        None => implied_key(&fields),
    };
    if is_too_large(source.len(), &fields) {
        return Ok(None);
    }

    let mut facts = Facts::new(&mut *source, recipe.source().key);
    match key {
        Some(key) => facts.learn(sizes, &trace.fields[key])?,
        // The coordinator refuses a key that it wants and cannot find.
        None if needs_key => return Ok(None),
        None => sizes.refuse_without_key()?,
    }
    let mut table = facts.table(&trace)?;
    let is_unknown = |key: usize| !fields[key].is_fixed() && table.fields[key].is_none();
    let lacks_key = needs_key && key.is_some_and(is_unknown);
    if (lacks_key || !trace.filters.is_empty() && table.kept.is_none())
        && recipe.length_field().is_none()
        && let Some(measured) = measured(&fields)
    {
        let measured = measure::table(&fields, !trace.filters.is_empty(), &measured);
        if let Some(key) = key {
            sizes.compare(&trace.fields[key], &measured, key, &*source)?;
        }
        table = measured;
    }
    let is_useful = table.kept.is_some() || table.fields.iter().any(Option::is_some);
    Ok(is_useful.then_some(table))
}

/// The table after ops with Python functions among them, which only measuring can tell, or why
/// there is none. `fields` are those after the ops. It is cached if `ops` names them.
pub fn of_functions(
    recipe: &Recipe,
    index: &Index,
    fields: &[Field],
    ops: Option<&str>,
    forked: &Forked<'_>,
) -> Result<LengthTable, String> {
    let (spec, gate) = (recipe.source().table(), Gate::of(recipe));
    let source = spec.and_then(|spec| sources::open_table(&spec, index.clone(), &gate));
    let source = source.map_err(|error| error.to_string())?;
    if is_too_large(source.len(), fields) {
        return Err("it would take too much memory".into());
    }
    let folder = ops.and(cache::folder());
    let (ops, measure) = (ops.unwrap_or_default(), || forked.records(&*source, fields));
    let records =
        cache::stored_or(recipe, &*source, Some(index), (ops, fields), folder.as_deref(), measure)?;
    Ok(measure::table(fields, true, &records))
}

pub fn no_index(why: &str) -> String {
    format!("there is no length index, so loading finds the lengths: {why}")
}

fn is_too_large(len: u64, fields: &[Field]) -> bool {
    let axes: u64 = fields.iter().map(|field| varying(field).count() as u64).sum();
    len.saturating_mul(axes.max(1) * size_of::<u32>() as u64)
        > ringfeed_protocol::cgroup::memory_limit() / MEMORY_SHARE
}

/// The axes of `field` whose extents differ between samples.
fn varying(field: &Field) -> impl Iterator<Item = usize> {
    (0..field.shape.len()).filter(|&axis| field.shape[axis].is_none())
}

/// Adds `field` to `table`, given a column for each axis that varies.
fn add_field(table: &mut LengthTable, field: &Field, columns: Option<Vec<Vec<u32>>>) {
    let extents = columns.filter(|_| !field.is_fixed()).and_then(|columns| {
        let mut columns = columns.into_iter();
        let extent = |fixed: &Option<usize>| {
            fixed
                .map(Extent::Fixed)
                .or_else(|| columns.next().map(|column| table.add_column(column)))
        };
        field.shape.iter().map(extent).collect()
    });
    table.fields.push(extents);
}
