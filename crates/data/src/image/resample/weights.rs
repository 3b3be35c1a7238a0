//! Which input pixels make each output pixel along one axis, and with what weights.

use std::f64::consts::PI;
use std::ops::Range;

use crate::image::geometry::Stretch;

/// More weights than any photograph needs on one axis.
pub const GIANT: usize = 1 << 17;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Interpolation {
    Nearest,
    NearestExact,
    Bilinear,
    Bicubic,
    Box,
    Hamming,
    Lanczos,
}

impl Interpolation {
    /// The values of torchvision's `InterpolationMode`.
    pub const NAMES: [(&str, Interpolation); 7] = [
        ("nearest", Interpolation::Nearest),
        ("nearest-exact", Interpolation::NearestExact),
        ("bilinear", Interpolation::Bilinear),
        ("bicubic", Interpolation::Bicubic),
        ("box", Interpolation::Box),
        ("hamming", Interpolation::Hamming),
        ("lanczos", Interpolation::Lanczos),
    ];
}

#[derive(Clone, Copy, Debug)]
pub struct Filter {
    pub interpolation: Interpolation,
    /// Whether bilinear and bicubic filters widen when shrinking. Box and sinc ones always do.
    pub antialias: bool,
}

impl Filter {
    /// Appends the weights of output pixel `at`, and returns the first input pixel that they weigh.
    /// `scale` is input pixels per output pixel, and the first of those begins at `start`.
    fn weigh(
        self,
        at: usize,
        (start, scale): (f64, f64),
        len: usize,
        weights: &mut Vec<f64>,
    ) -> usize {
        let centre = start + scale * (at as f64 + 0.5);
        let triangle = |x: f64| (1.0 - x.abs()).max(0.0);
        let mut nearest = |position: f32| {
            weights.push(1.0);
            ((start as f32 + position) as usize).min(len - 1)
        };
        let around = Around { centre, widening: scale.max(1.0), len };
        match self.interpolation {
            // torch finds the nearest pixel in single precision, which decides the ties.
            Interpolation::Nearest => nearest(at as f32 * scale as f32),
            Interpolation::NearestExact => nearest((at as f32 + 0.5) * scale as f32),
            Interpolation::Bilinear if !self.antialias => around.clamped(1, triangle, weights),
            Interpolation::Bicubic if !self.antialias => {
                around.clamped(2, |x| cubic(-0.75, x), weights)
            }
            Interpolation::Bilinear => around.widened(1.0, triangle, weights),
            Interpolation::Bicubic => around.widened(2.0, |x| cubic(-0.5, x), weights),
            Interpolation::Box => around.widened(0.5, |x| f64::from(x > -0.5 && x <= 0.5), weights),
            Interpolation::Hamming => {
                around.widened(1.0, |x| sinc(x, 1.0) * (0.54 + 0.46 * (PI * x).cos()), weights)
            }
            Interpolation::Lanczos => {
                around.widened(3.0, |x| sinc(x, 3.0) * sinc(x / 3.0, 1.0), weights)
            }
        }
    }
}

/// Keys' cubic convolution kernel.
fn cubic(a: f64, x: f64) -> f64 {
    match x.abs() {
        x if x < 1.0 => ((a + 2.0) * x - (a + 3.0)) * x * x + 1.0,
        x if x < 2.0 => ((a * x - 5.0 * a) * x + 8.0 * a) * x - 4.0 * a,
        _ => 0.0,
    }
}

fn sinc(x: f64, radius: f64) -> f64 {
    match x.abs() {
        0.0 => 1.0,
        x if x < radius => (PI * x).sin() / (PI * x),
        _ => 0.0,
    }
}

/// An output pixel's place among `len` input pixels.
struct Around {
    centre: f64,
    widening: f64,
    len: usize,
}

impl Around {
    /// The kernel is stretched over the pixels that shrink into one, and cut off at the edges.
    fn widened(&self, radius: f64, kernel: impl Fn(f64) -> f64, weights: &mut Vec<f64>) -> usize {
        let (reach, shrink) = (radius * self.widening, 1.0 / self.widening);
        // Signed integers convert to and from floats in one instruction.
        let first = ((self.centre - reach + 0.5) as i64).clamp(0, self.len as i64 - 1);
        let end = ((self.centre + reach + 0.5) as i64).clamp(first + 1, self.len as i64);
        let start = weights.len();
        weights.extend((first..end).map(|x| kernel((x as f64 - self.centre + 0.5) * shrink)));
        let total: f64 = weights[start..].iter().sum();
        for weight in &mut weights[start..] {
            *weight = if total == 0.0 { 1.0 / (end - first) as f64 } else { *weight / total };
        }
        first as usize
    }

    /// The kernel keeps its size, and an edge pixel stands in for those beyond it.
    fn clamped(&self, radius: isize, kernel: impl Fn(f64) -> f64, weights: &mut Vec<f64>) -> usize {
        let position = self.centre - 0.5;
        let below = position.floor() as isize;
        let inside = |x: isize| x.clamp(0, self.len as isize - 1) as usize;
        let (start, first) = (weights.len(), inside(below - radius + 1));
        weights.resize(start + inside(below + radius) - first + 1, 0.0);
        for x in below - radius + 1..=below + radius {
            weights[start + inside(x) - first] += kernel(x as f64 - position);
        }
        first
    }
}

/// The taps of some output pixels of one axis.
#[derive(Default)]
pub struct Axis {
    /// Weights are fractions of 2 to this power.
    pub precision: u32,
    /// For each output pixel, its first input pixel and its part of `weights`.
    taps: Vec<(usize, Range<usize>)>,
    weights: Vec<i16>,
    exact: Vec<f64>,
}

impl Axis {
    /// Prepares the pixels in `window` of a resize of `part` of `from` pixels to `to`, backwards if
    /// `mirror`. Returns the input pixels that they use; taps count from the first of those.
    pub(in crate::image) fn weigh(
        &mut self,
        filter: Filter,
        (from, part): (usize, Stretch),
        to: usize,
        window: Range<usize>,
        mirror: bool,
    ) -> Range<usize> {
        self.exact.clear();
        self.taps.clear();
        // The precision depends on the pixels outside the window too, as it would without a crop.
        let scale = (part.start, part.len / to as f64);
        for at in 0..to {
            let start = self.exact.len();
            let first = filter.weigh(at, scale, from, &mut self.exact);
            if window.contains(&at) {
                self.taps.push((first, start..self.exact.len()));
            }
        }
        let largest = self.exact.iter().fold(0.0, |a, &b| if b > a { b } else { a });
        let fits = |bits: &u32| largest * f64::from(1 << bits) + 0.5 < 32768.0;
        self.precision = (1..=22).rev().find(fits).unwrap_or(1);
        let unit = f64::from(1 << self.precision);
        self.weights.clear();
        self.weights.extend(self.exact.iter().map(|w| (w * unit + 0.5f64.copysign(*w)) as i16));

        let (mut start, mut end) = (usize::MAX, 0);
        for (first, span) in &mut self.taps {
            while span.len() > 1 && self.weights[span.end - 1] == 0 {
                span.end -= 1;
            }
            while span.len() > 1 && self.weights[span.start] == 0 {
                span.start += 1;
                *first += 1;
            }
            (start, end) = (start.min(*first), end.max(*first + span.len()));
        }
        self.taps.iter_mut().for_each(|(first, _)| *first -= start);
        if mirror {
            self.taps.reverse();
        }
        start..end
    }

    /// Each output pixel's first input pixel, and the weights from there on.
    pub fn taps(&self) -> impl ExactSizeIterator<Item = (usize, &[i16])> {
        self.taps.iter().map(|(first, span)| (*first, &self.weights[span.clone()]))
    }

    /// Whether the tables have grown too large to keep.
    pub fn is_giant(&self) -> bool {
        self.exact.capacity() > GIANT
    }
}
