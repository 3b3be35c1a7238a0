//! Carries out a [`Geometry`].

use super::geometry::{Change, Pass};
use super::pixels::copy_row;
use super::resample::Resampler;
use super::{Border, Geometry, Padding, Strips, View};
use crate::buffer::Buffer;
use crate::simd::Simd;

#[derive(Default)]
pub struct Renderer {
    painter: Painter,
    /// The results of the last pass and of the one at work.
    between: [Buffer; 2],
}

impl Renderer {
    /// Fills `out` with the packed rows of the result. If `image` is one channel of several,
    /// `plane` says which.
    pub fn render(
        &mut self,
        geometry: &Geometry,
        image: &mut dyn Strips,
        plane: usize,
        out: &mut [u8],
    ) {
        let pixel = image.pixel();
        let mut done = None;
        for pass in &geometry.earlier {
            let [input, output] = &mut self.between;
            let size = pass.window.size();
            let output = output.room(size.pixels() * pixel);
            match done.replace(size) {
                None => self.painter.pass(pass, image, plane, output),
                Some(size) => {
                    let mut input = View::packed(input.all(), size, pixel);
                    self.painter.pass(pass, &mut input, plane, output);
                }
            }
            self.between.swap(0, 1);
        }
        let mut done = done.map(|size| View::packed(self.between[0].all(), size, pixel));
        let image: &mut dyn Strips = match &mut done {
            Some(view) => view,
            None => &mut *image,
        };
        self.painter.pass(&geometry.last, image, plane, out);
    }

    pub fn trim(&mut self) {
        self.between.iter_mut().for_each(Buffer::trim);
        self.painter.row.trim();
        self.painter.resampler.trim();
    }
}

/// Does one pass at a time.
#[derive(Default)]
struct Painter {
    simd: Simd,
    resampler: Resampler,
    row: Buffer,
}

impl Painter {
    fn pass(&mut self, pass: &Pass, image: &mut dyn Strips, plane: usize, out: &mut [u8]) {
        match &pass.change {
            Change::None => {
                let stride = pass.window.width * image.pixel();
                image.read(pass.window, &mut |top, strip| {
                    let rows = out[top * stride..].chunks_exact_mut(stride);
                    for (y, row) in rows.take(strip.size.height).enumerate() {
                        copy_row(self.simd, strip.row(y), strip.pixel, pass.mirror, row);
                    }
                });
            }
            Change::Resize(size, filter) => self.resampler.run(pass, *size, *filter, image, out),
            Change::Pad(padding, border) => self.pad(pass, *padding, border, image, plane, out),
        }
    }

    fn pad(
        &mut self,
        pass: &Pass,
        padding: Padding,
        border: &Border,
        image: &mut dyn Strips,
        plane: usize,
        out: &mut [u8],
    ) {
        let (from, window, pixel) = (pass.from, pass.window, image.pixel());
        let stride = window.width * pixel;
        let padded = self.row.room::<u8>(stride);
        if let Border::Constant(fill) = border {
            let fill = &fill[plane * pixel..][..pixel];
            padded.iter_mut().zip(fill.iter().cycle()).for_each(|(byte, fill)| *byte = *fill);
            out.chunks_exact_mut(stride).for_each(|row| row.copy_from_slice(padded));
        }
        let column = |x: usize| locate(window.left + x, padding.left, from.width, border);
        // The window's columns that lie over the image itself.
        let start = padding.left.saturating_sub(window.left).min(window.width);
        let end = (padding.left + from.width).saturating_sub(window.left).min(window.width);
        image.read(from, &mut |top, strip| {
            for (y, row) in out.chunks_exact_mut(stride).enumerate() {
                let y = locate(window.top + y, padding.top, from.height, border);
                let Some(y) = y.filter(|y| (top..top + strip.size.height).contains(y)) else {
                    continue;
                };
                let source = strip.row(y - top);
                let edges = (0..start).chain(end..window.width).map(|x| (x, 1));
                for (x, count) in edges.chain([(start, end - start)]) {
                    if let Some(at) = column(x) {
                        let pixels = &source[at * pixel..][..count * pixel];
                        padded[x * pixel..][..count * pixel].copy_from_slice(pixels);
                    }
                }
                copy_row(self.simd, padded, pixel, pass.mirror, row);
            }
        });
    }
}

/// Which of `len` pixels shows at `position`, when `before` pixels of border precede them.
#[inline]
fn locate(position: usize, before: usize, len: usize, border: &Border) -> Option<usize> {
    let (at, last) = (position as isize - before as isize, len as isize - 1);
    let found = match border {
        _ if (0..=last).contains(&at) => at,
        Border::Constant(_) => return None,
        Border::Edge => at.clamp(0, last),
        Border::Reflect => last - (at.rem_euclid((2 * last).max(1)) - last).abs(),
        Border::Symmetric => {
            let at = at.rem_euclid(2 * last + 2);
            at.min(2 * last + 1 - at)
        }
    };
    Some(found as usize)
}
