//! Turns a block's coefficients into 4 x 4, 2 x 2 or 1 x 1 samples.
//!
//! Each is the mean of the samples that the whole transform would give in its place, so its weights
//! are the means of theirs.

use super::Block;
use super::idct::{EVEN, ODD, SHIFTS};
use crate::simd::Simd;

/// For each of `N` outputs, the weight of each input.
const fn weights<const N: usize>() -> [[i16; 8]; N] {
    let mut sums = [[0i32; 8]; N];
    let mut at = 0;
    while at < 64 {
        let (output, input) = (at / 8, at % 8);
        let (near, sign) = if output < 4 { (output, 1) } else { (7 - output, -1) };
        sums[output * N / 8][input] += match input % 2 {
            0 => EVEN[near][[0, 2, 1, 3][input / 2]] as i32,
            _ => sign * ODD[near][input / 2] as i32,
        };
        at += 1;
    }
    let mut means = [[0; 8]; N];
    while at > 64 - 8 * N {
        at -= 1;
        means[(63 - at) / 8][at % 8] = (sums[(63 - at) / 8][at % 8] * N as i32 / 8) as i16;
    }
    means
}

/// As [`idct::transform`](super::idct::transform), with `N` samples to a block's side.
pub fn transform<const N: usize>(
    simd: Simd,
    blocks: &mut [Block],
    steps: &Block,
    out: &mut [u8],
    stride: usize,
) {
    #[cfg(target_arch = "x86_64")]
    if simd.has_avx2() {
        // SAFETY: the processor has AVX2.
        return unsafe { avx2::transform::<N>(blocks, steps, out, stride) };
    }
    let _ = simd;
    let weights = const { weights::<N>() };
    let weigh = |values: [i16; 8], output: usize, shift: i32| {
        let terms = (0..8).map(|k| i32::from(values[k]) * i32::from(weights[output][k]));
        terms.fold(1 << (shift - 1), i32::wrapping_add) >> shift
    };
    for (n, block) in blocks.iter_mut().enumerate() {
        let column =
            |x: usize| std::array::from_fn(|y| block[8 * y + x].wrapping_mul(steps[8 * y + x]));
        for y in 0..N {
            let down = |x| weigh(column(x), y, SHIFTS[0]).clamp(-32768, 32767) as i16;
            let line = std::array::from_fn(down);
            for (x, sample) in out[y * stride + N * n..][..N].iter_mut().enumerate() {
                *sample = (weigh(line, x, SHIFTS[1]).clamp(-128, 127) + 128) as u8;
            }
        }
        *block = [0; 64];
    }
}

/// The same for one sample a block. It neither reads nor zeroes the AC coefficients.
pub fn flat(blocks: &mut [Block], steps: &Block, out: &mut [u8]) {
    for (block, sample) in blocks.iter_mut().zip(out) {
        let dc = i32::from(std::mem::take(&mut block[0]).wrapping_mul(steps[0]));
        *sample = (((dc + 4) >> 3).clamp(-128, 127) + 128) as u8;
    }
}

/// Two blocks at a time, one in each half of the vectors.
#[cfg(target_arch = "x86_64")]
mod avx2 {
    use std::arch::x86_64::*;

    use bytemuck::cast;

    use super::super::idct::avx2::take;
    use super::{Block, SHIFTS, weights};

    #[target_feature(enable = "avx2")]
    pub fn transform<const N: usize>(
        blocks: &mut [Block],
        steps: &Block,
        out: &mut [u8],
        stride: usize,
    ) {
        let (weights, zero) = (const { weights::<N>() }, _mm256_setzero_si256());
        for (n, pair) in blocks.as_chunks_mut::<2>().0.iter_mut().enumerate() {
            let rows = take(pair, steps);
            // The terms of each sample, which three horizontal additions sum for four samples.
            let mut terms = [[zero; 4]; 4];
            for (y, own) in weights.iter().enumerate() {
                let line = down(&rows, own);
                for (x, own) in weights.iter().enumerate() {
                    let own = _mm256_broadcastsi128_si256(cast(*own));
                    terms.as_flattened_mut()[y * N + x] = _mm256_madd_epi16(line, own);
                }
            }
            let mut sums = [zero; 4];
            for (sum, [a, b, c, d]) in sums.iter_mut().zip(terms).take(N * N / 4) {
                let all = _mm256_hadd_epi32(_mm256_hadd_epi32(a, b), _mm256_hadd_epi32(c, d));
                *sum = scale::<{ SHIFTS[1] }>(all);
            }
            let [a, b, c, d] = sums;
            let bytes = _mm256_packs_epi16(_mm256_packs_epi32(a, b), _mm256_packs_epi32(c, d));
            let both: [[u8; 16]; 2] = cast(_mm256_xor_si256(bytes, _mm256_set1_epi8(-128)));
            for y in 0..N {
                let row = &mut out[y * stride + 2 * N * n..][..2 * N];
                row[..N].copy_from_slice(&both[0][y * N..][..N]);
                row[N..].copy_from_slice(&both[1][y * N..][..N]);
            }
        }
    }

    /// One output of each column.
    #[inline]
    #[target_feature(enable = "avx2")]
    fn down(rows: &[__m256i; 8], weights: &[i16; 8]) -> __m256i {
        let [mut low, mut high] = [_mm256_setzero_si256(); 2];
        for (a, b) in [(0, 4), (2, 6), (1, 3), (5, 7)] {
            let pair = _mm256_set1_epi32(cast([weights[a], weights[b]]));
            let add = |sum, inputs| _mm256_add_epi32(sum, _mm256_madd_epi16(inputs, pair));
            low = add(low, _mm256_unpacklo_epi16(rows[a], rows[b]));
            high = add(high, _mm256_unpackhi_epi16(rows[a], rows[b]));
        }
        _mm256_packs_epi32(scale::<{ SHIFTS[0] }>(low), scale::<{ SHIFTS[0] }>(high))
    }

    #[inline]
    #[target_feature(enable = "avx2")]
    fn scale<const SHIFT: i32>(sums: __m256i) -> __m256i {
        _mm256_srai_epi32::<SHIFT>(_mm256_add_epi32(sums, _mm256_set1_epi32(1 << (SHIFT - 1))))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::super::idct;
    use super::*;

    fn samples(simd: Simd, side: usize, coefficients: &[i16]) -> [u8; 128] {
        let (mut blocks, mut out) = (coefficients.as_chunks().0.to_vec(), [0; 128]);
        idct::transform(simd, side, &mut blocks, &[2; 64], &mut out, 16);
        out
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn the_instruction_set_changes_no_byte(
            values in prop::collection::vec(any::<i16>(), 128),
            shift in 0..12,
            side in prop::sample::select(&[2, 4][..]),
        ) {
            let values: Vec<_> = values.iter().map(|value| value >> shift).collect();
            let [plain, best] = [Simd::BASELINE, Simd::detect()].map(|s| samples(s, side, &values));
            prop_assert_eq!(plain, best);
        }

        #[test]
        fn a_sample_is_the_mean_of_those_in_its_place(
            values in prop::collection::vec(-15..15i16, 128),
            side in prop::sample::select(&[1, 2, 4][..]),
        ) {
            let [whole, got] = [8, side].map(|side| samples(Simd::detect(), side, &values));
            let span = 8 / side;
            for (y, x) in (0..2 * side * side).map(|n| (n / (2 * side), n % (2 * side))) {
                let at = |n: usize| whole[16 * (y * span + n / span) + x * span + n % span];
                let sum: f64 = (0..span * span).map(|n| f64::from(at(n))).sum();
                prop_assert!((f64::from(got[16 * y + x]) - sum / (span * span) as f64).abs() < 1.1);
            }
        }
    }
}
