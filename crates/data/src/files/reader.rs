//! An open [`Object`].

use std::fs;
use std::io::{self, ErrorKind, Read, Seek, SeekFrom};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::sync::{Arc, Mutex, PoisonError};

use super::{Object, Version, changed, remote, removed};
use crate::sources::file::Stamp;
use crate::sources::gate::Gate;

/// How far ahead of a [`Cursor`] a remote object is fetched, and in what steps.
const AHEAD: u64 = 32 << 20;
const STEP: u64 = 4 << 20;

pub struct File {
    pub object: Object,
    /// A local file's change time, which moves even where a tool puts the modification time back.
    pub touched: Option<(i64, i64)>,
    way: Way,
    failure: Mutex<Option<String>>,
}

enum Way {
    Local(fs::File),
    Remote(remote::Reader),
}

impl File {
    pub fn open(object: &Object, gate: &Gate) -> io::Result<File> {
        let (way, touched) = match &object.version {
            Version::Local(stamp) => {
                let (file, metadata) = gate.open(object.path.as_ref()).map_err(removed)?;
                if let Some(change) = Stamp::of(&metadata).change_since(stamp) {
                    return Err(changed(change));
                }
                (Way::Local(file), Some((metadata.ctime(), metadata.ctime_nsec())))
            }
            Version::Remote(_) => (Way::Remote(remote::Reader::new(object, gate)?), None),
        };
        Ok(File { object: object.clone(), touched, way, failure: Mutex::default() })
    }

    /// Fills `out` from `offset`. To read past the end is a fault in the data.
    pub fn read_at(&self, out: &mut [u8], offset: u64) -> io::Result<()> {
        if offset.checked_add(out.len() as u64).is_none_or(|end| end > self.object.size) {
            return Err(io::Error::new(ErrorKind::UnexpectedEof, "the file is cut short"));
        }
        let read = match &self.way {
            Way::Local(file) => file.read_exact_at(out, offset),
            Way::Remote(reader) => reader.read_at(&self.object, out, offset),
        };
        read.inspect_err(|error| {
            *self.failure.lock().unwrap_or_else(PoisonError::into_inner) = Some(error.to_string());
        })
    }

    pub fn request(&self, bytes: std::ops::Range<u64>) {
        if let Way::Local(file) = &self.way {
            super::request(file, bytes);
        }
    }

    /// Why what was just read cannot be trusted, if so. Decoders make a failed read look like
    /// damaged data, so ask this before believing them.
    pub fn trouble(&self, gate: &Gate) -> Option<String> {
        let failure = self.failure.lock().unwrap_or_else(PoisonError::into_inner).take();
        self.object.check(gate).err().map(|change| change.to_string()).or(failure)
    }

    pub fn cursor(self: &Arc<File>) -> Cursor {
        Cursor { file: Arc::clone(self), position: 0, expected: u64::MAX }
    }
}

/// A position in a file. It has no buffer.
pub struct Cursor {
    file: Arc<File>,
    position: u64,
    /// What lies before this has been asked for.
    expected: u64,
}

impl Cursor {
    /// For reading on to the end: a remote object is fetched ahead.
    pub fn reading_ahead(self) -> Cursor {
        Cursor { expected: 0, ..self }
    }
}

impl Read for Cursor {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        let size = self.file.object.size;
        let count = size.saturating_sub(self.position).min(out.len() as u64) as usize;
        if count == 0 {
            return Ok(0);
        }
        if self.expected < size.min(self.position + AHEAD) {
            let start = self.position / STEP * STEP;
            let end = (start + AHEAD + STEP).min(size);
            self.file.object.expect(self.expected.max(start)..end);
            self.expected = end;
        }
        self.file.read_at(&mut out[..count], self.position)?;
        self.position += count as u64;
        Ok(count)
    }
}

impl Seek for Cursor {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        let position = match to {
            SeekFrom::Start(offset) => Some(offset),
            SeekFrom::End(offset) => self.file.object.size.checked_add_signed(offset),
            SeekFrom::Current(offset) => self.position.checked_add_signed(offset),
        };
        self.position =
            position.ok_or_else(|| io::Error::other("an offset is outside the file"))?;
        Ok(self.position)
    }
}
