//! Reads the blocks of a sequential scan that lie in a window, and passes over the others.

use std::ops::Range;

use smallvec::SmallVec;

use super::Block;
use super::bits::Bits;
use super::frame::{Frame, Window};
use super::huffman::{Table, Tables};
use super::scan::{Blocks, Data, Order, Scan, Unit};
use crate::simd::Simd;

pub struct Rows<'a> {
    scan: &'a Scan<'a>,
    data: &'a Data,
    order: Order,
    /// Each with its DC and AC table.
    units: SmallVec<[(Unit, &'a Table, &'a Table); 10]>,
    /// The MCU that `bits` stands before, and the one at which its interval ends.
    next: usize,
    end: usize,
    bits: Bits<'a>,
    /// Each component's latest DC coefficient.
    predictors: [i16; 4],
}

impl<'a> Rows<'a> {
    /// `tables` has loaded `scan`.
    pub fn new(
        frame: &Frame,
        scan: &'a Scan<'a>,
        data: &'a Data,
        tables: &'a Tables,
        window: &Window,
        blocks: &Blocks<'_>,
    ) -> Rows<'a> {
        let order = Order::new(frame, scan, window, blocks);
        let table = |unit: &Unit, class| {
            tables.get(scan, unit.component, class).expect("a sequential scan has both tables")
        };
        let units =
            order.units.iter().map(|unit| (*unit, table(unit, 0), table(unit, 1))).collect();
        Rows { scan, data, order, units, next: 0, end: 0, bits: Bits::new(&[]), predictors: [0; 4] }
    }

    /// The rows of this scan's MCUs that lie in the window.
    pub fn wanted_rows(&self) -> Range<usize> {
        self.order.window.rows.clone()
    }

    /// Reads the window's part of `row`, which is below the last that was read, into the zeroed
    /// row `kept` of `blocks`.
    pub fn read(&mut self, simd: Simd, row: usize, kept: usize, blocks: &mut Blocks<'_>) {
        let columns = self.order.window.columns.clone();
        let (first, end) =
            (row * self.order.width + columns.start, row * self.order.width + columns.end);
        while self.next < end {
            // A restart marker is a place to start from, so whole intervals cost nothing to pass.
            let wanted = first.max(self.next);
            if wanted >= self.end {
                let n = wanted / self.order.interval;
                self.next = n * self.order.interval;
                self.end = self.next.saturating_add(self.order.interval);
                (self.bits, self.predictors) = (self.data.bits(self.scan, n), [0; 4]);
            }
            let passed = 0..wanted - self.next;
            simd.run(
                #[inline(always)]
                || self.mcus::<false>(0, passed, &mut []),
            );
            self.next = end.min(self.end);
            let columns = wanted - first..self.next - first;
            simd.run(
                #[inline(always)]
                || self.mcus::<true>(kept, columns, blocks.all),
            );
        }
    }

    #[inline(always)]
    fn mcus<const KEEP: bool>(&mut self, row: usize, columns: Range<usize>, blocks: &mut [Block]) {
        // A copy, so that it stays in registers.
        let mut bits = self.bits;
        for column in columns {
            // Where the data ends too soon, the rest of the interval is grey, as in libjpeg.
            if bits.is_overrun() {
                break;
            }
            for (unit, dc, ac) in &self.units {
                let size = dc.code.read(&mut bits);
                let predictor = &mut self.predictors[unit.component & 3];
                *predictor = predictor.wrapping_add(bits.signed(size) as i16);
                if KEEP {
                    let block = &mut blocks[unit.place(row, column)];
                    block[0] = *predictor;
                    ac.pairs.read(&ac.code, &mut bits, block);
                } else {
                    ac.skips.pass(&ac.code, &mut bits);
                }
            }
        }
        self.bits = bits;
    }
}
