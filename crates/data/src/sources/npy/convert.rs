//! Bringing elements into the form that batches have: C order, native bytes, bools of 0 or 1.

use std::io::{self, Write};

use ringfeed_array::DType;
use smallvec::SmallVec;

use super::header::Header;

/// The elements of a row that are gathered together. Each is a stream of reads of its own, and
/// neighbouring rows share its cache lines and pages.
const TILE: usize = 64;

/// The bytes that are transposed at a time on their way to a file.
const STRIP: usize = 1 << 20;

/// Copies all the elements, `data`, into `out`, in the form that batches have.
pub fn arrange(header: &Header, data: &[u8], out: &mut [u8]) {
    match header.fortran && !out.is_empty() {
        true => from_fortran(data, header, 0..header.rows as usize, out),
        false => out.copy_from_slice(data),
    }
    finish(header, out);
}

/// Writes all the elements, `data`, of a Fortran-order array. They stay to be [finished](finish).
pub fn write_in_c_order(header: &Header, data: &[u8], out: &mut dyn Write) -> io::Result<()> {
    let rows = data.len().checked_div(header.row_bytes).unwrap_or(0);
    let (step, mut strip) = (STRIP.div_ceil(header.row_bytes.max(1)), Vec::new());
    (0..rows).step_by(step).try_for_each(|first| {
        let rows = first..rows.min(first + step);
        strip.resize(rows.len() * header.row_bytes, 0);
        from_fortran(data, header, rows, &mut strip);
        out.write_all(&strip)
    })
}

/// Copies `rows` of a Fortran-order array into `out`, in C order.
pub fn from_fortran(
    data: &[u8],
    header: &Header,
    rows: impl Iterator<Item = usize> + Clone,
    out: &mut [u8],
) {
    match header.dtype.size() {
        1 => transpose::<1>(data, header, rows, out),
        2 => transpose::<2>(data, header, rows, out),
        4 => transpose::<4>(data, header, rows, out),
        _ => transpose::<8>(data, header, rows, out),
    }
}

fn transpose<const N: usize>(
    data: &[u8],
    header: &Header,
    rows: impl Iterator<Item = usize> + Clone,
    out: &mut [u8],
) {
    let (data, out) = (data.as_chunks::<N>().0, out.as_chunks_mut::<N>().0);
    let width = header.row_bytes / N;
    // Where the first row has its element number `element`, counted in C order.
    let offset = |mut element: usize| {
        let reversed = header.row_shape.iter().rfold(0, |offset, &extent| {
            let position = element % extent;
            element /= extent;
            offset * extent + position
        });
        reversed * header.rows as usize
    };
    let mut offsets = SmallVec::<[usize; TILE]>::new();
    for first in (0..width).step_by(TILE) {
        offsets.clear();
        offsets.extend((first..width.min(first + TILE)).map(offset));
        for (row, out) in rows.clone().zip(out.chunks_exact_mut(width)) {
            for (out, offset) in out[first..].iter_mut().zip(&offsets) {
                *out = data[offset + row];
            }
        }
    }
}

/// Mends elements that were copied as the file has them.
#[inline]
pub fn finish(header: &Header, elements: &mut [u8]) {
    if header.swapped {
        swap_bytes(elements, header.dtype.size());
    } else if header.dtype == DType::Bool {
        normalize_bools(elements);
    }
}

/// Reverses the bytes of each element of `size` bytes.
fn swap_bytes(elements: &mut [u8], size: usize) {
    macro_rules! swap {
        ($type:ty) => {
            for element in elements.as_chunks_mut().0 {
                *element = <$type>::from_be_bytes(*element).to_le_bytes();
            }
        };
    }
    match size {
        2 => swap!(u16),
        4 => swap!(u32),
        _ => swap!(u64),
    }
}

/// NumPy takes any byte but 0 as true, but for Rust and torch a bool above 1 is undefined.
fn normalize_bools(elements: &mut [u8]) {
    elements.iter_mut().for_each(|byte| *byte = u8::from(*byte != 0));
}
