//! What the files of a source must have in common.

use std::collections::{BTreeSet, HashMap};
use std::path::Path;

use ringfeed_protocol::spec::{SpecError, Table};
use ringfeed_source::{Field, FieldKind};
use serde::{Deserialize, Serialize};

use super::columns::{Column, Summary};
use super::fill::{self, Fill};
use super::types::Type;
use crate::sources::report::{Tally, shown};
use crate::sources::shards::Shard;

const SPLITS: &[&str] = &["train", "test", "validation", "valid", "val", "dev"];

#[derive(Serialize, Deserialize)]
pub struct Schema {
    /// For each file and field, the column's place in the summary.
    pub places: Vec<Vec<usize>>,
    pub fills: Vec<Fill>,
    pub classes: Vec<String>,
}

pub fn of(
    table: &Table,
    shards: &[Shard<Summary>],
    warnings: &mut Vec<String>,
) -> Result<(Vec<Field>, Schema), SpecError> {
    let error = |why: String| table.key.child("path").error(why);
    // The writer of an empty file often had no data to tell the types from.
    let first = shards.iter().find(|shard| shard.rows() > 0).unwrap_or(&shards[0]);
    let mut models: Vec<_> = first.summary.columns.iter().map(|column| (first, column)).collect();
    let mut places = vec![Vec::new(); shards.len()];
    for (shard, places) in shards.iter().zip(&mut places).filter(|(shard, _)| shard.rows() > 0) {
        let columns = &shard.summary.columns;
        let mut own: HashMap<_, _> =
            columns.iter().enumerate().map(|(at, column)| (&column.field.name, at)).collect();
        let lacks = |one: &Shard<Summary>, other: &Shard<Summary>, name: &str| {
            let (one, other, mend) =
                (&one.object, &other.object, "name those to read in `columns`");
            error(format!("{one} has the column {name:?}, but {other} does not; {mend}"))
        };
        for (owner, model) in &mut models {
            let name = &model.field.name;
            let place = own.remove(name).ok_or_else(|| lacks(first, shard, name))?;
            let column = &columns[place];
            places.push(place);
            // A column of nulls alone has no type of its own.
            if matches!(model.ty, Type::Null) {
                (*owner, *model) = (shard, column);
            } else if !matches!(column.ty, Type::Null)
                && (&column.field, &column.unit) != (&model.field, &model.unit)
            {
                return Err(error(format!(
                    "the column {name:?} has {} in {}, but {} in {}; write the files with one \
                     schema, or name the other columns in `columns`",
                    describe(model),
                    owner.object,
                    describe(column),
                    shard.object
                )));
            }
        }
        if let Some(&extra) = own.values().min() {
            return Err(lacks(shard, first, &columns[extra].field.name));
        }
    }

    let mut named = shards.iter().filter(|shard| !shard.summary.classes.is_empty());
    let model = named.next().unwrap_or(first);
    if let Some(other) = named.find(|other| other.summary.classes != model.summary.classes) {
        let (one, other) = (&model.object, &other.object);
        return Err(error(format!("{one} and {other} have different classes for \"label\"")));
    }
    if shards.iter().any(|shard| shard.summary.has_index) {
        let mend = "name it in `columns` to read it";
        warnings.push(format!("passed over pandas' index, __index_level_0__; {mend}"));
    }
    let fields: Vec<_> = models.iter().map(|(_, column)| column.field.clone()).collect();
    let (fills, classes) = (fill::all(table, &fields)?, model.summary.classes.clone());
    Ok((fields, Schema { places, fills, classes }))
}

fn describe(Column { field, unit, .. }: &Column) -> String {
    let element = unit.clone().unwrap_or(field.dtype.to_string());
    let extent = |extent: &Option<usize>| extent.map_or("?".into(), |it| it.to_string());
    match field.kind {
        FieldKind::Array if field.shape.is_empty() => element,
        FieldKind::Array => {
            let shape: Vec<_> = field.shape.iter().map(extent).collect();
            format!("{element} of shape [{}]", shape.join(", "))
        }
        FieldKind::Text => "text".into(),
        FieldKind::Json => "nested values".into(),
        _ => "bytes".into(),
    }
}

/// Refuses a folder that holds several splits of a dataset, which would train on the test set.
pub fn refuse_splits(
    table: &Table,
    shards: &[Shard<Summary>],
    is_data: fn(&str) -> bool,
) -> Result<(), SpecError> {
    let entry = table.require("path")?;
    let is_folder = |written: &&str| {
        let last = written.rsplit('/').next().unwrap_or_default();
        !last.contains(['*', '?', '[', '{']) && !is_data(&last.to_lowercase())
    };
    let Some(folder) = entry.value.as_str().filter(is_folder) else { return Ok(()) };
    let path = |shard: &Shard<Summary>| Path::new(&shard.object.path).to_owned();
    let stems: BTreeSet<_> = shards.iter().map(|shard| stem(&path(shard))).collect();
    let split = |stem: &String| stem.rsplit('-').next().unwrap_or_default().to_owned();
    let splits: BTreeSet<_> = stems.iter().map(split).collect();
    let is_usual = |split: &String| split.split('_').any(|word| SPLITS.contains(&word));
    // The cache of `datasets` has files named DATASET-SPLIT.arrow, whatever the splits are called.
    let datasets: BTreeSet<_> = stems.iter().map(|it| it.rsplit_once('-').map(|it| it.0)).collect();
    let is_cache = shards.iter().all(|shard| shard.summary.has_features)
        && (datasets.len(), datasets.contains(&None)) == (1, false);
    if splits.len() < 2 || !is_cache && !splits.iter().any(is_usual) {
        return Ok(());
    }
    let example = stems.iter().find(|stem| stem.ends_with("train")).or(stems.first());
    let ending = path(&shards[0]).extension().unwrap_or_default().to_string_lossy().into_owned();
    let glob = |stem: &str| shown(format!("{}/{stem}*.{ending}", folder.trim_end_matches('/')));
    Err(entry.error(format!(
        "the folder holds several splits: {}; choose one with a glob such as {}, or all with {}",
        Tally::from_iter(&splits),
        glob(example.map_or("", String::as_str)),
        glob(""),
    )))
}

/// A file's name without its ending and its number, be that `-7` or `-00007-of-00009-HASH`.
fn stem(path: &Path) -> String {
    let name = path.file_stem().unwrap_or_default().to_string_lossy();
    let is_count = |at: &usize| name[..*at].ends_with(|it: char| it.is_ascii_digit());
    let name = &name[..name.rfind("-of-").filter(is_count).unwrap_or(name.len())];
    name.trim_end_matches(|it: char| it.is_ascii_digit() || "-_.".contains(it)).into()
}
