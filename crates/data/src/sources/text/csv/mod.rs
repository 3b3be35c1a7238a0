//! The `csv` source: delimited text with a header, or with names from the spec.

mod cell;
mod head;
mod scan;
mod split;

use std::collections::HashMap;

use ringfeed_protocol::spec::{Entry, SpecError, Table};
use ringfeed_source::{Field, Rows};
use serde::{Deserialize, Serialize};

use self::split::{Dialect, Split};
use super::column::Column;
use super::columns;
use super::places::{self, Reader};
use super::survey::{Survey, Type};
use super::{MAX_LINE_SIZE, excerpt, json, max_line_size, require_rows, utf8};
use crate::buffer::KEPT_BYTES;
use crate::sources::distinct_strings;
use crate::sources::report::Tally;
use crate::sources::shards::{At, Content, Fault, Format, Input, Scan, Shard, Shell, has_ending};

pub struct Csv {
    columns: Option<Vec<String>>,
    /// For files with no header.
    names: Option<Vec<String>>,
    delimiter: Option<u8>,
    has_quotes: bool,
    /// The decimal mark.
    point: u8,
    skip_rows: u64,
    limit: usize,
}

#[derive(Serialize, Deserialize)]
pub struct Summary {
    survey: Survey,
    dialect: Dialect,
    width: usize,
}

#[derive(Serialize, Deserialize)]
pub struct Schema {
    columns: Vec<Column>,
    /// For each file and field, the place of its cell.
    positions: Vec<Vec<Option<usize>>>,
}

#[derive(Default)]
pub struct Scratch {
    reader: Reader,
    split: Split,
    decoded: Vec<u8>,
}

fn may_delimit(byte: u8) -> bool {
    byte.is_ascii() && !b"\"\r\n".contains(&byte)
}

fn delimiter(entry: &Entry) -> Result<u8, SpecError> {
    match entry.str()?.as_bytes() {
        &[byte] if may_delimit(byte) => Ok(byte),
        _ => Err(entry.expected("one ASCII character, other than a quote or a line's end")),
    }
}

impl Format for Csv {
    const NAME: &str = "csv 2";
    const KEYS: &[&str] = &[
        "columns",
        "fill",
        "types",
        "delimiter",
        "decimal",
        "quoting",
        "skip_rows",
        "names",
        MAX_LINE_SIZE,
    ];
    const SHELL: Shell = Shell::Text;

    type Summary = Summary;
    type Schema = Schema;
    type Scratch = Scratch;

    fn new(table: &Table) -> Result<Csv, SpecError> {
        Ok(Csv {
            columns: columns::wanted(table)?,
            names: table.maybe("names", distinct_strings)?,
            delimiter: table.maybe("delimiter", delimiter)?,
            has_quotes: table.or("quoting", true, Entry::bool)?,
            point: table.or("decimal", b'.', |it| it.choice(&[(".", b'.'), (",", b',')]))?,
            skip_rows: table.or("skip_rows", 0, |it| it.int(0..=u64::MAX))?,
            limit: max_line_size(table)?,
        })
    }

    fn is_data(name: &str) -> bool {
        has_ending(name, &[".csv", ".tsv"])
    }

    fn scan(&self, input: &mut Input<'_>) -> Result<Scan<Summary>, Fault> {
        scan::file(self, input)
    }

    fn schema(
        &self,
        table: &Table,
        shards: &[Shard<Summary>],
        warnings: &mut Vec<String>,
    ) -> Result<(Vec<Field>, Schema), SpecError> {
        require_rows(table, shards)?;
        let files: Vec<_> = shards.iter().map(|it| (&it.object, &it.summary.survey)).collect();
        let (fields, columns) = columns::choose(table, &files, Type::Text, warnings)?;
        let positions = |shard: &Shard<Summary>| {
            let Survey { columns: own, others, rows } = &shard.summary.survey;
            let places: HashMap<_, _> =
                own.iter().map(|seen| (&seen.name, seen.position)).collect();
            let position = |Column { name, fill, .. }: &Column| match places.get(name) {
                None if fill.is_none() && *rows > 0 => {
                    let mut names: Tally = own.iter().map(|seen| &seen.name).collect();
                    names.merge(others.clone());
                    Err(table.key.child("path").error(format!(
                        "{} has no column {name:?}, only {names}; name those to read in `columns`, \
                         or give a value in `fill`",
                        shard.object
                    )))
                }
                place => Ok(place.copied()),
            };
            columns.iter().map(position).collect()
        };
        let positions = shards.iter().map(positions).collect::<Result<_, _>>()?;
        Ok((fields, Schema { columns, positions }))
    }

    fn read(
        &self,
        at: At<'_, Csv>,
        content: Content<'_>,
        Scratch { reader, split, decoded }: &mut Scratch,
        row: usize,
        rows: &mut dyn Rows,
    ) -> Result<(), Fault> {
        let (bytes, is_utf8) = reader.get(at, content, self.limit)?;
        split.read(bytes, at.summary.dialect, at.summary.width);
        split.check(at.summary.width)?;
        decoded.clear();
        decoded.shrink_to(KEPT_BYTES);
        let Schema { columns, positions } = &at.catalog.schema;
        for (field, (column, position)) in columns.iter().zip(&positions[at.shard]).enumerate() {
            if !rows.wants(field) {
                continue;
            }
            let Some(cell) = position.map(|position| split.cells[position]) else {
                column.write_fill("is missing", (row, field), rows)?;
                continue;
            };
            let raw = cell.raw(bytes);
            if !is_utf8 {
                utf8(raw).map_err(|why| column.flawed(why))?;
            }
            if let Type::Numbers(dtype, _) = column.kind {
                decoded.clear();
                if cell::scalar(raw, self.point).is_some_and(|it| it.push(dtype, decoded)) {
                    rows.row(row, field, &[])?.copy_from_slice(decoded);
                } else if cell::is_null(raw) {
                    column.write_fill("has no value", (row, field), rows)?;
                } else {
                    return Err(self.misfit(column, raw));
                }
            } else if raw.is_empty() && !column.keeps_nulls {
                column.write_fill("has no value", (row, field), rows)?;
            } else {
                let text = cell.text(bytes, decoded);
                if column.kind == Type::Json {
                    utf8(text).and_then(json::check).map_err(|why| column.flawed(why))?;
                }
                rows.row(row, field, &[text.len()])?.copy_from_slice(text);
            }
        }
        Ok(())
    }

    fn name(&self, at: At<'_, Csv>) -> String {
        places::name(at.table, at.row)
    }
}

impl Csv {
    #[cold]
    fn misfit(&self, column: &Column, raw: &[u8]) -> Fault {
        let is_marked = cell::scalar(raw, self.point).is_none() && cell::is_marked(raw, self.point);
        let hint = if is_marked { " (source.decimal sets the decimal mark)" } else { "" };
        column.misfit(&format!("{:?}{hint}", excerpt(raw)))
    }
}
