//! A list of numbers that is read in place, from bytes that processes share.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

const WORD: usize = size_of::<u64>();

/// Little-endian `u64`s, at any alignment.
#[derive(Clone)]
pub struct Words {
    blob: Arc<dyn AsRef<[u8]> + Send + Sync>,
    range: Range<usize>,
}

impl Words {
    pub fn new(blob: Arc<dyn AsRef<[u8]> + Send + Sync>, range: Range<usize>) -> Option<Words> {
        (*blob).as_ref().get(range.clone())?;
        Some(Words { blob, range })
    }

    pub fn of(numbers: &[u64]) -> Words {
        let mut bytes = Vec::new();
        Words::write(&mut bytes, numbers);
        Words { range: 0..bytes.len(), blob: Arc::new(bytes) }
    }

    pub fn write(out: &mut Vec<u8>, numbers: &[u64]) {
        out.extend(numbers.iter().flat_map(|number| number.to_le_bytes()));
    }

    pub fn all(&self) -> &[[u8; WORD]] {
        (*self.blob).as_ref()[self.range.clone()].as_chunks().0
    }

    /// Cuts off the first `count`.
    pub fn take(&mut self, count: u64) -> Option<Words> {
        let bytes = usize::try_from(count).ok()?.checked_mul(WORD)?;
        let end = self.range.start.checked_add(bytes).filter(|&end| end <= self.range.end)?;
        let start = std::mem::replace(&mut self.range.start, end);
        Some(Words { blob: Arc::clone(&self.blob), range: start..end })
    }

    pub fn take_array<const N: usize>(&mut self) -> Option<[u64; N]> {
        Some(self.take(N as u64)?.all().first_chunk()?.map(u64::from_le_bytes))
    }
}

impl fmt::Debug for Words {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "[{} words]", self.all().len())
    }
}
