//! What the sources that read whole files of samples have in common. Each is a [`Format`].
//!
//! Every file is scanned once, and the result is cached. The index is a [`packed`](super::packed)
//! list: a [`Catalog`], and then each file's own table.

mod decode;
mod held;
mod index;
mod input;
mod read;
pub mod splits;
mod tolerance;

use std::fmt::Display;
use std::io::{self, ErrorKind, Write};
use std::ops::Range;
use std::panic::{self, AssertUnwindSafe};
use std::sync::Arc;

use ringfeed_protocol::printable;
use ringfeed_protocol::spec::{SpecError, Table};
use ringfeed_source::{Field, Rows, SampleError, Source};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

pub use self::index::index;
pub use self::input::Input;
pub use self::read::open;
pub use self::tolerance::{bad_files, tolerate_bad_files};
use super::gate::Gate;
use crate::files::wrapping::{Expansion, Wrapping};
use crate::files::{File, Object};

/// A file that can be read anywhere is cut into blocks of about this size. Shuffled orders follow
/// from it, so it never changes.
pub const BLOCK_BYTES: u64 = 128 << 20;

/// A gap between two stretches of a remote file that is not worth leaving out.
const NEAR: u64 = 16 << 10;

/// A kind of file. A value holds the source's own keys.
pub trait Format: Sized + Send + Sync + 'static {
    /// Names its cached indexes. Raise its number with any change to what `scan` gives.
    const NAME: &str;
    /// Its keys, besides `kind`, `path`, `sizes` and `max_expansion`.
    const KEYS: &[&str];
    const SHELL: Shell;

    /// What `scan` tells of a file, as far as that does not grow with the file.
    type Summary: Serialize + DeserializeOwned + Send + Sync;
    /// What `read` must know of all the files together.
    type Schema: Serialize + DeserializeOwned + Send + Sync;
    /// What one reader keeps from row to row.
    type Scratch: Default;

    fn new(table: &Table) -> Result<Self, SpecError>;

    /// Whether a file in a folder is of this kind, by its name in lower case.
    fn is_data(name: &str) -> bool;

    /// Finds a file's samples. An error speaks of the file as "it".
    fn scan(&self, input: &mut Input<'_>) -> Result<Scan<Self::Summary>, Fault>;

    /// Finds the fields. There is at least one shard, and any may be empty.
    fn schema(
        &self,
        table: &Table,
        shards: &[Shard<Self::Summary>],
        warnings: &mut Vec<String>,
    ) -> Result<(Vec<Field>, Self::Schema), SpecError>;

    /// Drops what only `schema` needed, since every worker holds a copy of every summary.
    fn slim(_summary: &mut Self::Summary) {}

    /// Writes what `read` gets as the content of a block that [is coded](Block::is_coded).
    fn decode(
        &self,
        _at: At<'_, Self>,
        _file: &Arc<File>,
        _expansion: Expansion,
        _out: &mut dyn Write,
    ) -> Result<(), Fault> {
        unreachable!("a format with coded blocks decodes them")
    }

    /// Writes the sample `at` into `row`. The error is given the sample's name.
    fn read(
        &self,
        at: At<'_, Self>,
        content: Content<'_>,
        scratch: &mut Self::Scratch,
        row: usize,
        rows: &mut dyn Rows,
    ) -> Result<(), Fault>;

    /// Has `file` [request](File::request) what `read` will need of it, if that is worth a call.
    fn request(&self, _at: At<'_, Self>, _file: &File) {}

    /// The sample within its file, such as "line 3".
    fn name(&self, at: At<'_, Self>) -> String {
        format!("row {}", at.row)
    }

    /// What the values of the field `label` stand for.
    fn classes(_schema: &Self::Schema) -> &[String] {
        &[]
    }

    /// A quicker reader of the same samples, for files that are all local and plain.
    fn direct(
        _catalog: &Catalog<Self>,
        _gate: &Gate,
    ) -> Result<Option<Box<dyn Source>>, SampleError> {
        Ok(None)
    }
}

/// What may lie around a format's content.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Shell {
    Nothing,
    /// gzip or zstd.
    Compression,
    /// Those, and UTF-16.
    Text,
}

pub struct Scan<S> {
    pub summary: S,
    /// Whatever grows with the file. All workers map one copy, at any alignment.
    pub table: Vec<u8>,
    pub blocks: Vec<Block>,
    /// Each is given the file's name.
    pub warnings: Vec<String>,
}

/// Consecutive samples that are cheap to read together.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Block {
    pub rows: u64,
    /// Where they lie in the file, for fetching ahead.
    pub bytes: Vec<Range<u64>>,
    /// Whether they must go through [`Format::decode`].
    pub is_coded: bool,
}

impl Block {
    /// Adds a sample that lies at `bytes` to the last of `blocks`, or to a new one if that is full.
    pub fn add(blocks: &mut Vec<Block>, bytes: Range<u64>) {
        match blocks.last_mut().map(|last| (&mut last.rows, &mut last.bytes[..])) {
            Some((rows, [all])) if bytes.start.saturating_sub(all.start) < BLOCK_BYTES => {
                (*rows, *all) = (*rows + 1, all.start.min(bytes.start)..all.end.max(bytes.end));
            }
            _ => blocks.push(Block { rows: 1, bytes: vec![bytes], is_coded: false }),
        }
    }
}

/// Sorts `ranges`, and joins those that are so near that one request for both is cheaper.
pub fn join_near(ranges: &mut Vec<Range<u64>>) {
    ranges.sort_unstable_by_key(|range| range.start);
    ranges.dedup_by(|next, kept| {
        let is_near = next.start <= kept.end.saturating_add(NEAR);
        kept.end = if is_near { kept.end.max(next.end) } else { kept.end };
        is_near
    });
}

/// One file of a source.
#[derive(Serialize, Deserialize)]
pub struct Shard<S> {
    pub object: Object,
    pub summary: S,
    /// A wrapped file is one block.
    pub blocks: Vec<Block>,
    wrapping: Wrapping,
    /// Tells it from other files wherever it lies. Saved states hold it.
    fingerprint: u64,
}

impl<S> Shard<S> {
    pub fn rows(&self) -> u64 {
        self.blocks.iter().map(|block| block.rows).fold(0, u64::saturating_add)
    }

    fn needs_decoding(&self) -> bool {
        !self.wrapping.is_plain() || self.blocks.iter().any(|block| block.is_coded)
    }
}

/// The part of an index that does not grow with the number of samples.
#[derive(Serialize, Deserialize)]
#[serde(bound = "")]
pub struct Catalog<F: Format> {
    pub shards: Vec<Shard<F::Summary>>,
    pub fields: Vec<Field>,
    pub schema: F::Schema,
    warnings: Vec<String>,
}

/// Where a sample is, with all that is known of its file.
pub struct At<'a, F: Format> {
    pub catalog: &'a Catalog<F>,
    /// The file's place among the shards.
    pub shard: usize,
    pub summary: &'a F::Summary,
    pub table: &'a [u8],
    /// Counted within the file.
    pub block: usize,
    pub row: u64,
    pub row_in_block: u64,
}

impl<F: Format> Clone for At<'_, F> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<F: Format> Copy for At<'_, F> {}

/// The bytes that a sample is read from: its file's content, or what its block was decoded to.
#[derive(Clone, Copy)]
pub enum Content<'a> {
    File(&'a File),
    /// They start on a page.
    Decoded(&'a [u8]),
}

impl<'a> Content<'a> {
    pub fn read_at(self, out: &mut [u8], offset: u64) -> io::Result<()> {
        match self {
            Content::File(file) => file.read_at(out, offset),
            Content::Decoded(all) => part(all, offset, out.len()).map(|it| out.copy_from_slice(it)),
        }
    }

    /// `len` bytes at `offset`, which are copied into `scratch` only if they must be.
    pub fn get(self, offset: u64, len: usize, scratch: &'a mut Vec<u8>) -> io::Result<&'a [u8]> {
        match self {
            Content::File(file) if len as u64 <= file.object.size => {
                scratch.resize(len.max(scratch.len()), 0);
                file.read_at(&mut scratch[..len], offset).map(|()| &scratch[..len])
            }
            Content::File(_) => part(&[], offset, len),
            Content::Decoded(all) => part(all, offset, len),
        }
    }
}

fn part(all: &[u8], offset: u64, len: usize) -> io::Result<&[u8]> {
    let bytes = usize::try_from(offset).ok().and_then(|offset| all.get(offset..)?.get(..len));
    bytes.ok_or_else(|| io::Error::new(ErrorKind::UnexpectedEof, "the file is cut short"))
}

/// Why a file or a sample cannot be read. A format need not tell a failed read from damaged data:
/// the file is asked afterwards.
pub enum Fault {
    Data(String),
    /// Already names the sample.
    Named(SampleError),
}

impl From<String> for Fault {
    fn from(why: String) -> Fault {
        Fault::Data(why)
    }
}

impl From<&str> for Fault {
    fn from(why: &str) -> Fault {
        Fault::Data(why.into())
    }
}

impl From<io::Error> for Fault {
    fn from(error: io::Error) -> Fault {
        Fault::Data(error.to_string())
    }
}

impl From<SampleError> for Fault {
    fn from(error: SampleError) -> Fault {
        Fault::Named(error)
    }
}

impl Display for Fault {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            // Decoders quote what they found.
            Fault::Data(why) => f.write_str(&printable(why)),
            Fault::Named(error) => error.fmt(f),
        }
    }
}

/// Runs a format's library, which may panic on a damaged file.
fn guarded<T>(work: impl FnOnce() -> Result<T, Fault>) -> Result<T, Fault> {
    panic::catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(|cause| {
        let text = cause.downcast_ref::<String>().map(String::as_str);
        let text = text.or(cause.downcast_ref::<&str>().copied()).unwrap_or("its reader failed");
        Err(format!("it is damaged ({text})").into())
    })
}

/// Whether `name` has one of `endings`, perhaps before that of a compression.
pub fn has_ending(name: &str, endings: &[&str]) -> bool {
    endings.iter().any(|ending| bare(name).ends_with(ending))
}

/// `name` without the ending of a compression.
fn bare(name: &str) -> &str {
    [".gz", ".zst", ".zstd"].iter().find_map(|ending| name.strip_suffix(ending)).unwrap_or(name)
}
