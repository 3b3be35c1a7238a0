//! Reading single elements of Arrow's buffers. No offset in them is trusted.

use std::ops::Range;

use super::sheet::{Array, Span};
use super::types::{Layout, Type, Value};
use crate::files::File;
use crate::sources::shards::{Content, Fault};

const LINE: usize = 1024;
const LINES: usize = 256;

/// The longest string that lies within its view.
const INLINE: u64 = 12;

/// Small pieces of files that were read lately. The offsets and short strings of a nested row, and
/// those of the next row, then take no read of their own.
#[derive(Default)]
pub struct Lines {
    /// The shard and the number of the line.
    tags: Vec<Option<(usize, u64)>>,
    bytes: Vec<[u8; LINE]>,
}

impl Lines {
    fn read(&mut self, file: &File, shard: usize, start: u64, out: &mut [u8]) -> Result<(), Fault> {
        if out.len() > LINE / 2 {
            return Ok(file.read_at(out, start)?);
        }
        self.tags.resize(LINES, None);
        self.bytes.resize_with(LINES, || [0; LINE]);
        let mut done = 0;
        while done < out.len() {
            let position = start + done as u64;
            let (line, within) = (position / LINE as u64, position as usize % LINE);
            let slot = (line.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (64 - LINES.ilog2())) as usize;
            if self.tags[slot] != Some((shard, line)) {
                let first = line * LINE as u64;
                let len = file.object.size.saturating_sub(first).min(LINE as u64);
                self.tags[slot] = None;
                file.read_at(&mut self.bytes[slot][..len as usize], first)?;
                self.tags[slot] = Some((shard, line));
            }
            let count = (LINE - within).min(out.len() - done);
            out[done..][..count].copy_from_slice(&self.bytes[slot][within..][..count]);
            done += count;
        }
        Ok(())
    }
}

#[cold]
pub fn damaged() -> Fault {
    "it is damaged: an offset or an index points outside its array".into()
}

impl Span {
    /// `count` elements of `size` bytes, from the element `first`.
    #[inline]
    pub fn part(self, first: u64, count: u64, size: u64) -> Result<Span, Fault> {
        let (offset, len) = (first.saturating_mul(size), count.saturating_mul(size));
        if offset.saturating_add(len) > self.len {
            return Err(damaged());
        }
        Ok(Span { start: self.start + offset, len })
    }
}

pub struct Cells<'a> {
    pub content: Content<'a>,
    pub shard: usize,
    pub lines: &'a mut Lines,
}

impl Cells<'_> {
    /// `out` has the span's size. Every span of a sheet is inside its content.
    #[inline(always)]
    pub fn read(&mut self, span: Span, out: &mut [u8]) -> Result<(), Fault> {
        match self.content {
            Content::Decoded(all) => {
                out.copy_from_slice(&all[span.start as usize..][..out.len()]);
                Ok(())
            }
            Content::File(file) => self.lines.read(file, self.shard, span.start, out),
        }
    }

    /// The `N` bytes at the element `index`, where elements have `size` bytes.
    #[inline(always)]
    fn get<const N: usize>(&mut self, span: Span, index: u64, size: u64) -> Result<[u8; N], Fault> {
        let mut bytes = [0; N];
        self.read(span.part(index, N as u64 / size, size)?, &mut bytes).map(|()| bytes)
    }

    /// An element of up to eight bytes, padded with zeros.
    #[inline]
    pub fn element(&mut self, span: Span, index: u64, size: usize) -> Result<[u8; 8], Fault> {
        let mut bytes = [0; 8];
        self.read(span.part(index, 1, size as u64)?, &mut bytes[..size]).map(|()| bytes)
    }

    #[inline]
    pub fn bit(&mut self, span: Span, index: u64) -> Result<bool, Fault> {
        self.get(span, index / 8, 1).map(|[byte]| (byte >> (index % 8)) & 1 == 1)
    }

    /// `value`, or what it stands for if it is a dictionary's key. `None` if that is null.
    #[inline(always)]
    pub fn resolve<'v>(&mut self, mut value: Value<'v>) -> Result<Option<Value<'v>>, Fault> {
        loop {
            let Value { ty, array, index } = value;
            if index >= array.len() {
                return Err(damaged());
            }
            if matches!(ty, Type::Null) {
                return Ok(None);
            }
            let validity = array.buffer(0);
            if validity.len > 0 && !self.bit(validity, index)? {
                return Ok(None);
            }
            let Type::Dictionary { key, values, .. } = ty else { return Ok(Some(value)) };
            let bytes = self.element(array.buffer(1), index, key.size())?;
            let (part, index) = array.child(0).part(key.integer(&bytes[..key.size()]) as u64);
            value = values.at(part, index);
        }
    }

    /// The elements of a list, or the bytes of a string that has no view.
    #[inline(always)]
    pub fn range(&mut self, layout: Layout, array: Array, index: u64) -> Result<Range<u64>, Fault> {
        let [start, end] = match layout {
            Layout::Offsets32 => {
                let both = u64::from_le_bytes(self.get(array.buffer(1), index, 4)?);
                [both as i32, (both >> 32) as i32].map(i64::from)
            }
            Layout::Offsets64 => {
                let both = u128::from_le_bytes(self.get(array.buffer(1), index, 8)?);
                [both as i64, (both >> 64) as i64]
            }
            Layout::Fixed(size) => [index, index + 1].map(|it| it.saturating_mul(size) as i64),
            Layout::Views => unreachable!("a view has no range"),
        };
        if start < 0 || end < start {
            return Err(damaged());
        }
        Ok(start as u64..end as u64)
    }

    /// The bytes of a string.
    #[inline(always)]
    pub fn string(&mut self, Value { ty, array, index }: Value) -> Result<Span, Fault> {
        match *ty {
            Type::Bytes { layout: Layout::Views, .. } => {
                let views = array.buffer(1);
                let view = u128::from_le_bytes(self.get(views, index, 16)?);
                let [len, buffer, offset] = [0, 64, 96].map(|bit| u64::from((view >> bit) as u32));
                if len <= INLINE {
                    views.part(index * 16 + 4, len, 1)
                } else if buffer + 2 < array.buffers() as u64 {
                    array.buffer(buffer as usize + 2).part(offset, len, 1)
                } else {
                    Err(damaged())
                }
            }
            Type::Bytes { layout: Layout::Fixed(size), .. } => array.buffer(1).part(index, 1, size),
            Type::Bytes { layout, .. } => {
                let Range { start, end } = self.range(layout, array, index)?;
                array.buffer(2).part(start, end - start, 1)
            }
            _ => unreachable!("only a string is read as one"),
        }
    }
}
