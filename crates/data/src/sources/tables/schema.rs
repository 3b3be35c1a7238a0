//! What the files of a source must have in common.

use std::collections::HashMap;

use ringfeed_protocol::spec::{SpecError, Table};
use ringfeed_source::{Field, FieldKind};
use serde::{Deserialize, Serialize};

use super::columns::{Column, Summary};
use super::fill::{self, Fill};
use super::types::Type;
use crate::sources::shards::Shard;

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
