//! Reads the AC coefficients of a sequential block, two symbols to a look-up where they fit.
//!
//! Each look-up must wait for the length of the one before, and that wait is most of the time that
//! a JPEG takes. So the table gives the total length at once, and values are worked out aside.

use super::bits::{Bits, offset};
use super::huffman::Code;
use super::{Block, ZIGZAG};

/// More bits find more pairs, but the tables then crowd each other out of the first-level cache.
const INDEX_BITS: u32 = 10;

/// The step of an end-of-block symbol.
pub const END: u8 = 64;

/// A step that stands for no symbol. It is negative as an `i8`, and [`ZIGZAG`] sends it to the last
/// coefficient, which is still zero.
pub const NONE: u8 = 128;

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
pub fn split(symbol: u32) -> (u8, u32) {
    match (symbol >> 4, symbol & 15) {
        (0..15, 0) => (END, 0),
        (zeros, size) => (zeros as u8 + 1, size),
    }
}

impl Entry {
    /// The value of the last symbol, where `word` starts with this entry's bits.
    #[inline(always)]
    fn last_value(&self, word: u64) -> i16 {
        (word.wrapping_shr(u32::from(self.len).wrapping_neg()) as i16).wrapping_add(self.addend)
    }
}

/// Adds each symbol that can follow `before` to `entries`, which all start with `before`'s `bits`.
/// A symbol fits if the index holds its code and the sign of its value.
fn fill(entries: &mut [Entry], code: &Code, before: Entry, bits: i32) {
    let spare = entries.len().ilog2();
    let mut start = 0;
    for (code_len, symbol) in code.in_order().take_while(|&(len, _)| len <= spare) {
        let (own, (step, size)) = (&mut entries[start..][..1 << (spare - code_len)], split(symbol));
        let prefix = (bits << code_len | (start >> (spare - code_len)) as i32) << size;
        start += own.len();
        if size > 0 && own.len() == 1 {
            continue;
        }
        let len = before.len + (code_len + size) as u8;
        let entry = |is_positive| {
            let addend = (offset(size, is_positive) - prefix) as i16;
            Entry { len, step: before.step + step, addend, ..before }
        };
        let (negative, positive) = own.split_at_mut(own.len() / 2);
        negative.fill(entry(false));
        positive.fill(entry(true));
        if before.len > 0 || step == END || u32::from(len) >= INDEX_BITS {
            continue;
        }
        for (own, value) in own.chunks_exact_mut(own.len() >> size).zip(0..) {
            let first_value = (value + offset(size, value >= 1 << size >> 1)) as i16;
            let first = Entry { first_step: step, first_len: len, first_value, ..entry(true) };
            fill(own, code, first, prefix | value);
        }
    }
}

impl Pairs {
    pub fn new() -> Pairs {
        Pairs([LONG; 1 << INDEX_BITS])
    }

    pub fn build(&mut self, code: &Code) {
        self.0.fill(LONG);
        fill(&mut self.0, code, Entry { step: 0, ..LONG }, 0);
    }

    #[inline(always)]
    fn look_up(&self, word: u64) -> &Entry {
        &self.0[(word >> (64 - INDEX_BITS)) as usize]
    }

    /// Reads the coefficients after the DC one, into a zeroed `block`. `bits` has been
    /// refilled within the last 53 bits.
    #[inline(always)]
    pub fn read(&self, code: &Code, bits: &mut Bits<'_>, block: &mut Block) {
        let mut put = |at: u8, value| block[usize::from(ZIGZAG[usize::from(at)] & 63)] = value;
        // The last coefficient that has been read.
        let mut at = 0u8;
        loop {
            // The look-up goes first, so that it need not wait for the refill. An entry has at most
            // 24 bits, so two of them leave enough for that.
            let mut entry = self.look_up(bits.word);
            bits.refill();
            if at + entry.step < 63 {
                put(at + entry.first_step, entry.first_value);
                at += entry.step;
                put(at, entry.last_value(bits.word));
                bits.consume(entry.len.into());
                entry = self.look_up(bits.word);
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
