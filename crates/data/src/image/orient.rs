//! Turns an image upright as its EXIF orientation says.

use image::metadata::Orientation;

use super::{Rect, Size, Strips, View};
use crate::buffer::Buffer;

/// `stored`, seen upright.
pub struct Upright<'a> {
    stored: &'a mut dyn Strips,
    /// The stored rows are the upright image's columns.
    transposed: bool,
    /// The stored rows run from the last to the first.
    rows_reversed: bool,
    columns_reversed: bool,
    turned: &'a mut Buffer,
}

impl<'a> Upright<'a> {
    pub fn new(stored: &'a mut dyn Strips, how: Orientation, turned: &'a mut Buffer) -> Self {
        let code = how.to_exif();
        Upright {
            stored,
            transposed: code >= 5,
            rows_reversed: matches!(code, 3 | 4 | 6 | 7),
            columns_reversed: matches!(code, 2 | 3 | 7 | 8),
            turned,
        }
    }

    fn transpose(&self, rect: Rect) -> Rect {
        match self.transposed {
            true => Rect { top: rect.left, left: rect.top, height: rect.width, width: rect.height },
            false => rect,
        }
    }
}

impl Strips for Upright<'_> {
    fn size(&self) -> Size {
        self.transpose(self.stored.size().at(0, 0)).size()
    }

    fn pixel(&self) -> usize {
        self.stored.pixel()
    }

    fn reduce(&mut self, by: usize) -> Option<Size> {
        // The stored image's last row and column reach outside it, and may now be the first.
        let beyond =
            |len: usize, reversed| if reversed { len.next_multiple_of(by) - len } else { 0 };
        let Size { height, width } = self.stored.size();
        let (height, width) =
            (beyond(height, self.rows_reversed), beyond(width, self.columns_reversed));
        self.stored.reduce(by).map(|_| self.transpose(Size { height, width }.at(0, 0)).size())
    }

    fn read(&mut self, rect: Rect, sink: &mut dyn FnMut(usize, View<'_>)) {
        let (whole, pixel) = (self.stored.size(), self.pixel());
        let mut part = self.transpose(rect);
        if self.rows_reversed {
            part.top = whole.height - part.top - part.height;
        }
        if self.columns_reversed {
            part.left = whole.width - part.left - part.width;
        }
        let (y_step, x_step) = if self.transposed { (1, rect.width) } else { (rect.width, 1) };
        let turned = self.turned.room::<u8>(rect.size().pixels() * pixel);
        let place = |at: usize, len: usize, reversed| if reversed { len - 1 - at } else { at };
        self.stored.read(part, &mut |top, strip| {
            for y in 0..strip.size.height {
                let start = place(top + y, part.height, self.rows_reversed) * y_step;
                let at = |x| start + place(x, part.width, self.columns_reversed) * x_step;
                match pixel {
                    3 => scatter::<3>(strip.row(y), at, turned),
                    _ => scatter::<1>(strip.row(y), at, turned),
                }
            }
        });
        sink(0, View::packed(turned, rect.size(), pixel));
    }
}

fn scatter<const N: usize>(row: &[u8], at: impl Fn(usize) -> usize, to: &mut [u8]) {
    let to = to.as_chunks_mut::<N>().0;
    for (x, pixel) in row.as_chunks().0.iter().enumerate() {
        to[at(x)] = *pixel;
    }
}
