//! Records kept in a temporary file, so that a part may be larger than memory.
//!
//! The file has no name, so it goes with its process. It is used in pages, which a part gives back
//! for the next, so it is never larger than the most that was held at once.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

use crate::SampleError;

const PAGE: usize = 64 << 10;

#[derive(Default)]
pub struct Spill {
    file: Option<File>,
    pages: u64,
    /// The offsets of the pages that no part has.
    free: Vec<u64>,
}

/// One part's records, end to end.
#[derive(Default)]
pub struct Stored {
    /// The offset in the file of each full page.
    pages: Vec<u64>,
    /// What follows them.
    tail: Vec<u8>,
    ends: Vec<usize>,
}

fn explain(error: io::Error) -> SampleError {
    SampleError::io(format!(
        "cannot keep records in {}: {error}; set TMPDIR to a folder with room",
        std::env::temp_dir().display()
    ))
}

impl Spill {
    fn file(&mut self) -> io::Result<&File> {
        match &mut self.file {
            Some(file) => Ok(file),
            none => Ok(none.insert(tempfile::tempfile()?)),
        }
    }

    pub fn push(&mut self, stored: &mut Stored, mut record: &[u8]) -> Result<(), SampleError> {
        while let Some((fits, rest)) = record.split_at_checked(PAGE - stored.tail.len()) {
            stored.tail.extend_from_slice(fits);
            self.flush(stored)?;
            record = rest;
        }
        stored.tail.extend_from_slice(record);
        stored.ends.push(stored.pages.len() * PAGE + stored.tail.len());
        Ok(())
    }

    /// Call it after a part's last record.
    pub fn finish(&mut self, stored: &mut Stored) -> Result<(), SampleError> {
        self.flush(stored)?;
        stored.tail = Vec::new();
        stored.ends.shrink_to_fit();
        Ok(())
    }

    fn flush(&mut self, stored: &mut Stored) -> Result<(), SampleError> {
        let offset = self.free.last().copied().unwrap_or(self.pages * PAGE as u64);
        self.file().and_then(|file| file.write_all_at(&stored.tail, offset)).map_err(explain)?;
        self.pages += u64::from(self.free.pop().is_none());
        stored.pages.push(offset);
        stored.tail.clear();
        Ok(())
    }

    /// Replaces `out` by a record of a finished part.
    pub fn get(
        &mut self,
        stored: &Stored,
        record: usize,
        out: &mut Vec<u8>,
    ) -> Result<(), SampleError> {
        let start = record.checked_sub(1).map_or(0, |before| stored.ends[before]);
        out.resize(stored.ends[record] - start, 0);
        let (file, mut done) = (self.file().map_err(explain)?, 0);
        while done < out.len() {
            let (page, within) = ((start + done) / PAGE, (start + done) % PAGE);
            let count = (PAGE - within).min(out.len() - done);
            let offset = stored.pages[page] + within as u64;
            file.read_exact_at(&mut out[done..][..count], offset).map_err(explain)?;
            done += count;
        }
        Ok(())
    }

    pub fn release(&mut self, stored: Stored) {
        self.free.extend(stored.pages);
    }

    #[cfg(test)]
    pub fn bytes(&self) -> u64 {
        self.file.as_ref().map_or(0, |file| file.metadata().unwrap().len())
    }
}
