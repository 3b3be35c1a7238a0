//! Crops, flips, pads and resizes, folded into the fewest passes that give the same bytes.

use std::rc::Rc;

use super::{Filter, MAX_PIXELS, Rect, Size, Strips};

/// A resize has several weights for every pixel of a side, so a thin image can cost much memory.
const MAX_RESIZED_SIDE: usize = 1 << 20;

/// What stands outside a padded image.
#[derive(Clone, Debug)]
pub enum Border {
    /// The bytes of one pixel, with all its channels.
    Constant(Rc<[u8]>),
    Edge,
    /// A mirror image that does not repeat the edge.
    Reflect,
    /// A mirror image that repeats the edge.
    Symmetric,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Padding {
    pub left: usize,
    pub top: usize,
    pub right: usize,
    pub bottom: usize,
}

#[derive(Clone, Debug)]
pub(super) enum Change {
    None,
    Resize(Size, Filter),
    Pad(Padding, Border),
}

/// Takes `from` out of an image, changes it, keeps `window` of that, and perhaps mirrors it.
#[derive(Clone, Debug)]
pub(super) struct Pass {
    pub from: Rect,
    pub change: Change,
    pub window: Rect,
    pub mirror: bool,
    /// In a draft, the part of `from` that is resized: down, and across.
    pub exact: Option<[Stretch; 2]>,
}

/// A part of an axis, in pixels and fractions of them.
#[derive(Clone, Copy, Debug)]
pub(super) struct Stretch {
    pub start: f64,
    pub len: f64,
}

/// What is to be done to one image.
#[derive(Clone, Debug)]
pub struct Geometry {
    pub(super) earlier: Vec<Pass>,
    pub(super) last: Pass,
}

impl Geometry {
    /// Leaves an image of `size` as it is.
    pub fn new(size: Size) -> Geometry {
        let all = size.at(0, 0);
        let last =
            Pass { from: all, change: Change::None, window: all, mirror: false, exact: None };
        Geometry { earlier: Vec::new(), last }
    }

    /// The size of the result so far.
    pub fn size(&self) -> Size {
        self.last.window.size()
    }

    pub fn changes_nothing(&self) -> bool {
        let Pass { from, change, window, mirror, .. } = &self.last;
        matches!(change, Change::None) && from == window && !mirror
    }

    /// Keeps `rect`, which lies within [`size`](Geometry::size).
    pub fn crop(&mut self, mut rect: Rect) {
        if self.last.mirror {
            rect.left = self.size().width - rect.left - rect.width;
        }
        self.last.window = self.last.window.part(rect);
    }

    /// Swaps left and right.
    pub fn mirror(&mut self) {
        self.last.mirror ^= true;
    }

    pub fn resize(&mut self, size: Size, filter: Filter) -> Result<(), String> {
        if size == self.size() {
            return Ok(());
        }
        self.check_resize(size)?;
        self.push(Change::Resize(size, filter), size);
        Ok(())
    }

    /// If all the work so far is a resize that shrinks by 2, 4 or 8 at least, has `image` do that much.
    pub fn draft(&mut self, image: &mut dyn Strips) -> Option<()> {
        let (Change::Resize(to, _), []) = (&self.last.change, &self.earlier[..]) else {
            return None;
        };
        let from = self.last.from;
        let most = (from.height / to.height).min(from.width / to.width);
        let by = [8, 4, 2].into_iter().find(|&by| by <= most)?;
        let outside = image.reduce(by)?;
        let shrink = |start: usize, len: usize| {
            let exact =
                Stretch { start: (start % by) as f64 / by as f64, len: len as f64 / by as f64 };
            (start / by, (start % by + len).div_ceil(by), exact)
        };
        let (top, height, down) = shrink(from.top + outside.height, from.height);
        let (left, width, across) = shrink(from.left + outside.width, from.width);
        (self.last.from, self.last.exact) =
            (Rect { top, left, height, width }, Some([down, across]));
        Some(())
    }

    /// Refuses a resize to `size` that would make too many pixels.
    pub fn check_resize(&self, size: Size) -> Result<(), String> {
        let from = self.size();
        if from.height.max(from.width).max(size.height).max(size.width) > MAX_RESIZED_SIDE {
            return Err(format!(
                "an image of {from} cannot be resized to {size}: the limit is {MAX_RESIZED_SIDE} \
                 pixels a side"
            ));
        }
        // Rows are resized first, which may make more pixels than either end has.
        self.limit(Size { height: from.height.max(size.height), ..size })
    }

    pub fn pad(&mut self, padding: Padding, border: &Border) -> Result<(), String> {
        if padding == Padding::default() {
            return Ok(());
        }
        let size = Size {
            height: self.size().height + padding.top + padding.bottom,
            width: self.size().width + padding.left + padding.right,
        };
        self.limit(size)?;
        self.push(Change::Pad(padding, border.clone()), size);
        Ok(())
    }

    fn limit(&self, size: Size) -> Result<(), String> {
        if size.pixels() > MAX_PIXELS {
            return Err(format!(
                "an image of {} would grow to {size}, over the limit of {MAX_PIXELS} pixels",
                self.size()
            ));
        }
        Ok(())
    }

    fn push(&mut self, change: Change, size: Size) {
        let mut next = Pass {
            from: self.last.window,
            change,
            window: size.at(0, 0),
            mirror: false,
            exact: None,
        };
        if !matches!(self.last.change, Change::None) || self.last.mirror {
            next.from = self.size().at(0, 0);
            self.earlier.push(self.last.clone());
        }
        self.last = next;
    }
}
