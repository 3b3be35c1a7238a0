//! Scans: their bytes, their order of blocks, and where the blocks that are kept go.

use std::ops::Range;

use smallvec::SmallVec;

use super::Block;
use super::bits::{Bits, PADDING};
use super::frame::{Frame, Window};
use super::huffman::Lengths;
use crate::buffer::{Buffer, KEPT_BYTES};
use crate::image::Size;

pub struct Scan<'a> {
    pub components: Vec<ScanComponent<'a>>,
    /// In a progressive file: the first and last coefficient, whether they were begun in an earlier
    /// scan, and the lowest bit that this one gives.
    pub band: [u8; 2],
    pub refines: bool,
    pub shift: u8,
    /// MCUs from one restart marker to the next, or 0 if there are none.
    pub restart_interval: usize,
    /// Which intervals of the [`Data`] are this scan's.
    pub intervals: Range<usize>,
}

pub struct ScanComponent<'a> {
    /// Its position in the frame.
    pub index: usize,
    /// The DC and the AC table, each with its slot, if the scan uses them.
    pub tables: [Option<(usize, Lengths<'a>)>; 2],
}

/// A file's entropy-coded bytes with their escapes undone, so that reading bits needs no branch.
#[derive(Default)]
pub struct Data {
    bytes: Vec<u8>,
    /// Where each restart interval ends, after its padding.
    ends: Vec<usize>,
}

impl Data {
    pub fn clear(&mut self) {
        self.bytes.clear();
        self.ends.clear();
    }

    /// The coded bytes of all scans.
    pub fn len(&self) -> usize {
        self.bytes.len() - PADDING * self.ends.len()
    }

    pub fn trim(&mut self) {
        if self.bytes.capacity() > KEPT_BYTES {
            *self = Data::default();
        }
    }

    /// Takes one scan's bytes off `rest`, and returns its intervals, unless the file ends first.
    pub fn append(&mut self, rest: &mut &[u8], restarts: bool) -> Option<Range<usize>> {
        let first = self.ends.len();
        loop {
            let at = memchr::memchr(0xff, rest)?;
            let fill = rest[at..].iter().position(|&byte| byte != 0xff)?;
            let code = rest[at + fill];
            self.bytes.extend_from_slice(&rest[..at + usize::from(code == 0)]);
            if code != 0 {
                self.end_interval();
                if !restarts || !(0xd0..=0xd7).contains(&code) {
                    *rest = &rest[at..];
                    return Some(first..self.ends.len());
                }
                // Restart markers count modulo 8, which shows when one or two have been lost.
                let lost = usize::from(code).wrapping_sub(self.ends.len() - first - 1) % 8;
                if lost <= 2 {
                    (0..lost).for_each(|_| self.end_interval());
                }
            }
            *rest = &rest[at + fill + 1..];
        }
    }

    fn end_interval(&mut self) {
        self.bytes.extend([0; PADDING]);
        self.ends.push(self.bytes.len());
    }

    /// The bits of `scan`'s interval number `n`. There are none if the file lacks it.
    pub fn bits(&self, scan: &Scan<'_>, n: usize) -> Bits<'_> {
        let Some(n) = scan.intervals.clone().nth(n) else { return Bits::new(&[]) };
        let start = n.checked_sub(1).map_or(0, |before| self.ends[before]);
        Bits::new(&self.bytes[start..self.ends[n]])
    }
}

/// The coefficients of some rows of a window, component by component. They start as zeros.
pub struct Blocks<'a> {
    pub all: &'a mut [Block],
    /// Each component's first block, and its blocks per row, which are an even number.
    pub grids: SmallVec<[(usize, usize); 4]>,
}

impl<'a> Blocks<'a> {
    /// Room for `rows` rows of MCUs.
    pub fn new(frame: &Frame, window: &Window, rows: usize, room: &'a mut Buffer) -> Blocks<'a> {
        let (mut grids, mut len) = (SmallVec::new(), 0);
        for component in &frame.components {
            let stride = (window.columns.len() * component.across).next_multiple_of(2);
            grids.push((len, stride));
            len += stride * rows * component.down;
        }
        let all = room.room(len);
        all.fill([0; 64]);
        Blocks { all, grids }
    }
}

/// One of the blocks of every MCU of a scan.
#[derive(Clone, Copy)]
pub struct Unit {
    /// The component's position in the scan.
    pub component: usize,
    /// Whether only its DC coefficient is shown.
    pub is_flat: bool,
    /// Its place in [`Blocks`] for the window's first MCU, and the steps to the next MCUs.
    first: usize,
    across: usize,
    down: usize,
}

impl Unit {
    /// Its place for an MCU, counted from the window's corner.
    #[inline(always)]
    pub fn place(&self, row: usize, column: usize) -> usize {
        self.first + row * self.down + column * self.across
    }
}

/// The order of a scan's blocks. With one component, each block is an MCU of its own.
pub struct Order {
    pub units: SmallVec<[Unit; 10]>,
    /// The MCUs in a row of the image.
    pub width: usize,
    /// The MCUs between restarts.
    pub interval: usize,
    /// The frame's window, in this scan's MCUs.
    pub window: Window,
}

impl Order {
    pub fn new(frame: &Frame, scan: &Scan<'_>, window: &Window, blocks: &Blocks<'_>) -> Order {
        let interval = if scan.restart_interval == 0 { usize::MAX } else { scan.restart_interval };
        let mut units = SmallVec::new();
        if let [only] = &scan.components[..] {
            let (component, (first, down)) =
                (&frame.components[only.index], blocks.grids[only.index]);
            let Size { height, width } = component.blocks;
            let scale = |mcus: &Range<usize>, blocks: usize, all: usize| {
                mcus.start * blocks..(mcus.end * blocks).min(all)
            };
            let window = Window {
                rows: scale(&window.rows, component.down, height),
                columns: scale(&window.columns, component.across, width),
            };
            units.push(Unit { component: 0, is_flat: component.side == 1, first, across: 1, down });
            return Order { units, width, interval, window };
        }
        for (position, ScanComponent { index, .. }) in scan.components.iter().enumerate() {
            let (component, (first, stride)) = (&frame.components[*index], blocks.grids[*index]);
            let (across, down) = (component.across, component.down * stride);
            units.extend((0..component.down * across).map(|n| {
                let first = first + n / across * stride + n % across;
                Unit { component: position, is_flat: component.side == 1, first, across, down }
            }));
        }
        Order { units, width: frame.mcus.width, interval, window: window.clone() }
    }
}
