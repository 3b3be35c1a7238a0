//! A keyed permutation that needs no table, so any position is reached at once.
//!
//! It is a Feistel network over a rectangle just larger than the range, with cycle walking for the
//! few cells outside it (Black and Rogaway, "Ciphers with Arbitrary Finite Domains", 2002).

use std::ops::Range;

use crate::key::{GOLDEN, mix};

const ROUNDS: usize = 8;

/// Narrower halves offer so few round functions that some orders would be far likelier than others.
const MIN_SIDE: u64 = 8;

/// Positions enciphered side by side. One position's rounds depend on each other; this keeps the
/// multiplier busy.
const LANES: usize = 8;

/// A one-to-one map of `0..len` onto itself.
#[derive(Clone, Debug)]
pub struct Permutation {
    len: u64,
    /// A cell is `high << low_bits | low`, with `high < height`.
    low_bits: u32,
    height: u64,
    keys: [u64; ROUNDS],
}

impl Permutation {
    pub fn new(len: u64, key: u64) -> Permutation {
        let bits = u64::BITS - len.leading_zeros();
        let low_bits = bits.div_ceil(2).max(MIN_SIDE.ilog2());
        let height = len.div_ceil(1 << low_bits).max(MIN_SIDE);
        let keys = std::array::from_fn(|round| mix(key ^ GOLDEN.wrapping_mul(round as u64 + 1)));
        Permutation { len, low_bits, height, keys }
    }

    fn encipher<const N: usize>(&self, cells: [u64; N]) -> [u64; N] {
        let scramble = |half: u64, key: u64| {
            let product = u128::from(half ^ key) * u128::from(GOLDEN);
            ((product >> 64) as u64 ^ product as u64).wrapping_mul(GOLDEN) >> 32
        };
        let mask = (1 << self.low_bits) - 1;
        let mut halves = cells.map(|cell| (cell >> self.low_bits, cell & mask));
        for &[first, second] in self.keys.as_chunks().0 {
            for (high, low) in &mut halves {
                let sum = *high + ((scramble(*low, first) * self.height) >> 32);
                *high = sum.min(sum.wrapping_sub(self.height));
                *low = (*low + scramble(*high, second)) & mask;
            }
        }
        halves.map(|(high, low)| high << self.low_bits | low)
    }

    /// Follows the cycle from `cell` until it is back inside the range.
    fn walk(&self, mut cell: u64) -> u64 {
        while cell >= self.len {
            [cell] = self.encipher([cell]);
        }
        cell
    }

    /// The samples at `positions`.
    ///
    /// # Panics
    /// If `positions` reaches past the end.
    pub fn at(&self, positions: Range<u64>) -> Vec<u64> {
        assert!(positions.end <= self.len, "{positions:?} is outside 0..{}", self.len);
        let mut samples: Vec<u64> = positions.collect();
        self.apply(&mut samples);
        samples
    }

    /// Replaces each of `positions`, which must lie inside the range, by the sample there.
    pub(crate) fn apply(&self, positions: &mut [u64]) {
        let (blocks, rest) = positions.as_chunks_mut::<LANES>();
        for block in blocks {
            *block = self.encipher(*block).map(|cell| self.walk(cell));
        }
        for position in rest {
            *position = self.walk(self.encipher([*position])[0]);
        }
    }
}
