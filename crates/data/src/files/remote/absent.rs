//! What a build without the cargo feature `buckets` says of URLs.

use std::fs;
use std::io;
use std::ops::Range;
use std::path::Path;

use super::listing::{Depth, Listed};
use super::{Limit, Object};
use crate::sources::gate::Gate;

fn missing() -> io::Error {
    io::Error::other("this build of ringfeed lacks the cargo feature \"buckets\", which reads URLs")
}

pub fn head(_: &Path, _: &Gate) -> io::Result<Object> {
    Err(missing())
}

pub fn list(_: &str, _: Depth, _: &Gate) -> io::Result<Vec<Listed>> {
    Err(missing())
}

pub struct Reader;

impl Reader {
    pub fn new(_: &Object, _: &Gate) -> io::Result<Reader> {
        Err(missing())
    }

    pub fn read_at(&self, _: &Object, _: &mut [u8], _: u64) -> io::Result<()> {
        Err(missing())
    }
}

pub fn expect(_: &Object, _: Range<u64>) {}

pub fn local_copy(_: &Object, _: &Gate) -> io::Result<fs::File> {
    Err(missing())
}

pub fn whole(_: &Path, _: &Gate) -> io::Result<(Object, Option<Vec<u8>>)> {
    Err(missing())
}

pub fn expect_whole(_: &Path, _: &Gate, _: Limit) {}
