//! Passes over the AC coefficients of a sequential block, as many symbols to a look-up as fit.

use super::bits::Bits;
use super::huffman::Code;
use super::pairs::{END, NONE, split};

/// An entry then has at most 26 bits, so two of them leave enough for a look-up before the refill.
const INDEX_BITS: u32 = 11;

/// The symbols whose codes lie in the index.
#[derive(Clone, Copy)]
#[repr(C, align(4))]
struct Entry {
    /// Their bits, values included.
    len: u8,
    /// How far they move along the coefficients.
    step: u8,
    /// The same without the last symbol. It is [`NONE`] if even the first code is too long.
    earlier_step: u8,
}

pub struct Skips([Entry; 1 << INDEX_BITS]);

const LONG: Entry = Entry { len: 0, step: NONE, earlier_step: NONE };

impl Skips {
    pub fn new() -> Skips {
        Skips([LONG; 1 << INDEX_BITS])
    }

    pub fn build(&mut self, code: &Code) {
        self.0.fill(LONG);
        fill(&mut self.0, code, Entry { len: 0, step: 0, earlier_step: 0 });
    }

    #[inline(always)]
    fn look_up(&self, word: u64) -> &Entry {
        &self.0[(word >> (64 - INDEX_BITS)) as usize]
    }

    /// Consumes just what [`Pairs::read`](super::pairs::Pairs::read) would.
    #[inline(always)]
    pub fn pass(&self, code: &Code, bits: &mut Bits<'_>) {
        let mut at = 0u8;
        loop {
            let mut entry = self.look_up(bits.word);
            bits.refill();
            if at + entry.step < 63 {
                at += entry.step;
                bits.consume(entry.len.into());
                entry = self.look_up(bits.word);
                if at + entry.step < 63 {
                    at += entry.step;
                    bits.consume(entry.len.into());
                    continue;
                }
            }
            if at + entry.earlier_step < 63 {
                return bits.consume(entry.len.into());
            }
            // The code is long, or the block is full before the entry's last symbol.
            let (step, size) = split(code.read(bits));
            bits.consume(size);
            at += step;
            if at >= 63 {
                return;
            }
        }
    }
}

/// Adds each symbol that can follow `before` to `entries`, which all start with those bits.
fn fill(entries: &mut [Entry], code: &Code, before: Entry) {
    let spare = entries.len().ilog2();
    let mut rest = entries;
    for (code_len, symbol) in code.in_order().take_while(|&(len, _)| len <= spare) {
        let own;
        (own, rest) = rest.split_at_mut(1 << (spare - code_len));
        let (step, size) = split(symbol);
        let len = before.len + (code_len + size) as u8;
        let entry = Entry { len, step: before.step + step, earlier_step: before.step };
        if entry.step >= END || u32::from(len) >= INDEX_BITS {
            own.fill(entry);
            continue;
        }
        // What follows is the same after every value.
        let part = own.len() >> size;
        own[..part].fill(entry);
        fill(&mut own[..part], code, entry);
        for doubling in 0..size {
            own.copy_within(..part << doubling, part << doubling);
        }
    }
}
