//! Reads the scans of a progressive file, each of which adds some bits to some coefficients.
//!
//! To parse a block, it is enough to know which of its coefficients are not zero. So that is all
//! that is kept of the blocks above and beside the window.

use smallvec::SmallVec;

use super::bits::Bits;
use super::frame::{Frame, Window};
use super::huffman::{Code, Tables};
use super::scan::{Blocks, Data, Order, Scan};
use super::{Block, ZIGZAG};
use crate::buffer::Buffer;
use crate::simd::Simd;

/// For every block down to the window's last row: a bit for each coefficient that is not zero.
pub struct History<'a> {
    nonzero: &'a mut [u64],
    /// Where each component's blocks start.
    starts: SmallVec<[usize; 4]>,
}

impl<'a> History<'a> {
    pub fn new(frame: &Frame, window: &Window, room: &'a mut Buffer) -> History<'a> {
        let (mut starts, mut len) = (SmallVec::new(), 0);
        for component in &frame.components {
            starts.push(len);
            len += window.rows.end * frame.mcus.width * component.down * component.across;
        }
        let nonzero = room.room(len);
        nonzero.fill(0);
        History { nonzero, starts }
    }
}

/// Adds `scan`, which `tables` has loaded, to the window's `blocks`.
#[expect(clippy::too_many_arguments)]
pub fn read(
    simd: Simd,
    frame: &Frame,
    scan: &Scan<'_>,
    data: &Data,
    tables: &Tables,
    window: &Window,
    history: &mut History<'_>,
    blocks: &mut Blocks<'_>,
) {
    let order = Order::new(frame, scan, window, blocks);
    let code = |component, class| tables.get(scan, component, class).map(|table| &table.code);
    let walk = Walk { scan, data, order: &order };
    let Some(ac) = code(0, 1) else {
        let codes: SmallVec<[_; 4]> = (0..scan.components.len()).map(|n| code(n, 0)).collect();
        return walk.run(
            simd,
            #[inline(always)]
            |reader, _, kept| {
                for unit in &order.units {
                    let mut unused = 0;
                    let dc =
                        kept.map_or(&mut unused, |(y, x)| &mut blocks.all[unit.place(y, x)][0]);
                    reader.dc(codes[unit.component], unit.component, dc);
                }
            },
        );
    };
    let nonzero = &mut history.nonzero[history.starts[scan.components[0].index]..];
    let unit = order.units[0];
    if scan.refines {
        walk.run(
            simd,
            #[inline(always)]
            |reader, mcu, kept| {
                let block = kept.map(|(y, x)| &mut blocks.all[unit.place(y, x)]);
                reader.refine_ac(ac, &mut nonzero[mcu], block);
            },
        );
    } else {
        let mut unused = [0; 64];
        walk.run(
            simd,
            #[inline(always)]
            |reader, mcu, kept| {
                let block = kept.map_or(&mut unused, |(y, x)| &mut blocks.all[unit.place(y, x)]);
                reader.begin_ac(ac, &mut nonzero[mcu], block);
            },
        );
    }
}

struct Walk<'a> {
    scan: &'a Scan<'a>,
    data: &'a Data,
    order: &'a Order,
}

impl<'a> Walk<'a> {
    /// Calls `read` for each MCU down to the window's end, with its number, and its row and column
    /// in the window if it lies there.
    #[inline(always)]
    fn run(
        &self,
        simd: Simd,
        mut read: impl FnMut(&mut Reader<'a>, usize, Option<(usize, usize)>),
    ) {
        let Order { width, interval, window: Window { rows, columns }, .. } = self.order;
        let start = |n| Reader::new(self.scan, self.data.bits(self.scan, n));
        simd.run(
            #[inline(always)]
            || {
                let (mut reader, mut restart) = (start(0), *interval);
                for (y, x) in (0..rows.end).flat_map(|y| (0..*width).map(move |x| (y, x))) {
                    let mcu = y * width + x;
                    if mcu == restart {
                        (reader, restart) = (start(mcu / interval), mcu + interval);
                    }
                    if !reader.bits.is_overrun() {
                        let is_kept = y >= rows.start && columns.contains(&x);
                        read(
                            &mut reader,
                            mcu,
                            is_kept.then(|| (y - rows.start, x - columns.start)),
                        );
                    }
                }
            },
        );
    }
}

/// The state of one restart interval.
struct Reader<'a> {
    bits: Bits<'a>,
    predictors: [i16; 4],
    /// How many more blocks have no new coefficient in this band.
    empty_blocks: u32,
    band: [u32; 2],
    shift: u32,
}

impl<'a> Reader<'a> {
    #[inline(always)]
    fn new(scan: &Scan<'_>, bits: Bits<'a>) -> Reader<'a> {
        let (band, shift) = (scan.band.map(u32::from), scan.shift.into());
        Reader { bits, predictors: [0; 4], empty_blocks: 0, band, shift }
    }

    /// A scan that refines DC coefficients has no code.
    #[inline(always)]
    fn dc(&mut self, code: Option<&Code>, component: usize, dc: &mut i16) {
        let Some(code) = code else {
            self.bits.refill();
            *dc |= (self.bits.take(1) as i16) << self.shift;
            return;
        };
        let (size, predictor) = (code.read(&mut self.bits), &mut self.predictors[component]);
        *predictor = predictor.wrapping_add(self.bits.signed(size) as i16);
        *dc = *predictor << self.shift;
    }

    #[inline(always)]
    fn begin_ac(&mut self, code: &Code, nonzero: &mut u64, block: &mut Block) {
        let [mut at, last] = self.band;
        while self.empty_blocks == 0 && at <= last {
            let symbol = code.read(&mut self.bits);
            match (symbol >> 4, symbol & 15) {
                (15, 0) => at += 16,
                (scale, 0) => self.empty_blocks = (1 << scale) + self.bits.take(scale),
                (zeros, size) => {
                    at = (at + zeros).min(63);
                    *coefficient(block, at) = (self.bits.signed(size) << self.shift) as i16;
                    *nonzero |= 1 << at;
                    at += 1;
                }
            }
        }
        self.empty_blocks = self.empty_blocks.saturating_sub(1);
    }

    #[inline(always)]
    fn refine_ac(&mut self, code: &Code, nonzero: &mut u64, mut block: Option<&mut Block>) {
        let [first, last] = self.band;
        let band = (u64::MAX << first) & (u64::MAX >> (63 - last));
        // The coefficients still to be passed that are zero, and those that are not.
        let (mut zero, mut known) = (band & !*nonzero, band & *nonzero);
        // One bit for each coefficient of an earlier scan, gathered now and applied at the end.
        let (mut earlier, mut corrections) = (known, 0);
        let unit = 1i16 << self.shift;
        while self.empty_blocks == 0 && zero | known != 0 {
            let symbol = code.read(&mut self.bits);
            let (zeros, is_new) = (symbol >> 4, symbol & 15 != 0);
            if !is_new && zeros < 15 {
                self.empty_blocks = (1 << zeros) + self.bits.take(zeros);
                break;
            }
            let value = (2 * self.bits.take(is_new.into()) as i16 - 1) * unit;
            // Runs count only the coefficients that are zero; each of the others has a bit.
            // Most runs are short, and cost no branch this way.
            (0..3).for_each(|n| zero &= zero.wrapping_sub((n < zeros).into()));
            (3..zeros).for_each(|_| zero &= zero.wrapping_sub(1));
            let passed = zero ^ zero.wrapping_sub(1);
            self.gather(&mut corrections, (known & passed).count_ones());
            if is_new {
                let at = zero.trailing_zeros().min(last + 1).min(63);
                *nonzero |= 1 << at;
                if let Some(block) = &mut block {
                    *coefficient(block, at) = value;
                }
            }
            (zero, known) = (zero & !passed, known & !passed);
        }
        self.bits.refill();
        self.gather(&mut corrections, known.count_ones());
        self.empty_blocks = self.empty_blocks.saturating_sub(1);
        let Some(block) = block else { return };
        corrections = corrections.unbounded_shl(64 - earlier.count_ones());
        while earlier != 0 {
            // A set bit moves the coefficient away from zero.
            let value = coefficient(block, earlier.trailing_zeros());
            let (step, sign) = (unit & (corrections as i64 >> 63) as i16 & !*value, *value >> 15);
            *value = value.wrapping_add((step ^ sign) - sign);
            (earlier, corrections) = (earlier & (earlier - 1), corrections << 1);
        }
    }

    /// Appends `count` bits, at most 63, to `corrections`. At least 24 may be consumed.
    #[inline(always)]
    fn gather(&mut self, corrections: &mut u64, mut count: u32) {
        while count > 24 {
            (*corrections, count) =
                (*corrections << 24 | u64::from(self.bits.take(24)), count - 24);
            self.bits.refill();
        }
        *corrections = *corrections << count | u64::from(self.bits.take(count));
    }
}

#[inline(always)]
fn coefficient(block: &mut Block, at: u32) -> &mut i16 {
    &mut block[usize::from(ZIGZAG[at as usize & 63] & 63)]
}
