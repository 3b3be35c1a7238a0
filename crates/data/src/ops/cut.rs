//! Where a cache cuts the ops, and the record that it keeps of a sample there.
//!
//! A record has the shape and then the bytes of each value that has a name at the cut, so it does
//! not depend on later ops. That of a sample which has been filtered out is empty.

use std::rc::Rc;

use ringfeed_array::{Shape, index};
use ringfeed_protocol::spec::Recipe;
use ringfeed_source::Cache;
use serde_json::Value;

use super::RANDOM_OPS;
use super::decode_image::is_draft;
use super::store::{Lent, Store};

/// The position of the first op whose result is not cached, if the recipe has a cache.
pub fn position(recipe: &Recipe) -> Option<usize> {
    let ops = recipe.ops().value.as_array().filter(|_| recipe.cache_bytes() > 0)?;
    let is_random = |op: &Value| match op["op"].as_str() {
        Some("python") => op["deterministic"] != true || op["version"].is_null(),
        name => name.is_some_and(|name| RANDOM_OPS.contains(&name)),
    };
    let first = ops.iter().position(is_random).unwrap_or(ops.len());
    // A draft depends on the crop that follows it.
    let first = first - usize::from(ops[..first].last().is_some_and(is_draft));
    // A file's own sample rate reaches `log_mel` only from a decoder that has just run.
    let needs_rate = ops[first..].iter().any(|op| op["op"] == "log_mel");
    let tells_rate = |op: &Value| op["op"] == "decode_audio" && op["sample_rate"].is_null();
    Some(ops[..first].iter().position(|op| needs_rate && tells_rate(op)).unwrap_or(first))
}

/// The cut in one chain.
#[derive(Clone, Default)]
pub struct Cut {
    /// The position of the first op after it.
    pub position: usize,
    /// Those that have a name there.
    pub values: Vec<usize>,
}

impl Cut {
    /// Offers the cache the one sample that `stores` have.
    pub fn keep(&self, cache: &dyn Cache, sample: u64, stores: &[Store], is_kept: bool) {
        let values = self.values.iter().filter(|_| is_kept).map(|&id| stores[id].get(0, 1));
        let parts = values.flat_map(|(bytes, shape)| [bytemuck::cast_slice(shape), bytes]);
        // The mark tells a sample whose values are all empty from one that was filtered out.
        let mark = is_kept.then_some(&[1u8][..]);
        cache.put(sample, &Vec::from_iter(mark.into_iter().chain(parts)));
    }

    /// Points `stores` at a record, and returns whether its sample is kept. `None` if it is not a
    /// record of these values.
    pub fn recall(
        &self,
        cache: &Rc<dyn Cache>,
        found: usize,
        stores: &mut [Store],
    ) -> Option<bool> {
        const WORD: usize = size_of::<u64>();
        let record = cache.record(found);
        if record.is_empty() {
            return Some(false);
        }
        let mut at = WORD;
        for &id in &self.values {
            let field = &stores[id].field;
            let start = at + field.shape.len() * WORD;
            let shape = Shape::from_slice(bytemuck::try_cast_slice(record.get(at..start)?).ok()?);
            let len =
                index::byte_size(&shape, field.dtype).ok().filter(|_| field.admits(&shape))?;
            let bytes = start..start.checked_add(len).filter(|&end| end <= record.len())?;
            at = bytes.end.next_multiple_of(WORD);
            stores[id].lent = Some(Lent { cache: Rc::clone(cache), found, bytes, shape });
        }
        Some(true)
    }
}
