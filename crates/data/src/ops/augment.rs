//! `rand_augment` and `trivial_augment`: edits that are picked at random from fourteen kinds.
//!
//! The kinds and their strengths are those of torchvision's `RandAugment` and `TrivialAugmentWide`.

use ringfeed_protocol::spec::{SpecError, Table};

use super::graph::{Chosen, Graph};
use super::image_keys;
use super::image_run::Form;
use super::random::Draws;
use super::retouch::{self, Policy};
use crate::image::{Edit, Sampling, Size};

const COMMON_KEYS: [&str; 3] = ["num_magnitude_bins", "interpolation", "fill"];
const KINDS: usize = 14;
const MAX_OPS: usize = 100;
const MAX_BINS: usize = 1 << 20;

/// How far each kind goes at the highest magnitude.
struct Strongest {
    shear: f32,
    /// In pixels, given the side's length.
    shift: fn(usize) -> f32,
    degrees: f32,
    /// How far a factor may be from 1.
    factor: f32,
    bits_dropped: f32,
}

const RAND: Strongest = Strongest {
    shear: 0.3,
    shift: |side| (150.0 / 331.0 * side as f64) as f32,
    degrees: 30.0,
    factor: 0.9,
    bits_dropped: 4.0,
};

const TRIVIAL: Strongest =
    Strongest { shear: 0.99, shift: |_| 32.0, degrees: 135.0, factor: 0.99, bits_dropped: 6.0 };

struct Augment {
    strongest: Strongest,
    count: usize,
    /// `None` draws one for each edit.
    magnitude: Option<usize>,
    /// The highest magnitude.
    top: usize,
}

pub fn add_rand(keys: &Table<'_>, graph: &mut Graph) -> Result<(), SpecError> {
    let own = [&COMMON_KEYS[..], &["num_ops", "magnitude"]].concat();
    let (image, top) = (retouch::choose(keys, graph, &own)?, top(keys)?);
    let count = keys.or("num_ops", 2, |count| count.int(0..=MAX_OPS))?;
    let magnitude = keys.or("magnitude", 9, |magnitude| magnitude.int(0..=top))?;
    if magnitude > top {
        return Err(keys.key.error(format!("give a magnitude of at most {top}; the default is 9")));
    }
    add(keys, graph, image, Augment { strongest: RAND, count, magnitude: Some(magnitude), top })
}

pub fn add_trivial(keys: &Table<'_>, graph: &mut Graph) -> Result<(), SpecError> {
    let (image, top) = (retouch::choose(keys, graph, &COMMON_KEYS)?, top(keys)?);
    add(keys, graph, image, Augment { strongest: TRIVIAL, count: 1, magnitude: None, top })
}

fn top(keys: &Table<'_>) -> Result<usize, SpecError> {
    Ok(keys.or("num_magnitude_bins", 31, |bins| bins.int(2..=MAX_BINS))? - 1)
}

fn add(
    keys: &Table<'_>,
    graph: &mut Graph,
    image: (Chosen, Form),
    policy: Augment,
) -> Result<(), SpecError> {
    let names = [("nearest", false), ("bilinear", true)];
    let is_bilinear = keys.or("interpolation", false, |name| name.choice(&names))?;
    let fill = keys.get("fill").map(|fill| image_keys::pixel(&fill, image.1)).transpose()?;
    let fill = fill.map(|pixel| std::array::from_fn(|channel| pixel[channel % pixel.len()]));
    retouch::add(keys, graph, image, policy, Sampling { is_bilinear, fill })
}

impl Augment {
    /// The value of `magnitude` on even steps from `start` to `end`. It is rounded as by torch's
    /// `linspace`, which decides whole pixels and levels.
    fn step(&self, magnitude: usize, start: f32, end: f32) -> f64 {
        let step = (end - start) / self.top as f32;
        f64::from(match magnitude < self.top.div_ceil(2) {
            true => step.mul_add(magnitude as f32, start),
            false => step.mul_add(-((self.top - magnitude) as f32), end),
        })
    }

    fn edit(&self, kind: usize, magnitude: usize, sign: f64, size: Size) -> Option<Edit> {
        let Strongest { shear, shift, degrees, factor, bits_dropped } = self.strongest;
        let up_to = |most: f32| sign * self.step(magnitude, 0.0, most);
        let (shear, factor) = (up_to(shear), 1.0 + up_to(factor));
        let shift = |side: usize| -up_to(shift(side)).trunc();
        Some(match kind {
            // A shear holds the top left corner, which lies half a pixel outside the first.
            0 => Edit::Warp([[1.0, shear, shear / 2.0], [0.0, 1.0, 0.0]]),
            1 => Edit::Warp([[1.0, 0.0, 0.0], [shear, 1.0, shear / 2.0]]),
            2 => Edit::Warp([[1.0, 0.0, shift(size.width)], [0.0, 1.0, 0.0]]),
            3 => Edit::Warp([[1.0, 0.0, 0.0], [0.0, 1.0, shift(size.height)]]),
            4 => {
                let (sin, cos) = up_to(degrees).to_radians().sin_cos();
                let [x, y] = [size.width, size.height].map(|side| (side as f64 - 1.0) / 2.0);
                Edit::Warp([[cos, -sin, x - cos * x + sin * y], [sin, cos, y - sin * x - cos * y]])
            }
            5 => Edit::Brightness(factor),
            6 => Edit::Saturation(factor),
            7 => Edit::Contrast(factor),
            8 => Edit::Sharpness(factor),
            9 => {
                let dropped = magnitude as f32 / (self.top as f32 / bits_dropped);
                Edit::Posterize((8.0 - dropped).round_ties_even() as u32)
            }
            10 => Edit::Solarize((255.0 * self.step(magnitude, 1.0, 0.0)) as f32),
            11 => Edit::AutoContrast,
            12 => Edit::Equalize,
            _ => return None,
        })
    }
}

impl Policy for Augment {
    fn draw(&self, mut draws: Draws, size: Size, edits: &mut Vec<Edit>) {
        for _ in 0..self.count {
            let (kind, sign) = (draws.up_to(KINDS - 1), [1.0, -1.0][draws.up_to(1)]);
            let magnitude = self.magnitude.unwrap_or_else(|| draws.up_to(self.top));
            edits.extend(self.edit(kind, magnitude, sign, size));
        }
    }
}
