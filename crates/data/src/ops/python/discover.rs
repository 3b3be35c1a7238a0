//! Finding the fields that a function returns, by calling it on the first samples.
//!
//! The samples and the epoch depend on the spec alone, so that all ranks find the same.

use ringfeed_array::{Field, FieldKind};
use ringfeed_plan::{Order, Pick};
use ringfeed_protocol::spec::{Entry, Key, SpecError};
use ringfeed_source::SampleError;

use super::hook::Call;
use super::stage::Function;
use super::value::Value;
use crate::ops::is_image_op;

/// So many samples are tried in the source's order. The search then goes on in a shuffled one, since
/// data is often sorted by what a function drops.
const IN_ORDER: u64 = 64;

/// A function that has failed this often and kept nothing is taken to be broken.
const MAX_FAILURES: usize = 64;

/// The kept samples in which to look for an element of a list that is empty at first.
const MAX_KEPT: usize = 4096;

/// The fields that `function`, the op at `key`, returns. `later` are the native ops after it.
pub fn fields(
    function: &mut Function,
    order: &Order,
    key: &Key,
    later: &[Entry<'_>],
) -> Result<Vec<Field>, SpecError> {
    let mut found: Vec<(String, Option<Field>)> = Vec::new();
    let (mut kept, mut failures) = (0, Vec::new());
    for pick in candidates(order) {
        let mut returned = Vec::new();
        let take = |_: &Call<'_>, name: &str, value: Value<'_>| {
            returned.push((name.to_owned(), value.field(name)));
            Ok(())
        };
        match function.run(pick, take, |_| Ok(())) {
            Ok(false) => continue,
            Ok(true) if kept == 0 => (found, kept) = (returned, 1),
            Ok(true) => {
                kept += 1;
                for (name, field) in found.iter_mut().filter(|(_, field)| field.is_none()) {
                    *field = returned.iter().find(|(own, _)| own == name).and_then(|r| r.1.clone());
                }
            }
            // It fails again at its batch, if the stream gets that far.
            Err(error) => failures.push(error),
        }
        let is_settled = kept > 0 && found.iter().all(|(_, field)| field.is_some());
        if is_settled || kept == MAX_KEPT || failures.len() == MAX_FAILURES {
            break;
        }
    }
    if kept == 0 {
        return Err(failures.into_iter().next().map_or_else(
            || key.error("no sample is left after this op, so its fields are unknown; keep one"),
            |first| at_attach(key, first),
        ));
    }
    let settle = |(name, field): (String, Option<Field>)| match field {
        Some(field) => Ok(widened(field, later)),
        None => Err(key.error(format!(
            "\"{name}\" is an empty list in the first {kept} samples, so its dtype is unknown; \
             return a NumPy array"
        ))),
    };
    found.into_iter().map(settle).collect()
}

fn candidates(order: &Order) -> impl Iterator<Item = Pick> {
    let (len, shuffled) = (order.len(), order.clone().shuffled(Some(0)));
    let starts = (0..if len > IN_ORDER { len } else { 0 }).step_by(IN_ORDER as usize);
    let rest = starts.flat_map(move |start| shuffled.at(0, start..len.min(start + IN_ORDER)));
    order.at(0, 0..len.min(IN_ORDER)).into_iter().chain(rest)
}

fn at_attach(key: &Key, error: SampleError) -> SpecError {
    let (why, raised) = error.into_parts();
    SpecError { raised, ..key.error(format!("no sample came through. The first failure: {why}")) }
}

/// `seen`, which has one sample's shape, with extents that vary. Channels stay as they are if one of
/// the `later` ops must know them beforehand.
fn widened(seen: Field, later: &[Entry<'_>]) -> Field {
    let Some(shape) = seen.fixed_shape().filter(|_| seen.kind == FieldKind::Array) else {
        return seen;
    };
    let channels = match shape[..] {
        [first, _, last] if first <= 4 && last > 4 => 0,
        _ => shape.len().saturating_sub(1),
    };
    let needs_them = |op: &Entry<'_>| {
        let (name, field) = (&op.value["op"], &op.value["field"]);
        // A name that an op has made may stand for this field.
        let is_made = later.iter().any(|other| other.value["output"] == *field);
        let per_channel = |key: &str| op.value[key].as_array().map(Vec::len).filter(|&n| n > 1);
        let has_channels = match per_channel("mean").or(per_channel("std")) {
            Some(count) => shape.get(channels) == Some(&count),
            None => shape.len() == 3 && name.as_str().is_some_and(is_image_op),
        };
        has_channels && (field.is_null() || *field == *seen.name || is_made)
    };
    let fixed = later.iter().any(needs_them).then_some(channels);
    let extents = (0..shape.len()).map(|axis| (fixed == Some(axis)).then_some(shape[axis]));
    Field::array(&seen.name, seen.dtype, extents.collect())
}
