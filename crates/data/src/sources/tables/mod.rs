//! The `parquet` and `arrow` sources.
//!
//! Both read a row straight from Arrow's buffers, which a [`sheet`] finds. Those of a plain Arrow
//! file are in the file. A row group or a compressed batch is decoded to the same layout.

mod cells;
mod columns;
mod fill;
mod ipc;
mod json;
#[cfg(feature = "parquet")]
mod parquet;
mod row;
mod schema;
mod sheet;
mod types;

use std::io::Write;
use std::marker::PhantomData;
use std::ops::Range;
use std::sync::Arc;

use ringfeed_protocol::spec::{Entry, SpecError, Table};
use ringfeed_source::{Field, Rows};

use self::cells::{Cells, Lines};
use self::columns::Summary;
pub use self::ipc::Ipc;
#[cfg(feature = "parquet")]
pub use self::parquet::Parquet;
use self::row::Reader;
use self::schema::Schema;
use self::sheet::{Sheet, Sink};
use super::DEFAULT_MAX_FILE_SIZE;
use super::shards::splits::{self, Naming};
use super::shards::{At, Content, Fault, Format, Input, Scan, Shard, Shell, join_near};
use crate::files::wrapping::Expansion;
use crate::files::{File, Limit};

/// A kind of file that holds a table.
pub trait Container: Send + Sync + 'static {
    const NAME: &str;
    /// Whether `decode` refuses text that is not UTF-8.
    const CHECKS_TEXT: bool;

    fn is_data(name: &str) -> bool;

    /// Where blocks are not coded, the table is a sheet.
    fn scan(keys: &Keys, input: &Input<'_>) -> Result<Scan<Summary>, Fault>;

    /// Writes a block's buffers, and then their sheet.
    fn decode(table: &[u8], block: usize, file: &Arc<File>, sink: Sink<'_>) -> Result<(), Fault>;
}

pub struct Keys {
    columns: Option<Vec<String>>,
    /// For one value.
    limit: Limit,
}

pub struct Tables<C> {
    keys: Keys,
    container: PhantomData<C>,
}

#[derive(Default)]
pub struct Scratch {
    lines: Lines,
    json: json::Buffers,
}

impl<C: Container> Format for Tables<C> {
    const NAME: &str = C::NAME;
    const KEYS: &[&str] = &["columns", "fill", "max_value_size"];
    const SHELL: Shell = Shell::Nothing;

    type Summary = Summary;
    type Schema = Schema;
    type Scratch = Scratch;

    fn new(table: &Table) -> Result<Tables<C>, SpecError> {
        table.maybe("fill", Entry::table)?;
        let bytes = table.or("max_value_size", DEFAULT_MAX_FILE_SIZE, Entry::size)?;
        let limit = Limit { bytes, key: Some("source.max_value_size") };
        Ok(Tables { keys: Keys { columns: super::columns(table)?, limit }, container: PhantomData })
    }

    fn is_data(name: &str) -> bool {
        C::is_data(name)
    }

    fn scan(&self, input: &mut Input<'_>) -> Result<Scan<Summary>, Fault> {
        C::scan(&self.keys, input)
    }

    fn schema(
        &self,
        table: &Table,
        shards: &[Shard<Summary>],
        warnings: &mut Vec<String>,
    ) -> Result<(Vec<Field>, Schema), SpecError> {
        if shards.iter().all(|shard| shard.summary.has_features) {
            let objects = shards.iter().map(|shard| &shard.object);
            splits::refuse(&table.require("path")?, objects, C::is_data, Naming::Datasets)?;
        }
        schema::of(table, shards, warnings)
    }

    fn slim(summary: &mut Summary) {
        summary.classes = Vec::new();
    }

    fn decode(
        &self,
        at: At<'_, Self>,
        file: &Arc<File>,
        expansion: Expansion,
        out: &mut dyn Write,
    ) -> Result<(), Fault> {
        let packed = size(&at.catalog.shards[at.shard].blocks[at.block].bytes);
        C::decode(at.table, at.block, file, Sink::new(out, expansion, packed))
    }

    #[inline]
    fn read(
        &self,
        at: At<'_, Self>,
        content: Content<'_>,
        scratch: &mut Scratch,
        row: usize,
        rows: &mut dyn Rows,
    ) -> Result<(), Fault> {
        let (batch, index) = match content {
            Content::File(_) => Sheet::ending(at.table).find(at.row),
            Content::Decoded(all) => Sheet::ending(all).find(at.row_in_block),
        };
        let mut reader = Reader {
            cells: Cells { content, shard: at.shard, lines: &mut scratch.lines },
            json: &mut scratch.json,
            limit: self.keys.limit,
            trusts_text: C::CHECKS_TEXT,
            rows,
            row,
        };
        let schema = &at.catalog.schema;
        for (field, &place) in schema.places[at.shard].iter().enumerate() {
            if reader.rows.wants(field) {
                let (column, declared) = (&at.summary.columns[place], &at.catalog.fields[field]);
                let value = column.ty.at(batch.child(place), index);
                reader.field(field, declared, &column.form, &schema.fills[field], value)?;
            }
        }
        Ok(())
    }

    fn classes(schema: &Schema) -> &[String] {
        &schema.classes
    }
}

/// The stretches to fetch for `ranges`.
fn joined(mut ranges: Vec<Range<u64>>) -> Vec<Range<u64>> {
    ranges.retain(|range| !range.is_empty());
    join_near(&mut ranges);
    ranges
}

fn size(ranges: &[Range<u64>]) -> u64 {
    ranges.iter().map(|range| range.end - range.start).sum()
}

/// `len` bytes of `file`. The caller has bounded that.
fn bytes_at(file: &File, offset: u64, len: u64) -> Result<Vec<u8>, Fault> {
    let mut bytes = vec![0; len as usize];
    file.read_at(&mut bytes, offset)?;
    Ok(bytes)
}
