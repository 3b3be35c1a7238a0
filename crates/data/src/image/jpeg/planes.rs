//! Turns each row of MCUs into a strip of pixels: transform, upsample, convert.

use std::ops::Range;

use smallvec::SmallVec;

use super::colour::{self, Colours, STEP};
use super::frame::{Frame, Window};
use super::idct;
use super::scan::Blocks;
use crate::buffer::Buffer;
use crate::image::{Rect, Size, View};
use crate::simd::Simd;

/// Spare samples on each side of a row. Loops run into them rather than have a tail.
const MARGIN: usize = 2 * STEP;

#[derive(Default)]
pub struct Planes {
    /// Per component: the last row of samples of the MCUs above, then those of the current ones.
    samples: [Buffer; 4],
    /// Per component: one row with a sample for every pixel.
    upsampled: [Buffer; 4],
    strip: Buffer,
}

impl Planes {
    pub fn start<'a>(
        &'a mut self,
        simd: Simd,
        frame: &'a Frame,
        colours: Colours,
        window: &Window,
        rect: Rect,
    ) -> Showing<'a> {
        // Pixels are made from a multiple of every coarseness on, counted from the window's edge.
        let left = rect.left - window.columns.start * frame.mcu.width;
        let start = left - left % frame.sampling.width;
        let len = (left + rect.width - start).next_multiple_of(STEP);
        let rooms = self.samples.iter_mut().zip(&mut self.upsampled);
        let planes = frame.components.iter().zip(rooms).map(|(component, (samples, upsampled))| {
            let (coarseness, whole) = (frame.coarseness(component), frame.samples(component));
            let columns = window.columns.start * component.side * component.across
                ..window.columns.end * component.side * component.across;
            let (stride, rows) = (columns.len() + 2 * MARGIN, component.side * component.down);
            let blend = match (coarseness.height, coarseness.width) {
                (1, 1) => Blend::None,
                // As in libjpeg, a draft at an eighth is not blended.
                _ if frame.mcu == frame.sampling => Blend::Repeat,
                (1, 2) if whole.width > 2 => Blend::Across,
                (2, 2) if whole.width > 2 => Blend::Both,
                (2, 1) => Blend::Down,
                _ => Blend::Repeat,
            };
            Plane {
                samples: samples.room((1 + rows) * stride),
                upsampled: upsampled.room(len),
                width: columns.end.min(whole.width) - columns.start,
                height: whole.height,
                start: MARGIN + start / coarseness.width,
                stride,
                rows,
                coarseness,
                blend,
            }
        });
        let planes = planes.collect();
        let (columns, strip) = (left - start..len, &mut self.strip);
        Showing { simd, frame, colours, planes, rect, columns, next: rect.top, strip }
    }

    pub fn trim(&mut self) {
        self.samples.iter_mut().chain([&mut self.strip]).for_each(Buffer::trim);
    }
}

/// How a coarse component gets a sample for every pixel. Blending weighs the nearer sample by 3/4.
#[derive(Clone, Copy, PartialEq)]
enum Blend {
    None,
    Across,
    Down,
    Both,
    Repeat,
}

struct Plane<'a> {
    samples: &'a mut [u8],
    upsampled: &'a mut [u8],
    stride: usize,
    /// Rows of samples in an MCU.
    rows: usize,
    /// The samples of a row that lie in both the window and the image.
    width: usize,
    /// The rows of samples in the image.
    height: usize,
    /// The sample of a row at which pixels are made from.
    start: usize,
    coarseness: Size,
    blend: Blend,
}

/// One read of a rectangle, in progress.
pub struct Showing<'a> {
    simd: Simd,
    frame: &'a Frame,
    colours: Colours,
    planes: SmallVec<[Plane<'a>; 4]>,
    rect: Rect,
    /// Of the pixels made for each row: the rectangle's first, and how many there are.
    columns: Range<usize>,
    /// The first row of the image that is still to be shown.
    next: usize,
    strip: &'a mut Buffer,
}

impl Showing<'_> {
    /// Takes the MCUs of `row` out of row `kept` of `blocks`, and gives `sink` the pixels that they
    /// complete.
    pub fn show(
        &mut self,
        row: usize,
        blocks: &mut Blocks<'_>,
        kept: usize,
        sink: &mut dyn FnMut(usize, View<'_>),
    ) {
        let Showing { simd, frame, rect, .. } = *self;
        let components = frame.components.iter().zip(&blocks.grids);
        for (plane, (component, &(first, across))) in self.planes.iter_mut().zip(components) {
            let steps = component.steps.as_ref().expect("every component has had a scan");
            plane.samples.copy_within(plane.rows * plane.stride.., 0);
            for y in 0..component.down {
                let blocks =
                    &mut blocks.all[first + (kept * component.down + y) * across..][..across];
                let out = &mut plane.samples[(1 + component.side * y) * plane.stride + MARGIN..];
                idct::transform(simd, component.side, blocks, steps, out, plane.stride);
            }
            // At the image's edges, a sample is blended with itself.
            if matches!(plane.blend, Blend::Across | Blend::Both) {
                for row in plane.samples.chunks_exact_mut(plane.stride) {
                    row[MARGIN - 1] = row[MARGIN];
                    row[MARGIN + plane.width] = row[MARGIN + plane.width - 1];
                }
            }
        }

        // The last row of these MCUs may be blended with the first of the next.
        let bottom = (row + 1) * frame.mcu.height;
        let waits = frame.sampling.height > 1 && bottom < frame.size.height;
        let rows = self.next..(bottom - usize::from(waits)).min(rect.top + rect.height);
        if rows.is_empty() {
            return;
        }
        let pixel = self.planes.len().min(3);
        let stride = self.columns.end * pixel;
        let strip = self.strip.room::<u8>(rows.len() * stride + MARGIN);
        for (y, out) in rows.clone().zip(strip.chunks_exact_mut(stride)) {
            let mut components = [&[][..]; 4];
            for (component, plane) in components.iter_mut().zip(&mut self.planes) {
                *component = plane.row(simd, row, y);
            }
            colour::convert(simd, self.colours, components, out);
        }
        let (bytes, size) = (&strip[self.columns.start * pixel..], rect.size());
        let size = Size { height: rows.len(), ..size };
        sink(rows.start - rect.top, View { bytes, size, pixel, stride });
        self.next = rows.end;
    }
}

impl Plane<'_> {
    /// A sample for each pixel of the image's row `y`, while the MCUs of `mcu_row` are at hand.
    fn row(&mut self, simd: Simd, mcu_row: usize, y: usize) -> &[u8] {
        // Starts one sample early.
        let samples = |y: usize| {
            &self.samples[(y + 1 - mcu_row * self.rows) * self.stride + self.start - 1..]
        };
        let (own, is_lower) = match self.coarseness.height {
            1 => (y, false),
            2 => (y / 2, y % 2 == 1),
            height => (y / height, false),
        };
        let near = samples(own);
        let far =
            || samples(if is_lower { (own + 1).min(self.height - 1) } else { own.max(1) - 1 });
        let out = &mut *self.upsampled;
        match self.blend {
            Blend::None => return &near[1..][..out.len()],
            Blend::Across => simd.run(
                #[inline(always)]
                || double(near, near, [4, 8], out),
            ),
            Blend::Both => simd.run(
                #[inline(always)]
                || double(near, far(), [8, 7], out),
            ),
            Blend::Down => {
                let bias = 1 + u16::from(is_lower);
                for ((out, &near), &far) in out.iter_mut().zip(&near[1..]).zip(&far()[1..]) {
                    *out = ((3 * u16::from(near) + u16::from(far) + bias) >> 2) as u8;
                }
            }
            Blend::Repeat => {
                let runs = out.chunks_mut(self.coarseness.width);
                runs.zip(&near[1..]).for_each(|(run, &sample)| run.fill(sample));
            }
        }
        out
    }
}

/// Blends two rows, which start one sample early, and doubles their width. `bias` rounds the left
/// and the right pixel of each sample.
#[inline(always)]
fn double(near: &[u8], far: &[u8], bias: [u16; 2], out: &mut [u8]) {
    for (step, out) in out.as_chunks_mut::<STEP>().0.iter_mut().enumerate() {
        let [near, far] = [near, far].map(|row| &row[step * STEP / 2..][..STEP / 2 + 2]);
        let blend = |x: usize| 3 * u16::from(near[x]) + u16::from(far[x]);
        let mut pairs = [0u16; STEP / 2];
        for (x, pair) in pairs.iter_mut().enumerate() {
            let left = (3 * blend(x + 1) + blend(x) + bias[0]) >> 4;
            let right = (3 * blend(x + 1) + blend(x + 2) + bias[1]) >> 4;
            *pair = (left | right << 8).to_le();
        }
        *out = bytemuck::cast(pairs);
    }
}
