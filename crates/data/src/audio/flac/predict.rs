//! Turning residuals into samples.
//!
//! Each sample needs the one before it, so one subframe cannot use vectors. Eight can, side by side,
//! whether they are channels of one frame or come from several frames.

use crate::simd::Simd;

pub const LANES: usize = 8;
pub const MAX_ORDER: usize = 32;
const MAX_BLOCK: usize = 1 << 16;

#[derive(Clone, Default)]
pub struct Predictor {
    /// The first is that of the latest sample. Those past `order` are 0.
    weights: [i32; MAX_ORDER],
    order: usize,
    shift: u32,
    /// Whether sums that wrap at 32 bits give the right samples.
    is_narrow: bool,
}

impl Predictor {
    /// For samples of `depth` bits.
    pub fn new(given: &[i32], shift: u32, depth: u32) -> Predictor {
        let mut weights = [0; MAX_ORDER];
        weights[..given.len()].copy_from_slice(given);
        let gain: u64 = given.iter().map(|weight| u64::from(weight.unsigned_abs())).sum();
        let is_narrow = shift == 0 || gain << (depth - 1) < 1 << 31;
        Predictor { weights, order: given.len(), shift, is_narrow }
    }

    /// Restores `samples` from the `N`th on. `N` is at least the order.
    #[inline(always)]
    fn restore<const N: usize>(&self, samples: &mut [i32]) {
        for at in N..samples.len() {
            self.restore_last(&mut samples[at - N..=at], N);
        }
    }

    #[inline(always)]
    fn restore_last(&self, window: &mut [i32], order: usize) {
        let term = |at: usize| i64::from(window[at]) * i64::from(self.weights[order - 1 - at]);
        let sum: i64 = (0..order).map(term).sum();
        let guess =
            if self.is_narrow { sum as i32 >> self.shift } else { (sum >> self.shift) as i32 };
        window[order] = window[order].wrapping_add(guess);
    }
}

/// A subframe.
#[derive(Clone)]
pub struct Lane {
    /// The first `len` count.
    pub samples: Vec<i32>,
    pub len: usize,
    pub predictor: Predictor,
    /// The zero bits that were taken from the end of each sample.
    pub wasted: u32,
}

impl Default for Lane {
    fn default() -> Lane {
        Lane { samples: vec![0; MAX_BLOCK], len: 0, predictor: Predictor::default(), wasted: 0 }
    }
}

/// Restores the first `count` of `lanes`.
pub fn restore(simd: Simd, lanes: &mut [Lane; LANES], count: usize) {
    lanes[count..].iter_mut().for_each(|lane| lane.predictor = Predictor::default());
    let has_vectors = cfg!(target_arch = "x86_64") && simd.has_avx2();
    for Lane { samples, len, predictor, .. } in &mut *lanes {
        let (samples, order) = (&mut samples[..*len], predictor.order);
        if order == 0 {
            continue;
        }
        // From there on, every sample has enough others before it for any order.
        for at in order..MAX_ORDER.min(*len) {
            predictor.restore_last(&mut samples[at - order..=at], order);
        }
        if *len > MAX_ORDER && !(has_vectors && predictor.is_narrow) {
            match order {
                ..=4 => predictor.restore::<4>(&mut samples[MAX_ORDER - 4..]),
                5..=8 => predictor.restore::<8>(&mut samples[MAX_ORDER - 8..]),
                9..=12 => predictor.restore::<12>(&mut samples[MAX_ORDER - 12..]),
                _ => predictor.restore::<MAX_ORDER>(samples),
            }
            *predictor = Predictor::default();
        }
    }
    #[cfg(target_arch = "x86_64")]
    if has_vectors {
        // SAFETY: `Simd` has found AVX2.
        unsafe { avx2::restore(lanes) }
    }
}

#[cfg(target_arch = "x86_64")]
mod avx2 {
    use std::arch::x86_64::*;
    use std::array::from_fn;

    use bytemuck::cast;

    use super::{LANES, Lane, MAX_ORDER};

    /// Restores all but the first [`MAX_ORDER`] samples of the lanes that have a predictor.
    #[target_feature(enable = "avx2")]
    pub fn restore(lanes: &mut [Lane; LANES]) {
        let busy = || lanes.iter().filter(|lane| lane.predictor.order > 0);
        let len = busy().map(|lane| lane.len).max().unwrap_or(0);
        match busy().map(|lane| lane.predictor.order).max() {
            None => {}
            Some(..=8) => kernel::<8, 16>(lanes, len),
            Some(9..=12) => kernel::<12, 20>(lanes, len),
            Some(_) => kernel::<32, 40>(lanes, len),
        }
    }

    /// `WINDOW` is `ORDER` and eight. Past a shorter lane's end it works on stale values, which
    /// nothing reads.
    #[target_feature(enable = "avx2")]
    fn kernel<const ORDER: usize, const WINDOW: usize>(lanes: &mut [Lane; LANES], len: usize) {
        let across = |of: &dyn Fn(&Lane) -> i32| cast::<_, __m256i>(lanes.each_ref().map(of));
        let weights: [_; ORDER] =
            from_fn(|at| across(&|lane| lane.predictor.weights[ORDER - 1 - at]));
        let shifts = across(&|lane| lane.predictor.shift as i32);
        let mut window: [_; WINDOW] =
            from_fn(|at| across(&|lane| lane.samples[MAX_ORDER - ORDER + at]));
        let tiles = len.div_ceil(8);
        let mut rows =
            lanes.each_mut().map(|lane| &mut lane.samples.as_chunks_mut::<8>().0[..tiles]);
        for tile in MAX_ORDER / 8..tiles {
            let mut steps = transpose(from_fn(|lane| cast(rows[lane][tile])));
            for (step, value) in steps.iter_mut().enumerate() {
                let mut sum = _mm256_setzero_si256();
                for at in 0..ORDER {
                    sum = _mm256_add_epi32(sum, _mm256_mullo_epi32(weights[at], window[step + at]));
                }
                *value = _mm256_add_epi32(*value, _mm256_srav_epi32(sum, shifts));
                window[ORDER + step] = *value;
            }
            window.copy_within(8.., 0);
            for (row, samples) in rows.iter_mut().zip(transpose(steps)) {
                row[tile] = cast(samples);
            }
        }
    }

    #[inline]
    #[target_feature(enable = "avx2")]
    fn transpose(rows: [__m256i; 8]) -> [__m256i; 8] {
        let [a, b, c, d, e, f, g, h] = rows;
        let ones = |x, y| (_mm256_unpacklo_epi32(x, y), _mm256_unpackhi_epi32(x, y));
        let twos = |x, y| (_mm256_unpacklo_epi64(x, y), _mm256_unpackhi_epi64(x, y));
        let fours = |x, y| {
            (_mm256_permute2x128_si256::<0x20>(x, y), _mm256_permute2x128_si256::<0x31>(x, y))
        };
        let ((a, b), (c, d), (e, f), (g, h)) = (ones(a, b), ones(c, d), ones(e, f), ones(g, h));
        let ((a, b), (c, d), (e, f), (g, h)) = (twos(a, c), twos(b, d), twos(e, g), twos(f, h));
        let ((a, e), (b, f), (c, g), (d, h)) = (fours(a, e), fours(b, f), fours(c, g), fours(d, h));
        [a, b, c, d, e, f, g, h]
    }
}
