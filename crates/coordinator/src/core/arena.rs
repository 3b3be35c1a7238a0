//! The segments of one ring, and which parts of them are free.
//!
//! It takes the first gap that fits. With slots of one size that is a plain ring of slots; it also
//! serves slots whose sizes differ, and leases that end in any order.

use std::ops::Range;

use ringfeed_protocol::message::{Place, SegmentId};

#[derive(Default)]
pub struct Arena(Vec<Extent>);

struct Extent {
    segment: SegmentId,
    len: usize,
    /// In order, not empty, and never touching each other.
    gaps: Vec<Range<usize>>,
    /// Nothing more is taken from it.
    is_retired: bool,
}

impl Arena {
    pub fn add(&mut self, segment: SegmentId, len: usize) {
        let gaps = std::iter::once(0..len).collect();
        self.0.push(Extent { segment, len, gaps, is_retired: false });
    }

    pub fn retire(&mut self, segment: SegmentId) {
        self.0.iter_mut().for_each(|extent| extent.is_retired |= extent.segment == segment);
    }

    /// Bytes in all segments that are not retired.
    pub fn capacity(&self) -> usize {
        self.0.iter().filter(|extent| !extent.is_retired).map(|extent| extent.len).sum()
    }

    pub fn segments(&self) -> usize {
        self.0.len()
    }

    pub fn take(&mut self, len: usize) -> Option<Place> {
        self.0.iter_mut().filter(|extent| !extent.is_retired).find_map(|extent| {
            let at = extent.gaps.iter().position(|gap| gap.len() >= len)?;
            let offset = extent.gaps[at].start;
            extent.gaps[at].start += len;
            if extent.gaps[at].is_empty() {
                extent.gaps.remove(at);
            }
            Some(Place { segment: extent.segment, offset, len })
        })
    }

    /// Frees a place that was taken, or any part of one.
    pub fn give(&mut self, place: Place) {
        let extent = self.0.iter_mut().find(|extent| extent.segment == place.segment);
        let Some(Extent { gaps, .. }) = extent.filter(|_| place.len > 0) else { return };
        let mut gap = place.range();
        let at = gaps.partition_point(|other| other.start < gap.start);
        if gaps.get(at).is_some_and(|next| next.start == gap.end) {
            gap.end = gaps.remove(at).end;
        }
        match gaps[..at].last_mut() {
            Some(previous) if previous.end == gap.start => previous.end = gap.end,
            _ => gaps.insert(at, gap),
        }
    }

    /// Removes a segment of which nothing is taken, and returns it with its size.
    pub fn remove_unused(&mut self, only_retired: bool) -> Option<(SegmentId, usize)> {
        let unused = |extent: &Extent| {
            (extent.is_retired || !only_retired) && extent.gaps.first() == Some(&(0..extent.len))
        };
        let extent = self.0.remove(self.0.iter().rposition(unused)?);
        Some((extent.segment, extent.len))
    }
}

#[cfg(test)]
mod tests {
    use proptest::{collection::vec, prelude::*, sample::Index, test_runner::RngSeed};

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

        #[test]
        fn places_never_overlap_and_all_come_back(steps in vec((0..40usize, any::<Index>()), 0..200)) {
            let mut arena = Arena::default();
            arena.add(SegmentId(1), 100);
            arena.add(SegmentId(2), 60);
            let mut taken: Vec<Place> = Vec::new();
            for (len, victim) in steps {
                if len % 2 == 0 && !taken.is_empty() {
                    arena.give(taken.swap_remove(victim.index(taken.len())));
                } else if let Some(place) = arena.take(len + 1) {
                    let apart = |other: &Place| other.segment != place.segment
                        || other.range().end <= place.offset || place.range().end <= other.offset;
                    prop_assert!(taken.iter().all(apart));
                    taken.push(place);
                }
            }
            taken.into_iter().for_each(|place| arena.give(place));
            prop_assert_eq!(arena.remove_unused(false), Some((SegmentId(2), 60)));
            prop_assert_eq!(arena.remove_unused(false), Some((SegmentId(1), 100)));
        }
    }
}
