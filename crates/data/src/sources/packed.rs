//! A list of byte strings in one buffer, read in place.
//!
//! The strings come first, then the offset at which each ends, then their count. Numbers are
//! little-endian `u64`, at any alignment. A string may itself be such a list.

const WORD: usize = size_of::<u64>();

/// Builds a list one string at a time.
#[derive(Default)]
pub struct Packer {
    bytes: Vec<u8>,
    ends: Vec<[u8; WORD]>,
}

impl Packer {
    /// Adds the string that `pieces` make together.
    pub fn push(&mut self, pieces: &[&[u8]]) {
        pieces.iter().for_each(|piece| self.bytes.extend_from_slice(piece));
        self.ends.push((self.bytes.len() as u64).to_le_bytes());
    }

    pub fn finish(mut self) -> Vec<u8> {
        self.bytes.reserve_exact((self.ends.len() + 1) * WORD);
        self.bytes.extend_from_slice(self.ends.as_flattened());
        self.bytes.extend_from_slice(&(self.ends.len() as u64).to_le_bytes());
        self.bytes
    }
}

pub fn pack(strings: &[&[u8]]) -> Vec<u8> {
    let size = strings.iter().map(|string| string.len() + WORD).sum::<usize>() + WORD;
    let mut packer = Packer { bytes: Vec::with_capacity(size), ends: Vec::new() };
    strings.iter().for_each(|string| packer.push(&[string]));
    packer.finish()
}

/// A view of a list. Whatever the bytes, reading it does not panic.
#[derive(Clone, Copy, Default)]
pub struct Packed<'a> {
    bytes: &'a [u8],
    ends: &'a [[u8; WORD]],
}

impl<'a> Packed<'a> {
    /// Bytes that are not a list read as an empty one.
    pub fn new(bytes: &'a [u8]) -> Packed<'a> {
        let parse = || {
            let (rest, count) = bytes.split_last_chunk()?;
            let (bytes, ends) =
                rest.split_at(rest.len().checked_sub(word(count)?.checked_mul(WORD)?)?);
            Some(Packed { bytes, ends: ends.as_chunks().0 })
        };
        parse().unwrap_or_default()
    }

    pub fn len(self) -> usize {
        self.ends.len()
    }

    pub fn get(self, position: usize) -> Option<&'a [u8]> {
        let end = word(self.ends.get(position)?)?;
        let start = position.checked_sub(1).map_or(Some(0), |before| word(&self.ends[before]))?;
        self.bytes.get(start..end)
    }

    pub fn iter(self) -> impl Iterator<Item = &'a [u8]> {
        (0..self.len()).map_while(move |position| self.get(position))
    }
}

fn word(bytes: &[u8; WORD]) -> Option<usize> {
    u64::from_le_bytes(*bytes).try_into().ok()
}

#[cfg(test)]
mod tests {
    use proptest::{collection::vec, prelude::*, test_runner::RngSeed};

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(0), ..Default::default() })]

        #[test]
        fn a_list_reads_back_and_damage_stays_in_bounds(
            strings in vec(vec(any::<u8>(), 0..9), 0..9),
            (place, byte) in any::<(prop::sample::Index, u8)>(),
        ) {
            let mut bytes = pack(&strings.iter().map(Vec::as_slice).collect::<Vec<_>>());
            prop_assert_eq!(Packed::new(&bytes).iter().collect::<Vec<_>>(), strings);
            *place.get_mut(&mut bytes) = byte;
            prop_assert!(Packed::new(&bytes).iter().map(<[u8]>::len).sum::<usize>() < bytes.len());
        }
    }
}
