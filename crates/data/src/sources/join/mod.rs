//! The `concat` and `mix` sources, which both open as their sources end to end. A mix differs only
//! in the order of its samples, which is made from [`shares`].
//!
//! The index is a [`packed`] list of the sources' own.

mod fields;
mod read;

use std::sync::Arc;

use ringfeed_protocol::spec::{SpecError, Table};
use ringfeed_source::Index;

pub use self::read::open;
use super::gate::Gate;
use super::is_kind;
use super::packed::{self, Packed};

pub fn concat(table: &Table, gate: &Gate) -> Result<Vec<u8>, SpecError> {
    table.allow(&["kind", "sources", "sizes"])?;
    index(table, gate)
}

pub fn mix(table: &Table, gate: &Gate) -> Result<Vec<u8>, SpecError> {
    table.allow(&["kind", "sources", "weights", "sizes"])?;
    weights(table)?;
    index(table, gate)
}

fn index(table: &Table, gate: &Gate) -> Result<Vec<u8>, SpecError> {
    let sources = sources(table)?;
    if let Some(nested) = sources.iter().find(|source| is_kind(source, "mix")) {
        return Err(nested.key.child("kind").error(
            "a mix cannot be inside another source; list all the sources in one mix, and multiply \
             their weights",
        ));
    }
    if let Some(nested) = sources.iter().find(|source| is_kind(source, "command")) {
        let why = "a command cannot be inside another source; join the data in its program";
        return Err(nested.key.child("kind").error(why));
    }
    let indexes = sources.iter().map(|source| super::index_table(source, gate));
    let indexes = indexes.collect::<Result<Vec<_>, _>>()?;
    let bytes = Arc::new(packed::pack(&indexes.iter().map(Vec::as_slice).collect::<Vec<_>>()));
    drop(indexes);
    // Only opened sources tell their fields and lengths.
    let index: Index = bytes.clone();
    shares(table, &index, gate)?;
    open(table, index, gate)?;
    Ok(Arc::unwrap_or_clone(bytes))
}

fn sources<'a>(table: &Table<'a>) -> Result<Vec<Table<'a>>, SpecError> {
    let entry = table.require("sources")?;
    let sources = entry.list()?;
    if sources.is_empty() {
        return Err(entry.error("the list is empty; give at least one source"));
    }
    sources.iter().map(|source| source.table()).collect()
}

/// The sources that `table` joins, each with its index. Other kinds have none.
pub fn members<'a>(table: &Table<'a>, index: &Index) -> Result<Vec<(Table<'a>, Index)>, SpecError> {
    if table.get("sources").is_none() {
        return Ok(Vec::new());
    }
    let section = |position| Arc::new(Section { whole: index.clone(), position }) as Index;
    Ok(sources(table)?.into_iter().zip((0..).map(section)).collect())
}

/// One source's part of the index.
struct Section {
    whole: Index,
    position: usize,
}

impl AsRef<[u8]> for Section {
    fn as_ref(&self) -> &[u8] {
        Packed::new((*self.whole).as_ref()).get(self.position).unwrap_or_default()
    }
}

/// One for each source. They add up to 1.
fn weights(table: &Table) -> Result<Vec<f64>, SpecError> {
    let count = sources(table)?.len();
    let Some(entry) = table.get("weights") else { return Ok(vec![1.0 / count as f64; count]) };
    let weights = entry.list()?.into_iter().map(|item| {
        let weight = item.float().ok().filter(|&weight| weight >= 0.0);
        weight.ok_or_else(|| item.expected("a finite number that is not negative"))
    });
    let weights = weights.collect::<Result<Vec<_>, _>>()?;
    if weights.len() != count {
        let found = weights.len();
        return Err(entry.error(format!("expected one for each of {count} sources, found {found}")));
    }
    let total: f64 = weights.iter().sum();
    if total == 0.0 || total.is_infinite() {
        return Err(entry.error(format!("the sum is {total}; it must be positive and finite")));
    }
    Ok(weights.iter().map(|weight| weight / total).collect())
}

/// For a mix: each source's length and weight.
pub fn shares(
    table: &Table,
    index: &Index,
    gate: &Gate,
) -> Result<Option<Vec<(u64, f64)>>, SpecError> {
    if !is_kind(table, "mix") {
        return Ok(None);
    }
    let share = |((source, index), weight): ((Table, Index), f64)| {
        let len = super::open_table(&source, index, gate)?.len();
        if len == 0 && weight > 0.0 {
            let mend = "remove it, or give it the weight 0";
            return Err(source.key.error(format!("this source has no samples to mix; {mend}")));
        }
        Ok((len, weight))
    };
    members(table, index)?
        .into_iter()
        .zip(weights(table)?)
        .map(share)
        .collect::<Result<_, _>>()
        .map(Some)
}
