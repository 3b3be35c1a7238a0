//! The edits that treat each channel by itself.

use super::level;
use crate::image::Size;
use crate::simd::Simd;

#[inline(always)]
pub fn map(simd: Simd, bytes: &mut [u8], change: impl Fn(u8) -> u8) {
    simd.run(
        #[inline(always)]
        || bytes.iter_mut().for_each(|byte| *byte = change(*byte)),
    );
}

/// Moves each level toward `other`, or with a `factor` over 1 away from it.
pub fn blend(simd: Simd, bytes: &mut [u8], factor: f64, other: f32) {
    let (factor, rest) = (factor as f32, (1.0 - factor) as f32 * other);
    map(simd, bytes, |byte| level(f32::from(byte) * factor + rest));
}

pub fn sum(_: Simd, plane: &[u8]) -> u64 {
    let part = |part: &[u8]| u64::from(part.iter().map(|&byte| u32::from(byte)).sum::<u32>());
    plane.chunks(1 << 16).map(part).sum()
}

/// Spreads the levels from the darkest to the lightest over the whole range.
pub fn stretch(simd: Simd, plane: &mut [u8]) {
    let (least, most) = plane.iter().fold((255, 0), |(a, b), &byte| (byte.min(a), byte.max(b)));
    if least < most {
        let step = f32::from(most - least) * (1.0 / 255.0);
        map(simd, plane, |byte| level(f32::from(byte.wrapping_sub(least)) / step));
    }
}

/// Makes all levels about equally frequent. The lightest is left out of the count, as in Pillow.
pub fn equalize(plane: &mut [u8]) {
    // Neighbours are often equal, and would wait for each other on one counter.
    let mut counts = [[0u32; 256]; 4];
    let (fours, rest) = plane.as_chunks::<4>();
    let mut count = |bytes: &[u8]| {
        counts.iter_mut().zip(bytes).for_each(|(own, &byte)| own[usize::from(byte)] += 1);
    };
    fours.iter().for_each(|four| count(four));
    count(rest);
    let counts: [u32; 256] = std::array::from_fn(|at| counts.iter().map(|own| own[at]).sum());
    let lightest = counts.iter().rfind(|&&count| count > 0).unwrap_or(&0);
    let step = (plane.len() as u32 - lightest) / 255;
    if step == 0 {
        return;
    }
    let mut darker = step / 2;
    let levels = counts.map(|count| {
        darker += count;
        ((darker - count) / step).min(255) as u8
    });
    plane.iter_mut().for_each(|byte| *byte = levels[usize::from(*byte)]);
}

/// Blends all but the outermost pixels with their mean over 3 x 3, in which the middle counts 5 times.
pub fn sharpen(simd: Simd, plane: &mut [u8], size: Size, factor: f64, before: &mut [u8]) {
    let (Some(inner), rest) = (size.width.checked_sub(2), (1.0 - factor) as f32) else { return };
    before.copy_from_slice(plane);
    for y in 1..size.height - 1 {
        let [above, own, below] = [y - 1, y, y + 1].map(|y| &before[y * size.width..][..inner + 2]);
        let out = &mut plane[y * size.width + 1..][..inner];
        simd.run(
            #[inline(always)]
            || {
                let columns = above.array_windows().zip(own.array_windows());
                for (out, ((above, own), below)) in
                    out.iter_mut().zip(columns.zip(below.array_windows()))
                {
                    let sum = |&[a, b, c]: &[u8; 3]| u16::from(a) + u16::from(b) + u16::from(c);
                    let mean =
                        (sum(above) + sum(own) + sum(below) + 4 * u16::from(own[1]) + 6) / 13;
                    let middle = f32::from(own[1]);
                    *out = level(middle + (f32::from(mean) - middle) * rest);
                }
            },
        );
    }
}
