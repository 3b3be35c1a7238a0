//! The `jsonl` source: a JSON object on each line, whose keys are the columns.

mod keys;
mod scan;

use std::ops::Range;

use ringfeed_protocol::spec::{SpecError, Table};
use ringfeed_source::{Field, Rows};

use self::keys::Keys;
use super::column::Column;
use super::columns;
use super::json::{Shape, unescape};
use super::places::{self, Reader};
use super::survey::{Survey, Type};
use super::{MAX_LINE_SIZE, excerpt, max_line_size, require_rows};
use crate::buffer::KEPT_BYTES;
use crate::sources::shards::{At, Content, Fault, Format, Input, Scan, Shard, Shell, has_ending};

pub struct Jsonl {
    columns: Option<Vec<String>>,
    limit: usize,
}

#[derive(Default)]
pub struct Scratch {
    reader: Reader,
    /// The fields have the first numbers.
    keys: Option<Keys>,
    found: Vec<Found>,
    /// The row's numbers, and its text without escapes.
    decoded: Vec<u8>,
}

/// What a row has for a field.
#[derive(Clone)]
enum Found {
    Unwanted,
    Nothing,
    /// Where in the line.
    Raw(Range<usize>),
    /// Where among the decoded bytes.
    Numbers(Shape, Range<usize>),
}

impl Format for Jsonl {
    const NAME: &str = "jsonl 2";
    const KEYS: &[&str] = &["columns", "fill", "types", MAX_LINE_SIZE];
    const SHELL: Shell = Shell::Text;

    type Summary = Survey;
    type Schema = Vec<Column>;
    type Scratch = Scratch;

    fn new(table: &Table) -> Result<Jsonl, SpecError> {
        Ok(Jsonl { columns: columns::wanted(table)?, limit: max_line_size(table)? })
    }

    /// A plain `.json` in a folder is most often about the data.
    fn is_data(name: &str) -> bool {
        has_ending(name, &[".jsonl", ".ndjson", ".json"]) && !name.ends_with(".json")
    }

    fn scan(&self, input: &mut Input<'_>) -> Result<Scan<Survey>, Fault> {
        scan::file(self, input)
    }

    fn schema(
        &self,
        table: &Table,
        shards: &[Shard<Survey>],
        warnings: &mut Vec<String>,
    ) -> Result<(Vec<Field>, Vec<Column>), SpecError> {
        require_rows(table, shards)?;
        let files: Vec<_> = shards.iter().map(|shard| (&shard.object, &shard.summary)).collect();
        columns::choose(table, &files, Type::Json, warnings)
    }

    fn read(
        &self,
        at: At<'_, Jsonl>,
        content: Content<'_>,
        Scratch { reader, keys, found, decoded }: &mut Scratch,
        row: usize,
        rows: &mut dyn Rows,
    ) -> Result<(), Fault> {
        let line = reader.line(at, content, self.limit)?;
        let (columns, fields) = (&at.catalog.schema, &at.catalog.fields);
        let initial = |field| if rows.wants(field) { Found::Nothing } else { Found::Unwanted };
        found.clear();
        found.extend((0..columns.len()).map(initial));
        decoded.clear();
        decoded.shrink_to(KEPT_BYTES);

        let keys = keys.get_or_insert_with(|| Keys::of(columns.iter().map(|it| &it.name)));
        keys.walk(line, |parser, number| {
            let is_wanted =
                |&field: &usize| !matches!(found.get(field), None | Some(Found::Unwanted));
            let Some(field) = number.filter(is_wanted) else { return parser.value().map(drop) };
            if let Type::Numbers(dtype, _) = columns[field].kind {
                let (start, mut ahead) = (decoded.len(), parser.clone());
                let shape = ahead.grid(|scalar| match (scalar, &columns[field].item) {
                    (Some(scalar), _) => scalar.push(dtype, decoded),
                    (None, item) => item.as_ref().map(|item| decoded.extend(item)).is_some(),
                });
                if let Some(shape) = shape.and_then(|shape| shape.within(&fields[field].shape)) {
                    (*parser, found[field]) = (ahead, Found::Numbers(shape, start..decoded.len()));
                    return Ok(());
                }
            }
            found[field] = Found::Raw(parser.value()?);
            Ok(())
        })?;

        for (field, (column, found)) in columns.iter().zip(&*found).enumerate() {
            match found {
                Found::Unwanted => {}
                Found::Nothing => column.write_fill("is missing", (row, field), rows)?,
                Found::Numbers(shape, place) => {
                    rows.row(row, field, shape)?.copy_from_slice(&decoded[place.clone()]);
                }
                Found::Raw(place) => match &line[place.clone()] {
                    b"null" if !column.keeps_nulls => {
                        column.write_fill("is null", (row, field), rows)?;
                    }
                    raw => {
                        let text = text(raw, column, decoded)?;
                        rows.row(row, field, &[text.len()])?.copy_from_slice(text);
                    }
                },
            }
        }
        Ok(())
    }

    fn name(&self, at: At<'_, Jsonl>) -> String {
        places::name(at.table, at.row)
    }
}

/// What a column of text or of JSON makes of a value.
#[inline]
fn text<'a>(raw: &'a [u8], column: &Column, decoded: &'a mut Vec<u8>) -> Result<&'a [u8], Fault> {
    match (column.kind, raw) {
        (Type::Text, [b'"', inner @ .., _]) if memchr::memchr(b'\\', inner).is_none() => Ok(inner),
        (Type::Text, [b'"', inner @ .., _]) => {
            let start = decoded.len();
            unescape(inner, decoded).map_err(|code| {
                column.flawed(format_args!(
                    "the text has the lone surrogate \\u{code:x}, which UTF-8 cannot hold; the \
                     type \"json\" in source.types passes it on"
                ))
            })?;
            Ok(&decoded[start..])
        }
        (Type::Text, _) if column.is_forced => Ok(raw),
        (Type::Json, _) => Ok(raw),
        _ => Err(column.misfit(&excerpt(raw))),
    }
}
