//! What the key `shuffle_blocks` makes of a source's order.

use ringfeed_plan::{MAX_BLOCKS, Order};

use crate::spec::{Key, Recipe, SpecError};

/// `order` as `recipe` wants it shuffled. `default` stands in for a key that is left out. `sizes`
/// gives the number of samples in each of the source's blocks, or nothing if it is all one block.
pub fn in_blocks(
    recipe: &Recipe,
    order: Order,
    default: u64,
    sizes: impl FnOnce() -> Vec<u64>,
) -> Result<Order, SpecError> {
    let (key, len) = (Key::of(&["shuffle_blocks"]), order.source_len());
    let run = recipe.shuffle_blocks().unwrap_or(default);
    if run == 0 {
        return Ok(order);
    }
    let sizes = sizes();
    let total: u128 = sizes.iter().map(|&size| u128::from(size)).sum();
    if !sizes.is_empty() && total != len.into() {
        let why = format!("the source has {len} samples, but says that its blocks have {total}");
        return Err(key.error(why));
    }
    if sizes.len() as u64 > MAX_BLOCKS {
        return Err(key.error(format!(
            "the source has {} blocks, and the limit is {MAX_BLOCKS}; make larger blocks, or set \
             this key to 0",
            sizes.len()
        )));
    }
    order.in_blocks(&sizes, run).map_err(|many| {
        Key::of(&["select"]).error(format!(
            "to be sorted into blocks, {many}; use views that do not shuffle, or shuffle_blocks = 0"
        ))
    })
}
