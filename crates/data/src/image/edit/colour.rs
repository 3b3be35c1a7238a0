//! The edits that need a pixel's red, green and blue together.

use super::{level, whole};
use crate::simd::Simd;

/// The pixels that are changed together.
const RUN: usize = 256;

#[inline(always)]
fn map(simd: Simd, planes: &mut [u8], change: impl Fn(f32, f32, f32) -> [f32; 3]) {
    let (red, rest) = planes.split_at_mut(planes.len() / 3);
    let (green, blue) = rest.split_at_mut(red.len());
    simd.run(
        #[inline(always)]
        || {
            // The compiler does not vectorise the loop unless it works on copies.
            let planes = red.chunks_mut(RUN).zip(green.chunks_mut(RUN)).zip(blue.chunks_mut(RUN));
            for ((red, green), blue) in planes {
                let (mut from, mut to) = ([[0u8; RUN]; 3], [[0u8; RUN]; 3]);
                let mut own = [red, green, blue];
                from.iter_mut()
                    .zip(&own)
                    .for_each(|(all, own)| all[..own.len()].copy_from_slice(own));
                for n in 0..RUN {
                    let [r, g, b] = change(from[0][n].into(), from[1][n].into(), from[2][n].into());
                    (to[0][n], to[1][n], to[2][n]) = (level(r), level(g), level(b));
                }
                own.iter_mut()
                    .zip(&to)
                    .for_each(|(own, all)| own.copy_from_slice(&all[..own.len()]));
            }
        },
    );
}

#[inline(always)]
fn grey(r: f32, g: f32, b: f32) -> i32 {
    whole(r * 0.2989 + g * 0.587 + b * 0.114, 255.0)
}

pub fn sum_of_greys(simd: Simd, planes: &[u8]) -> u64 {
    let [red, green, blue] =
        [0, 1, 2].map(|n| planes[n * planes.len() / 3..][..planes.len() / 3].chunks(1 << 16));
    let part = |((red, green), blue): ((&[u8], &[u8]), &[u8])| {
        simd.run(
            #[inline(always)]
            || {
                let mut sum = 0;
                for ((&r, &g), &b) in red.iter().zip(green).zip(blue) {
                    sum += grey(r.into(), g.into(), b.into());
                }
                sum as u64
            },
        )
    };
    red.zip(green).zip(blue).map(part).sum()
}

pub fn saturate(simd: Simd, planes: &mut [u8], factor: f64) {
    let (factor, rest) = (factor as f32, (1.0 - factor) as f32);
    map(
        simd,
        planes,
        #[inline(always)]
        |r, g, b| {
            let rest = grey(r, g, b) as f32 * rest;
            [r * factor + rest, g * factor + rest, b * factor + rest]
        },
    );
}

/// A pixel keeps its highest and its lowest level. Its hue is measured in units of their difference,
/// six to a turn, which saves dividing by it.
pub fn turn_hue(simd: Simd, planes: &mut [u8], turns: f64) {
    /// torchvision's way back from fractions to levels.
    const SPREAD: f32 = 255.999 / 255.0;
    let sixths = (6.0 * turns) as f32;
    let (min, max) = (|a, b| if a < b { a } else { b }, |a, b| if a > b { a } else { b });
    map(
        simd,
        planes,
        #[inline(always)]
        |r, g, b| {
            let highest = max(max(r, g), b);
            let unit = highest - min(min(r, g), b);
            let unless_red = if highest == g { b - r + 2.0 * unit } else { r - g + 4.0 * unit };
            let hue = if highest == r { g - b } else { unless_red } + sixths * unit;
            let turn = 6.0 * unit;
            let wrap = |hue: f32| if hue >= turn { hue - turn } else { hue };
            let hue = wrap(if hue < 0.0 { hue + turn } else { hue });
            let channel = |ahead: f32| {
                let at = wrap(hue + ahead * unit);
                (highest - max(min(min(at, 4.0 * unit - at), unit), 0.0)) * SPREAD
            };
            [channel(5.0), channel(3.0), channel(1.0)]
        },
    );
}
