//! A frame's components, and the MCUs (the tiles in which they are coded) that a crop needs.

use std::ops::Range;

use crate::image::{Rect, Size};

pub struct Component {
    pub id: u8,
    /// Blocks per MCU.
    pub across: usize,
    pub down: usize,
    /// The blocks that lie within the image.
    pub blocks: Size,
    /// The samples to a block's side: 8, or fewer in a draft.
    pub side: usize,
    /// The slot of its quantisation table.
    pub slot: usize,
    /// That table, row by row, as it stood at the component's first scan.
    pub steps: Option<[i16; 64]>,
}

pub struct Frame {
    /// As it is shown, like every count of pixels or samples.
    pub size: Size,
    pub progressive: bool,
    pub components: Vec<Component>,
    /// In pixels.
    pub mcu: Size,
    /// How many MCUs there are.
    pub mcus: Size,
    /// The most blocks that a component has in an MCU.
    pub sampling: Size,
}

/// Rows and columns of MCUs.
#[derive(Clone)]
pub struct Window {
    pub rows: Range<usize>,
    pub columns: Range<usize>,
}

/// How many of `tile` cover `size`.
fn tiles(size: Size, tile: Size) -> Size {
    Size { height: size.height.div_ceil(tile.height), width: size.width.div_ceil(tile.width) }
}

impl Frame {
    /// Reads a frame header.
    pub fn parse(header: &[u8], progressive: bool) -> Result<Frame, String> {
        let Some((&[precision, h1, h0, w1, w0, count], rest)) = header.split_first_chunk() else {
            return Err("its frame header is too short".into());
        };
        if precision != 8 {
            return Err(format!("it has {precision} bits a sample; save it with 8"));
        }
        if !matches!(count, 1 | 3 | 4) || rest.len() != 3 * usize::from(count) {
            return Err(format!("its frame header claims {count} components"));
        }
        let component = |&[id, sampling, slot]: &[u8; 3]| {
            let [across, down] = [sampling >> 4, sampling & 15].map(usize::from);
            let blocks = Size { height: 0, width: 0 };
            Component { id, across, down, blocks, side: 8, slot: slot.into(), steps: None }
        };
        let mut components: Vec<_> = rest.as_chunks().0.iter().map(component).collect();
        let most = |of: fn(&Component) -> usize| components.iter().map(of).max().unwrap_or(1);
        let (mut across, mut down) = (most(|c| c.across), most(|c| c.down));
        let divides =
            |part: usize, whole: usize| part > 0 && whole <= 4 && whole.is_multiple_of(part);
        if !components.iter().all(|c| divides(c.across, across) && divides(c.down, down)) {
            return Err("its sampling factors are not whole fractions of one another".into());
        }
        // A lone component has no other to be sampled against.
        if let [grey] = &mut components[..] {
            (grey.across, grey.down, across, down) = (1, 1, 1, 1);
        }
        let [height, width] = [[h1, h0], [w1, w0]].map(|n| usize::from(u16::from_be_bytes(n)));
        let (size, mcu) = (Size { height, width }, Size { height: 8 * down, width: 8 * across });
        for own in &mut components {
            let block = Size { height: mcu.height / own.down, width: mcu.width / own.across };
            own.blocks = tiles(size, block);
        }
        let sampling = Size { height: down, width: across };
        Ok(Frame { size, progressive, components, mcu, mcus: tiles(size, mcu), sampling })
    }

    /// Shows the image at a half, a quarter or an eighth of its size.
    pub fn reduce(&mut self, by: usize) {
        let tile = Size { height: by, width: by };
        (self.size, self.mcu) = (tiles(self.size, tile), tiles(self.mcu, tile));
        for own in &mut self.components {
            // A coarse component keeps more samples, where that spares blending them.
            let sides = [self.mcu.height / own.down, self.mcu.width / own.across];
            own.side = 1 << (sides[0] | sides[1] | 8).trailing_zeros();
        }
    }

    /// The pixels that one sample of `component` covers.
    pub fn coarseness(&self, component: &Component) -> Size {
        Size {
            height: self.mcu.height / component.side / component.down,
            width: self.mcu.width / component.side / component.across,
        }
    }

    /// How many samples of `component` lie within the image.
    pub fn samples(&self, component: &Component) -> Size {
        tiles(self.size, self.coarseness(component))
    }

    /// The MCUs that `rect`'s pixels come from. A coarse sample is blended with the next one.
    pub fn window(&self, rect: Rect) -> Window {
        let span = |start: usize, len: usize, whole: usize, mcu: usize, sampling: usize| {
            let margin = usize::from(sampling > 1);
            start.saturating_sub(margin) / mcu..(start + len + margin).min(whole).div_ceil(mcu)
        };
        Window {
            rows: span(
                rect.top,
                rect.height,
                self.size.height,
                self.mcu.height,
                self.sampling.height,
            ),
            columns: span(
                rect.left,
                rect.width,
                self.size.width,
                self.mcu.width,
                self.sampling.width,
            ),
        }
    }
}
