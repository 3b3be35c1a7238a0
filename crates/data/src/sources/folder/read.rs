//! Reading the samples of an indexed folder.

use std::ffi::OsStr;
use std::fmt::Display;
use std::io::{ErrorKind, Read};
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use ringfeed_protocol::spec::Table;
use ringfeed_source::{DType, Field, Index, Lookahead, Rows, SampleError, Source};

use super::{Summary, edits};
use crate::files::{self, File, Limit, Object, is_url};
use crate::sources::file::Stamp;
use crate::sources::gate::Gate;
use crate::sources::packed::Packed;
use crate::sources::report::shown;
use crate::sources::{Builtin, CLASS_FIELD, Opened, decode, try_decode};

const FILE: usize = 0;
const LABEL: usize = 1;

/// How many remote files are fetched ahead of one who reads in order.
const AHEAD: u64 = 128;

pub fn open(table: &Table, index: Index, gate: &Gate) -> Opened {
    let summary: Summary = decode(table, head(&index).get(0).unwrap_or_default())?;
    let is_remote = summary.runs.iter().any(|run| is_url(&run.folder));
    let fields =
        [Field::bytes(super::medium(table).field), Field::fixed(CLASS_FIELD, DType::I64, &[])];
    Ok(Box::new(Folder { fields, summary, index, gate: gate.clone(), is_remote, expected: 0..0 }))
}

fn head(index: &Index) -> Packed<'_> {
    Packed::new(Packed::new((**index).as_ref()).get(0).unwrap_or_default())
}

struct Folder {
    fields: [Field; 2],
    summary: Summary,
    index: Index,
    gate: Gate,
    /// Whether any file is.
    is_remote: bool,
    /// From the sample after the latest one read, those that have been asked for.
    expected: Range<u64>,
}

impl Folder {
    /// The path and the label of a sample.
    fn locate(&self, index: u64) -> (PathBuf, usize) {
        let section = self.summary.runs.partition_point(|run| run.start <= index);
        let run = &self.summary.runs[section - 1];
        let files = Packed::new((*self.index).as_ref()).get(section).map(Packed::new);
        let name = files.and_then(|files| files.get((index - run.start) as usize));
        let name = OsStr::from_bytes(name.expect("the index has a name for every sample"));
        (Path::new(&run.folder).join(name), run.label)
    }

    /// A sample's file as it was listed, if it is remote.
    fn object(&self, index: u64) -> Option<Object> {
        let runs = self.is_remote.then_some(&self.summary.runs)?;
        let section = runs.partition_point(|run| run.start <= index);
        let versions = Packed::new(head(&self.index).get(section)?);
        let stored = versions.get((index - runs[section - 1].start) as usize)?;
        let (size, version) = try_decode(stored).ok()?;
        Some(Object { path: self.locate(index).0.into(), size, version })
    }

    fn fetch(&self, indices: impl IntoIterator<Item = u64>) {
        let objects = indices.into_iter().filter_map(|index| self.object(index));
        objects
            .filter(|it| it.size <= self.summary.max_file_size)
            .for_each(|it| it.expect(0..it.size));
    }

    /// Fetches ahead of one who reads in order, as the length index does. It is not told what comes.
    fn follow(&mut self, indices: &[u64]) {
        let (Some(&first), Some(&last)) = (indices.first(), indices.last()) else { return };
        let is_next = first == self.expected.start && first > 0;
        let (from, mut end) = (if is_next { self.expected.end } else { first }, last + 1);
        if indices.is_sorted_by(|a, b| a + 1 == *b) && (is_next || indices.len() > 1) {
            end = (end + if is_next { AHEAD } else { 0 }).min(self.summary.len);
            self.fetch(from..end);
        }
        self.expected = last + 1..end;
    }

    fn limit(&self) -> Limit {
        Limit { bytes: self.summary.max_file_size, key: Some("source.max_file_size") }
    }

    fn download(
        &self,
        object: &Object,
        row: usize,
        rows: &mut dyn Rows,
    ) -> Result<(), SampleError> {
        let say = |why: &dyn Display| format!("cannot read {object}: {why}");
        let size = self.limit().admit(object.size).map_err(|why| SampleError::new(say(&why)))?;
        let out = rows.row(row, FILE, &[size])?;
        let read = File::open(object, &self.gate).and_then(|file| file.read_at(out, 0));
        read.map_err(|error| SampleError::io(say(&error)))
    }

    fn read(&self, path: &Path, row: usize, rows: &mut dyn Rows) -> Result<(), SampleError> {
        let say = |why: &dyn Display| format!("cannot read {}: {why}", shown(path));
        let fail = |why: &dyn Display| SampleError::io(say(why));
        let (mut file, metadata) = self.gate.open(path).map_err(|error| match error.kind() {
            ErrorKind::NotFound if self.gate.exists(path).unwrap_or(false) => {
                fail(&"it is a link to nothing")
            }
            ErrorKind::NotFound => fail(&"the file was removed after the loader attached"),
            _ => fail(&error),
        })?;
        let edit = edits::since(self.summary.attached, &self.gate, path, (&file, &metadata));
        if let Some(edit) = edit.map_err(|error| fail(&error))? {
            return Err(fail(&format_args!(
                "the file was {edit} after the loader attached; make a new loader to read it"
            )));
        }
        let stamp = Stamp::of(&metadata);
        let size = self.limit().admit(stamp.size).map_err(|why| SampleError::new(say(&why)))?;
        let read = file.read_exact(rows.row(row, FILE, &[size])?);
        let after = Stamp::of(&file.metadata().map_err(|error| fail(&error))?);
        match after.change_since(&stamp) {
            Some(change) => {
                Err(fail(&format_args!("the file was {change} while it was being read")))
            }
            None => read.map_err(|error| fail(&error)),
        }
    }
}

impl Builtin for Folder {
    fn files(&self, visit: &mut dyn FnMut(&Path)) {
        let paths = (0..self.len()).map(|index| self.locate(index).0);
        paths.filter(|path| !is_url(path)).for_each(|path| visit(&path));
    }

    fn remote_objects(&self, visit: &mut dyn FnMut(&Object)) {
        (0..self.len()).filter_map(|index| self.object(index)).for_each(|object| visit(&object));
    }
}

impl Source for Folder {
    fn fields(&self) -> &[Field] {
        &self.fields
    }

    fn len(&self) -> u64 {
        self.summary.len
    }

    fn get_into(&mut self, indices: &[u64], rows: &mut dyn Rows) -> Result<(), SampleError> {
        if self.is_remote && rows.wants(FILE) {
            self.follow(indices);
        }
        for (row, &index) in indices.iter().enumerate() {
            let (path, label) = self.locate(index);
            if rows.wants(FILE) {
                match self.object(index) {
                    Some(object) => self.download(&object, row, rows)?,
                    None => self.read(&path, row, rows)?,
                }
            }
            rows.row(row, LABEL, &[])?.copy_from_slice(&(label as i64).to_ne_bytes());
        }
        Ok(())
    }

    fn lookahead(&self) -> Lookahead {
        Lookahead { each: self.is_remote, block_rows: 0 }
    }

    fn expect(&mut self, indices: &[u64]) {
        self.fetch(indices.iter().copied());
    }

    fn request(&mut self, index: u64) {
        files::request_whole(&self.locate(index).0, &self.gate, self.summary.max_file_size);
    }

    fn name(&self, index: u64) -> String {
        shown(self.locate(index).0)
    }

    fn classes(&self) -> &[String] {
        &self.summary.classes
    }

    fn warnings(&self) -> Vec<String> {
        self.summary.warnings.clone()
    }
}
