//! `load_file`: a text field that holds a path or a URL becomes the bytes of that file.

use std::ffi::OsStr;
use std::fmt::Write;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use ringfeed_array::{Field, FieldKind};
use ringfeed_protocol::spec::{Entry, SpecError, Table};
use ringfeed_source::SampleError;

use super::graph::{Fit, Graph, Value, Work};
use super::op::{Fault, Input, Op};
use super::store::Output;
use crate::files::{self, Limit, is_url};
use crate::sources::DEFAULT_MAX_FILE_SIZE;
use crate::sources::gate::Gate;

/// In bytes. A signed URL may be longer than any path.
const MAX_PATH: usize = 8192;

pub struct LoadFile {
    gate: Gate,
    limit: Limit,
    field: String,
}

pub fn add(keys: &Table<'_>, graph: &mut Graph) -> Result<(), SpecError> {
    let path = graph.choose(keys, &["max_file_size"], "text that names a file", |value| {
        if value.field.kind == FieldKind::Text { Fit::Usual } else { Fit::No }
    })?;
    let bytes = keys.or("max_file_size", DEFAULT_MAX_FILE_SIZE, Entry::size)?;
    let (limit, field) =
        (Limit { bytes, key: Some("max_file_size") }, path.value.field.name.clone());
    let file = Value { field: Field::bytes(&field), layout: None };
    let op = LoadFile { gate: graph.gate.clone(), limit, field };
    graph.add(keys, path, file, Work::Load(Box::new(op)))
}

impl LoadFile {
    /// The file that `written` means in `manifest`, if it can mean one.
    pub fn locate(&self, written: &[u8], manifest: Option<&Path>) -> Option<PathBuf> {
        if !(1..=MAX_PATH).contains(&written.len()) || written.contains(&0) {
            return None;
        }
        let path = Path::new(OsStr::from_bytes(written));
        Some(match manifest {
            _ if is_url(path) || path.is_absolute() => path.into(),
            Some(url) if is_url(url) => beside(url.to_str()?, path.to_str()?).into(),
            _ => manifest.and_then(Path::parent).unwrap_or(self.gate.base()).join(path),
        })
    }

    /// Starts fetching `path`, if it is remote.
    pub fn expect(&self, path: &Path) {
        files::expect_whole(path, &self.gate, self.limit);
    }

    /// Sets the kernel reading it, if it is local.
    pub fn request(&self, path: &Path) {
        files::request_whole(path, &self.gate, self.limit.bytes);
    }
}

/// The URL of the file at `relative` to the one at `url`, as if both lay on a disk.
fn beside(url: &str, relative: &str) -> String {
    // A key in a bucket has no query and no escapes.
    let is_web = url.starts_with("http");
    let url = url.split(['?', '#']).next().filter(|_| is_web).unwrap_or(url);
    // The first three are the scheme, nothing and the host.
    let mut parts = Vec::from_iter(url.split('/').map(String::from));
    parts.truncate((parts.len() - 1).max(3));
    for name in relative.split('/') {
        match name {
            "" | "." => {}
            ".." => parts.truncate((parts.len() - 1).max(3)),
            _ if is_web => parts.push(escaped(name)),
            _ => parts.push(name.into()),
        }
    }
    parts.join("/")
}

fn escaped(name: &str) -> String {
    name.bytes().fold(String::new(), |mut text, byte| {
        if byte.is_ascii_alphanumeric() || b"-._~".contains(&byte) {
            text.push(byte.into());
        } else {
            // Writing to a string cannot fail.
            let _ = write!(text, "%{byte:02X}");
        }
        text
    })
}

impl Op for LoadFile {
    fn run(&mut self, input: Input<'_>, output: Output<'_>) -> Result<(), Fault> {
        let (source, sample) = (input.source, input.samples[0]);
        let path = self.locate(input.bytes, source.origin(sample)).ok_or_else(|| {
            let field = &self.field;
            let why =
                format!("field \"{field}\" is empty, has a NUL or is over {MAX_PATH} bytes long");
            Fault::Data { verb: "find the file of", why }
        })?;
        let named = |error: SampleError| {
            error.reworded(|why| format!("{why} (named by {})", source.name(sample)))
        };
        let read = files::read_whole(&path, &self.gate, self.limit, |size| output.room(&[size]));
        Ok(read.map_err(named)?)
    }
}

#[test]
fn a_path_beside_a_url_keeps_to_its_host() {
    let signed = "https://me@host/set/list.jsonl?sign=a/b";
    assert_eq!(beside(signed, "./a//b #1%.wav"), "https://me@host/set/a/b%20%231%25.wav");
    assert_eq!(beside(signed, "../../../x"), "https://me@host/x");
    assert_eq!(beside("https://host", "x"), "https://host/x");
    assert_eq!(beside("s3://bucket/a?/b/list", "../c d?"), "s3://bucket/a?/c d?");
}
