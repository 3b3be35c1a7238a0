//! Reading files wherever they lie: on a disk, in a bucket or on a web server.
//!
//! A URL travels as a path, and [`is_url`] tells the two apart. An [`Object`] is one version of a
//! file, and reading any other version through it is an error.

pub mod ahead;
pub mod disk;
pub mod entry_points;
mod find;
pub mod listing;
mod per_process;
mod reader;
#[cfg_attr(not(feature = "buckets"), path = "remote/absent.rs")]
mod remote;
pub mod wrapping;

use std::ffi::{OsStr, OsString};
use std::fmt::Display;
use std::io::{self, ErrorKind, Read};
use std::path::{Path, PathBuf};

use nix::fcntl::{PosixFadviseAdvice, posix_fadvise};
use ringfeed_source::SampleError;
use serde::{Deserialize, Serialize};

pub use self::find::find;
pub use self::reader::{Cursor, File};
use crate::sources::file::Stamp;
use crate::sources::gate::Gate;
use crate::sources::report::shown;

/// A file as it was when the trainer attached.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Object {
    pub path: OsString,
    pub size: u64,
    pub version: Version,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Version {
    Local(Stamp),
    Remote(Mark),
}

/// What a server says of an object.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Mark {
    pub tag: Tag,
    pub has_ranges: bool,
}

/// What tells one version of a remote object from another of the same size.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Tag {
    Entity(String),
    /// When it was last modified, in the server's words.
    Time(String),
    /// The server tells neither. This is drawn at each attach, so that nothing cached is used again.
    Unknown(u64),
}

#[cfg(feature = "buckets")]
impl Tag {
    /// Listings and answers differ in how they quote an ETag.
    fn entity(etag: &str) -> Tag {
        Tag::Entity(etag.trim_start_matches("W/").trim_matches('"').into())
    }
}

impl Object {
    /// The file at `path` as it is now.
    pub fn at(path: &Path, gate: &Gate) -> io::Result<Object> {
        if is_url(path) {
            return remote::head(path, gate);
        }
        let stamp = Stamp::of(&gate.open(path)?.1);
        Ok(Object { path: path.into(), size: stamp.size, version: Version::Local(stamp) })
    }

    pub fn is_remote(&self) -> bool {
        matches!(self.version, Version::Remote(_))
    }

    /// An error if a local file is no longer this version. A server checks that with each request.
    pub fn check(&self, gate: &Gate) -> io::Result<()> {
        let Version::Local(stamp) = &self.version else { return Ok(()) };
        let change = gate.change(self.path.as_ref(), stamp).map_err(removed)?;
        change.map_or(Ok(()), |change| Err(changed(change)))
    }

    /// A remote object as a file in the disk cache, which keeps it while it is open or mapped.
    pub fn local_copy(&self, gate: &Gate) -> io::Result<std::fs::File> {
        remote::local_copy(self, gate)
    }

    /// Starts fetching `bytes` of a remote object, which will be read soon.
    pub fn expect(&self, bytes: std::ops::Range<u64>) {
        if self.is_remote() {
            remote::expect(self, bytes);
        }
    }
}

impl Display for Object {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&shown(&self.path))
    }
}

/// Whether `path` starts with a scheme, such as `s3://`.
pub fn is_url(path: impl AsRef<OsStr>) -> bool {
    let bytes = path.as_ref().as_encoded_bytes();
    let scheme = bytes.iter().take_while(|byte| byte.is_ascii_alphanumeric()).count();
    scheme > 0 && bytes[scheme..].starts_with(b"://")
}

/// The URL that `written` is, or the path that it means from `base`.
pub fn from_base(base: &Path, written: &str) -> PathBuf {
    if is_url(written) { written.into() } else { base.join(written) }
}

fn changed(change: &str) -> io::Error {
    io::Error::other(format!(
        "the file was {change} after the loader attached; make a new loader to read it"
    ))
}

fn removed(error: io::Error) -> io::Error {
    if error.kind() == ErrorKind::NotFound { changed("removed") } else { error }
}

/// The most bytes that a file may have, and the key that raises that.
#[derive(Clone, Copy)]
pub struct Limit {
    pub bytes: u64,
    pub key: Option<&'static str>,
}

impl Limit {
    pub fn admit(self, size: u64) -> Result<usize, String> {
        let Limit { bytes, key } = self;
        let fitting = usize::try_from(size).ok().filter(|_| size <= bytes);
        fitting.ok_or_else(|| {
            let mend = key.map(|key| format!("; raise {key}")).unwrap_or_default();
            format!("it has {size} bytes and the limit is {bytes}{mend}")
        })
    }
}

/// Reads all of a file that no index knows, into the `room` that is given for its size.
pub fn read_whole<'a>(
    path: &Path,
    gate: &Gate,
    limit: Limit,
    room: impl FnOnce(usize) -> Result<&'a mut [u8], SampleError>,
) -> Result<(), SampleError> {
    let say = |why: &dyn Display| format!("cannot read {}: {why}", shown(path));
    let fail = |error: io::Error| SampleError::io(say(&error));
    let admit = |size| limit.admit(size).map_err(|why| SampleError::new(say(&why)));
    if is_url(path) {
        let (object, bytes) = remote::whole(path, gate).map_err(fail)?;
        let out = room(admit(object.size)?)?;
        return match bytes {
            Some(bytes) => {
                out.copy_from_slice(&bytes);
                Ok(())
            }
            None => File::open(&object, gate).and_then(|file| file.read_at(out, 0)).map_err(fail),
        };
    }
    let (mut file, metadata) = gate.open(path).map_err(fail)?;
    let size = admit(metadata.len())?;
    let read = file.read_exact(room(size)?);
    match Stamp::of(&file.metadata().map_err(fail)?).change_since(&Stamp::of(&metadata)) {
        Some(change) => Err(SampleError::io(say(&format_args!(
            "the file was {change} while it was being read"
        )))),
        None => read.map_err(fail),
    }
}

/// Sets the kernel reading `bytes` of a local file into the page cache.
fn request(file: &std::fs::File, bytes: std::ops::Range<u64>) {
    // A length of 0 would mean all the rest. A failure shows when the bytes are read.
    if let (Ok(start), Ok(len @ 1..)) = (bytes.start.try_into(), bytes.count().try_into()) {
        let _ = posix_fadvise(file, start, len, PosixFadviseAdvice::POSIX_FADV_WILLNEED);
    }
}

/// The same for all of the file at `path`, if it is local.
pub fn request_whole(path: &Path, gate: &Gate, most_bytes: u64) {
    if !is_url(path)
        && let Ok((file, metadata)) = gate.open(path)
        && metadata.len() <= most_bytes
    {
        request(&file, 0..metadata.len());
    }
}

/// Starts fetching what [`read_whole`] will soon be asked for, if it is remote.
pub fn expect_whole(path: &Path, gate: &Gate, limit: Limit) {
    if is_url(path) {
        remote::expect_whole(path, gate, limit);
    }
}

#[test]
fn only_a_scheme_makes_a_url() {
    assert!(["s3://b/k", "https://h"].iter().all(is_url));
    assert!(!["/data/s3://b", "://b", "s3:/b", "a b://c"].iter().any(is_url));
}
