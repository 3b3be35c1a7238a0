//! `filter`: leaves out the samples whose first axis is too short or too long.

use ringfeed_array::FieldKind;
use ringfeed_protocol::spec::{Entry, SpecError, Table};

use super::graph::{Fit, Graph};

pub fn add(keys: &Table<'_>, graph: &mut Graph) -> Result<(), SpecError> {
    let input = graph.choose(keys, &["min_length", "max_length"], "an axis", |value| {
        match (value.field.kind, value.field.shape.first()) {
            (FieldKind::Array, Some(None)) => Fit::Usual,
            (_, Some(_)) => Fit::Possible,
            (_, None) => Fit::No,
        }
    })?;
    if keys.get("min_length").or(keys.get("max_length")).is_none() {
        return Err(keys.key.error("filter needs min_length, max_length or both"));
    }
    let length = |entry: &Entry<'_>| entry.int(0..=usize::MAX);
    let (min, max) =
        (keys.or("min_length", 0, length)?, keys.or("max_length", usize::MAX, length)?);
    if max < min {
        let key = keys.key.child("max_length");
        return Err(key.error(format!("{max} is less than min_length ({min})")));
    }
    match input.value.field.shape[0] {
        None => graph.filter(&input, min..=max),
        Some(length) if (min..=max).contains(&length) => {}
        Some(length) => {
            return Err(keys.key.error(format!(
                "\"{}\" always has length {length}, so no sample would pass; widen the bounds",
                input.value.field.name
            )));
        }
    }
    graph.name(keys, input)
}
