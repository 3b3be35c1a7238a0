//! Scratch memory that is reused from sample to sample.

use bytemuck::Pod;

/// A buffer above this size is given back after each group, so one giant sample leaves no mark.
pub const KEPT_BYTES: usize = 8 << 20;

/// Memory that is aligned for every dtype. It holds stale bytes, which no result may depend on.
#[derive(Default)]
pub struct Buffer {
    words: Vec<u64>,
}

impl Buffer {
    /// Room for `len` elements. What the buffer held is lost if it has to grow.
    pub fn room<T: Pod>(&mut self, len: usize) -> &mut [T] {
        let words = (len * size_of::<T>()).div_ceil(size_of::<u64>());
        if words > self.words.len() {
            // Freed first, so that the old and the new are never held together.
            self.words = Vec::new();
            self.words = vec![0; words + words / 8];
        }
        &mut bytemuck::cast_slice_mut(&mut self.words[..words])[..len]
    }

    /// Room for `len` bytes after the first `kept`, which stay as they are.
    pub fn room_after(&mut self, kept: usize, len: usize) -> &mut [u8] {
        if kept == 0 {
            return self.room(len);
        }
        let words = (kept + len).div_ceil(size_of::<u64>());
        if words > self.words.len() {
            self.words.resize(words, 0);
        }
        &mut bytemuck::cast_slice_mut(&mut self.words)[kept..][..len]
    }

    /// All that the buffer holds, which is at least what [`room`](Buffer::room) last gave.
    pub fn all<T: Pod>(&self) -> &[T] {
        bytemuck::cast_slice(&self.words)
    }

    /// Frees the memory if it is too much to keep.
    pub fn trim(&mut self) {
        if size_of_val(&self.words[..]) > KEPT_BYTES {
            self.words = Vec::new();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_giant_buffer_is_freed() {
        let mut buffer = Buffer::default();
        buffer.room::<u8>(1 << 20)[5] = 7;
        buffer.trim();
        assert_eq!(buffer.room::<u8>(6)[5], 7);
        buffer.room::<u8>(KEPT_BYTES + 1);
        buffer.trim();
        assert!(buffer.all::<u8>().is_empty());
    }
}
