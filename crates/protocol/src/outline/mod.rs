//! The outline: what the plan must know of a source, in bytes that every process maps.
//!
//! An index blob has five sections: the order, the lengths' layout, their tables, the data's digests
//! and the source's own index. It starts with the offset at which each begins and ends, as little-endian `u64`s.

mod blocks;
mod lengths;
mod stand_ins;
#[cfg(test)]
mod tests;

use std::ops::Range;
use std::sync::Arc;

use ringfeed_plan::Order;

pub use self::blocks::in_blocks;
pub use self::lengths::{Extent, LengthTable, Lengths};
pub use self::stand_ins::{Flaw, StandIns};

type Blob = Arc<dyn AsRef<[u8]> + Send + Sync>;

const SECTIONS: usize = 5;
const WORD: usize = size_of::<u64>();

/// Every section starts at a multiple of this.
const ALIGN: usize = 64;

/// A stream's samples, as far as they are known without loading any.
#[derive(Clone, Debug)]
pub struct Outline {
    /// Neither shuffled nor sharded.
    pub order: Order,
    pub lengths: Option<Lengths>,
    pub digests: Digests,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Digests {
    /// Tells this data from other data, wherever it lies. States hold it.
    pub data: u64,
    /// Tells these very files from copies and later versions, where that is cheap.
    pub files: u64,
    /// The part of `data` that is about the files that ops are made from.
    pub ops: u64,
    pub stamps: Stamps,
}

/// Digests of the very files as they are now, for a spec that needs them. 0 tells nothing.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Stamps {
    /// For `share`: also of the selected samples, and of the user's functions.
    pub share: u128,
    /// For `cache`: also of the source's keys, and of the ops before the first random one.
    pub cache: u128,
}

impl Outline {
    /// Reads the start of an index blob. The tables stay where they are.
    pub fn read(blob: Blob) -> Option<Outline> {
        let ([order, layout, tables, ..], digests) = (sections(&blob)?, digests(&blob)?);
        let order = Order::read(Arc::clone(&blob), order)?;
        let lengths = match layout.is_empty() {
            true => None,
            false => Some(Lengths::read(blob, layout, tables, order.source_len())?),
        };
        Some(Outline { order, lengths, digests })
    }
}

/// Makes an index blob. Each table of `lengths` must have an entry for every sample of the source.
/// Its stand-ins go into the data's digest.
pub fn write(
    order: &Order,
    lengths: Option<&LengthTable>,
    mut digests: Digests,
    source_index: &[u8],
) -> Vec<u8> {
    if let Some(stand_ins) = lengths.and_then(|table| table.stand_ins.as_ref()) {
        digests.data = stand_ins.added_to(digests.data);
    }
    type Writer<'a> = &'a dyn Fn(&mut Vec<u8>);
    let writers: [Writer; SECTIONS] = [
        &|out| order.write(out),
        &|out| lengths.iter().for_each(|table| table.write_layout(out)),
        &|out| lengths.iter().for_each(|table| table.write_tables(out)),
        &|out| {
            let Digests { data, files, ops, stamps } = digests;
            let words = [data.into(), files.into(), ops.into(), stamps.share, stamps.cache];
            out.extend(words.map(u128::to_le_bytes).as_flattened())
        },
        &|out| out.extend_from_slice(source_index),
    ];
    let mut blob = vec![0; 2 * SECTIONS * WORD];
    let bounds = writers.map(|write| {
        let start = blob.len().next_multiple_of(ALIGN);
        blob.resize(start, 0);
        write(&mut blob);
        [start, blob.len()].map(|offset| (offset as u64).to_le_bytes())
    });
    blob[..2 * SECTIONS * WORD].copy_from_slice(bounds.as_flattened().as_flattened());
    blob
}

pub fn digests(blob: &Blob) -> Option<Digests> {
    let [.., digests, _] = sections(blob)?;
    let words: [_; 5] = (**blob).as_ref()[digests].as_chunks().0.try_into().ok()?;
    let [data, files, ops, share, cache] = words.map(u128::from_le_bytes);
    let [data, files, ops] = [data, files, ops].map(|word| word as u64);
    Some(Digests { data, files, ops, stamps: Stamps { share, cache } })
}

/// The source's own part of an index blob.
pub fn source_index(blob: Blob) -> Option<Blob> {
    let [.., range] = sections(&blob)?;
    Some(Arc::new(Section { blob, range }))
}

/// Where each section lies, if all lie inside the blob.
fn sections(blob: &Blob) -> Option<[Range<usize>; SECTIONS]> {
    let bytes = (**blob).as_ref();
    let words = bytes.as_chunks::<WORD>().0.first_chunk::<{ 2 * SECTIONS }>()?;
    let offset = |word: usize| u64::from_le_bytes(words[word]).try_into().unwrap_or(usize::MAX);
    let ranges = std::array::from_fn(|section| offset(2 * section)..offset(2 * section + 1));
    ranges.iter().all(|range| bytes.get(range.clone()).is_some()).then_some(ranges)
}

#[derive(Clone)]
struct Section {
    blob: Blob,
    range: Range<usize>,
}

impl AsRef<[u8]> for Section {
    fn as_ref(&self) -> &[u8] {
        &(*self.blob).as_ref()[self.range.clone()]
    }
}

impl std::fmt::Debug for Section {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "[{} bytes]", self.range.len())
    }
}
