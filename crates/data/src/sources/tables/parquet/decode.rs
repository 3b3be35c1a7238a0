//! Decoding a row group, a slice of rows at a time.

use std::collections::HashMap;
use std::sync::Arc;

use arrow_array::{Array, make_array};
use arrow_buffer::Buffer;
use arrow_schema::DataType;
use parquet::arrow::arrow_reader::{ParquetRecordBatchReader, RowGroups};
use parquet::column::page::{PageIterator, PageReader};
use parquet::errors::Result as ParquetResult;
use parquet::file::metadata::{
    FileMetaData, ParquetMetaData, ParquetMetaDataReader, RowGroupMetaData,
};

use super::super::sheet::{Sink, Span};
use super::pages::{Budget, Pages};
use super::{CODECS, Group, cause, levels, stored_fields, unknown_schema};
use crate::files::File;
use crate::sources::shards::Fault;

/// A slice has about this weight, so that it is still in the processor's cache when it is written.
const SLICE_BYTES: u64 = 2 << 20;

/// And at most this many rows, since a few large ones may be together among many small ones.
const SLICE_ROWS: u64 = 8192;

pub fn group(
    group: Group,
    positions: &[usize],
    schema: &[u8],
    file: &Arc<File>,
    sink: Sink<'_>,
) -> Result<(), Fault> {
    let descriptor = ParquetMetaDataReader::decode_schema(schema).map_err(unknown_schema)?;
    let (_, levels) = levels(&descriptor, &stored_fields(&descriptor)?, positions)?;
    let rows = group.rows;
    let step = (SLICE_BYTES / group.weight.div_ceil(rows).max(1)).clamp(1, SLICE_ROWS.min(rows));
    let head = FileMetaData::new(1, rows as i64, None, None, descriptor, None);
    let chunks = Chunks {
        metadata: ParquetMetaData::new(head, Vec::new()),
        budget: Arc::new(Budget::new(sink.expansion, sink.packed)),
        group,
        file,
    };
    let damaged =
        |why: String| chunks.budget.refusal().unwrap_or(format!("the data is damaged ({why})"));
    let slices =
        ParquetRecordBatchReader::try_new_with_row_groups(&levels, &chunks, step as usize, None)
            .map_err(|error| damaged(cause(error)))?;

    // The library gives the columns in the file's order.
    let mut sorted = positions.to_vec();
    sorted.sort_unstable();
    let mut writer = Writer { sink, latest: HashMap::new(), before: HashMap::new() };
    for slice in slices {
        let slice = slice.map_err(|error| damaged(cause(error)))?;
        writer.before = std::mem::take(&mut writer.latest);
        let column = |at: &usize| writer.array(slice.column(sorted.partition_point(|it| it < at)));
        let columns = positions.iter().map(column).collect::<Result<Vec<_>, _>>()?;
        writer.sink.sheet.batch(slice.num_rows() as u64, &columns);
        if writer.sink.sheet.rows > rows {
            break;
        }
    }
    if writer.sink.sheet.rows != rows {
        return Err(damaged(format!("it has not the {rows} rows that the footer claims")).into());
    }
    Ok(writer.sink.finish()?)
}

struct Writer<'a> {
    sink: Sink<'a>,
    /// Where the pages of this slice and of the one before were written, by address and size. They
    /// are held so that no other can have their address.
    latest: HashMap<(usize, usize), (Buffer, Span)>,
    before: HashMap<(usize, usize), (Buffer, Span)>,
}

impl Writer<'_> {
    fn array(&mut self, array: &dyn Array) -> Result<u64, Fault> {
        let data = array.to_data();
        assert_eq!(data.offset(), 0, "an array that was just decoded is no slice of another");
        let mut buffers = vec![match data.nulls().filter(|nulls| nulls.null_count() > 0) {
            Some(nulls) => self.write(&nulls.inner().sliced())?,
            None => Span::default(),
        }];
        let has_pages = matches!(data.data_type(), DataType::Utf8View | DataType::BinaryView);
        for (at, buffer) in data.buffers().iter().enumerate() {
            buffers.push(if has_pages && at > 0 {
                self.page(buffer)?
            } else {
                self.write(buffer)?
            });
        }
        let children = data.child_data().iter().map(|child| self.array(&make_array(child.clone())));
        let children = children.collect::<Result<Vec<_>, _>>()?;
        Ok(self.sink.sheet.array(data.len() as u64, &buffers, &children))
    }

    /// A page or a dictionary is written once, however many slices point into it.
    fn page(&mut self, page: &Buffer) -> Result<Span, Fault> {
        let key = (page.as_ptr().addr(), page.len());
        let span = match self.latest.get(&key).or(self.before.get(&key)) {
            Some(&(_, span)) => span,
            None => self.write(page)?,
        };
        self.latest.insert(key, (page.clone(), span));
        Ok(span)
    }

    fn write(&mut self, bytes: &[u8]) -> Result<Span, Fault> {
        let (span, out) = self.sink.room(bytes.len() as u64)?;
        out.write_all(bytes)?;
        Ok(span)
    }
}

/// A row group's column chunks, as the library asks for them.
struct Chunks<'a> {
    /// The schema alone.
    metadata: ParquetMetaData,
    group: Group,
    file: &'a Arc<File>,
    budget: Arc<Budget>,
}

impl RowGroups for Chunks<'_> {
    fn num_rows(&self) -> usize {
        self.group.rows as usize
    }

    fn column_chunks(&self, leaf: usize) -> ParquetResult<Box<dyn PageIterator>> {
        let chunks = &self.group.chunks;
        let chunk = &chunks[chunks.partition_point(|chunk| chunk.leaf < leaf)];
        Ok(Box::new(One(Some(Box::new(Pages {
            file: Arc::clone(self.file),
            rest: chunk.bytes.clone(),
            codec: CODECS[chunk.codec],
            column: self.metadata.file_metadata().schema_descr().column(leaf),
            budget: Arc::clone(&self.budget),
        })))))
    }

    fn row_groups(&self) -> Box<dyn Iterator<Item = &RowGroupMetaData> + '_> {
        Box::new(std::iter::empty())
    }

    fn metadata(&self) -> &ParquetMetaData {
        &self.metadata
    }
}

/// The chunks of a column in a single row group.
struct One(Option<Box<dyn PageReader>>);

impl Iterator for One {
    type Item = ParquetResult<Box<dyn PageReader>>;

    fn next(&mut self) -> Option<Self::Item> {
        self.0.take().map(Ok)
    }
}

impl PageIterator for One {}
