//! Finding a sample among parts that are laid end to end.

/// The index at which each part starts, and then the total.
pub struct Starts(Vec<u64>);

impl Starts {
    /// The total stops growing at `u64::MAX`.
    pub fn of(lens: impl IntoIterator<Item = u64>) -> Starts {
        let ends = lens.into_iter().scan(0u64, |total, len| {
            *total = total.saturating_add(len);
            Some(*total)
        });
        Starts([0].into_iter().chain(ends).collect())
    }

    pub fn total(&self) -> u64 {
        self.0[self.0.len() - 1]
    }

    #[inline]
    pub fn start(&self, part: usize) -> u64 {
        self.0[part]
    }

    pub fn lens(&self) -> Vec<u64> {
        self.0.windows(2).map(|pair| pair[1] - pair[0]).collect()
    }

    /// The part that has `index`, and the index within it.
    #[inline]
    pub fn locate(&self, index: u64) -> (usize, u64) {
        // The last of equal starts is the one with samples.
        let part = self.0[1..self.0.len() - 1].partition_point(|&start| start <= index);
        (part, index - self.0[part])
    }
}

#[test]
fn empty_parts_are_passed_over() {
    let starts = Starts::of([0, 2, 0, 0, 1, 0]);
    assert_eq!([0, 1, 2].map(|index| starts.locate(index)), [(1, 0), (1, 1), (4, 0)]);
    assert_eq!(starts.total(), 3);
}
