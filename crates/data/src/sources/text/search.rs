//! Looking for a few bytes, eight at a time. Most values are too short to repay a call of `memchr`.

const ONES: u64 = u64::MAX / 0xff;
const TOPS: u64 = ONES << 7;

/// Sets the top bit of the first byte of `word` that is under `bound`, and perhaps of later ones.
#[inline(always)]
pub fn below(word: u64, bound: u8) -> u64 {
    word.wrapping_sub(ONES * u64::from(bound)) & !word & TOPS
}

/// The same for the first that is `byte`.
#[inline(always)]
pub fn equal(word: u64, byte: u8) -> u64 {
    below(word ^ (ONES * u64::from(byte)), 1)
}

/// The first position from `at` that `marks` sets a bit for, or else the end.
#[inline(always)]
pub fn find(bytes: &[u8], mut at: usize, marks: impl Fn(u64) -> u64) -> usize {
    while let Some(chunk) = bytes.get(at..).and_then(<[u8]>::first_chunk) {
        let found = marks(u64::from_le_bytes(*chunk));
        if found != 0 {
            return at + found.trailing_zeros() as usize / 8;
        }
        at += 8;
    }
    while at < bytes.len() && marks(bytes[at].into()) & 0x80 == 0 {
        at += 1;
    }
    at
}

#[test]
fn every_byte_is_judged_as_a_plain_loop_judges_it() {
    for byte in 0..=u8::MAX {
        for (place, other) in (0..11).flat_map(|place| [b'#', b' ', 0xa2].map(|it| (place, it))) {
            let mut bytes = [other; 11];
            bytes[place] = byte;
            let wanted = if byte == b'"' || byte < b' ' { place } else { bytes.len() };
            assert_eq!(find(&bytes, 0, |word| equal(word, b'"') | below(word, b' ')), wanted);
        }
    }
}
