//! What a build without the cargo feature `buckets` says of URLs.

use std::fs;
use std::io;
use std::ops::Range;
use std::path::Path;

use super::{Limit, Object};
use crate::sources::gate::Gate;

fn missing() -> io::Error {
    io::Error::other("this build of ringfeed lacks the cargo feature \"buckets\", which reads URLs")
}

pub fn head(_: &Path, _: &Gate) -> io::Result<Object> {
    Err(missing())
}

/// The objects that a URL names: itself, a glob's matches, or a folder's files that are `is_data`.
pub fn find(_: &str, _: &Gate, _: fn(&str) -> bool) -> io::Result<Vec<Object>> {
    Err(missing())
}

/// Reads one object.
pub struct Reader;

impl Reader {
    pub fn new(_: &Object, _: &Gate) -> io::Result<Reader> {
        Err(missing())
    }

    /// Fills `out` from `offset`. The bytes are inside the object.
    pub fn read_at(&self, _: &Object, _: &mut [u8], _: u64) -> io::Result<()> {
        Err(missing())
    }
}

pub fn expect(_: &Object, _: Range<u64>) {}

/// A local copy of the object. One over `limit` is an error of the kind `FileTooLarge`.
pub fn whole(_: &Path, _: &Gate, _: Limit) -> io::Result<(fs::File, fs::Metadata)> {
    Err(missing())
}

pub fn expect_whole(_: &Path, _: &Gate, _: Limit) {}
