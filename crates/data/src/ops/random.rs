//! The random choices of ops. They must be the same in every release.

use rand_chacha::ChaCha8Rng;
use rand_chacha::rand_core::{Rng, SeedableRng};
use ringfeed_plan::{Purpose, key};

/// Names the random choices of one op for one sample.
#[derive(Clone, Copy, Debug, Default)]
pub struct Occasion {
    pub seed: u64,
    pub epoch: u64,
    pub sample: u64,
    /// How often the sample has come before in the epoch.
    pub occurrence: u64,
    /// The op's place in the list.
    pub position: usize,
}

impl Occasion {
    pub fn key(self) -> u64 {
        let parts = [self.seed, self.epoch, self.sample, self.occurrence, self.position as u64];
        key(Purpose::Op, &parts)
    }

    pub fn draws(self) -> Draws {
        let mut seed = [0; 32];
        seed[..8].copy_from_slice(&self.key().to_le_bytes());
        Draws(ChaCha8Rng::from_seed(seed))
    }
}

pub struct Draws(ChaCha8Rng);

impl Draws {
    pub fn bits(&mut self) -> u64 {
        self.0.next_u64()
    }

    /// The sides of a rectangle with a `share` of `area`, and a `ratio` of the first side to the second
    /// whose logarithm is uniform.
    pub fn sides(&mut self, area: usize, share: [f64; 2], ratio: [f64; 2]) -> [usize; 2] {
        let area = area as f64 * self.between(share[0], share[1]);
        let ratio = self.between(ratio[0].ln(), ratio[1].ln()).exp();
        [area * ratio, area / ratio].map(|square| square.sqrt().round_ties_even() as usize)
    }

    /// Uniform from `low` up to, but not including, `high`.
    pub fn between(&mut self, low: f64, high: f64) -> f64 {
        let unit = (self.0.next_u64() >> 11) as f64 / (1u64 << 53) as f64;
        low + (high - low) * unit
    }

    /// Uniform from 0 to `most`, both included. The bias is below `most` in 2^64.
    pub fn up_to(&mut self, most: usize) -> usize {
        ((u128::from(self.0.next_u64()) * (most as u128 + 1)) >> 64) as usize
    }
}
