//! The caches' files: how much of each takes memory.

use std::collections::BTreeMap;
use std::ops::Range;

use ringfeed_protocol::message::{CacheSpan, SegmentId};

use super::promise::Promise::{CarriesOn, SameBytes};
use crate::core::CacheChore;
use crate::core::budget::PAGE;

/// Every source is so small that its table takes one page.
#[derive(Default)]
pub struct Caches(BTreeMap<SegmentId, Range<usize>>);

impl Caches {
    /// With what the unanswered tasks may yet add.
    pub fn used<'a>(&self, lent: impl Iterator<Item = &'a CacheSpan> + Clone) -> usize {
        let used = |(id, records): (&SegmentId, &Range<usize>)| {
            let ends = lent.clone().filter(|span| span.segment == *id).map(|span| span.records.end);
            PAGE + (records.start..ends.fold(records.end, usize::max)).len()
        };
        self.0.iter().map(used).sum()
    }

    pub fn filled(&mut self, id: SegmentId, end: usize) {
        let records = self.0.get_mut(&id).unwrap_or_else(|| CarriesOn.broken("a cache is gone"));
        records.end = records.end.max(end);
    }

    pub fn tend<'a>(
        &mut self,
        id: SegmentId,
        chore: CacheChore,
        mut lent: impl Iterator<Item = &'a CacheSpan>,
    ) {
        let floor = match chore {
            CacheChore::Make(_) => {
                self.0.insert(id, 0..0);
                return;
            }
            CacheChore::Evict(range) => range.end - PAGE,
            CacheChore::Free => usize::MAX,
        };
        let is_read = lent.any(|span| span.segment == id && span.records.start < floor);
        SameBytes.needs(!is_read, format_args!("{id:?} lost records that a task may be reading"));
        self.0.entry(id).and_modify(|records| records.start = floor);
        self.0.retain(|_, records| records.start < usize::MAX);
    }
}
