//! Walking through a file's records in bounded memory, and counting its lines.

use std::io::Read;

use ringfeed_protocol::human_size;

use super::MAX_LINE_SIZE;
use crate::sources::shards::Fault;

const CHUNK: usize = 256 << 10;

/// The bytes that tell text from other files.
const LEAD: usize = 4096;

/// Enough to see a byte-order mark, or both bytes of a line's end.
const LOOKAHEAD: usize = 3;

pub struct Window<'a> {
    input: &'a mut dyn Read,
    buffer: Vec<u8>,
    /// The part of the buffer that lies ahead.
    start: usize,
    end: usize,
    /// Where that starts in the file. Lines count from 1.
    offset: u64,
    pub line: u64,
    /// Whether it reaches the end of the file.
    pub is_last: bool,
    limit: usize,
}

/// One or more lines, without the end of the last.
#[derive(Clone, Copy)]
pub struct Record<'a> {
    pub bytes: &'a [u8],
    pub offset: u64,
    pub line: u64,
}

/// Where the first line of `bytes` ends.
#[inline]
pub fn line_end(bytes: &[u8]) -> Option<usize> {
    memchr::memchr2(b'\n', b'\r', bytes)
}

impl<'a> Window<'a> {
    /// No record may be longer than `limit`.
    pub fn new(input: &'a mut dyn Read, limit: usize) -> Result<Window<'a>, Fault> {
        let buffer = Vec::new();
        let mut window =
            Window { input, buffer, start: 0, end: 0, offset: 0, line: 1, is_last: false, limit };
        window.widen()?;
        Ok(window)
    }

    /// Refuses what is plainly no text. A stray byte is left to fail its own row.
    pub fn require_text(&mut self) -> Result<(), Fault> {
        while !self.is_last && line_end(self.ahead()).is_none() {
            self.widen()?;
        }
        let lead = &self.ahead()[..self.ahead().len().min(LEAD)];
        let zeros = |from| lead.iter().skip(from).step_by(2).filter(|&&byte| byte == 0).count();
        let (few, many) = (zeros(0).min(zeros(1)), zeros(0).max(zeros(1)));
        let is_utf8 = str::from_utf8(lead).err().and_then(|error| error.error_len()).is_none();
        if many == 0 || is_utf8 && (many == 1 || 8 * many < lead.len()) {
            return Ok(());
        }
        Err(Fault::from(match lead {
            [b'P', b'A', b'R', b'1', ..] => "it is a Parquet file; set kind = \"parquet\"",
            _ if 8 * few < many && 64 * many > lead.len() => {
                "it seems to be UTF-16 or UTF-32 without a byte-order mark; save it as UTF-8"
            }
            _ => "it is a binary file, or text that is not UTF-8",
        }))
    }

    pub fn ahead(&self) -> &[u8] {
        &self.buffer[self.start..self.end]
    }

    /// Reads on. What lies ahead doubles, so that a long record is searched about twice.
    fn widen(&mut self) -> Result<(), Fault> {
        let len = self.end - self.start;
        if len > self.limit + LOOKAHEAD {
            return Err(self.too_long());
        }
        self.buffer.copy_within(self.start..self.end, 0);
        (self.start, self.end) = (0, len);
        let wanted = (2 * len).min(self.limit) + CHUNK;
        self.buffer.reserve_exact(wanted.saturating_sub(self.buffer.len()));
        self.buffer.resize(wanted.max(self.buffer.len()), 0);
        while self.end < wanted && !self.is_last {
            let count = self.input.read(&mut self.buffer[self.end..wanted])?;
            (self.end, self.is_last) = (self.end + count, count == 0);
        }
        Ok(())
    }

    #[cold]
    fn too_long(&self) -> Fault {
        let (line, limit) = (self.line, human_size(self.limit as u64));
        let what = match line_end(self.ahead()).is_some_and(|end| end <= self.limit) {
            true => format!("a quote in the row at line {line} is not closed, or the row"),
            false => format!("line {line}"),
        };
        format!("{what} is longer than {limit}, which is the limit; raise source.{MAX_LINE_SIZE}")
            .into()
    }

    #[inline]
    fn advance(&mut self, bytes: usize, lines: u64) {
        self.start += bytes;
        self.offset += bytes as u64;
        self.line += lines;
    }

    /// Goes past line ends and byte-order marks, which joined files have in their middle. Tells
    /// whether anything follows.
    #[inline]
    pub fn seek(&mut self) -> Result<bool, Fault> {
        loop {
            match self.ahead() {
                ahead if ahead.len() < LOOKAHEAD && !self.is_last => self.widen()?,
                [] => return Ok(false),
                [b'\r', b'\n', ..] => self.advance(2, 1),
                [b'\n' | b'\r', ..] => self.advance(1, 1),
                [0xef, 0xbb, 0xbf, ..] => self.advance(3, 0),
                _ => return Ok(true),
            }
        }
    }

    /// The next record that is not empty. `measure` is given what lies ahead, and tells the record's
    /// length and the line ends within it. One that takes all it is given may go on.
    #[inline]
    pub fn record(
        &mut self,
        mut measure: impl FnMut(&[u8]) -> (usize, u64),
    ) -> Result<Option<Record<'_>>, Fault> {
        if !self.seek()? {
            return Ok(None);
        }
        let (len, breaks) = loop {
            match measure(self.ahead()) {
                (len, _) if len > self.limit => return Err(self.too_long()),
                (len, _) if len == self.ahead().len() && !self.is_last => self.widen()?,
                whole => break whole,
            }
        };
        let (start, offset, line) = (self.start, self.offset, self.line);
        self.advance(len, breaks);
        Ok(Some(Record { bytes: &self.buffer[start..self.start], offset, line }))
    }

    #[inline]
    pub fn next_line(&mut self) -> Result<Option<Record<'_>>, Fault> {
        self.record(|ahead| (line_end(ahead).unwrap_or(ahead.len()), 0))
    }
}

#[test]
fn lines_are_the_same_wherever_a_chunk_ends() {
    for padding in CHUNK - 12..CHUNK + 2 {
        let text = format!("{}\r\n\u{feff}b\r\rc\n\r\nd", "a".repeat(padding));
        let (mut input, mut found) = (text.as_bytes(), Vec::new());
        let mut window = Window::new(&mut input, padding).ok().unwrap();
        while let Some(Record { bytes, offset, line }) = window.next_line().ok().unwrap() {
            assert!(text.as_bytes()[offset as usize..].starts_with(bytes));
            found.push((bytes[0], bytes.len(), line));
        }
        assert_eq!(found, [(b'a', padding, 1), (b'b', 1, 2), (b'c', 1, 4), (b'd', 1, 6)]);
    }
}
