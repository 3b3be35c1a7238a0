//! Reading bits, the most significant first, and Rice codes.

/// The bits that a [`Bits::peek`] is sure to hold.
const SURE: u32 = 56;

/// Reads zeros past the end, so that one check after a frame replaces one at each read.
pub struct Bits<'a> {
    bytes: &'a [u8],
    /// In bits.
    pub position: usize,
}

#[inline(always)]
fn load(bytes: &[u8], at: usize) -> u64 {
    #[cold]
    fn near_end(bytes: &[u8], at: usize) -> u64 {
        u64::from_be_bytes(std::array::from_fn(|i| bytes.get(at + i).copied().unwrap_or(0)))
    }
    match bytes.get(at..).and_then(<[u8]>::first_chunk) {
        Some(word) => u64::from_be_bytes(*word),
        None => near_end(bytes, at),
    }
}

impl<'a> Bits<'a> {
    pub fn new(bytes: &'a [u8], position: usize) -> Bits<'a> {
        Bits { bytes, position }
    }

    fn is_past_end(&self) -> bool {
        self.position > 8 * self.bytes.len()
    }

    #[inline(always)]
    fn peek(&self) -> u64 {
        load(self.bytes, self.position / 8) << (self.position % 8)
    }

    /// `count` is at most 32.
    #[inline(always)]
    pub fn take(&mut self, count: u32) -> u32 {
        let value = self.peek() >> 32 >> (32 - count);
        self.position += count as usize;
        value as u32
    }

    /// The same in two's complement.
    #[inline(always)]
    pub fn signed(&mut self, count: u32) -> i32 {
        (self.take(count).unbounded_shl(32 - count) as i32).unbounded_shr(32 - count)
    }

    /// The number of zeros before the next one.
    #[inline(always)]
    pub fn unary(&mut self) -> u32 {
        let start = self.position;
        loop {
            let zeros = self.peek().leading_zeros().min(SURE);
            self.position += zeros as usize;
            if zeros < SURE || self.is_past_end() {
                self.position += 1;
                return (self.position - 1 - start) as u32;
            }
        }
    }

    /// Fills `out` from Rice codes with `low` plain bits each, at most 30. The values are left
    /// folded: the sign is in the lowest bit.
    #[inline(always)]
    pub fn rice(&mut self, low: u32, mut out: &mut [i32]) {
        loop {
            let done =
                if low <= 10 { self.groups::<4>(low, out) } else { self.groups::<2>(low, out) };
            let Some((one, rest)) = out[done..].split_first_mut() else { return };
            *one = (self.unary() << low | self.take(low)) as i32;
            out = rest;
        }
    }

    /// Reads `N` codes from each word, until they do not fit one, and returns how many it read.
    ///
    /// Only three instructions lie between one code and the next. The place of a load is known a
    /// group ahead, and whether the codes fitted is asked once they are written.
    #[inline(always)]
    fn groups<const N: usize>(&mut self, low: u32, out: &mut [i32]) -> usize {
        // `word` starts with the `held` bits that come before the byte `next`.
        let (mut word, mut next) = (self.peek(), self.position / 8 + 7);
        let (mut held, mut done) = (SURE - (self.position % 8) as u32, 0);
        for group in out.as_chunks_mut::<N>().0 {
            word |= load(self.bytes, next) >> held;
            next += (63 - held as usize) / 8;
            held |= SURE;
            let mut used = 0;
            for value in group {
                let zeros = word.leading_zeros();
                let len = zeros + (low + 1);
                // The code's own bits include the one that ends the zeros.
                let code = word.wrapping_shr(len.wrapping_neg()) as u32;
                *value = code.wrapping_add(zeros.wrapping_sub(1) << low) as i32;
                word = word.wrapping_shl(len);
                used += len;
            }
            if used > held {
                break;
            }
            held -= used;
            done += N;
        }
        self.position = 8 * next - held as usize;
        done
    }
}
