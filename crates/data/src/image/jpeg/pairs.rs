//! Reads the AC coefficients of a sequential block, two symbols to a look-up where they fit.
//!
//! Each look-up must wait for the length of the one before, and that wait is most of the time that
//! a JPEG takes. So the table gives the total length at once, and values are worked out on the side.

use super::bits::{Bits, offset};
use super::huffman::{Code, QUICK_BITS};
use super::{Block, ZIGZAG};

const INDEX_BITS: u32 = QUICK_BITS;

/// The step of an end-of-block symbol.
const END: u8 = 64;

/// A step that stands for no symbol. It is negative as an `i8`, and [`ZIGZAG`] sends it to the last
/// coefficient, which is still zero.
const NONE: u8 = 128;

/// One or two symbols. A step is how far a symbol moves along the coefficients.
#[derive(Clone, Copy)]
#[repr(C, align(8))]
struct Entry {
    /// The bits of both symbols and their values.
    len: u8,
    /// Of both symbols; [`NONE`] if the code is too long for the table.
    step: u8,
    /// [`NONE`] if there is only one symbol, which then counts as the last.
    first_step: u8,
    first_len: u8,
    first_value: i16,
    /// Added to the `len` bits, it gives the last symbol's value.
    addend: i16,
}

const LONG: Entry =
    Entry { len: 0, step: NONE, first_step: NONE, first_len: 0, first_value: 0, addend: 0 };

pub struct Pairs([Entry; 1 << INDEX_BITS]);

/// The step of `symbol`, and the size of its value.
#[inline(always)]
fn split(symbol: u32) -> (u8, u32) {
    match (symbol >> 4, symbol & 15) {
        (0..15, 0) => (END, 0),
        (zeros, size) => (zeros as u8 + 1, size),
    }
}

/// The entry for the one symbol that follows `skip` bits of `index`, if the index holds its code
/// and the sign of its value.
fn single(code: &Code, index: u64, skip: u32) -> Option<Entry> {
    let [code_len, symbol] = code.quick(index << skip);
    let ((step, size), known) = (split(symbol), skip + code_len);
    if code_len == 0 || known + size.min(1) > INDEX_BITS {
        return None;
    }
    let before = (index >> (64 - known) << size) as i32;
    let addend = offset(size, index << known >> 63 == 1) - before;
    Some(Entry { len: (known + size) as u8, step, addend: addend as i16, ..LONG })
}

impl Entry {
    #[inline(always)]
    fn last_value(&self, word: u64) -> i16 {
        (word.wrapping_shr(u32::from(self.len).wrapping_neg()) as i16).wrapping_add(self.addend)
    }
}

impl Pairs {
    pub fn new() -> Pairs {
        Pairs([LONG; 1 << INDEX_BITS])
    }

    pub fn build(&mut self, code: &Code) {
        for (entry, index) in self.0.iter_mut().zip(0u64..) {
            let index = index << (64 - INDEX_BITS);
            *entry = single(code, index, 0).unwrap_or(LONG);
            if entry.step < END
                && let Some(second) = single(code, index, entry.len.into())
            {
                *entry = Entry {
                    step: entry.step + second.step,
                    first_step: entry.step,
                    first_len: entry.len,
                    first_value: entry.last_value(index),
                    ..second
                };
            }
        }
    }

    /// Reads the coefficients after the DC one, into a zeroed `block` if `KEEP`. `bits` has been
    /// refilled within the last 53 bits.
    #[inline(always)]
    pub fn read<const KEEP: bool>(&self, code: &Code, bits: &mut Bits<'_>, block: &mut Block) {
        let mut put = |at: u8, value: i16| {
            if KEEP {
                block[usize::from(ZIGZAG[usize::from(at)] & 63)] = value;
            }
        };
        // The last coefficient that has been read.
        let mut at = 0u8;
        loop {
            // The look-up goes first, so that it need not wait for the refill.
            let mut entry = &self.0[(bits.word >> (64 - INDEX_BITS)) as usize];
            bits.refill();
            if at + entry.step < 63 {
                put(at + entry.first_step, entry.first_value);
                at += entry.step;
                put(at, entry.last_value(bits.word));
                bits.consume(entry.len.into());
                entry = &self.0[(bits.word >> (64 - INDEX_BITS)) as usize];
                if at + entry.step < 63 {
                    put(at + entry.first_step, entry.first_value);
                    at += entry.step;
                    put(at, entry.last_value(bits.word));
                    bits.consume(entry.len.into());
                    continue;
                }
            }
            if entry.step == NONE {
                let (step, size) = split(code.read(bits));
                at += step;
                put(at, bits.signed(size) as i16);
                if at < 63 {
                    continue;
                }
                return;
            }
            // If the first symbol fills the block, the bits after it belong to the next block.
            let is_full = (at + entry.first_step) as i8 >= 63;
            let (len, last) = std::hint::select_unpredictable(
                is_full,
                (entry.first_len, entry.first_value),
                (entry.len, entry.last_value(bits.word)),
            );
            put(at + entry.first_step, entry.first_value);
            put(63, last);
            bits.consume(len.into());
            return;
        }
    }
}
