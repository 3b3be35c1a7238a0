//! The digests by which the daemon knows that two streams read the very same samples.

use ringfeed_plan::Order;
use ringfeed_protocol::outline::Stamps;
use ringfeed_protocol::spec::Recipe;
use ringfeed_source::Index;
use serde_json::{Value, json};
use xxhash_rust::xxh3::Xxh3;

use crate::freshness::State;
use crate::ops::{cut, python};
use crate::sources::Builtin;
use crate::sources::gate::Gate;

/// They cost a `stat` of every file, so only a recipe with `share` or `cache` gets them.
pub fn of(recipe: &Recipe, index: &Index, source: &dyn Builtin, order: &Order) -> Stamps {
    let cut = cut::position(recipe);
    if !recipe.is_shared() && cut.is_none() {
        return Stamps::default();
    }
    let state = State::of(recipe, source, Some(index), &Gate::of(recipe));
    std::thread::sleep(state.settling.unwrap_or_default());
    if state.settling.is_none() && cut.is_some() {
        let why = "a file cannot be found, or its times lie in the future";
        tracing::warn!("a cache serves one loader alone: {}", state.gap.as_deref().unwrap_or(why));
    }
    let stamp = |ops: usize, more: &[u8]| {
        let mut keys = json!([recipe.source().value, named_ops(recipe, ops)?]);
        keys.sort_all_objects();
        let mut hasher = Xxh3::new();
        hasher.update(&state.digest);
        hasher.update(format!("{keys} {:?}", source.fields()).as_bytes());
        hasher.update(more);
        Some(hasher.digest128())
    };
    let share = || {
        let mut more = Vec::new();
        order.write(&mut more);
        // Jobs that run together read the same files, if they name them in the same way.
        let base = recipe.base().as_os_str().as_encoded_bytes();
        more.extend(base.iter().filter(|_| state.settling.is_none()));
        stamp(usize::MAX, &more)
    };
    Stamps {
        share: recipe.is_shared().then(share).flatten().unwrap_or(0),
        cache: state.settling.and(cut).and_then(|cut| stamp(cut, &[])).unwrap_or(0),
    }
}

/// The first `count` ops, with each function's digest in place of its name.
fn named_ops(recipe: &Recipe, count: usize) -> Option<Vec<Value>> {
    let ops = recipe.ops().value.as_array()?.iter().take(count).enumerate();
    let named = |(position, op): (usize, &Value)| match op["op"] == "python" {
        true if op["version"].is_null() => None,
        true => python::named(op, position).ok(),
        false => Some(op.clone()),
    };
    ops.map(named).collect()
}
