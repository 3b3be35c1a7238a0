//! Turns coefficients into samples, with the rounding of libjpeg's accurate integer transform.
//!
//! That transform is linear between its two roundings, so it is written here as a matrix, which
//! suits multiply-add instructions. Both versions wrap and saturate alike on damaged data.

use super::{Block, reduced};
use crate::simd::Simd;

/// For outputs 0 to 3: the weights of inputs 0, 4, 2 and 6, in units of 2^-13.
pub const EVEN: [[i16; 4]; 4] = [
    [8192, 8192, 10703, 4433],
    [8192, -8192, 4433, -10704],
    [8192, -8192, -4433, 10704],
    [8192, 8192, -10703, -4433],
];

/// The weights of inputs 1, 3, 5 and 7. Output 7 - n is output n with these negated.
pub const ODD: [[i16; 4]; 4] = [
    [11363, 9633, 6437, 2260],
    [9633, -2259, -11362, -6436],
    [6437, -11362, 2261, 9633],
    [2260, -6436, 9633, -11363],
];

/// The bits dropped after the pass down the columns, and after the pass along the rows.
pub const SHIFTS: [i32; 2] = [11, 18];

/// Writes an even number of `blocks` side by side into `side` rows of `out`, and zeroes what it has read.
pub fn transform(
    simd: Simd,
    side: usize,
    blocks: &mut [Block],
    steps: &Block,
    out: &mut [u8],
    stride: usize,
) {
    match side {
        1 => return reduced::flat(blocks, steps, out),
        2 => return reduced::transform::<2>(simd, blocks, steps, out, stride),
        4 => return reduced::transform::<4>(simd, blocks, steps, out, stride),
        _ => {}
    }
    #[cfg(target_arch = "x86_64")]
    if simd.has_avx2() {
        // SAFETY: the processor has AVX2.
        return unsafe { avx2::transform(blocks, steps, out, stride) };
    }
    let _ = simd;
    for (n, block) in blocks.iter_mut().enumerate() {
        let scaled = |y: usize, x: usize| block[8 * y + x].wrapping_mul(steps[8 * y + x]);
        let columns =
            pass(std::array::from_fn(|y| std::array::from_fn(|x| scaled(y, x))), SHIFTS[0]);
        let rows = pass(std::array::from_fn(|x| std::array::from_fn(|y| columns[y][x])), SHIFTS[1]);
        for y in 0..8 {
            let samples: [u8; 8] =
                std::array::from_fn(|x| (rows[x][y].clamp(-128, 127) + 128) as u8);
            out[y * stride + 8 * n..][..8].copy_from_slice(&samples);
        }
        *block = [0; 64];
    }
}

/// Transforms eight lines at once; `input[n]` holds input n of each.
#[inline(always)]
fn pass(input: [[i16; 8]; 8], shift: i32) -> [[i16; 8]; 8] {
    let mut output = [[0; 8]; 8];
    for n in 0..4 {
        for line in 0..8 {
            let sum = |inputs: [usize; 4], weights: [i16; 4]| {
                let term = |k: usize| i32::from(input[inputs[k]][line]) * i32::from(weights[k]);
                (0..4).map(term).fold(0, i32::wrapping_add)
            };
            let even = sum([0, 4, 2, 6], EVEN[n]).wrapping_add(1 << (shift - 1));
            let odd = sum([1, 3, 5, 7], ODD[n]);
            let scale = |sum: i32| (sum >> shift).clamp(i16::MIN.into(), i16::MAX.into()) as i16;
            output[n][line] = scale(even.wrapping_add(odd));
            output[7 - n][line] = scale(even.wrapping_sub(odd));
        }
    }
    output
}

/// Two blocks at a time, one in each half of the vectors.
#[cfg(target_arch = "x86_64")]
pub mod avx2 {
    use std::arch::x86_64::*;

    use bytemuck::cast;

    use super::{Block, EVEN, ODD, SHIFTS};
    use crate::simd::x86::store;

    type Lines = [__m256i; 8];

    #[target_feature(enable = "avx2")]
    pub fn transform(blocks: &mut [Block], steps: &Block, out: &mut [u8], stride: usize) {
        for (n, pair) in blocks.as_chunks_mut::<2>().0.iter_mut().enumerate() {
            let rows = take(pair, steps);
            let columns = pass::<{ SHIFTS[1] }>(transpose(pass::<{ SHIFTS[0] }>(rows)));
            let out = &mut out[16 * n..][..7 * stride + 16];
            for (y, two) in to_rows(columns).into_iter().enumerate() {
                let two = _mm256_xor_si256(two, _mm256_set1_epi8(-128));
                let two = _mm256_permute4x64_epi64::<0b11_01_10_00>(two);
                store(&mut out[2 * y * stride..], _mm256_castsi256_si128(two));
                store(&mut out[(2 * y + 1) * stride..], _mm256_extracti128_si256::<1>(two));
            }
        }
    }

    /// The rows of two blocks, times their steps. It zeroes the blocks.
    #[inline]
    #[target_feature(enable = "avx2")]
    pub fn take(pair: &mut [Block; 2], steps: &Block) -> Lines {
        let [left, right, steps]: [[__m128i; 8]; 3] = cast([pair[0], pair[1], *steps]);
        let mut rows = [_mm256_setzero_si256(); 8];
        for (y, row) in rows.iter_mut().enumerate() {
            let both = _mm256_set_m128i(right[y], left[y]);
            *row = _mm256_mullo_epi16(both, _mm256_broadcastsi128_si256(steps[y]));
        }
        *pair = [[0; 64]; 2];
        rows
    }

    #[inline]
    #[target_feature(enable = "avx2")]
    fn pass<const SHIFT: i32>(x: Lines) -> Lines {
        let low = |a: usize, b: usize| _mm256_unpacklo_epi16(x[a], x[b]);
        let high = |a: usize, b: usize| _mm256_unpackhi_epi16(x[a], x[b]);
        let mut out = half::<SHIFT>([low(0, 4), low(2, 6), low(1, 3), low(5, 7)]);
        let high = half::<SHIFT>([high(0, 4), high(2, 6), high(1, 3), high(5, 7)]);
        for n in 0..8 {
            out[n] = _mm256_packs_epi32(out[n], high[n]);
        }
        out
    }

    /// Four lines of each block, from their inputs in pairs, as 32-bit outputs.
    #[inline]
    #[target_feature(enable = "avx2")]
    fn half<const SHIFT: i32>(pairs: [__m256i; 4]) -> Lines {
        let weigh = |pair: usize, a: i16, b: i16| {
            _mm256_madd_epi16(pairs[pair], _mm256_set1_epi32(cast([a, b])))
        };
        let mut out = [_mm256_setzero_si256(); 8];
        for n in 0..4 {
            // Outputs n and 3 - n share their even products, but for a sign.
            let (e, o) = (EVEN[n.min(3 - n)], ODD[n]);
            let outer = _mm256_add_epi32(weigh(0, e[0], e[1]), _mm256_set1_epi32(1 << (SHIFT - 1)));
            let even = match n {
                0 | 1 => _mm256_add_epi32(outer, weigh(1, e[2], e[3])),
                _ => _mm256_sub_epi32(outer, weigh(1, e[2], e[3])),
            };
            let odd = _mm256_add_epi32(weigh(2, o[0], o[1]), weigh(3, o[2], o[3]));
            out[n] = _mm256_srai_epi32::<SHIFT>(_mm256_add_epi32(even, odd));
            out[7 - n] = _mm256_srai_epi32::<SHIFT>(_mm256_sub_epi32(even, odd));
        }
        out
    }

    /// Three perfect shuffles of eight lines transpose them.
    #[inline]
    #[target_feature(enable = "avx2")]
    fn transpose(mut lines: Lines) -> Lines {
        for _ in 0..3 {
            let before = lines;
            for n in 0..4 {
                lines[2 * n] = _mm256_unpacklo_epi16(before[n], before[n + 4]);
                lines[2 * n + 1] = _mm256_unpackhi_epi16(before[n], before[n + 4]);
            }
        }
        lines
    }

    /// Saturates eight columns to bytes, and transposes them into two rows for each vector.
    #[inline]
    #[target_feature(enable = "avx2")]
    fn to_rows(columns: Lines) -> [__m256i; 4] {
        let pack = |n: usize| _mm256_packs_epi16(columns[2 * n], columns[2 * n + 1]);
        let mut lines = [pack(0), pack(1), pack(2), pack(3)];
        for _ in 0..3 {
            let before = lines;
            for n in 0..2 {
                lines[2 * n] = _mm256_unpacklo_epi8(before[n], before[n + 2]);
                lines[2 * n + 1] = _mm256_unpackhi_epi8(before[n], before[n + 2]);
            }
        }
        lines
    }
}

#[cfg(test)]
mod tests {
    use std::f64::consts::PI;

    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn samples(simd: Simd, coefficients: &[i16], step: i16) -> [u8; 128] {
        let (mut blocks, mut out) = (coefficients.as_chunks().0.to_vec(), [0; 128]);
        transform(simd, 8, &mut blocks, &[step; 64], &mut out, 16);
        assert_eq!(blocks, [[0; 64]; 2]);
        out
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn the_instruction_set_changes_no_byte(
            values in prop::collection::vec(any::<i16>(), 128),
            shift in 0..12,
            step in 1..4i16,
        ) {
            let values: Vec<_> = values.iter().map(|value| value >> shift).collect();
            let [plain, best] = [Simd::BASELINE, Simd::detect()].map(|s| samples(s, &values, step));
            prop_assert_eq!(plain, best);
        }

        #[test]
        fn it_is_the_cosine_transform(values in prop::collection::vec(-20..20i16, 128)) {
            let basis = |frequency: usize, at: usize| match frequency {
                0 => 0.125f64.sqrt(),
                _ => ((2 * at + 1) as f64 * frequency as f64 * PI / 16.0).cos() / 2.0,
            };
            let got = samples(Simd::detect(), &values, 2);
            for (y, x) in (0..64).map(|n| (n / 8, n % 8)) {
                let term = |n: usize| f64::from(2 * values[n]) * basis(n / 8, y) * basis(n % 8, x);
                let exact = 128.0 + (0..64).map(term).sum::<f64>();
                prop_assert!((f64::from(got[16 * y + x]) - exact).abs() < 1.0);
            }
        }
    }
}
