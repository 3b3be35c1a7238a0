//! Keys: where every random choice comes from.
//!
//! These values decide the order of an epoch, which must be the same in every release.

/// What a key is for. Keys of different purposes are unrelated, even for equal parts.
#[derive(Clone, Copy, Debug)]
pub enum Purpose {
    /// Parts: seed, epoch.
    Shuffle = 1,
    /// Parts: seed, epoch, sample, occurrence, op.
    Op = 2,
    /// A window's batches or packed rows. Parts: seed, epoch, the window's first position.
    Units = 16,
}

/// 2^64 divided by the golden ratio.
pub(crate) const GOLDEN: u64 = 0x9e37_79b9_7f4a_7c15;

/// A bijection in which every input bit reaches every output bit: SplitMix64's finaliser.
pub(crate) fn mix(mut x: u64) -> u64 {
    x = (x ^ (x >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    x = (x ^ (x >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    x ^ (x >> 31)
}

fn absorb(state: u64, part: u64) -> u64 {
    mix(state.wrapping_add(GOLDEN) ^ part)
}

/// A hash of `parts` in order, so that (seed 1, epoch 0) and (seed 0, epoch 1) are unrelated.
pub fn key(purpose: Purpose, parts: &[u64]) -> u64 {
    parts.iter().copied().fold(mix(purpose as u64), absorb)
}

/// A stable, non-cryptographic hash of a name or a path.
pub fn hash_bytes(bytes: &[u8]) -> u64 {
    bytes.iter().fold(bytes.len() as u64, |state, &byte| absorb(state, byte.into()))
}

/// A stable, non-cryptographic hash of anything that is fed to it in the same pieces. Saved states
/// hold such hashes.
#[derive(Clone, Copy, Debug, Default)]
pub struct Digest(pub u64);

impl Digest {
    pub fn word(&mut self, word: u64) {
        self.0 = absorb(self.0, word);
    }

    pub fn bytes(&mut self, bytes: &[u8]) {
        let (words, rest) = bytes.as_chunks();
        let mut last = [0; 8];
        last[..rest.len()].copy_from_slice(rest);
        words.iter().chain([&last]).for_each(|word| self.word(u64::from_le_bytes(*word)));
        self.word(bytes.len() as u64);
    }
}
