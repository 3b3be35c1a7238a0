//! A file's table, which tells in eight bytes a row where each starts and on which line.
//!
//! It is a list of two: a word for each row and one for the end of the last, and then the laps. A
//! word has the offset, a bit for a row that is not UTF-8, and the low bits of the count of earlier
//! lines that started no row. A lap is a row at which the high bits of that count change, and those.

use std::ops::Range;

use super::window::{Record, line_end};
use super::{counted, utf8};
use crate::buffer::KEPT_BYTES;
use crate::sources::packed::{Packed, pack};
use crate::sources::shards::{At, Block, Content, Fault, Format, Scan};

const LOW_BITS: u32 = 16;
const LOW: u64 = (1 << LOW_BITS) - 1;
const NOT_UTF8: u64 = 1 << LOW_BITS;
const OFFSET_SHIFT: u32 = LOW_BITS + 1;

/// The most that is read beyond a row for those that follow.
const READ_AHEAD: u64 = 128 << 10;

#[derive(Default)]
pub struct Places {
    words: Vec<[u8; 8]>,
    laps: Vec<[[u8; 8]; 2]>,
    high: u64,
    end: u64,
    blocks: Vec<Block>,
    pub bad_rows: u64,
    /// The line of the first, and what is wrong with it.
    pub first_bad: Option<(u64, String)>,
}

impl Places {
    pub fn rows(&self) -> u64 {
        self.words.len() as u64
    }

    #[inline]
    pub fn add(&mut self, Record { bytes, offset, line }: Record<'_>, is_utf8: bool) {
        let extra = line - 1 - self.rows();
        if extra >> LOW_BITS != self.high {
            self.high = extra >> LOW_BITS;
            self.laps.push([self.rows(), self.high].map(u64::to_le_bytes));
        }
        let flag = if is_utf8 { 0 } else { NOT_UTF8 };
        self.words.push((offset << OFFSET_SHIFT | flag | extra & LOW).to_le_bytes());
        self.end = offset + bytes.len() as u64;
        Block::add(&mut self.blocks, offset..self.end);
    }

    /// Notes that the row at `line` will fail.
    pub fn blame(&mut self, line: u64, why: impl FnOnce() -> String) {
        self.bad_rows += 1;
        self.first_bad.get_or_insert_with(|| (line, why()));
    }

    pub fn finish<S>(mut self, summary: S, mut warnings: Vec<String>) -> Scan<S> {
        warnings.extend(self.first_bad.map(|(line, why)| {
            format!("{} cannot be read, first line {line}: {why}", counted(self.bad_rows, "row"))
        }));
        self.words.push((self.end << OFFSET_SHIFT).to_le_bytes());
        let table = pack(&[self.words.as_flattened(), self.laps.as_flattened().as_flattened()]);
        Scan { summary, table, blocks: self.blocks, warnings }
    }
}

fn part(table: &[u8], position: usize) -> &[[u8; 8]] {
    Packed::new(table).get(position).unwrap_or_default().as_chunks().0
}

#[inline]
fn word(words: &[[u8; 8]], row: u64) -> u64 {
    words.get(row as usize).map_or(0, |word| u64::from_le_bytes(*word))
}

/// What users call a row.
pub fn name(table: &[u8], row: u64) -> String {
    let laps: &[[[u8; 8]; 2]] = part(table, 1).as_chunks().0;
    let passed = laps.partition_point(|[first, _]| u64::from_le_bytes(*first) <= row);
    let high = laps[..passed].last().map_or(0, |[_, high]| u64::from_le_bytes(*high));
    format!("line {}", 1 + row + (high << LOW_BITS | word(part(table, 0), row) & LOW))
}

/// Fetches rows. While they come in order, it reads many with one call.
#[derive(Default)]
pub struct Reader {
    buffer: Vec<u8>,
    /// The shard and the bytes of it that the buffer holds.
    shard: usize,
    held: Range<u64>,
    /// The bytes of the rows that have just been read one after another.
    run: Range<u64>,
}

impl Reader {
    /// Bytes that start with the row `at` and hold all of it, and whether the row is UTF-8.
    #[inline]
    pub fn get<'a, F: Format>(
        &'a mut self,
        at: At<'_, F>,
        content: Content<'a>,
        limit: usize,
    ) -> Result<(&'a [u8], bool), Fault> {
        let words = part(at.table, 0);
        let (own, next) = (word(words, at.row), word(words, at.row + 1));
        let (start, is_utf8) = (own >> OFFSET_SHIFT, own & NOT_UTF8 == 0);
        let len = (next >> OFFSET_SHIFT).saturating_sub(start).min(limit as u64);
        let Content::File(file) = content else {
            return Ok((content.get(start, len as usize, &mut self.buffer)?, is_utf8));
        };
        let (end, is_same) = (start + len, self.shard == at.shard);
        self.run = if is_same && self.run.end == start { self.run.start } else { start }..end;
        if !is_same || start < self.held.start || end > self.held.end {
            let ahead = (start - self.run.start).min(READ_AHEAD);
            let len = len + ahead.min(file.object.size.saturating_sub(end));
            if self.buffer.len() > KEPT_BYTES {
                self.buffer = Vec::new();
            }
            self.held = 0..0;
            content.get(start, len as usize, &mut self.buffer)?;
            (self.shard, self.held) = (at.shard, start..start + len);
        }
        Ok((&self.buffer[(start - self.held.start) as usize..][..len as usize], is_utf8))
    }

    /// The row `at` of a format with one on each line. It fails unless it is UTF-8.
    #[inline]
    pub fn line<'a, F: Format>(
        &'a mut self,
        at: At<'_, F>,
        content: Content<'a>,
        limit: usize,
    ) -> Result<&'a [u8], Fault> {
        let (bytes, is_utf8) = self.get(at, content, limit)?;
        let line = &bytes[..line_end(bytes).unwrap_or(bytes.len())];
        if !is_utf8 {
            utf8(line)?;
        }
        Ok(line)
    }
}

#[test]
fn lines_are_told_after_gaps_of_any_length() {
    let lines = [1, 2, 4, 65_539, 65_541, 65_542, 1 << 40, (1 << 40) + 1];
    let mut places = Places::default();
    lines.iter().for_each(|&line| places.add(Record { bytes: b"a", offset: line, line }, false));
    let table = places.finish((), Vec::new()).table;
    for (row, line) in lines.iter().enumerate() {
        assert_eq!(name(&table, row as u64), format!("line {line}"));
    }
}
