//! Making one set of fields and of classes from those of several sources.

use std::collections::BTreeSet;

use ringfeed_protocol::spec::{Key, SpecError};
use ringfeed_source::{Field, FieldKind};

use crate::sources::widen;

/// Widens `joined`, which began as the fields of the source at `first`, to admit `own`, those of
/// the source at `key`. Returns the position in `joined` of each of `own`.
pub fn merge(
    joined: &mut [Field],
    first: &Key,
    own: &[Field],
    key: &Key,
) -> Result<Vec<usize>, SpecError> {
    let position = |field: &Field| joined.iter().position(|other| other.name == field.name);
    let positions: Option<Vec<_>> = own.iter().map(position).collect();
    let Some(positions) = positions.filter(|_| own.len() == joined.len()) else {
        return Err(key.error(format!(
            "this source has the fields {}, but {first} has {}; joined sources need the same fields",
            names(own),
            names(joined),
        )));
    };
    for (field, &position) in own.iter().zip(&positions) {
        let other = &mut joined[position];
        let form = |field: &Field| (field.kind, field.dtype, field.shape.len());
        if form(field) != form(other) {
            return Err(key.error(format!(
                "field \"{}\" is {} here, but {} in {first}; save both with one dtype and number \
                 of axes",
                field.name,
                describe(field),
                describe(other),
            )));
        }
        widen(&mut other.shape, field.shape.iter().copied());
    }
    Ok(positions)
}

fn names(fields: &[Field]) -> String {
    fields.iter().map(|field| format!("\"{}\"", field.name)).collect::<Vec<_>>().join(", ")
}

fn describe(field: &Field) -> String {
    match field.kind {
        FieldKind::Array => format!("{} of rank {}", field.dtype, field.shape.len()),
        kind => kind.contents().into(),
    }
}

/// The classes that all of `lists` share, or else their sorted union.
pub fn classes(lists: &[&[String]]) -> Vec<String> {
    if lists.iter().all(|list| *list == lists[0]) {
        return lists[0].to_vec();
    }
    BTreeSet::from_iter(lists.iter().copied().flatten()).into_iter().cloned().collect()
}

/// The label in `joined` of each of a source's `own` classes, if any differs.
pub fn relabelling(own: &[String], joined: &[String]) -> Option<Vec<i64>> {
    let label = |name: &String| joined.partition_point(|other| other < name) as i64;
    (!joined.starts_with(own)).then(|| own.iter().map(label).collect())
}
