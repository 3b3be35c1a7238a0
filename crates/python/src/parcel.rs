//! How a drop-in's batch lies in its slot: its buffers, a pickle that refers to them, and a table.
//!
//! The table has the start and the end of each buffer, then those of the pickle, and last the
//! number of buffers, all as words. Each buffer starts on a multiple of [`ALIGN`].

use std::ops::Range;

pub const ALIGN: usize = 64;
const WORD: usize = size_of::<usize>();

/// The pickle and the table, to be written at `start`.
pub fn trailer(start: usize, pickle: &[u8], buffers: &[Range<usize>]) -> Vec<u8> {
    let pickled = start..start + pickle.len();
    let bounds = buffers.iter().chain([&pickled]).flat_map(|range| [range.start, range.end]);
    let words = bounds.chain([buffers.len()]).flat_map(usize::to_ne_bytes);
    pickle.iter().copied().chain(words).collect()
}

/// Where the pickle and the buffers lie, if all are inside `parcel`.
pub fn read(parcel: &[u8]) -> Option<(Range<usize>, Vec<Range<usize>>)> {
    let (rest, count) = parcel.split_last_chunk::<WORD>()?;
    let table = usize::from_ne_bytes(*count).checked_add(1)?.checked_mul(2 * WORD)?;
    let words = rest[rest.len().checked_sub(table)?..].as_chunks::<WORD>().0;
    let range = |[start, end]: &[[u8; WORD]; 2]| {
        let range = usize::from_ne_bytes(*start)..usize::from_ne_bytes(*end);
        parcel.get(range.clone()).map(|_| range)
    };
    let mut ranges: Vec<_> = words.as_chunks().0.iter().map(range).collect::<Option<_>>()?;
    Some((ranges.pop()?, ranges))
}
