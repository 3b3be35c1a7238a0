//! The two resizing passes in AVX2.

use std::arch::x86_64::*;

use super::weights::{Axis, GIANT};
use crate::simd::x86::{load128, store};

/// Output pixels per step. Pixels n and n + 4 share a vector, one in each half.
const GROUP: usize = 8;

/// The taps along a row, laid out for `vpmaddwd`.
#[derive(Default)]
pub struct Across {
    channels: usize,
    precision: u32,
    /// Every pixel has this many runs of four taps; the spare taps weigh nothing.
    runs: usize,
    /// The byte at which each pixel's taps start.
    starts: Vec<[u32; GROUP]>,
    /// By group, run, vector and pair of taps: the pair's weights, once for each channel.
    weights: Vec<[[[[i16; 2]; 8]; 2]; 4]>,
    /// No load goes past this byte of a row.
    reach: usize,
    /// A copy of a row that ends too near the end of its buffer.
    spare: Vec<u8>,
}

impl Across {
    /// Lays out `axis`, or returns false if this kernel cannot take it.
    pub fn pack(&mut self, axis: &Axis, channels: usize) -> bool {
        let runs = axis.taps().map(|(_, weights)| weights.len().div_ceil(4)).max().unwrap_or(1);
        let groups = axis.taps().len().div_ceil(GROUP);
        if channels > 4 || groups * GROUP * runs * 4 > GIANT {
            return false;
        }
        (self.channels, self.precision, self.runs) = (channels, axis.precision, runs);
        self.starts.clear();
        self.starts.resize(groups, [0; GROUP]);
        self.weights.clear();
        self.weights.resize(groups * runs, Default::default());
        let mut last = 0;
        for (x, (first, weights)) in axis.taps().enumerate() {
            let (group, vector, half) = (x / GROUP, x % 4, x % GROUP / 4);
            let start = (first * channels) as u32;
            self.starts[group][x % GROUP] = start;
            last = last.max(start as usize);
            for (pair, weights) in weights.chunks(2).enumerate() {
                let lanes = &mut self.weights[group * runs + pair / 2][vector][pair % 2];
                lanes[half * 4..][..4].fill([weights[0], *weights.get(1).unwrap_or(&0)]);
            }
        }
        self.reach = last + (runs - 1) * 4 * channels + 16;
        true
    }

    /// Resizes the row that starts `from`. `to` has 64 bytes to spare.
    #[target_feature(enable = "avx2")]
    pub fn run(&mut self, from: &[u8], to: &mut [u8]) {
        let mut from = from;
        if from.len() < self.reach {
            self.spare.clear();
            self.spare.extend_from_slice(from);
            self.spare.resize(self.reach, 0);
            from = &self.spare;
        }
        // Shrinking by up to two is the usual case, and its loop unrolls whole.
        // SAFETY: `from` is at least `reach` long.
        unsafe {
            match (self.channels, self.runs) {
                (3, 1) => self.run_with::<3, 1>(from, to),
                (3, _) => self.run_with::<3, 0>(from, to),
                _ => self.run_with::<0, 0>(from, to),
            }
        }
    }

    /// A constant that is not 0 repeats the field of its name, for the compiler's sake.
    ///
    /// # Safety
    /// `from` is at least `reach` long.
    #[target_feature(enable = "avx2")]
    unsafe fn run_with<const CHANNELS: usize, const RUNS: usize>(
        &self,
        from: &[u8],
        to: &mut [u8],
    ) {
        let channels = if CHANNELS == 0 { self.channels } else { CHANNELS };
        let runs = if RUNS == 0 { self.runs } else { RUNS };
        let [near, far, compact] = SHUFFLES[channels - 1].each_ref().map(|bytes| load128(bytes));
        let [near, far, compact] = [near, far, compact].map(|v| _mm256_broadcastsi128_si256(v));
        let half = _mm256_set1_epi32(1 << (self.precision - 1));
        let precision = _mm256_set1_epi32(self.precision as i32);
        let groups = self.starts.iter().zip(self.weights.chunks_exact(runs));
        for (group, (starts, runs)) in groups.enumerate() {
            let mut sums = [half; 4];
            for (run, weights) in runs.iter().enumerate() {
                for (vector, sum) in sums.iter_mut().enumerate() {
                    let at = |x: usize| starts[x] as usize + run * 4 * channels;
                    // SAFETY: `pack` set `reach` to the end of the furthest of these 16-byte
                    // loads, and `from` is at least that long.
                    let pixels = unsafe {
                        let (low, high) = (at(vector), at(vector + 4));
                        _mm256_loadu2_m128i(
                            from.as_ptr().add(high).cast(),
                            from.as_ptr().add(low).cast(),
                        )
                    };
                    let [a, b]: [__m256i; 2] = bytemuck::cast(weights[vector]);
                    let a = _mm256_madd_epi16(_mm256_shuffle_epi8(pixels, near), a);
                    let b = _mm256_madd_epi16(_mm256_shuffle_epi8(pixels, far), b);
                    *sum = _mm256_add_epi32(*sum, _mm256_add_epi32(a, b));
                }
            }
            let bytes = _mm256_shuffle_epi8(narrow(sums, precision), compact);
            let to = &mut to[group * GROUP * channels..][..4 * channels + 16];
            store(to, _mm256_castsi256_si128(bytes));
            store(&mut to[4 * channels..], _mm256_extracti128_si256::<1>(bytes));
        }
    }
}

/// For 1 to 4 channels: the shuffles that pair taps 0 and 1 of each channel as 16-bit values, that
/// pair taps 2 and 3, and that close the gaps between four 4-byte pixels.
static SHUFFLES: [[[u8; 16]; 3]; 4] = {
    let mut all = [[[0x80; 16]; 3]; 4];
    let mut n = 0;
    while n < 64 {
        let (channels, pixel, channel) = (n / 16 + 1, n / 4 % 4, n % 4);
        if channel < channels {
            let (shuffles, packed) = (&mut all[channels - 1], pixel * channels + channel);
            shuffles[pixel / 2][channel * 4 + pixel % 2 * 2] = packed as u8;
            shuffles[2][packed] = (pixel * 4 + channel) as u8;
        }
        n += 1;
    }
    all
};

/// Scales four vectors of sums down to bytes, in order within each half.
#[target_feature(enable = "avx2")]
#[inline]
fn narrow([a, b, c, d]: [__m256i; 4], precision: __m256i) -> __m256i {
    let scale = |sum| _mm256_srav_epi32(sum, precision);
    let (low, high) =
        (_mm256_packs_epi32(scale(a), scale(b)), _mm256_packs_epi32(scale(c), scale(d)));
    _mm256_packus_epi16(low, high)
}

/// Makes `to` the weighted sum of the first `rows`, which each have 32 bytes to spare.
#[target_feature(enable = "avx2")]
pub fn down(rows: &[u8], stride: usize, weights: &[i16], precision: u32, to: &mut [u8]) {
    match weights.len() {
        2 => down_with::<2>(rows, stride, weights, precision, to),
        3 => down_with::<3>(rows, stride, weights, precision, to),
        4 => down_with::<4>(rows, stride, weights, precision, to),
        _ => down_with::<0>(rows, stride, weights, precision, to),
    }
}

/// `TAPS`, unless it is 0, is the number of `weights`, which then stay in registers.
#[target_feature(enable = "avx2")]
fn down_with<const TAPS: usize>(
    rows: &[u8],
    stride: usize,
    weights: &[i16],
    precision: u32,
    to: &mut [u8],
) {
    let weights = if TAPS == 0 { weights } else { &weights[..TAPS] };
    let half = _mm256_set1_epi32(1 << (precision - 1));
    let precision = _mm256_set1_epi32(precision as i32);
    let zero = _mm256_setzero_si256();
    assert!((weights.len() - 1) * stride + to.len() + 32 <= rows.len());
    for (part, to) in to.chunks_mut(32).enumerate() {
        // SAFETY: the assertion covers 32 bytes from any byte of `to`, in the row of any weight.
        let load = |y: usize| unsafe {
            _mm256_loadu_si256(rows.as_ptr().add(y * stride + part * 32).cast())
        };
        let mut sums = [half; 4];
        for (n, pair) in weights.chunks(2).enumerate() {
            let (upper, lower, pair) = match *pair {
                [upper, lower] => (load(2 * n), load(2 * n + 1), [upper, lower]),
                _ => (load(2 * n), zero, [pair[0], 0]),
            };
            let pair = _mm256_set1_epi32(bytemuck::cast(pair));
            let halves = [_mm256_unpacklo_epi8(upper, lower), _mm256_unpackhi_epi8(upper, lower)];
            for (sums, both) in sums.as_chunks_mut::<2>().0.iter_mut().zip(halves) {
                let wide = [_mm256_unpacklo_epi8(both, zero), _mm256_unpackhi_epi8(both, zero)];
                for (sum, wide) in sums.iter_mut().zip(wide) {
                    *sum = _mm256_add_epi32(*sum, _mm256_madd_epi16(wide, pair));
                }
            }
        }
        let bytes: [u8; 32] = bytemuck::cast(narrow(sums, precision));
        match to.as_mut_array() {
            Some(whole) => *whole = bytes,
            None => to.copy_from_slice(&bytes[..to.len()]),
        }
    }
}
