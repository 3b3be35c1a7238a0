//! Cutting a record into cells, as Python's `csv` does when it is strict.
//!
//! The `csv` crate reads on past a stray quote and says nothing, so that rows vanish into a cell.

use serde::{Deserialize, Serialize};

use crate::sources::text::search::{equal, find};
use crate::sources::text::{counted, is_blank};

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Dialect {
    pub delimiter: u8,
    pub has_quotes: bool,
}

/// Where a cell lies, without the quotes around it.
#[derive(Clone, Copy)]
pub struct Cell {
    start: usize,
    end: usize,
    has_doubled_quotes: bool,
}

impl Cell {
    #[inline]
    pub fn raw(self, record: &[u8]) -> &[u8] {
        &record[self.start..self.end]
    }

    #[inline]
    pub fn text<'a>(self, record: &'a [u8], scratch: &'a mut Vec<u8>) -> &'a [u8] {
        let mut rest = self.raw(record);
        if !self.has_doubled_quotes {
            return rest;
        }
        scratch.clear();
        while let Some(at) = memchr::memchr(b'"', rest) {
            scratch.extend_from_slice(&rest[..=at]);
            rest = rest.get(at + 2..).unwrap_or_default();
        }
        scratch.extend_from_slice(rest);
        scratch
    }
}

#[derive(Default)]
pub struct Split {
    /// The first few of the `count` cells.
    pub cells: Vec<Cell>,
    pub count: usize,
    /// The line ends within quotes.
    pub breaks: u64,
    /// What is wrong with its quotes.
    pub flaw: Option<&'static str>,
    /// Whether it is a line of white space, or has several cells and all are blank.
    pub is_empty: bool,
}

#[inline(always)]
fn stop(bytes: &[u8], at: usize, byte: u8) -> usize {
    find(bytes, at, |word| equal(word, byte) | equal(word, b'\n') | equal(word, b'\r'))
}

impl Split {
    /// Reads the record that starts `bytes`, keeps `most` cells at most, and gives its length.
    #[inline]
    pub fn read(&mut self, bytes: &[u8], dialect: Dialect, most: usize) -> usize {
        self.cells.clear();
        (self.count, self.breaks, self.flaw, self.is_empty) = (0, 0, None, true);
        let mut at = 0;
        loop {
            let is_quoted = dialect.has_quotes && bytes.get(at) == Some(&b'"');
            let cell = if is_quoted {
                let cell = self.quoted(bytes, at + 1);
                at = stop(bytes, bytes.len().min(cell.end + 1), dialect.delimiter);
                if at > cell.end + 1 {
                    self.flaw = Some("text follows a closing quote");
                }
                cell
            } else {
                let start = at;
                at = stop(bytes, at, dialect.delimiter);
                Cell { start, end: at, has_doubled_quotes: false }
            };
            self.is_empty = self.is_empty && self.flaw.is_none() && is_blank(cell.raw(bytes));
            if self.count < most {
                self.cells.push(cell);
            }
            self.count += 1;
            if bytes.get(at) != Some(&dialect.delimiter) {
                // That is how a file of one column spells an empty text.
                self.is_empty &= !is_quoted || self.count > 1;
                return at;
            }
            at += 1;
        }
    }

    #[inline]
    fn quoted(&mut self, bytes: &[u8], start: usize) -> Cell {
        let (mut end, mut has_doubled_quotes) = (start, false);
        loop {
            end = stop(bytes, end, b'"');
            match bytes[end..] {
                [b'"', b'"', ..] => (end, has_doubled_quotes) = (end + 2, true),
                [b'"', ..] => break,
                [b'\r', b'\n', ..] => (end, self.breaks) = (end + 2, self.breaks + 1),
                [_, ..] => (end, self.breaks) = (end + 1, self.breaks + 1),
                [] => {
                    // The end of the file's last line hides no row.
                    self.breaks -= u64::from(matches!(bytes[start..], [.., b'\n' | b'\r']));
                    self.flaw = Some("a quote is never closed");
                    break;
                }
            }
        }
        Cell { start, end, has_doubled_quotes }
    }

    /// An error unless the record is sound and has `width` cells.
    #[inline]
    pub fn check(&self, width: usize) -> Result<(), String> {
        match self.flaw {
            Some(flaw) => Err(format!("{flaw}; {QUOTES_MEND}")),
            None if self.count == width => Ok(()),
            None => Err(format!(
                "it has {}, but the file has {}",
                counted(self.count as u64, "cell"),
                counted(width as u64, "column")
            )),
        }
    }
}

pub const QUOTES_MEND: &str =
    "a quote within quotes must be doubled, or set quoting = false if quotes are plain text";
