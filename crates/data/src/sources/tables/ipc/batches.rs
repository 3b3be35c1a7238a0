//! Making a file's sheet and blocks from its messages, without reading their bodies.

use std::collections::HashMap;
use std::ops::Range;
use std::vec::IntoIter;

use arrow_ipc::{
    Buffer, CompressionType, DictionaryBatch, FieldNode, Message, MetadataVersion, RecordBatch,
};
use arrow_schema::{DataType, Schema, UnionMode};

use super::super::columns::Summary;
use super::super::joined;
use super::super::sheet::{Builder, Span};
use super::super::types::{Layout, Type};
use crate::sources::shards::{BLOCK_BYTES, Block, Fault};

const MISMATCH: &str = "it is damaged: a batch does not fit the schema";

pub struct Batches<'a> {
    schema: &'a Schema,
    /// For each of the file's columns that is read, its place in the summary and its type.
    chosen: Vec<Option<(usize, &'a Type)>>,
    dictionaries: HashMap<i64, Dictionary<'a>>,
    /// That of the first batch, once there has been one.
    codec: Option<Option<CompressionType>>,
    sheet: Builder,
    blocks: Vec<Block>,
    /// Where the last block starts.
    start: u64,
    /// The buffers that were met since the last batch was added to a block.
    bytes: Vec<Range<u64>>,
}

struct Dictionary<'a> {
    values: &'a Type,
    /// A stream may add to a dictionary any number of times. Parts of equal height are joined, so
    /// that the tree stays shallow.
    parts: Vec<Part>,
    /// The record of all of them.
    whole: u64,
}

#[derive(Clone, Copy)]
struct Part {
    record: u64,
    len: u64,
    height: u32,
}

/// What a message tells of the arrays that are still to come.
struct Arrays {
    nodes: IntoIter<FieldNode>,
    buffers: IntoIter<Buffer>,
    /// For each array of views, the number of its data buffers.
    counts: IntoIter<i64>,
    body: Range<u64>,
}

impl<'a> Batches<'a> {
    pub fn new(schema: &'a Schema, summary: &'a Summary) -> Batches<'a> {
        let (mut chosen, mut dictionaries) = (vec![None; schema.fields().len()], HashMap::new());
        let mut sheet = Builder::default();
        // A column of nulls alone needs no dictionary.
        let whole = sheet.array(0, &[], &[]);
        for (place, column) in summary.columns.iter().enumerate() {
            chosen[column.position] = Some((place, &column.ty));
            column.ty.visit(&mut |ty| {
                if let Type::Dictionary { id, values, .. } = ty {
                    dictionaries.insert(*id, Dictionary { values, parts: Vec::new(), whole });
                }
            });
        }
        let (blocks, bytes) = Default::default();
        Batches { schema, chosen, dictionaries, codec: None, sheet, blocks, start: 0, bytes }
    }

    pub fn add(&mut self, message: Message<'_>, body: Range<u64>) -> Result<(), Fault> {
        match (message.header_as_record_batch(), message.header_as_dictionary_batch()) {
            (Some(batch), _) => self.batch(batch, message.version(), body),
            (_, Some(dictionary)) => self.dictionary(dictionary, body),
            _ => Err("it is damaged: a message is neither a batch nor a dictionary".into()),
        }
    }

    /// The table is the codec, if there is one, and then the sheet.
    pub fn finish(mut self) -> (Vec<u8>, Vec<Block>) {
        self.blocks.iter_mut().for_each(|it| it.bytes = joined(std::mem::take(&mut it.bytes)));
        let codec = self.codec.flatten().map(|codec| codec.0 as u8);
        (codec.into_iter().chain(self.sheet.finish()).collect(), self.blocks)
    }

    fn open(&mut self, batch: RecordBatch<'_>, body: Range<u64>) -> Result<Arrays, Fault> {
        let codec = batch.compression().map(|compression| compression.codec());
        if codec.is_some_and(|codec| codec.variant_name().is_none()) {
            return Err("it is compressed with an unknown codec".into());
        }
        if batch.length() != 0 && *self.codec.get_or_insert(codec) != codec {
            return Err("its batches are compressed in different ways; write it again".into());
        }
        Ok(Arrays {
            nodes: Vec::from_iter(batch.nodes().into_iter().flatten().copied()).into_iter(),
            buffers: Vec::from_iter(batch.buffers().into_iter().flatten().copied()).into_iter(),
            counts: Vec::from_iter(batch.variadicBufferCounts().into_iter().flatten()).into_iter(),
            body,
        })
    }

    fn batch(
        &mut self,
        batch: RecordBatch<'_>,
        version: MetadataVersion,
        body: Range<u64>,
    ) -> Result<(), Fault> {
        let (rows, start) = (u64::try_from(batch.length()).map_err(|_| MISMATCH)?, body.start);
        let mut arrays = self.open(batch, body)?;
        let mut columns = vec![0; self.chosen.iter().flatten().count()];
        for (at, field) in self.schema.fields().iter().enumerate() {
            if arrays.nodes.as_slice().first().map(FieldNode::length) != Some(batch.length()) {
                return Err(MISMATCH.into());
            }
            match self.chosen[at] {
                Some((place, ty)) if rows > 0 => columns[place] = self.array(ty, &mut arrays)?,
                _ => arrays.skip(field.data_type(), version).ok_or(MISMATCH)?,
            }
        }
        if rows == 0 {
            return Ok(());
        }
        self.sheet.batch(rows, &columns);
        let (bytes, is_coded) = (joined(std::mem::take(&mut self.bytes)), self.codec != Some(None));
        match self.blocks.last_mut() {
            Some(last) if !is_coded && start.abs_diff(self.start) < BLOCK_BYTES => {
                last.rows = last.rows.saturating_add(rows);
                last.bytes.extend(bytes);
            }
            _ => {
                self.blocks.push(Block { rows, bytes, is_coded });
                self.start = start;
            }
        }
        Ok(())
    }

    fn dictionary(&mut self, message: DictionaryBatch<'_>, body: Range<u64>) -> Result<(), Fault> {
        let Some(values) = self.dictionaries.get(&message.id()).map(|it| it.values) else {
            return Ok(());
        };
        let batch = message.data().ok_or(MISMATCH)?;
        let mut arrays = self.open(batch, body)?;
        let record = self.array(values, &mut arrays)?;
        let mut last = Part { record, len: batch.length() as u64, height: 0 };
        let Dictionary { parts, whole, .. } =
            self.dictionaries.get_mut(&message.id()).expect("it was just found");
        if !message.isDelta() {
            parts.clear();
        }
        while let Some(Part { record, len, height }) = parts.pop_if(|it| it.height == last.height) {
            let record = self.sheet.join(len, [record, last.record]);
            last = Part { record, len: len.saturating_add(last.len), height: height + 1 };
        }
        let join = |rest, part: &Part| self.sheet.join(part.len, [part.record, rest]);
        *whole = parts.iter().rev().fold(last.record, join);
        parts.push(last);
        Ok(())
    }

    fn array(&mut self, ty: &Type, arrays: &mut Arrays) -> Result<u64, Fault> {
        let node = arrays.nodes.next().filter(|node| node.length() >= 0).ok_or(MISMATCH)?;
        let count = match ty {
            Type::Null => 0,
            Type::List(Layout::Fixed(_), _) | Type::Struct { .. } => 1,
            Type::Bytes { layout: Layout::Offsets32 | Layout::Offsets64, .. } => 3,
            Type::Bytes { layout: Layout::Views, .. } => arrays.views().ok_or(MISMATCH)?,
            _ => 2,
        };
        let mut buffers =
            (0..count).map(|_| arrays.buffer()).collect::<Option<Vec<_>>>().ok_or(MISMATCH)?;
        if let Some(validity) = buffers.first_mut().filter(|_| node.null_count() == 0) {
            *validity = Span::default();
        }
        self.bytes.extend(buffers.iter().map(|span| span.start..span.start + span.len));
        let children = match ty {
            Type::List(_, item) => vec![self.array(item, arrays)?],
            Type::Struct { fields, .. } => {
                fields.iter().map(|(_, ty)| self.array(ty, arrays)).collect::<Result<_, _>>()?
            }
            Type::Dictionary { id, .. } => vec![self.dictionaries[id].whole],
            _ => Vec::new(),
        };
        Ok(self.sheet.array(node.length() as u64, &buffers, &children))
    }
}

impl Arrays {
    fn buffer(&mut self) -> Option<Span> {
        let buffer = self.buffers.next()?;
        let (start, len) = (self.body.start.checked_add(buffer.offset() as u64)?, buffer.length());
        (start.checked_add(len as u64)? <= self.body.end).then_some(Span { start, len: len as u64 })
    }

    /// The number of buffers of the next array of views.
    fn views(&mut self) -> Option<usize> {
        usize::try_from(self.counts.next()?).ok()?.checked_add(2)
    }

    /// Passes over a column of any type.
    fn skip(&mut self, data_type: &DataType, version: MetadataVersion) -> Option<()> {
        use DataType::*;
        self.nodes.next()?;
        let (count, children) = match data_type {
            Null => (0, vec![]),
            Utf8 | LargeUtf8 | Binary | LargeBinary => (3, vec![]),
            Utf8View | BinaryView => (self.views()?, vec![]),
            List(item) | LargeList(item) | Map(item, _) => (2, vec![item]),
            ListView(item) | LargeListView(item) => (3, vec![item]),
            FixedSizeList(item, _) => (1, vec![item]),
            Struct(fields) => (1, fields.iter().collect()),
            RunEndEncoded(ends, values) => (0, vec![ends, values]),
            Union(fields, mode) => (
                1 + usize::from(*mode == UnionMode::Dense)
                    + usize::from(version < MetadataVersion::V5),
                fields.iter().map(|(_, field)| field).collect(),
            ),
            _ => (2, vec![]),
        };
        (0..count).try_for_each(|_| self.buffers.next().map(drop))?;
        children.into_iter().try_for_each(|child| self.skip(child.data_type(), version))
    }
}
