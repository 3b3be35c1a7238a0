//! Sizes, rectangles and borrowed pixels.

use std::fmt;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Size {
    pub height: usize,
    pub width: usize,
}

impl Size {
    pub fn pixels(self) -> usize {
        self.height.saturating_mul(self.width)
    }

    pub fn at(self, top: usize, left: usize) -> Rect {
        Rect { top, left, height: self.height, width: self.width }
    }
}

impl fmt::Display for Size {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} x {}", self.height, self.width)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Rect {
    pub top: usize,
    pub left: usize,
    pub height: usize,
    pub width: usize,
}

impl Rect {
    pub fn size(self) -> Size {
        Size { height: self.height, width: self.width }
    }

    /// The rectangle that `inner` names, counted from this one's corner.
    pub fn part(self, inner: Rect) -> Rect {
        inner.size().at(self.top + inner.top, self.left + inner.left)
    }
}

/// Rows of pixels in memory.
#[derive(Clone, Copy)]
pub struct View<'a> {
    /// Starts at the first pixel. It may run on past the last, which spares vector loads a copy.
    pub bytes: &'a [u8],
    pub size: Size,
    /// Bytes per pixel.
    pub pixel: usize,
    /// Bytes from one row to the next.
    pub stride: usize,
}

impl<'a> View<'a> {
    pub fn packed(bytes: &'a [u8], size: Size, pixel: usize) -> View<'a> {
        View { bytes, size, pixel, stride: size.width * pixel }
    }

    pub fn row(&self, y: usize) -> &'a [u8] {
        &self.row_onward(y)[..self.size.width * self.pixel]
    }

    /// Row `y` and whatever follows it.
    pub fn row_onward(&self, y: usize) -> &'a [u8] {
        &self.bytes[y * self.stride..]
    }

    pub fn crop(&self, rect: Rect) -> View<'a> {
        let bytes = &self.row_onward(rect.top)[rect.left * self.pixel..];
        View { bytes, size: rect.size(), ..*self }
    }
}

/// An image that gives any part of itself, a few rows at a time.
pub trait Strips {
    fn size(&self) -> Size;

    /// Bytes per pixel.
    fn pixel(&self) -> usize;

    /// Gives `sink` the rows of `rect` from the top down, in strips, each with the number of its
    /// first row within `rect`. `rect` lies in the image and is not empty.
    ///
    /// This cannot fail, so that whether a file is good never depends on the part that is read.
    fn read(&mut self, rect: Rect, sink: &mut dyn FnMut(usize, View<'_>));

    /// From now on gives one pixel for every `by` x `by`, where `by` is 2, 4 or 8, if that saves work.
    /// Returns how many former pixels the first row and the first column reach outside the image.
    fn reduce(&mut self, _by: usize) -> Option<Size> {
        None
    }
}

impl Strips for View<'_> {
    fn size(&self) -> Size {
        self.size
    }

    fn pixel(&self) -> usize {
        self.pixel
    }

    fn read(&mut self, rect: Rect, sink: &mut dyn FnMut(usize, View<'_>)) {
        sink(0, self.crop(rect));
    }
}
