//! A table of fixed size that remembers what the library made of short texts.

use std::io;
use std::ops::Range;

use bytemuck::{Pod, Zeroable};
use memmap2::{Advice, MmapMut};
use xxhash_rust::xxh3::xxh3_64;

/// The table takes 8 MiB, for 262,144 texts.
const BUCKET_BITS: u32 = 16;

/// The most bytes of a text, and the most results, that an entry holds itself.
const INLINE_BYTES: usize = 15;
const INLINE_RESULTS: usize = 3;

/// A longer text is unlikely to come again.
pub const MAX_BYTES: usize = 128;

/// What does not fit in its entry is kept in 4 MiB, which are forgotten when they are full.
const SPILL_WORDS: usize = 1 << 20;

/// Texts of different kinds never stand for each other.
pub const KINDS: usize = 16;

/// A short text itself, or a long one's hash, with its length and kind. Never all zeros.
#[derive(Clone, Copy, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct Key(u64, u64);

impl Key {
    /// For the part `range` of `text`, which is not empty. What follows it is read, but masked.
    #[inline(always)]
    pub fn new(kind: usize, text: &[u8], range: Range<usize>) -> Key {
        static MASKS: [u128; INLINE_BYTES + 1] = {
            let (mut masks, mut len) = ([0; INLINE_BYTES + 1], 0);
            while len <= INLINE_BYTES {
                masks[len] = (1 << (8 * len)) - 1;
                len += 1;
            }
            masks
        };
        let (len, kind) = (range.end - range.start, (kind as u64) << 60);
        if len > INLINE_BYTES {
            return Key(xxh3_64(&text[range]), len as u64 | kind);
        }
        let bytes = match text[range.start..].first_chunk() {
            Some(&bytes) => u128::from_le_bytes(bytes) & MASKS[len],
            None => text[range].iter().rfold(0, |bytes, &byte| bytes << 8 | u128::from(byte)),
        };
        Key(bytes as u64, (bytes >> 64) as u64 | (len as u64) << 56 | kind)
    }

    #[inline(always)]
    fn bucket(self) -> usize {
        let sum = (self.0.wrapping_mul(0x9e37_79b9_7f4a_7c15))
            .wrapping_add(self.1.wrapping_mul(0xc2b2_ae3d_27d4_eb4f));
        (sum >> (64 - BUCKET_BITS)) as usize
    }
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Entry {
    key: Key,
    /// The results and then their number; or their place in the spill, their number, 0, `SPILLED`.
    value: [u32; INLINE_RESULTS + 1],
}

const SPILLED: u32 = u32::MAX;

/// A text moves one place forward when it is found, and a new one takes the last place. So common
/// texts come first, and rare ones only push out each other.
type Bucket = [Entry; 4];

pub struct Memo {
    table: MmapMut,
    /// Results, each followed by its text if that is long.
    spill: Vec<u32>,
}

impl Memo {
    pub fn new() -> io::Result<Memo> {
        let table = MmapMut::map_anon(size_of::<Bucket>() << BUCKET_BITS)?;
        // Only a hint: the table is read all over.
        let _ = table.advise(Advice::HugePage);
        Ok(Memo { table, spill: Vec::new() })
    }

    #[inline(always)]
    fn bucket(table: &mut MmapMut, key: Key) -> &mut Bucket {
        &mut bytemuck::cast_slice_mut(table)[key.bucket()]
    }

    /// Starts to fetch what [`get`](Memo::get) will read.
    #[inline(always)]
    pub fn prefetch(&self, key: Key) {
        let _bucket = self.table.as_ptr().wrapping_add(key.bucket() * size_of::<Bucket>());
        #[cfg(target_arch = "x86_64")]
        // SAFETY: every x86-64 processor has the instruction, and it faults on no address.
        unsafe {
            std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(_bucket.cast());
        }
    }

    /// Appends the results for `text` to `out`, and returns whether they are known.
    #[inline(always)]
    pub fn get(&mut self, key: Key, text: &[u8], out: &mut Vec<u32>) -> bool {
        let first = &Memo::bucket(&mut self.table, key)[0];
        if first.key == key && first.value[INLINE_RESULTS] != SPILLED {
            let len = out.len() + first.value[INLINE_RESULTS] as usize;
            out.extend_from_slice(&first.value);
            out.truncate(len);
            return true;
        }
        self.search(key, text, out)
    }

    #[inline(never)]
    fn search(&mut self, key: Key, text: &[u8], out: &mut Vec<u32>) -> bool {
        let bucket = Memo::bucket(&mut self.table, key);
        let Some(place) = bucket.iter().position(|entry| entry.key == key) else { return false };
        let value = bucket[place].value;
        bucket.swap(place, place.saturating_sub(1));
        let results = match value {
            [start, count, _, SPILLED] => {
                let (results, after) = self.spill[start as usize..].split_at(count as usize);
                if text.len() > INLINE_BYTES && !bytemuck::cast_slice(after).starts_with(text) {
                    return false;
                }
                results
            }
            [.., count] => &value[..count as usize],
        };
        out.extend_from_slice(results);
        true
    }

    pub fn put(&mut self, key: Key, text: &[u8], results: &[u32]) {
        if text.len().max(results.len()) > MAX_BYTES {
            return;
        }
        let mut value = [0, 0, 0, results.len() as u32];
        if text.len() <= INLINE_BYTES && results.len() <= INLINE_RESULTS {
            value[..results.len()].copy_from_slice(results);
        } else {
            if self.spill.len() + 2 * MAX_BYTES > SPILL_WORDS {
                self.forget_spill();
            }
            self.spill.reserve_exact(SPILL_WORDS - self.spill.len());
            value = [self.spill.len() as u32, results.len() as u32, 0, SPILLED];
            self.spill.extend_from_slice(results);
            if text.len() > INLINE_BYTES {
                let start = self.spill.len();
                self.spill.resize(start + text.len().div_ceil(size_of::<u32>()), 0);
                bytemuck::cast_slice_mut(&mut self.spill[start..])[..text.len()]
                    .copy_from_slice(text);
            }
        }
        let bucket = Memo::bucket(&mut self.table, key);
        let free = bucket.iter().position(|entry| entry.key == Key::default());
        bucket[free.unwrap_or(bucket.len() - 1)] = Entry { key, value };
    }

    fn forget_spill(&mut self) {
        self.spill.clear();
        for entry in bytemuck::cast_slice_mut::<u8, Entry>(&mut self.table) {
            if entry.value[INLINE_RESULTS] == SPILLED {
                *entry = Entry::zeroed();
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn get(memo: &mut Memo, key: Key, text: &[u8]) -> Option<Vec<u32>> {
        let mut out = Vec::new();
        memo.get(key, text, &mut out).then_some(out)
    }

    #[test]
    fn an_overfull_memo_forgets_rare_texts_and_never_errs() {
        let sample = |n: u32| {
            let text = format!("{n:0width$}", width = n as usize % 24).into_bytes();
            (Key::new(0, &text, 0..text.len()), text, Vec::from_iter(n..n + n % 7))
        };
        let (mut memo, mut found) = (Memo::new().unwrap(), 0);
        for n in 0..500_000u32 {
            // A new text, a recent one, an old one and a common one.
            for n in [n, n.saturating_sub(1000), n / 2, 1] {
                let (key, text, results) = sample(n);
                match get(&mut memo, key, &text) {
                    Some(known) => {
                        assert_eq!(known, results);
                        found += 1;
                    }
                    None => memo.put(key, &text, &results),
                }
            }
        }
        assert!((1_000_000..1_490_000).contains(&found), "{found}");
        assert_eq!(memo.spill.capacity(), SPILL_WORDS);
    }

    #[test]
    fn texts_that_look_alike_are_told_apart() {
        let mut memo = Memo::new().unwrap();
        let key = |kind, text: &[u8]| Key::new(kind, text, 0..text.len());
        memo.put(key(0, b"a"), b"a", &[1]);
        assert_eq!(get(&mut memo, Key::new(0, &[b'a'; 20], 2..3), b"a"), Some(vec![1]));
        assert_eq!(get(&mut memo, key(0, b"a\0"), b"a\0"), None);
        assert_eq!(get(&mut memo, key(1, b"a"), b"a"), None);
        assert_eq!(get(&mut memo, key(0, b"\0"), b"\0"), None);

        // As if their hashes were equal.
        let (long, other) = ([b'a'; 21], [b'b'; 21]);
        memo.put(key(0, &long), &long, &[2]);
        assert_eq!(get(&mut memo, key(0, &long), &long), Some(vec![2]));
        assert_eq!(get(&mut memo, key(0, &long), &other), None);
    }
}
