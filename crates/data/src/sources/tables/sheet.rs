//! Where the buffers of some record batches lie.
//!
//! A sheet is little-endian words at any alignment: records, then each batch's first row and
//! record, then the counts of batches and of the records' words. A record is an array's length, the
//! counts of its buffers and children, each buffer's start and size, and each child's record.
//! Buffers are in Arrow's order, and an array with no nulls has an empty first one. A batch's
//! children are its columns.

use std::io::{self, Write};

use crate::files::wrapping::Expansion;

type Word = [u8; 8];

const HEAD: usize = 3;

/// Some bytes of a content.
#[derive(Clone, Copy, Default)]
pub struct Span {
    pub start: u64,
    pub len: u64,
}

#[derive(Clone, Copy)]
pub struct Sheet<'a> {
    words: &'a [Word],
    batches: &'a [[Word; 2]],
}

#[inline]
fn number(word: Word) -> u64 {
    u64::from_le_bytes(word)
}

impl<'a> Sheet<'a> {
    /// The sheet with which `bytes` end.
    #[inline]
    pub fn ending(bytes: &'a [u8]) -> Sheet<'a> {
        let (rest, &[batches, words]) =
            bytes.as_rchunks().1.split_last_chunk().expect("a sheet ends with two counts");
        let (rest, batches) = rest.split_at(rest.len() - 2 * number(batches) as usize);
        Sheet {
            words: &rest[rest.len() - number(words) as usize..],
            batches: batches.as_chunks().0,
        }
    }

    #[inline]
    pub fn batch(self, batch: usize) -> Array<'a> {
        Array { words: self.words, at: number(self.batches[batch][1]) as usize }
    }

    /// The batch that has `row`, and the row within it.
    #[inline]
    pub fn find(self, row: u64) -> (Array<'a>, u64) {
        let batch = self.batches[1..].partition_point(|&[first, _]| number(first) <= row);
        (self.batch(batch), row - number(self.batches[batch][0]))
    }
}

/// A record.
#[derive(Clone, Copy)]
pub struct Array<'a> {
    words: &'a [Word],
    pub at: usize,
}

impl<'a> Array<'a> {
    #[inline]
    fn word(self, offset: usize) -> u64 {
        number(self.words[self.at + offset])
    }

    #[inline]
    pub fn len(self) -> u64 {
        self.word(0)
    }

    #[inline]
    pub fn buffers(self) -> usize {
        self.word(1) as usize
    }

    pub fn children(self) -> usize {
        self.word(2) as usize
    }

    #[inline]
    pub fn buffer(self, buffer: usize) -> Span {
        Span { start: self.word(HEAD + 2 * buffer), len: self.word(HEAD + 2 * buffer + 1) }
    }

    #[inline]
    pub fn child(self, child: usize) -> Array<'a> {
        Array { at: self.word(HEAD + 2 * self.buffers() + child) as usize, ..self }
    }

    /// The part of a dictionary that has `index`, and the index within it.
    #[inline]
    pub fn part(mut self, mut index: u64) -> (Array<'a>, u64) {
        while self.buffers() == 0 && self.children() == 2 {
            (self, index) = match index.checked_sub(self.len()) {
                Some(rest) => (self.child(1), rest),
                None => (self.child(0), index),
            };
        }
        (self, index)
    }
}

#[derive(Default)]
pub struct Builder {
    words: Vec<u64>,
    batches: Vec<[u64; 2]>,
    pub rows: u64,
}

impl Builder {
    /// Adds a record, and tells where it is.
    pub fn array(&mut self, len: u64, buffers: &[Span], children: &[u64]) -> u64 {
        let at = self.words.len() as u64;
        self.words.extend([len, buffers.len() as u64, children.len() as u64]);
        self.words.extend(buffers.iter().flat_map(|span| [span.start, span.len]));
        self.words.extend(children);
        at
    }

    /// Adds a dictionary in two parts, of which the first has `len` values.
    pub fn join(&mut self, len: u64, parts: [u64; 2]) -> u64 {
        self.array(len, &[], &parts)
    }

    pub fn batch(&mut self, rows: u64, columns: &[u64]) {
        let at = self.array(rows, &[], columns);
        self.batches.push([self.rows, at]);
        self.rows = self.rows.saturating_add(rows);
    }

    pub fn finish(self) -> Vec<u8> {
        let counts = [self.batches.len() as u64, self.words.len() as u64];
        let all = self.words.iter().chain(self.batches.as_flattened()).chain(&counts);
        all.flat_map(|word| word.to_le_bytes()).collect()
    }
}

/// Where a block is decoded to.
pub struct Sink<'a> {
    out: &'a mut dyn Write,
    pub expansion: Expansion,
    /// The size of the block in its file.
    pub packed: u64,
    written: u64,
    pub sheet: Builder,
}

impl<'a> Sink<'a> {
    pub fn new(out: &'a mut dyn Write, expansion: Expansion, packed: u64) -> Sink<'a> {
        Sink { out, expansion, packed, written: 0, sheet: Builder::default() }
    }

    /// Room for a buffer. The caller writes exactly `len` bytes.
    pub fn room(&mut self, len: u64) -> Result<(Span, &mut dyn Write), String> {
        let span = Span { start: self.written, len };
        self.written = self.written.saturating_add(len);
        self.expansion.admit(self.packed, self.written)?;
        Ok((span, &mut *self.out))
    }

    pub fn finish(self) -> io::Result<()> {
        self.out.write_all(&self.sheet.finish())
    }
}
