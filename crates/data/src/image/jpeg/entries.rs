//! Entry points: the MCUs of a sequential scan at which decoding can start.
//!
//! All that a decoder carries from one MCU to the next is its place among the bits and each
//! component's latest DC coefficient. An entry is those in one word, or 0 while no decoder has come by.
//! So starting at an entry gives what reading up to it would, for a damaged file too.

/// The coded bytes for each entry, which makes the entries 2% of them.
const BYTES_PER_ENTRY: usize = 400;

/// A file with fewer gains less than looking them up costs.
const MIN_ENTRIES: usize = 12;

/// An intact file's DC coefficients fit this, whatever its quantisation.
const DC_BITS: u32 = 11;
const COMPONENTS: usize = 3;

/// Keeps one file's entries from one visit to the next.
pub trait EntryStore {
    /// Writes into `entries`, which are zero, those that were kept for these very bytes. Returns
    /// whether it can keep any.
    fn recall(&mut self, file: &[u8], entries: &mut [u64]) -> bool;

    /// Keeps the entries of the file that was recalled last.
    fn keep(&mut self, entries: &[u64]);
}

/// What a decoder knows before an MCU.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Entry {
    /// Counted from the latest restart marker.
    pub bit: usize,
    pub predictors: [i16; 4],
}

impl Entry {
    /// `None` if a word cannot hold it.
    #[inline(always)]
    fn pack(self) -> Option<u64> {
        let [a, b, c, _] = self.predictors.map(|dc| dc.wrapping_add(1 << (DC_BITS - 1)) as u16);
        let place = self.bit as u64 + 1;
        let fits = (a | b | c) >> DC_BITS == 0 && place.leading_zeros() >= 3 * DC_BITS;
        fits.then(|| [a, b, c].into_iter().fold(place, |word, dc| word << DC_BITS | u64::from(dc)))
    }

    fn unpack(word: u64) -> Option<Entry> {
        let dc = |n: u32| ((word >> (n * DC_BITS)) % (1 << DC_BITS)) as i16 - (1 << (DC_BITS - 1));
        let bit = (word >> (3 * DC_BITS)).checked_sub(1)? as usize;
        Some(Entry { bit, predictors: [dc(2), dc(1), dc(0), 0] })
    }
}

/// One for every `stride` MCUs of a scan.
pub struct Entries<'a> {
    words: &'a mut [u64],
    pub stride: usize,
    has_grown: bool,
}

/// What decides how many entries a scan has.
pub struct Extent {
    pub bytes: usize,
    pub mcus: usize,
    pub components: usize,
    /// 0 if it has no restart markers.
    pub restart_interval: usize,
}

impl<'a> Entries<'a> {
    pub fn none() -> Entries<'a> {
        Entries { words: &mut [], stride: usize::MAX, has_grown: false }
    }

    /// Those that `store` has of `file`, if its scan is worth any.
    pub fn recall(
        file: &[u8],
        scan: Extent,
        store: &mut dyn EntryStore,
        room: &'a mut Vec<u64>,
    ) -> Entries<'a> {
        let stride = scan.mcus.div_ceil((scan.bytes / BYTES_PER_ENTRY).max(1));
        let count = scan.mcus.div_ceil(stride);
        // Restart markers that lie this close are entry points enough.
        let has_markers = (1..=stride).contains(&scan.restart_interval);
        if count < MIN_ENTRIES || scan.components > COMPONENTS || has_markers {
            return Entries::none();
        }
        room.clear();
        room.resize(count, 0);
        match store.recall(file, room) {
            true => Entries { words: room, stride, has_grown: false },
            false => Entries::none(),
        }
    }

    /// The last known entry after the MCU `after` and not after `wanted`, with its MCU.
    pub fn latest(&self, after: usize, wanted: usize) -> Option<(usize, Entry)> {
        let known = |n: usize| Some((n * self.stride, Entry::unpack(*self.words.get(n)?)?));
        (after / self.stride + 1..=wanted / self.stride).rev().find_map(known)
    }

    /// Notes the entry for the MCU `n * stride`.
    #[inline(always)]
    pub fn note(&mut self, n: usize, entry: Entry) {
        if let Some(word @ 0) = self.words.get_mut(n)
            && let Some(packed) = entry.pack()
        {
            (*word, self.has_grown) = (packed, true);
        }
    }

    pub fn keep(&self, store: &mut dyn EntryStore) {
        if self.has_grown {
            store.keep(self.words);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_entry_comes_back_whole_or_is_not_kept() {
        let back = |bit, predictors| Entry { bit, predictors }.pack().and_then(Entry::unpack);
        for (bit, predictors) in [(0, [-1024; 3]), ((1 << 31) - 2, [1023, -1, 7])] {
            let predictors = [predictors[0], predictors[1], predictors[2], 0];
            assert_eq!(back(bit, predictors), Some(Entry { bit, predictors }));
        }
        assert_eq!(back((1 << 31) - 1, [0; 4]), None);
        assert_eq!([1024, -1025, i16::MAX].map(|dc| back(0, [0, dc, 0, 0])), [None; 3]);
    }
}
