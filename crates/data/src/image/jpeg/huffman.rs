//! Huffman tables, built once and kept for as long as files repeat them.

use std::sync::LazyLock;

use super::bits::Bits;
use super::pairs::Pairs;
use super::scan::Scan;
use super::skips::Skips;

/// Codes up to this long are found with one look-up.
const QUICK_BITS: u32 = 10;

/// A table as a file gives it.
#[derive(Clone, Copy)]
pub struct Lengths<'a> {
    /// How many codes there are of each length from 1 to 16.
    pub counts: &'a [u8; 16],
    /// In the order of their codes.
    pub symbols: &'a [u8],
}

impl Lengths<'_> {
    /// The tables of T.81's annex K, which frames of motion JPEG use without listing them.
    pub fn typical(class: usize, slot: usize) -> Option<Lengths<'static>> {
        const COUNTS: [[[u8; 16]; 2]; 2] = [
            [
                [0, 1, 5, 1, 1, 1, 1, 1, 1, 0, 0, 0, 0, 0, 0, 0],
                [0, 3, 1, 1, 1, 1, 1, 1, 1, 1, 1, 0, 0, 0, 0, 0],
            ],
            [
                [0, 2, 1, 3, 3, 2, 4, 3, 5, 5, 4, 4, 0, 0, 1, 125],
                [0, 2, 1, 2, 4, 4, 3, 4, 7, 5, 4, 4, 0, 1, 2, 119],
            ],
        ];
        // The symbols with codes under 16 bits. The others follow in rising order.
        const SHORT: [&[u8]; 2] = [
            b"\x01\x02\x03\x00\x04\x11\x05\x12\x21\x31\x41\x06\x13\x51\x61\x07\x22\x71\x14\x32\x81\
              \x91\xa1\x08\x23\x42\xb1\xc1\x15\x52\xd1\xf0\x24\x33\x62\x72\x82",
            b"\x00\x01\x02\x03\x11\x04\x05\x21\x31\x06\x12\x41\x51\x07\x61\x71\x13\x22\x32\x81\x08\
              \x14\x42\x91\xa1\xb1\xc1\x09\x23\x33\x52\xf0\x15\x62\x72\xd1\x0a\x16\x24\x34\xe1\
              \x25\xf1",
        ];
        static AC: LazyLock<[Vec<u8>; 2]> = LazyLock::new(|| {
            SHORT.map(|short| {
                let long = (0..=255).filter(|n| (1..=10).contains(&(n & 15)) && !short.contains(n));
                short.iter().copied().chain(long).collect()
            })
        });
        let counts = COUNTS[class].get(slot)?;
        let symbols =
            if class == 0 { &[0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11] } else { &AC[slot][..] };
        Some(Lengths { counts, symbols })
    }

    /// Whether the codes fit their lengths, and a DC table (class 0) asks for at most 15 bits.
    pub fn is_sound(&self, class: usize) -> bool {
        let space: u32 =
            self.counts.iter().zip(1..).map(|(&n, len)| u32::from(n) << (16 - len)).sum();
        let is_dc = || self.symbols.iter().all(|&size| size <= 15);
        space <= 1 << 16 && self.symbols.len() <= 256 && (class == 1 || is_dc())
    }
}

pub struct Code {
    /// By the next bits: the code's length, or 0 if it is longer than they are, and its symbol.
    quick: [[u8; 2]; 1 << QUICK_BITS],
    counts: [u8; 16],
    symbols: Vec<u8>,
    /// The length of each symbol's code.
    lens: Vec<u8>,
    /// By length: where its codes end among all 16-bit strings, and how many codes are no longer.
    ends: [(u32, usize); 17],
}

impl Code {
    fn new() -> Code {
        let quick = [[0; 2]; 1 << QUICK_BITS];
        Code { quick, counts: [0; 16], symbols: Vec::new(), lens: Vec::new(), ends: [(0, 0); 17] }
    }

    fn build(&mut self, Lengths { counts, symbols }: Lengths<'_>) {
        self.counts = *counts;
        symbols.clone_into(&mut self.symbols);
        self.lens.clear();
        let mut filled = 0;
        for (&count, len) in counts.iter().zip(1..) {
            let (end, before) = self.ends[len - 1];
            self.ends[len] = (end + (u32::from(count) << (16 - len)), before + usize::from(count));
            self.lens.resize(self.ends[len].1, len as u8);
            let Some(spare) = (QUICK_BITS as usize).checked_sub(len) else { continue };
            for &symbol in &symbols[before..][..count.into()] {
                self.quick[filled..][..1 << spare].fill([len as u8, symbol]);
                filled += 1 << spare;
            }
        }
        self.quick[filled..].fill([0; 2]);
    }

    /// The length and symbol of each code, from the lowest code up.
    pub fn in_order(&self) -> impl Iterator<Item = (u32, u32)> {
        self.lens.iter().zip(&self.symbols).map(|(&len, &symbol)| (len.into(), symbol.into()))
    }

    /// The length and symbol of the code at the top of `word`, or a length of 0 if it is long.
    #[inline(always)]
    fn quick(&self, word: u64) -> [u32; 2] {
        let [len, symbol] = self.quick[(word >> (64 - QUICK_BITS)) as usize];
        [len.into(), symbol.into()]
    }

    #[inline(never)]
    fn long(&self, word: u64) -> [u32; 2] {
        let top = (word >> 48) as u32;
        for len in QUICK_BITS + 1..=16 {
            let (end, before) = self.ends[len as usize];
            if top < end {
                let from_last = (end - 1 - top) >> (16 - len);
                return [len, self.symbols[before - 1 - from_last as usize].into()];
            }
        }
        // No code: libjpeg reads one bit more, and takes it for the symbol 0.
        [17, 0]
    }

    /// Refills `bits` and reads one symbol, which leaves 39 bits to be consumed.
    #[inline(always)]
    pub fn read(&self, bits: &mut Bits<'_>) -> u32 {
        bits.refill();
        let [len, symbol] = match self.quick(bits.word) {
            [0, _] => self.long(bits.word),
            found => found,
        };
        bits.consume(len);
        symbol
    }
}

pub struct Table {
    pub code: Code,
    /// For the AC tables of sequential files.
    pub pairs: Pairs,
    pub skips: Skips,
    has_pairs: bool,
}

/// The tables by class (DC, AC) and slot.
#[derive(Default)]
pub struct Tables([[Option<Box<Table>>; 4]; 2]);

impl Tables {
    /// Builds the tables that `scan` uses, except those that are here already.
    pub fn load(&mut self, scan: &Scan<'_>, with_pairs: bool) {
        for (class, used) in scan.components.iter().flat_map(|c| c.tables.iter().enumerate()) {
            let Some((slot, lengths)) = *used else { continue };
            let table = self.0[class][slot].get_or_insert_with(|| {
                Box::new(Table {
                    code: Code::new(),
                    pairs: Pairs::new(),
                    skips: Skips::new(),
                    has_pairs: false,
                })
            });
            if table.code.counts != *lengths.counts || table.code.symbols != lengths.symbols {
                table.code.build(lengths);
                table.has_pairs = false;
            }
            if class == 1 && with_pairs && !table.has_pairs {
                table.pairs.build(&table.code);
                table.skips.build(&table.code);
                table.has_pairs = true;
            }
        }
    }

    /// The table of `class` for a component of the scan that was loaded last, if it uses one.
    pub fn get(&self, scan: &Scan<'_>, component: usize, class: usize) -> Option<&Table> {
        self.0[class][scan.components[component].tables[class]?.0].as_deref()
    }
}
