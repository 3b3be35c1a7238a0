//! Parquet files. A block is a row group.
//!
//! A file's table is a [`Packed`] list: its schema as the footer has it, and then each [`Group`].
//! So the footer is parsed only for the index.

mod decode;
mod footer;
mod pages;
mod thrift;

use std::ops::Range;
use std::sync::Arc;

use arrow_schema::{DataType, FieldRef, Fields, Schema};
use parquet::arrow::{FieldLevels, ProjectionMask};
use parquet::arrow::{parquet_to_arrow_field_levels, parquet_to_arrow_schema};
use parquet::basic::{CompressionCodec, Type as Physical};
use parquet::file::metadata::ColumnChunkMetaData;
use parquet::schema::types::{ColumnDescriptor, SchemaDescriptor};
use serde::{Deserialize, Serialize};

use super::columns::{self, Summary};
use super::sheet::Sink;
use super::{Container, Keys, joined, size};
use crate::files::File;
use crate::sources::packed::{Packed, Packer};
use crate::sources::shards::{Block, Fault, Input, Scan};
use crate::sources::{encode, try_decode};

const CODECS: &[CompressionCodec] = {
    use CompressionCodec::*;
    &[UNCOMPRESSED, SNAPPY, GZIP, BROTLI, LZ4, ZSTD, LZ4_RAW]
};

pub struct Parquet;

#[derive(Serialize, Deserialize)]
struct Group {
    /// Among all of the file's, the empty ones too.
    number: usize,
    rows: u64,
    /// About the memory that all of it would take.
    weight: u64,
    /// Those of the leaves that are read, in order.
    chunks: Vec<Chunk>,
}

#[derive(Serialize, Deserialize)]
struct Chunk {
    leaf: usize,
    bytes: Range<u64>,
    /// Its place in [`CODECS`].
    codec: usize,
}

impl Container for Parquet {
    const NAME: &str = "parquet 1";
    const CHECKS_TEXT: bool = true;

    fn is_data(name: &str) -> bool {
        [".parquet", ".parq", ".pq"].iter().any(|ending| name.ends_with(ending))
    }

    fn scan(keys: &Keys, input: &Input<'_>) -> Result<Scan<Summary>, Fault> {
        let (metadata, schema_bytes) = footer::read(input.file)?;
        let (head, mut warnings) = (metadata.file_metadata(), Vec::new());
        let descriptor = head.schema_descr();
        let stored = stored_fields(descriptor)?;
        let meant = parquet_to_arrow_schema(descriptor, head.key_value_metadata());
        let meant = meant.unwrap_or_else(|error| {
            let why = cause(error);
            warnings.push(format!("passed over its Arrow schema, so no shape is fixed ({why})"));
            Schema::new(stored.clone())
        });
        let summary = columns::choose(keys, &stored, &meant)?;
        let positions: Vec<_> = summary.columns.iter().map(|column| column.position).collect();
        let (mask, _) = levels(descriptor, &stored, &positions)?;
        let leaves =
            Vec::from_iter((0..descriptor.num_columns()).filter(|&it| mask.leaf_included(it)));

        let (mut table, mut blocks, mut total) = (Packer::default(), Vec::new(), 0i64);
        table.push(&[&encode(&(positions, schema_bytes))]);
        for (number, claims) in metadata.row_groups().iter().enumerate() {
            total = total.saturating_add(claims.num_rows());
            let mut group =
                Group { number, rows: claims.num_rows() as u64, weight: 0, chunks: vec![] };
            if group.rows == 0 {
                continue;
            }
            let within = |why: String| format!("in row group {number}, {why}");
            for &leaf in &leaves {
                group.add(leaf, claims.column(leaf), input.file.object.size).map_err(within)?;
            }
            let bytes = joined(group.chunks.iter().map(|chunk| chunk.bytes.clone()).collect());
            input.expansion.admit(size(&bytes), group.weight).map_err(within)?;
            blocks.push(Block { rows: group.rows, bytes, is_coded: true });
            table.push(&[&encode(&group)]);
        }
        if total != head.num_rows() {
            let claimed = head.num_rows();
            warnings.push(format!("its footer claims {claimed} rows, and its row groups {total}"));
        }
        Ok(Scan { summary, table: table.finish(), blocks, warnings })
    }

    fn decode(table: &[u8], block: usize, file: &Arc<File>, sink: Sink<'_>) -> Result<(), Fault> {
        let (positions, schema): (Vec<usize>, Vec<u8>) = section(table, 0);
        let group: Group = section(table, 1 + block);
        let number = group.number;
        let decoded = decode::group(group, &positions, &schema, file, sink);
        Ok(decoded.map_err(|why| format!("in row group {number}, {why}"))?)
    }
}

fn section<T: serde::de::DeserializeOwned>(table: &[u8], at: usize) -> T {
    try_decode(Packed::new(table).get(at).unwrap_or_default()).expect("`scan` wrote it")
}

impl Group {
    fn add(&mut self, leaf: usize, chunk: &ColumnChunkMetaData, size: u64) -> Result<(), String> {
        let name = || chunk.column_path().string();
        if let Some(other) = chunk.file_path().filter(|path| !path.is_empty()) {
            return Err(format!("the data is in another file, {other}; name that one"));
        }
        let codec = chunk.compression_codec();
        let codec = CODECS.iter().position(|&known| known == codec).ok_or_else(|| {
            format!("the column {:?} is compressed with {codec:?}, which cannot be read", name())
        })?;
        // Some writers give an offset of 0 where there is no dictionary.
        let first = chunk.data_page_offset();
        let start = chunk.dictionary_page_offset().filter(|&it| it > 0 && it < first);
        let start = start.unwrap_or(first) as u64;
        let bytes = start..start.saturating_add(chunk.compressed_size() as u64);
        if bytes.end > size {
            return Err(format!("the column {:?} lies outside the file, which is damaged", name()));
        }
        let (rows, values) = (self.rows, chunk.num_values() as u64);
        if values < rows {
            let why = format!("the column {:?} has {values} values for {rows} rows", name());
            return Err(format!("{why}, so the footer is damaged"));
        }
        let weight = weight(chunk.column_descr(), values, chunk.uncompressed_size() as u64);
        self.weight = self.weight.saturating_add(weight);
        self.chunks.push(Chunk { leaf, bytes, codec });
        Ok(())
    }
}

/// About the memory that the library takes for pages of `bytes` with so many `values`.
fn weight(column: &ColumnDescriptor, values: u64, bytes: u64) -> u64 {
    let width = match column.physical_type() {
        Physical::BOOLEAN => 1,
        Physical::INT32 | Physical::FLOAT => 4,
        Physical::INT64 | Physical::DOUBLE => 8,
        Physical::INT96 | Physical::BYTE_ARRAY => 16,
        Physical::FIXED_LEN_BYTE_ARRAY => column.type_length().max(1) as u64,
    };
    values.saturating_mul(width + 4 * column.max_rep_level() as u64).saturating_add(bytes)
}

/// The types that the columns are decoded to. Strings become views of their pages, so none is
/// copied and a dictionary is not expanded. The writer's own Arrow schema has no say in this.
fn stored_fields(descriptor: &SchemaDescriptor) -> Result<Fields, String> {
    fn with_views(field: &FieldRef) -> FieldRef {
        let data_type = match field.data_type() {
            DataType::Utf8 => DataType::Utf8View,
            DataType::Binary => DataType::BinaryView,
            DataType::List(item) => DataType::List(with_views(item)),
            DataType::Map(entries, sorted) => DataType::Map(with_views(entries), *sorted),
            DataType::Struct(fields) => DataType::Struct(fields.iter().map(with_views).collect()),
            _ => return Arc::clone(field),
        };
        Arc::new(field.as_ref().clone().with_data_type(data_type))
    }
    let schema = parquet_to_arrow_schema(descriptor, None).map_err(unknown_schema)?;
    Ok(schema.fields().iter().map(with_views).collect())
}

/// The leaves of the columns at `positions`, and how to put those together.
fn levels(
    descriptor: &SchemaDescriptor,
    stored: &Fields,
    positions: &[usize],
) -> Result<(ProjectionMask, FieldLevels), String> {
    let mask = ProjectionMask::roots(descriptor, positions.iter().copied());
    let levels = parquet_to_arrow_field_levels(descriptor, mask.clone(), Some(stored));
    Ok((mask, levels.map_err(unknown_schema)?))
}

fn unknown_schema(error: impl ToString) -> String {
    format!("its schema cannot be read ({})", cause(error))
}

/// A library's error without the labels that it gathered on its way.
fn cause(error: impl ToString) -> String {
    let labels = ["Parquet argument error: ", "Parquet error: ", "External: ", "Arrow: "];
    let error = error.to_string();
    let first = error.lines().next().unwrap_or_default();
    labels.iter().fold(first, |rest, label| rest.trim_start_matches(label)).into()
}
