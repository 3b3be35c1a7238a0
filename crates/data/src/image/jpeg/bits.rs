//! Reads bits, most significant first, without a branch that depends on them.
//!
//! The refill is variant 4 of Fabian Giesen's "Reading bits in far too many ways".

/// The zero bytes that follow the data, so that its last bytes can be loaded as a word.
pub const PADDING: usize = 8;

/// Past the end of its bytes it reads zeros.
#[derive(Clone, Copy)]
pub struct Bits<'a> {
    bytes: &'a [u8],
    /// The first byte that `count` does not cover.
    next: usize,
    /// The coming bits, from the top. All 64 are right after a refill.
    pub word: u64,
    count: u32,
}

impl<'a> Bits<'a> {
    pub fn new(bytes: &'a [u8]) -> Bits<'a> {
        let mut bits = Bits { bytes, next: 0, word: 0, count: 0 };
        bits.refill();
        bits
    }

    /// How many bits have been consumed.
    #[inline(always)]
    pub fn position(&self) -> usize {
        self.next * 8 - self.count as usize
    }

    pub fn seek(&mut self, position: usize) {
        *self = Bits { next: position / 8, word: 0, count: 0, ..*self };
        self.refill();
        self.consume(position as u32 % 8);
    }

    /// Allows 56 bits to be consumed.
    #[inline(always)]
    pub fn refill(&mut self) {
        if self.next < self.bytes.len().saturating_sub(7) {
            // SAFETY: the eight bytes from `next` on lie in `bytes`.
            let bytes = unsafe { self.bytes.as_ptr().add(self.next).cast::<[u8; 8]>().read() };
            self.word |= u64::from_be_bytes(bytes) >> self.count;
        }
        self.next += ((self.count ^ 63) >> 3) as usize;
        self.count |= 56;
    }

    #[inline(always)]
    pub fn consume(&mut self, len: u32) {
        self.word <<= len;
        self.count -= len;
    }

    /// The next `len` bits, which may be none.
    #[inline(always)]
    pub fn take(&mut self, len: u32) -> u32 {
        let value = (self.word >> 1 >> (63 - len)) as u32;
        self.consume(len);
        value
    }

    /// A coefficient of `size` bits.
    #[inline(always)]
    pub fn signed(&mut self, size: u32) -> i32 {
        let is_positive = (self.word as i64) < 0;
        self.take(size) as i32 + offset(size, is_positive)
    }

    /// Whether more bits were consumed than there are.
    #[inline(always)]
    pub fn is_overrun(&self) -> bool {
        (self.next + PADDING) * 8 > self.bytes.len() * 8 + self.count as usize
    }
}

/// What turns the `size` bits of a coefficient into its value. The first of them is its sign.
#[inline(always)]
pub fn offset(size: u32, is_positive: bool) -> i32 {
    (1 - (1 << size)) & (i32::from(is_positive) - 1)
}
