//! Reads the blocks of a sequential scan that lie in a window, and passes over the others.

use std::ops::Range;

use smallvec::SmallVec;

use super::Block;
use super::bits::Bits;
use super::entries::{Entries, Entry};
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
    /// Those that it uses, and adds to.
    pub entries: Entries<'a>,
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
        let (bits, entries) = (Bits::new(&[]), Entries::none());
        Rows { scan, data, order, units, next: 0, end: 0, bits, predictors: [0; 4], entries }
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
            if let Some((mcu, entry)) = self.entries.latest(self.next, wanted) {
                (self.next, self.predictors) = (mcu, entry.predictors);
                self.bits.seek(entry.bit);
            }
            let passed = 0..wanted - self.next;
            simd.run(
                #[inline(always)]
                || self.mcus::<false>(0, passed, &mut []),
            );
            let columns = wanted - first..end.min(self.end) - first;
            simd.run(
                #[inline(always)]
                || self.mcus::<true>(kept, columns, blocks.all),
            );
        }
    }

    /// Goes on by as many MCUs as there are `columns`.
    #[inline(always)]
    fn mcus<const KEEP: bool>(&mut self, row: usize, columns: Range<usize>, blocks: &mut [Block]) {
        // A copy, so that it stays in registers.
        let mut bits = self.bits;
        let (first, stride) = (self.next, self.entries.stride);
        let mut due = first.div_ceil(stride);
        self.next += columns.len();
        for (mcu, column) in (first..).zip(columns) {
            // Where the data ends too soon, the rest of the interval is grey, as in libjpeg.
            if bits.is_overrun() {
                break;
            }
            if mcu == due * stride {
                self.entries.note(due, Entry { bit: bits.position(), predictors: self.predictors });
                due += 1;
            }
            for (unit, dc, ac) in &self.units {
                let size = dc.code.read(&mut bits);
                let predictor = &mut self.predictors[unit.component & 3];
                *predictor = predictor.wrapping_add(bits.signed(size) as i16);
                if KEEP {
                    let block = &mut blocks[unit.place(row, column)];
                    block[0] = *predictor;
                    if !unit.is_flat {
                        ac.pairs.read(&ac.code, &mut bits, block);
                        continue;
                    }
                }
                ac.skips.pass(&ac.code, &mut bits);
            }
        }
        self.bits = bits;
    }
}
