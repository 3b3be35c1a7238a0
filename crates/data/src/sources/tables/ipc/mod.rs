//! Arrow's IPC formats: the stream, and the file, which is Feather version 2.

mod batches;
mod inflate;

use std::ops::Range;
use std::sync::Arc;

use arrow_ipc::convert::try_fb_to_schema;
use arrow_ipc::{Message, MessageHeader, root_as_footer, root_as_message};
use arrow_schema::Schema;

use self::batches::Batches;
use super::columns::{self, Summary};
use super::sheet::Sink;
use super::{Container, Keys, bytes_at};
use crate::files::File;
use crate::sources::shards::{Fault, Input, Scan};

const MAGIC: &[u8] = b"ARROW1";

/// The most bytes of a footer, or of a message without its body.
const MAX_METADATA: u64 = 64 << 20;

const CUT_SHORT: &str = "it is damaged or cut short; copy or write it again";

pub struct Ipc;

impl Container for Ipc {
    const NAME: &str = "arrow 1";
    const CHECKS_TEXT: bool = false;

    /// `datasets` keeps the results of `map`, `filter` and `shuffle` beside the data.
    fn is_data(name: &str) -> bool {
        [".arrow", ".arrows", ".feather", ".ipc"].iter().any(|ending| name.ends_with(ending))
            && !name.starts_with("cache-")
            && name != "indices.arrow"
    }

    fn scan(keys: &Keys, input: &Input<'_>) -> Result<Scan<Summary>, Fault> {
        let file = &**input.file;
        let lead = bytes_at(file, 0, file.object.size.min(8))?;
        let scan = match &lead[..] {
            [] => Err("it is empty".into()),
            [b'P', b'A', b'R', b'1', ..] => Err("it is Parquet; set kind = \"parquet\"".into()),
            [b'F', b'E', b'A', b'1', ..] => Err("it is Feather version 1; write version 2".into()),
            _ if lead.starts_with(MAGIC) => scan_file(keys, file),
            _ => scan_stream(keys, file),
        }?;
        // Rows of nulls take no room, so nothing else bounds their number.
        let rows = scan.blocks.iter().map(|block| block.rows).fold(0, u64::saturating_add);
        let admitted = input.expansion.admit(file.object.size, rows);
        admitted.map_err(|why| format!("with the {rows} rows that it claims, {why}"))?;
        Ok(scan)
    }

    fn decode(table: &[u8], block: usize, file: &Arc<File>, sink: Sink<'_>) -> Result<(), Fault> {
        inflate::batch(table, block, file, sink)
    }
}

fn scan_file(keys: &Keys, file: &File) -> Result<Scan<Summary>, Fault> {
    let end = file.object.size.checked_sub(4 + MAGIC.len() as u64).ok_or(CUT_SHORT)?;
    if bytes_at(file, end + 4, MAGIC.len() as u64)? != MAGIC {
        return Err(CUT_SHORT.into());
    }
    let len = u64::from(word(file, end)?);
    let bytes = metadata(file, end.checked_sub(len).ok_or(CUT_SHORT)?, len)?;
    let footer = root_as_footer(&bytes).map_err(unverified)?;
    let schema = schema(footer.schema())?;
    let summary = columns::choose(keys, schema.fields(), &schema)?;
    let mut batches = Batches::new(&schema, &summary);
    // Footers that list the same messages many times would make an index of any size.
    let mut left = file.object.size;
    for block in [footer.dictionaries(), footer.recordBatches()].into_iter().flatten().flatten() {
        let frame = Frame::at(file, block.offset() as u64)?.ok_or(CUT_SHORT)?;
        let (message, body) = frame.open(file)?;
        left = left.checked_sub(body.end - block.offset() as u64).ok_or(CUT_SHORT)?;
        batches.add(message, body)?;
    }
    let (table, blocks) = batches.finish();
    Ok(Scan { summary, table, blocks, warnings: Vec::new() })
}

fn scan_stream(keys: &Keys, file: &File) -> Result<Scan<Summary>, Fault> {
    let other = "it is no Arrow file or stream, or its start is damaged";
    let frame = Frame::at(file, 0).ok().flatten().ok_or(other)?;
    let (message, Range { end: mut next, .. }) = frame.open(file)?;
    let schema = schema(message.header_as_schema())?;
    let summary = columns::choose(keys, schema.fields(), &schema)?;
    let (mut batches, size) = (Batches::new(&schema, &summary), file.object.size);
    while next < size
        && let Some(frame) = Frame::at(file, next)?
    {
        let (message, body) = frame.open(file)?;
        next = body.end;
        batches.add(message, body)?;
    }
    let warning = match size - next {
        0 => Some("the stream has no end mark, so batches may be missing".into()),
        1..=8 => None,
        rest => Some(format!("passed over {} bytes after the stream's end", rest - 8)),
    };
    let (table, blocks) = batches.finish();
    Ok(Scan { summary, table, blocks, warnings: Vec::from_iter(warning) })
}

fn schema(schema: Option<arrow_ipc::Schema<'_>>) -> Result<Schema, Fault> {
    let schema = schema.ok_or("it has no schema")?;
    if !schema.endianness().equals_to_target_endianness() {
        return Err("its numbers are big-endian; read it with pyarrow and write it again".into());
    }
    Ok(try_fb_to_schema(schema).map_err(|error| format!("its schema is damaged ({error})"))?)
}

fn word(file: &File, offset: u64) -> Result<u32, Fault> {
    let mut bytes = [0; 4];
    file.read_at(&mut bytes, offset)?;
    Ok(u32::from_le_bytes(bytes))
}

fn metadata(file: &File, offset: u64, len: u64) -> Result<Vec<u8>, Fault> {
    if offset + len > file.object.size {
        return Err(CUT_SHORT.into());
    }
    if len > MAX_METADATA {
        return Err(
            format!("it claims {len} bytes of metadata; the limit is {MAX_METADATA}").into()
        );
    }
    bytes_at(file, offset, len)
}

/// The limit on depth is that of the library's verifier.
fn unverified(error: impl ToString) -> Fault {
    let error = error.to_string();
    let cause = error.lines().next().unwrap_or_default().trim_end_matches('.');
    format!("its metadata is damaged, or nested deeper than the limit of 60 ({cause})").into()
}

/// A message without its body.
struct Frame {
    metadata: Vec<u8>,
    end: u64,
}

impl Frame {
    /// `None` at the end mark.
    fn at(file: &File, offset: u64) -> Result<Option<Frame>, Fault> {
        // Before version 0.15 of Arrow, the length had no mark before it.
        let (len, start) = match word(file, offset)? {
            u32::MAX => (word(file, offset + 4)?, offset + 8),
            len => (len, offset + 4),
        };
        let (metadata, end) = (metadata(file, start, len.into())?, start + u64::from(len));
        Ok((len > 0).then_some(Frame { metadata, end }))
    }

    /// The message, and where its body lies.
    fn open(&self, file: &File) -> Result<(Message<'_>, Range<u64>), Fault> {
        let message = root_as_message(&self.metadata).map_err(unverified)?;
        let end = self.end.saturating_add(message.bodyLength() as u64);
        if end > file.object.size || message.header_type() == MessageHeader::NONE {
            return Err(CUT_SHORT.into());
        }
        Ok((message, self.end..end))
    }
}
