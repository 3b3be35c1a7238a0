//! What a step of a chain is given, and how it fails.

use std::cell::Cell;
use std::rc::Rc;

use ringfeed_source::{SampleError, Source};

use super::random::Occasion;
use super::store::Output;

/// Work that makes one value from another. The shape of the result must not depend on a random
/// choice, because shapes are measured once for all epochs.
pub trait Op {
    /// Writes the result for every sample of `input`.
    fn run(&mut self, input: Input<'_>, output: Output<'_>) -> Result<(), Fault>;

    /// Frees scratch memory that is too much to keep between groups.
    fn trim(&mut self) {}

    /// Whether it can find its input in the room for its result. It then gets no input bytes.
    fn works_in_place(&self) -> bool {
        false
    }

    fn effect(&self) -> Effect {
        Effect::Unknown
    }

    /// The sample rate of its result, if it makes a waveform.
    fn rate(&self) -> Option<Rate> {
        None
    }
}

#[cfg_attr(not(feature = "audio"), allow(dead_code))]
pub enum Rate {
    Fixed(u32),
    /// That of the sample at hand, which the op sets as it runs.
    OfFile(Rc<Cell<u32>>),
}

/// What an op does to its input's shape.
pub enum Effect {
    Keeps,
    /// Cuts the first axis to at most this length.
    Cuts(usize),
    /// Only running it tells.
    Unknown,
}

/// One value of some samples. There are several only where shapes are fixed.
#[derive(Clone, Copy)]
pub struct Input<'a> {
    /// The samples' arrays, one after another.
    pub bytes: &'a [u8],
    /// The shape of each.
    pub shape: &'a [usize],
    /// The bytes of the further values that the step reads.
    #[cfg_attr(not(feature = "audio"), allow(dead_code))]
    pub others: &'a [&'a [u8]],
    pub source: &'a dyn Source,
    /// The samples' indices in it.
    pub samples: &'a [u64],
    /// How often each has come before in the epoch.
    pub occurrences: &'a [u64],
    pub seed: u64,
    pub epoch: u64,
}

impl Input<'_> {
    /// That of the op at `position`, for the sample in `row`.
    pub fn occasion(&self, row: usize, position: usize) -> Occasion {
        let (sample, occurrence) = (self.samples[row], self.occurrences[row]);
        Occasion { seed: self.seed, epoch: self.epoch, sample, occurrence, position }
    }
}

/// Why a step failed. The chain finds out for which sample, and names it.
pub enum Fault {
    /// Becomes "cannot `verb` sample: `why`".
    Data { verb: &'static str, why: String },
    /// The same for what is not the data's fault, and so is never skipped.
    Other { verb: &'static str, why: String },
    /// Already names the sample.
    Named(SampleError),
}

impl From<SampleError> for Fault {
    fn from(error: SampleError) -> Fault {
        Fault::Named(error)
    }
}
