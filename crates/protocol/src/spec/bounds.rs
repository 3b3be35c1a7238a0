//! How large and how deep a spec may be.

use serde_json::Value;

use super::{Key, SpecError};
use crate::human_size;

/// As JSON. It is enough for a `select` of two million indices.
pub const MAX_SPEC_BYTES: usize = 16 << 20;

const MAX_DEPTH: usize = 32;

fn is_deeper(value: &Value, levels: usize) -> bool {
    let inside = |inner| levels == 0 || is_deeper(inner, levels - 1);
    match value {
        Value::Array(items) => items.iter().any(inside),
        Value::Object(entries) => entries.values().any(inside),
        _ => false,
    }
}

pub fn check_depth(spec: &Value) -> Result<(), SpecError> {
    let mut entries = spec.as_object().into_iter().flatten();
    match entries.find(|(_, value)| is_deeper(value, MAX_DEPTH - 1)) {
        Some((name, _)) => {
            Err(Key::of(&[name]).error(format!("a spec may be nested at most {MAX_DEPTH} deep")))
        }
        None => Ok(()),
    }
}

pub fn check_size(json: &str, most: usize) -> Result<(), SpecError> {
    if json.len() <= most {
        return Ok(());
    }
    let [size, most] = [json.len(), most].map(|bytes| human_size(bytes as u64));
    Err(Key::default().error(format!("the spec has {size} as JSON, and may have at most {most}")))
}
