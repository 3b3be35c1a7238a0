//! Copying scattered rows into a batch, as fast as memory allows.
//!
//! Short rows wait on memory's latency, so many are prefetched at once. Long rows wait on its
//! bandwidth, so they are written around the cache, which saves reading the bytes they replace.

const LINE: usize = 64;

/// How much of the coming rows is on its way while one is copied, in rows and in bytes.
const ROWS_AHEAD: usize = 64;
const BYTES_AHEAD: usize = 32 << 10;

/// How much of a row is prefetched. The processor's own prefetcher takes over from there.
const HEAD: usize = 1024;

/// The shortest row, and the least in all, that is written around the cache. Less than this is
/// likely to be read again, by an op, while the cache still has it.
#[cfg(any(target_arch = "x86_64", test))]
const LONG_ROW: usize = 16 << 10;
#[cfg(any(target_arch = "x86_64", test))]
const LARGE_GROUP: usize = 512 << 10;

/// Lays `rows`, which have one length, end to end in `out`.
pub fn gather(rows: &[&[u8]], out: &mut [u8]) {
    match rows.first().map_or(0, |row| row.len()) {
        0 => {}
        // With the size known, a label is one move and not a call.
        1 => cached(rows, 1, out),
        2 => cached(rows, 2, out),
        4 => cached(rows, 4, out),
        8 => cached(rows, 8, out),
        #[cfg(target_arch = "x86_64")]
        size @ LONG_ROW.. if out.len() >= LARGE_GROUP && is_x86_feature_detected!("avx") => {
            // SAFETY: the processor has AVX.
            unsafe { x86::uncached(rows, size, out) }
        }
        size => cached(rows, size, out),
    }
}

#[inline(always)]
fn cached(rows: &[&[u8]], size: usize, out: &mut [u8]) {
    let head = size.min(HEAD);
    let fetch = |row: &&[u8]| prefetch_head(&row[..head]);
    let ahead = (BYTES_AHEAD / head).min(ROWS_AHEAD);
    rows.iter().take(ahead).for_each(fetch);
    for (position, (row, out)) in rows.iter().zip(out.chunks_exact_mut(size)).enumerate() {
        rows.get(position + ahead).into_iter().for_each(fetch);
        out.copy_from_slice(&row[..size]);
    }
}

/// Asks for the start of `row`.
#[inline(always)]
pub fn prefetch_head(row: &[u8]) {
    let head = &row[..row.len().min(HEAD)];
    head.iter().step_by(LINE).for_each(prefetch);
    // A row seldom starts on a line, and then it reaches into one more.
    head.last().into_iter().for_each(prefetch);
}

/// Asks for `byte` in the second-level cache, which can await more lines than the first.
#[inline(always)]
fn prefetch(byte: &u8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every x86-64 processor has the instruction, and it never faults.
    unsafe {
        use std::arch::x86_64::{_MM_HINT_T1, _mm_prefetch};
        _mm_prefetch::<_MM_HINT_T1>(std::ptr::from_ref(byte).cast());
    }
    #[cfg(target_arch = "aarch64")]
    // SAFETY: the instruction is only a hint, and never faults.
    unsafe {
        std::arch::asm!("prfm pldl2keep, [{}]", in(reg) byte, options(nostack, readonly));
    }
}

#[cfg(target_arch = "x86_64")]
mod x86 {
    use std::arch::x86_64::*;

    use super::LINE;

    /// The parts of a row that are copied side by side. The processor's prefetcher starts anew at
    /// every page, and the other parts keep memory busy meanwhile.
    const LANES: usize = 8;

    /// How far ahead each part prefetches, in bytes.
    const LEAD: usize = 256;

    #[target_feature(enable = "avx")]
    pub fn uncached(rows: &[&[u8]], size: usize, out: &mut [u8]) {
        for (row, out) in rows.iter().zip(out.chunks_exact_mut(size)) {
            stream(row, out);
        }
        // Non-temporal stores are not ordered by the release that publishes the batch.
        _mm_sfence();
    }

    /// The caller must fence before anything touches `out`.
    #[target_feature(enable = "avx")]
    fn stream(row: &[u8], out: &mut [u8]) {
        assert_eq!(row.len(), out.len());
        let start = (out.as_ptr().addr().wrapping_neg() % LINE).min(out.len());
        // An odd number of lines keeps the lanes in different sets of the cache, even where the
        // row's size is a power of two.
        let lines = (out.len() - start) / (LANES * LINE);
        let lane = if lines == 0 { 0 } else { ((lines - 1) | 1) * LINE };
        let end = start + LANES * lane;
        out[..start].copy_from_slice(&row[..start]);
        out[end..].copy_from_slice(&row[end..]);
        let (from, to) = (row[start..end].as_ptr(), out[start..end].as_mut_ptr());
        for offset in (0..lane).step_by(LINE) {
            for at in (0..LANES).map(|number| number * lane + offset) {
                _mm_prefetch::<_MM_HINT_T0>(from.wrapping_add(at + LEAD).cast());
                for at in [at, at + LINE / 2] {
                    // SAFETY: these 32 bytes lie in one of the lanes, which both slices hold.
                    // `to` starts a line and `at` is a multiple of 32, so the store is aligned.
                    unsafe {
                        _mm256_stream_si256(
                            to.add(at).cast(),
                            _mm256_loadu_si256(from.add(at).cast()),
                        );
                    }
                }
            }
        }
    }
}

#[test]
fn rows_of_any_size_and_alignment_are_copied_exactly() {
    let data: Vec<u8> =
        (0..1 << 20).map(|n: u32| (n.wrapping_mul(0x9e37_79b9) >> 24) as u8).collect();
    for size in [1, 2, 3, 4, 8, 63, 256, 1025, LONG_ROW, LONG_ROW + 511, 150_528, 150_529] {
        let count = (LARGE_GROUP / size + 1).min(200);
        let rows: Vec<_> = (0..count).map(|row| &data[row * 4099..][..size]).collect();
        for shift in [0, 1, 32, 63] {
            let mut out = vec![0xa5; shift + count * size + LINE];
            gather(&rows, &mut out[shift..][..count * size]);
            assert!(out == [vec![0xa5; shift], rows.concat(), vec![0xa5; LINE]].concat(), "{size}");
        }
    }
}
