//! Decoding a compressed batch, one buffer at a time and with none of them in memory.

use std::collections::HashMap;
use std::io::{self, Read, Seek, SeekFrom};
use std::sync::Arc;

use arrow_ipc::CompressionType;

use super::super::sheet::{Array, Sheet, Sink, Span};
use crate::files::File;
use crate::sources::shards::Fault;

/// In place of a buffer's size, this says that it was not worth compressing.
const AS_IT_IS: u64 = u64::MAX;

struct Inflater<'a, 's> {
    file: &'a Arc<File>,
    is_zstd: bool,
    sink: Sink<'s>,
    /// What has been read of the file. A batch's dictionaries may lie outside its block.
    read: u64,
    /// The new record for each old one, since columns may share a dictionary.
    done: HashMap<usize, u64>,
}

pub fn batch(table: &[u8], block: usize, file: &Arc<File>, sink: Sink<'_>) -> Result<(), Fault> {
    let is_zstd = table[0] == CompressionType::ZSTD.0 as u8;
    let mut inflater = Inflater { file, is_zstd, sink, read: 0, done: HashMap::new() };
    let batch = Sheet::ending(table).batch(block);
    let columns = inflater.children(batch)?;
    inflater.sink.sheet.batch(batch.len(), &columns);
    Ok(inflater.sink.finish()?)
}

impl Inflater<'_, '_> {
    fn children(&mut self, array: Array<'_>) -> Result<Vec<u64>, Fault> {
        (0..array.children()).map(|child| self.array(array.child(child))).collect()
    }

    fn array(&mut self, array: Array<'_>) -> Result<u64, Fault> {
        if let Some(&record) = self.done.get(&array.at) {
            return Ok(record);
        }
        let buffers = (0..array.buffers()).map(|buffer| self.buffer(array.buffer(buffer)));
        let buffers = buffers.collect::<Result<Vec<_>, _>>()?;
        let children = self.children(array)?;
        let record = self.sink.sheet.array(array.len(), &buffers, &children);
        self.done.insert(array.at, record);
        Ok(record)
    }

    fn buffer(&mut self, packed: Span) -> Result<Span, Fault> {
        if packed.len == 0 {
            return Ok(Span::default());
        }
        self.read = (self.read + packed.len).min(self.file.object.size);
        self.sink.packed = self.sink.packed.max(self.read);
        let damaged = |why: io::Error| format!("its batch is damaged ({why})");
        let (mut cursor, mut size) = (self.file.cursor(), [0; 8]);
        cursor.seek(SeekFrom::Start(packed.start))?;
        let mut raw = cursor.take(packed.len);
        raw.read_exact(&mut size).map_err(damaged)?;
        let (size, content): (_, Box<dyn Read>) = match u64::from_le_bytes(size) {
            0 => return Ok(Span::default()),
            AS_IT_IS => (raw.limit(), Box::new(raw)),
            size if self.is_zstd => (size, Box::new(zstd::Decoder::new(raw)?.single_frame())),
            size => (size, Box::new(lz4_flex::frame::FrameDecoder::new(raw))),
        };
        let (span, out) = self.sink.room(size)?;
        if io::copy(&mut content.take(size + 1), out).map_err(damaged)? != size {
            return Err("its batch is damaged (a buffer has not the size that it claims)".into());
        }
        Ok(span)
    }
}
