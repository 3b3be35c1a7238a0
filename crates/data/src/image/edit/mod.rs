//! Changing a uint8 image's colours, or warping it, with the arithmetic of torchvision's tensors.
//!
//! The work is done on one plane for each channel, so that every loop runs along plain bytes.

mod colour;
mod levels;
mod warp;

pub use warp::Sampling;
use warp::Warper;

use super::Size;
use super::pixels::{join_channels, split_channels};
use crate::buffer::Buffer;
use crate::simd::Simd;

/// A factor of 1 changes nothing.
#[derive(Clone, Copy, Debug)]
pub enum Edit {
    Brightness(f64),
    Contrast(f64),
    Saturation(f64),
    Sharpness(f64),
    /// In turns of the colour circle, at most a half either way.
    Hue(f64),
    /// Keeps this many bits.
    Posterize(u32),
    /// Inverts the levels from this one up.
    Solarize(f32),
    AutoContrast,
    Equalize,
    /// For x and then y in the input: its factors of the result's x, of its y and of 1.
    Warp([[f64; 3]; 2]),
}

/// Edits images of one or three channels.
#[derive(Default)]
pub struct Editor {
    simd: Simd,
    sampling: Sampling,
    planes: Buffer,
    before: Buffer,
    warper: Warper,
}

impl Editor {
    pub fn new(sampling: Sampling) -> Editor {
        Editor { sampling, ..Editor::default() }
    }

    /// Writes `from`, with `edits` made in order, to `to`. Both have the same layout.
    pub fn run(&mut self, edits: &[Edit], size: Size, is_planar: bool, from: &[u8], to: &mut [u8]) {
        if edits.is_empty() || from.is_empty() {
            return to.copy_from_slice(from);
        }
        if is_planar || from.len() == size.pixels() {
            to.copy_from_slice(from);
            return edits.iter().for_each(|&edit| self.edit(edit, size, to));
        }
        let mut room = std::mem::take(&mut self.planes);
        let planes = room.room(from.len());
        split_channels(self.simd, from, 3, 1, planes);
        edits.iter().for_each(|&edit| self.edit(edit, size, planes));
        join_channels(self.simd, planes, to);
        self.planes = room;
    }

    fn edit(&mut self, edit: Edit, size: Size, planes: &mut [u8]) {
        let (simd, pixels) = (self.simd, size.pixels());
        let is_grey = planes.len() == pixels;
        let each = planes.chunks_exact_mut(pixels);
        match edit {
            Edit::Saturation(_) | Edit::Hue(_) if is_grey => {}
            Edit::Brightness(factor) => levels::blend(simd, planes, factor, 0.0),
            Edit::Contrast(factor) => {
                let sum = if is_grey { levels::sum } else { colour::sum_of_greys }(simd, planes);
                levels::blend(simd, planes, factor, (sum as f64 / pixels as f64) as f32);
            }
            Edit::Saturation(factor) => colour::saturate(simd, planes, factor),
            Edit::Hue(turns) => colour::turn_hue(simd, planes, turns),
            Edit::Sharpness(factor) => each.for_each(|plane| {
                levels::sharpen(simd, plane, size, factor, self.before.room(pixels));
            }),
            Edit::Posterize(bits) => levels::map(simd, planes, |x| x & (0xff00 >> bits) as u8),
            Edit::Solarize(from) if from > 255.0 => {}
            Edit::Solarize(from) => {
                let from = from.ceil() as u8;
                levels::map(simd, planes, |x| if x >= from { !x } else { x });
            }
            Edit::AutoContrast => each.for_each(|plane| levels::stretch(simd, plane)),
            Edit::Equalize => each.for_each(levels::equalize),
            Edit::Warp(matrix) => self.warper.run(simd, matrix, self.sampling, size, planes),
        }
    }

    pub fn trim(&mut self) {
        self.planes.trim();
        self.before.trim();
        self.warper.trim();
    }
}

/// The whole part of `value`, within 0 and `most`. Unlike `as`, this vectorises.
#[inline(always)]
fn whole(value: f32, most: f32) -> i32 {
    let value = if value > 0.0 { value } else { 0.0 };
    let most = if most < 2e9 && most > 0.0 { most } else { 0.0 };
    // SAFETY: both are numbers from 0 up, and `most` fits an i32.
    unsafe { if value < most { value } else { most }.to_int_unchecked() }
}

#[inline(always)]
fn level(value: f32) -> u8 {
    whole(value, 255.0) as u8
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn neither_the_instruction_set_nor_the_layout_changes_a_byte(
            (height, width) in (1..20usize, 1..70usize),
            (factor, turns, bits) in (0.0..3.0, -0.5..0.5, 0..=8u32),
            matrix in prop::array::uniform2(prop::array::uniform3(-2.0..2.0)),
            sampling in (any::<bool>(), any::<Option<[u8; 3]>>()),
            noise in prop::collection::vec(any::<u8>(), 101),
        ) {
            use Edit::*;
            let (size, simd) = (Size { height, width }, Simd::detect());
            let sampling = Sampling { is_bilinear: sampling.0, fill: sampling.1 };
            let from: Vec<u8> = noise.into_iter().cycle().take(size.pixels() * 3).collect();
            let mut planes = from.clone();
            split_channels(simd, &from, 3, 1, &mut planes);
            let scaled = [Brightness, Contrast, Saturation, Sharpness].map(|edit| edit(factor));
            let others = [Hue(turns), Posterize(bits), Solarize(99.5), AutoContrast, Equalize];
            for edit in scaled.into_iter().chain(others).chain([Warp(matrix)]) {
                let [mut plain, mut planar, mut best] = [(); 3].map(|()| from.clone());
                let editor = |simd| Editor { simd, sampling, ..Editor::default() };
                editor(Simd::BASELINE).run(&[edit], size, false, &from, &mut plain);
                editor(simd).run(&[edit], size, true, &planes, &mut planar);
                join_channels(simd, &planar, &mut best);
                prop_assert_eq!(plain, best, "{:?}", edit);
            }
        }
    }
}
