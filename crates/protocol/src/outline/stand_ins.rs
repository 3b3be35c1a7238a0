//! The values of `batch.length_field`, from which the plan is made in place of shapes.

use ringfeed_plan::Digest;
use serde::{Deserialize, Serialize};

/// Characters of a name or a reason. With `MAX_FLAWS`, this keeps a layout within its limit.
const MAX_TEXT: usize = 1000;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct StandIns {
    /// One for every sample, in millionths.
    pub values: Vec<u64>,
    /// Why the first samples that have no value have none, in order.
    pub flaws: Vec<Flaw>,
}

impl StandIns {
    /// In the place of a value that is unreadable or no length.
    pub const NONE: u64 = u64::MAX;

    pub const MAX_FLAWS: usize = 1024;

    /// The data's digest with these values in it. Saved states hold it.
    pub(super) fn added_to(&self, data: u64) -> u64 {
        let mut digest = Digest(data);
        self.values.iter().for_each(|&value| digest.word(value));
        digest.0
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Flaw {
    pub sample: u64,
    /// What the source calls the sample.
    pub name: String,
    pub why: String,
}

impl Flaw {
    pub fn new(sample: u64, name: &str, why: &str) -> Flaw {
        let [name, why] = [name, why].map(|text| text.chars().take(MAX_TEXT).collect());
        Flaw { sample, name, why }
    }
}
