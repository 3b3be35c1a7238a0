//! What a stream's samples have cost so far, in time and in room. It shapes the groups and never
//! the batches, so it cannot change a byte.

use ringfeed_protocol::header::ALIGN;

/// How long a group should take: long enough that its messages cost nothing, and short enough that
/// streams take turns.
pub const GROUP_NANOS: u64 = 8_000_000;

/// A batch is not split between workers into groups shorter than this.
const MIN_GROUP_NANOS: u64 = 500_000;

/// Assumed until a sample has been timed. It errs on the slow side, so the first groups are small.
const FIRST_GUESS_NANOS: u64 = 2_000_000;

/// An hour. A worker's word for a longer time is not taken, so that sums cannot overflow.
const MAX_NANOS: u64 = 3_600_000_000_000;

#[derive(Default)]
pub struct Cost {
    nanos_per_sample: Option<u64>,
    /// Over the samples seen: their number, their heap, and the most heap that one had.
    samples: u128,
    heap: u128,
    largest: usize,
}

impl Cost {
    pub fn saw_time(&mut self, samples: usize, nanos: u64) {
        let latest = nanos.min(MAX_NANOS).div_ceil(samples as u64).max(1);
        let smoothed = self.nanos_per_sample.map_or(latest, |known| (3 * known + latest) / 4);
        self.nanos_per_sample = Some(smoothed);
    }

    pub fn saw_heap(&mut self, samples: usize, heap: usize, largest: usize) {
        self.samples += samples as u128;
        self.heap += heap as u128;
        self.largest = self.largest.max(largest);
    }

    pub fn nanos(&self, samples: usize) -> u64 {
        (self.nanos_per_sample.unwrap_or(FIRST_GUESS_NANOS) * samples as u64).min(MAX_NANOS)
    }

    /// Samples in a group, where a batch of `count` is there for `workers` to share.
    pub fn group_size(&self, count: usize, workers: usize) -> usize {
        let within = |nanos: u64| (nanos / self.nanos(1)) as usize;
        count.div_ceil(workers).max(within(MIN_GROUP_NANOS)).min(within(GROUP_NANOS)).max(1)
    }

    /// Heap that is very likely enough for `samples`: a quarter over the mean, and one of the
    /// largest besides.
    pub fn heap(&self, samples: usize) -> usize {
        let usual = self.heap * samples as u128 * 5 / (4 * self.samples).max(1);
        let largest = self.largest as u128;
        (usual + largest).min(largest * samples as u128).min(super::layout::HUGE as u128) as usize
    }
}

/// A slot size that batches of different sizes can share, so that slots are reused and rings do not
/// splinter.
#[derive(Default)]
pub struct SlotSize {
    usual: usize,
    /// How many batches in a row have needed less than half of it, and the most that those needed.
    small: (u32, usize),
}

impl SlotSize {
    /// After this many small batches, the large one is taken for an outlier.
    const PATIENCE: u32 = 64;

    /// 0 until a batch has had a slot.
    pub fn usual(&self) -> usize {
        self.usual
    }

    /// Where sizes vary, a new size has some room to spare.
    pub fn for_batch(&self, len: usize, is_fixed: bool) -> usize {
        let step = if is_fixed { ALIGN } else { (len.next_power_of_two() / 16).max(ALIGN) };
        if len <= self.usual { self.usual } else { len.next_multiple_of(step) }
    }

    pub fn saw(&mut self, needed: usize, taken: usize) {
        self.usual = self.usual.max(taken);
        let (count, most) = self.small;
        self.small = if needed < self.usual / 2 { (count + 1, most.max(needed)) } else { (0, 0) };
        if self.small.0 == SlotSize::PATIENCE {
            (self.usual, self.small) = (self.small.1, (0, 0));
        }
    }
}
