//! `python`: a function of the user's own, called by the interpreter that hosts this worker.
//!
//! The op is no step of a graph. It makes a source of all that comes before it, and later ops chain
//! on top. The worker that indexes finds its fields, and appends them to the source's own index.

mod discover;
mod hook;
mod keys;
mod stage;
mod value;

use ringfeed_array::Field;
use ringfeed_plan::Order;
use ringfeed_protocol::outline;
use ringfeed_protocol::spec::{Entry, Key, LengthsWanted, Recipe, SpecError, Table};
use ringfeed_source::{Index, Source};
use serde::{Deserialize, Serialize};

pub use self::hook::{Call, Interpreter, Take, install};
pub use self::keys::{Keys, keys, workers};
use self::stage::{Function, Stage};
pub use self::value::Value;
use super::graph::Graph;
use super::{RANDOM_OPS, apply_some};
use crate::lengths::{self, Forked};
use crate::sources;

/// What indexing has found out.
#[derive(Default, Serialize, Deserialize)]
struct Found {
    /// For each `python` op, the fields that its function returns.
    returned: Vec<Vec<Field>>,
    warnings: Vec<String>,
}

/// Only a process with no interpreter comes here.
pub(super) fn add(keys: &Table<'_>, _: &mut Graph) -> Result<(), SpecError> {
    Err(no_interpreter(&keys.key))
}

fn no_interpreter(key: &Key) -> SpecError {
    key.error("the python op needs a Python trainer, whose workers open the source themselves")
}

/// Makes the index of a recipe with a `python` op, in place of [`crate::index`].
pub fn index(recipe: &Recipe) -> Result<Vec<u8>, SpecError> {
    let ops = keys(recipe)?;
    let python = hook::installed().ok_or_else(|| no_interpreter(&recipe.ops().key))?;
    let (own, order, digest): (Index, Order, _) = crate::list(recipe)?;
    let is_measured = *recipe.lengths() != LengthsWanted::None
        && recipe.length_field().is_none()
        && ops.iter().all(|op| op.is_deterministic && op.has_version);
    // Before any call, which may change what a function holds.
    let name = is_measured.then(|| cache_name(recipe, &ops));
    let mut found = Found::default();
    let source =
        stack(recipe, sources::open(recipe, own.clone())?, &[], |function, key, later| {
            let fields = discover::fields(function, &order, key, later)?;
            found.returned.push(fields.clone());
            Ok(fields)
        })?;
    let table = name.and_then(|name| {
        let open = || reopen(recipe, sources::open(recipe, own.clone())?, &found);
        let forked = Forked { count: workers(&ops), fork: &|| python.fork(), open: &open };
        let table = refuse_random(recipe, &ops).and_then(|()| {
            lengths::of_functions(recipe, &own, source.fields(), name.as_deref().ok(), &forked)
        });
        found.warnings.extend(match (&table, name) {
            (Err(why), _) => Some(lengths::no_index(why)),
            (_, name) => name.err().map(|why| format!("every attach measures the lengths: {why}")),
        });
        table.ok()
    });
    let table = lengths::with_stand_ins(recipe, &own, table)?;
    let found = serde_json::to_vec(&found).expect("fields and strings are JSON");
    let tail = [(*own).as_ref(), &found, &(found.len() as u64).to_le_bytes()].concat();
    Ok(outline::write(&order, table.as_ref(), digest, &tail))
}

/// Opens what [`index`] has made, in place of [`crate::open`].
pub fn open(recipe: &Recipe, index: Index) -> Result<Box<dyn Source>, SpecError> {
    let split = |tail: Index| {
        let (rest, len) = (*tail).as_ref().split_last_chunk()?;
        let len = rest.len().checked_sub(u64::from_le_bytes(*len).try_into().ok()?)?;
        let found = serde_json::from_slice(&rest[len..]).ok()?;
        Some((std::sync::Arc::new(Start { whole: tail, len }), found))
    };
    let parts = outline::source_index(index.clone()).and_then(split);
    let (own, found) = parts.ok_or_else(|| recipe.source().error("the index is damaged"))?;
    let source = reopen(recipe, sources::open(recipe, own)?, &found)?;
    super::inputs::confirm(recipe, &index).map(|()| source)
}

/// The first `len` bytes of an index.
struct Start {
    whole: Index,
    len: usize,
}

impl AsRef<[u8]> for Start {
    fn as_ref(&self) -> &[u8] {
        &(*self.whole).as_ref()[..self.len]
    }
}

fn reopen(
    recipe: &Recipe,
    source: Box<dyn Source>,
    found: &Found,
) -> Result<Box<dyn Source>, SpecError> {
    let mut returned = found.returned.iter().cloned();
    stack(recipe, source, &found.warnings, |_, key, _| {
        returned.next().ok_or_else(|| key.error("the index is damaged"))
    })
}

/// `source` with all the ops. `returned` tells a function's fields, given its op's key and the
/// native ops that follow it.
fn stack(
    recipe: &Recipe,
    mut source: Box<dyn Source>,
    mut warnings: &[String],
    mut returned: impl FnMut(&mut Function, &Key, &[Entry<'_>]) -> Result<Vec<Field>, SpecError>,
) -> Result<Box<dyn Source>, SpecError> {
    let (all, ops) = (recipe.ops().list()?, keys(recipe)?);
    let stop = |next: usize| ops.get(next).map_or(all.len(), |op| op.position);
    source = apply_some(recipe, source, 0..stop(0))?;
    for (at, op) in ops.iter().enumerate() {
        let (key, later) = (&op.table.key, op.position + 1..stop(at + 1));
        let python = hook::installed().ok_or_else(|| no_interpreter(key))?;
        let mut function = Function::new(python, op, recipe.seed(), source)?;
        let fields = returned(&mut function, key, &all[later.clone()])?;
        let stage = Stage::new(function, &fields, std::mem::take(&mut warnings));
        source = apply_some(recipe, Box::new(stage), later)?;
    }
    Ok(source)
}

/// What a function makes of a random input may differ in each epoch, so it cannot be measured.
fn refuse_random(recipe: &Recipe, ops: &[Keys<'_>]) -> Result<(), String> {
    let last = ops.last().map_or(0, |op| op.position);
    let is_random = |at: &usize| RANDOM_OPS.iter().any(|op| recipe.ops().value[*at]["op"] == *op);
    (0..last).find(is_random).map_or(Ok(()), |at| {
        Err(format!("ops[{at}] is random, and feeds the python op; put it after ops[{last}]"))
    })
}

/// The ops as far as they decide the samples, or why that cannot be told.
fn cache_name(recipe: &Recipe, ops: &[Keys<'_>]) -> Result<String, String> {
    let mut all = recipe.ops().value.clone();
    for &Keys { position, .. } in ops {
        all[position] = named(&all[position], position)?;
    }
    Ok(all.to_string())
}

/// The same of one `python` op: its function's digest stands in for its name.
pub(crate) fn named(op: &serde_json::Value, position: usize) -> Result<serde_json::Value, String> {
    let python = hook::installed().ok_or("there is no interpreter")?;
    let digest =
        python.fingerprint(position).map_err(|why| format!("in ops[{position}], {why}"))?;
    let mut op = op.clone();
    op["fn"] = digest.into();
    op.as_object_mut().map(|keys| keys.shift_remove("workers"));
    Ok(op)
}
