//! The key `fill`: what stands in for a null.

use ringfeed_array::Scalar;
use ringfeed_protocol::spec::{Entry, SpecError, Table};
use ringfeed_source::{Field, FieldKind};
use serde::{Deserialize, Serialize};

use crate::sources::report::Tally;

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Fill {
    /// For each number that is null, alone or in a list.
    pub element: Option<Scalar>,
    /// The shape and the bytes for a value that is null.
    pub whole: Option<(Vec<usize>, Vec<u8>)>,
}

/// One for each field.
pub fn all(source: &Table, fields: &[Field]) -> Result<Vec<Fill>, SpecError> {
    let mut fills = vec![Fill::default(); fields.len()];
    let Some(table) = source.maybe("fill", Entry::table)? else { return Ok(fills) };
    for (name, entry) in table.entries() {
        let at = fields.iter().position(|field| field.name == name).ok_or_else(|| {
            let names: Tally = fields.iter().map(|field| &field.name).collect();
            entry.error(format!("no such column is read, only {names}"))
        })?;
        fills[at] = one(&entry, &fields[at])?;
    }
    Ok(fills)
}

fn one(entry: &Entry, field: &Field) -> Result<Fill, SpecError> {
    let string = |text: &str| (vec![text.len()], text.into());
    let whole = match field.kind {
        FieldKind::Json => string(&entry.value.to_string()),
        FieldKind::Array if field.shape.is_empty() || !entry.value.is_array() => {
            return Ok(Fill { element: Some(scalar(entry, field)?), whole: None });
        }
        FieldKind::Array => {
            let (mut shape, mut bytes) = (field.shape.clone(), Vec::new());
            lists(entry, field, &mut shape, &mut bytes)?;
            (shape.iter().map(|extent| extent.unwrap_or(0)).collect(), bytes)
        }
        _ => string(entry.str()?),
    };
    Ok(Fill { element: None, whole: Some(whole) })
}

fn scalar(entry: &Entry, field: &Field) -> Result<Scalar, SpecError> {
    let (number, dtype) = (entry.number()?, field.dtype);
    Scalar::new(dtype, number).ok_or_else(|| entry.error(format!("{number} does not fit {dtype}")))
}

/// The first list on an axis that varies decides its extent.
fn lists(
    entry: &Entry,
    field: &Field,
    shape: &mut [Option<usize>],
    bytes: &mut Vec<u8>,
) -> Result<(), SpecError> {
    let Some((extent, inner)) = shape.split_first_mut() else {
        return scalar(entry, field).map(|scalar| bytes.extend(scalar.bytes()));
    };
    let items = entry.list()?;
    let extent = *extent.get_or_insert(items.len());
    if items.len() != extent {
        return Err(entry.error(format!("expected {extent} items, found {}", items.len())));
    }
    items.iter().try_for_each(|item| lists(item, field, inner, bytes))
}
