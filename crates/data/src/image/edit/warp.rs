//! Shears, shifts and rotations.

use super::{level, whole};
use crate::buffer::Buffer;
use crate::image::Size;
use crate::simd::Simd;

/// The pixels of a row that are located together.
const RUN: usize = 256;

/// Around a copy of each plane. A place outside the image is moved into it.
const BORDER: usize = 2;

#[derive(Clone, Copy, Debug, Default)]
pub struct Sampling {
    /// Or else the nearest pixel is taken.
    pub is_bilinear: bool,
    /// For each channel, what lies outside the image. Without it, that is black.
    pub fill: Option<[u8; 3]>,
}

#[derive(Default)]
pub struct Warper {
    bordered: Buffer,
}

/// Where a run's pixels come from, counted in a bordered plane.
struct Places {
    /// Of the nearest pixel, or of the first of the four around.
    index: [u32; RUN],
    /// How far past that, along x and along y.
    beyond: [[f32; RUN]; 2],
    /// The share of the four that lies in the image.
    cover: [f32; RUN],
}

impl Warper {
    pub fn run(
        &mut self,
        simd: Simd,
        matrix: [[f64; 3]; 2],
        Sampling { is_bilinear, fill }: Sampling,
        size: Size,
        planes: &mut [u8],
    ) {
        let stride = size.width + 2 * BORDER;
        let len = stride * (size.height + 2 * BORDER);
        let bordered = self.bordered.room::<u8>(len * (planes.len() / size.pixels()));
        let pairs = planes.chunks_exact(size.pixels()).zip(bordered.chunks_exact_mut(len));
        for ((plane, copy), fill) in pairs.zip(fill.filter(|_| !is_bilinear).unwrap_or_default()) {
            copy.fill(fill);
            let rows = copy[BORDER * stride + BORDER..].chunks_exact_mut(stride);
            for (row, from) in rows.zip(plane.chunks_exact(size.width)) {
                row[..size.width].copy_from_slice(from);
            }
        }
        let mut places = Places { index: [0; RUN], beyond: [[0.0; RUN]; 2], cover: [0.0; RUN] };
        let starts = |y| (0..size.width).step_by(RUN).map(move |x| (x, y));
        for (x, y) in (0..size.height).flat_map(starts) {
            let count = RUN.min(size.width - x);
            let lines =
                matrix.map(|[a, b, c]| [a, a * x as f64 + b * y as f64 + c + BORDER as f64]);
            let lines = lines.map(|line| line.map(|number| number as f32));
            simd.run(
                #[inline(always)]
                || {
                    match is_bilinear {
                        true => places.locate::<true>(lines, size, count),
                        false => places.locate::<false>(lines, size, count),
                    }
                    for (channel, from) in bordered.chunks_exact(len).enumerate() {
                        let out = &mut planes[channel * size.pixels() + y * size.width + x..];
                        if is_bilinear {
                            let fill = fill.map(|fill| fill[channel]);
                            places.blend(from, stride, fill, &mut out[..count]);
                            continue;
                        }
                        for (out, &index) in out[..count].iter_mut().zip(&places.index) {
                            *out = from[index as usize];
                        }
                    }
                },
            );
        }
    }

    pub fn trim(&mut self) {
        self.bordered.trim();
    }
}

impl Places {
    /// For x and for y, `lines` has the step from one pixel to the next, and the first one's place.
    #[inline(always)]
    fn locate<const IS_BILINEAR: bool>(&mut self, lines: [[f32; 2]; 2], size: Size, count: usize) {
        let [width, height] = [size.width, size.height].map(|len| (len + BORDER) as i32);
        for n in 0..count.min(RUN) {
            // Ties go to the even pixel, as in torch, since the border is even too.
            let along = |[step, first]: [f32; 2], end: i32| {
                let at = step * n as i32 as f32 + first;
                let near = if IS_BILINEAR { at } else { at.round_ties_even() };
                let before = whole(near, end as f32).min(end);
                let inside = (at - (BORDER - 1) as f32).min(end as f32 - at).clamp(0.0, 1.0);
                (before, at - before as f32, inside)
            };
            let (x, y) = (along(lines[0], width), along(lines[1], height));
            self.index[n] = (y.0 * (width + BORDER as i32) + x.0) as u32;
            if IS_BILINEAR {
                (self.beyond[0][n], self.beyond[1][n], self.cover[n]) = (x.1, y.1, x.2 * y.2);
            }
        }
    }

    #[inline(always)]
    fn blend(&self, from: &[u8], stride: usize, fill: Option<u8>, out: &mut [u8]) {
        let mut corners = [0u32; RUN];
        for (four, &index) in corners.iter_mut().zip(&self.index[..out.len()]) {
            let both = &from[index as usize..][..stride + 2];
            *four = u32::from_le_bytes([both[0], both[1], both[stride], both[stride + 1]]);
        }
        let (has_fill, fill) = (fill.is_some(), f32::from(fill.unwrap_or(0)));
        for (n, (out, four)) in out.iter_mut().zip(corners).enumerate() {
            let corner = |n: u32| (four >> (8 * n) & 255) as i32 as f32;
            let mix = |a: f32, b: f32, axis: usize| a + (b - a) * self.beyond[axis][n];
            let value = mix(mix(corner(0), corner(1), 0), mix(corner(2), corner(3), 0), 1);
            // As in torchvision, the image's edge fades to black first, and then to the fill.
            let value = if has_fill { (value - fill) * self.cover[n] + fill } else { value };
            *out = level(value.round_ties_even());
        }
    }
}
