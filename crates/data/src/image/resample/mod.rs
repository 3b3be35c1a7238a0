//! Resizing uint8 images: along the rows, then down the columns, with 16-bit integer weights.
//!
//! That is the arithmetic of torch's uint8 `interpolate`. Integer sums are exact in any order, so
//! neither the instruction set nor folding in a crop or a flip changes a byte.

#[cfg(target_arch = "x86_64")]
mod avx2;
mod weights;

use weights::Axis;
pub use weights::{Filter, Interpolation};

use super::geometry::{Pass, Stretch};
use super::{Rect, Size, Strips};
use crate::buffer::Buffer;
use crate::simd::Simd;

/// Spare bytes after each half-resized row, for vector stores that overshoot.
const SLACK: usize = 64;

#[derive(Default)]
pub struct Resampler {
    simd: Simd,
    across: Axis,
    down: Axis,
    /// Rows of the final width, before their number changes.
    narrowed: Buffer,
    #[cfg(target_arch = "x86_64")]
    packed: avx2::Across,
}

impl Resampler {
    /// Does `pass`, whose change is a resize to `size`, reading only the pixels that have weight.
    pub(super) fn run(
        &mut self,
        pass: &Pass,
        size: Size,
        filter: Filter,
        image: &mut dyn Strips,
        out: &mut [u8],
    ) {
        let (from, window, channels) = (pass.from, pass.window, image.pixel());
        let whole = |len: usize| Stretch { start: 0.0, len: len as f64 };
        let [tall, wide] = pass.exact.unwrap_or([from.height, from.width].map(whole));
        let columns = window.left..window.left + window.width;
        let columns =
            self.across.weigh(filter, (from.width, wide), size.width, columns, pass.mirror);
        let rows = window.top..window.top + window.height;
        let rows = self.down.weigh(filter, (from.height, tall), size.height, rows, false);
        let needed =
            Rect { top: rows.start, left: columns.start, height: rows.len(), width: columns.len() };

        let width = window.width * channels;
        let stride = width + SLACK;
        let narrowed = self.narrowed.room::<u8>(stride * needed.height);
        #[cfg(target_arch = "x86_64")]
        let packed = self.simd.has_avx2() && self.packed.pack(&self.across, channels);
        image.read(from.part(needed), &mut |top, strip| {
            let rows = narrowed[top * stride..].chunks_exact_mut(stride);
            for (y, row) in rows.take(strip.size.height).enumerate() {
                #[cfg(target_arch = "x86_64")]
                if packed {
                    // SAFETY: `packed` is true only where the processor has AVX2.
                    unsafe { self.packed.run(strip.row_onward(y), row) };
                    continue;
                }
                across(&self.across, strip.row(y), channels, &mut row[..width]);
            }
        });

        for ((first, weights), row) in self.down.taps().zip(out.chunks_exact_mut(width)) {
            let rows = &narrowed[first * stride..];
            #[cfg(target_arch = "x86_64")]
            if self.simd.has_avx2() {
                // SAFETY: the processor has AVX2.
                unsafe { avx2::down(rows, stride, weights, self.down.precision, row) };
                continue;
            }
            down(rows, stride, weights, self.down.precision, row);
        }
    }

    pub fn trim(&mut self) {
        self.narrowed.trim();
        if self.across.is_giant() || self.down.is_giant() {
            *self = Resampler { simd: self.simd, ..Resampler::default() };
        }
    }
}

#[inline(always)]
fn round(sum: i32, precision: u32) -> u8 {
    (sum.wrapping_add(1 << (precision - 1)) >> precision).clamp(0, 255) as u8
}

fn across(axis: &Axis, from: &[u8], channels: usize, to: &mut [u8]) {
    /// Resizes `N` channels of each pixel, starting with channel `skip`.
    #[inline(always)]
    fn some<const N: usize>(axis: &Axis, from: &[u8], channels: usize, skip: usize, to: &mut [u8]) {
        for ((first, weights), to) in axis.taps().zip(to.chunks_exact_mut(channels)) {
            let mut sums = [0i32; N];
            for (pixel, &weight) in from[first * channels..].chunks_exact(channels).zip(weights) {
                for (sum, &value) in sums.iter_mut().zip(&pixel[skip..][..N]) {
                    *sum = sum.wrapping_add(i32::from(value) * i32::from(weight));
                }
            }
            to[skip..][..N].copy_from_slice(&sums.map(|sum| round(sum, axis.precision)));
        }
    }
    match channels {
        3 => some::<3>(axis, from, 3, 0, to),
        _ => (0..channels).for_each(|skip| some::<1>(axis, from, channels, skip, to)),
    }
}

fn down(rows: &[u8], stride: usize, weights: &[i16], precision: u32, to: &mut [u8]) {
    for (part, to) in to.chunks_mut(SLACK).enumerate() {
        let mut sums = [0i32; SLACK];
        for (row, &weight) in rows.chunks_exact(stride).zip(weights) {
            for (sum, &value) in sums.iter_mut().zip(&row[part * SLACK..][..SLACK]) {
                *sum = sum.wrapping_add(i32::from(value) * i32::from(weight));
            }
        }
        to.iter_mut().zip(sums).for_each(|(to, sum)| *to = round(sum, precision));
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;
    use crate::image::View;
    use crate::image::geometry::Change;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn the_instruction_set_changes_no_byte(
            (height, width, channels) in (1..40usize, 1..90usize, 1..6usize),
            (to_height, to_width) in (1..40usize, 1..60usize),
            interpolation in prop::sample::select(&Interpolation::NAMES[..]),
            antialias: bool,
            mirror: bool,
            noise in prop::collection::vec(any::<u8>(), 101),
        ) {
            let (size, to) = (Size { height, width }, Size { height: to_height, width: to_width });
            let bytes: Vec<u8> = noise.into_iter().cycle().take(size.pixels() * channels).collect();
            let filter = Filter { interpolation: interpolation.1, antialias };
            let (from, window) = (size.at(0, 0), to.at(0, 0));
            let pass = Pass { from, change: Change::None, window, mirror, exact: None };
            let [plain, best] = [Simd::BASELINE, Simd::detect()].map(|simd| {
                let mut out = vec![0; to.pixels() * channels];
                let mut image = View::packed(&bytes, size, channels);
                let mut resampler = Resampler { simd, ..Default::default() };
                resampler.run(&pass, to, filter, &mut image, &mut out);
                out
            });
            prop_assert_eq!(plain, best);
        }
    }
}
