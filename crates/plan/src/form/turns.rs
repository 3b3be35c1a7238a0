//! The order in which a window's units are dealt.

use std::ops::Range;
use std::vec;

use crate::Permutation;

/// Units shuffled at a time. Split samples can make far more units than memory could list.
const BLOCK: u64 = 1024;

/// Each of `0..len` once.
#[derive(Debug, Default)]
pub struct Turns {
    rest: Range<u64>,
    permutation: Option<Permutation>,
    block: vec::IntoIter<u64>,
}

impl Turns {
    pub fn new(len: u64, shuffle: Option<u64>) -> Turns {
        let permutation = shuffle.map(|key| Permutation::new(len, key));
        Turns { rest: 0..len, permutation, block: Default::default() }
    }
}

impl Iterator for Turns {
    type Item = u64;

    fn next(&mut self) -> Option<u64> {
        let Some(permutation) = &self.permutation else { return self.rest.next() };
        self.block.next().or_else(|| {
            let block = self.rest.start..self.rest.end.min(self.rest.start + BLOCK);
            self.rest.start = block.end;
            self.block = permutation.at(block).into_iter();
            self.block.next()
        })
    }
}
