//! Reading the samples of an indexed folder.

use std::ffi::OsStr;
use std::fmt::Display;
use std::io::{ErrorKind, Read};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use ringfeed_protocol::spec::Table;
use ringfeed_source::{DType, Field, Index, Rows, SampleError, Source};

use super::packed::Packed;
use super::{Summary, edits};
use crate::sources::file::Stamp;
use crate::sources::gate::Gate;
use crate::sources::report::shown;
use crate::sources::{Builtin, Opened, decode};

const FILE: usize = 0;
const LABEL: usize = 1;

pub fn open(table: &Table, index: Index, gate: &Gate) -> Opened {
    let summary = decode(table, Packed::new((*index).as_ref()).get(0).unwrap_or_default())?;
    let fields = [Field::bytes(super::medium(table).field), Field::fixed("label", DType::I64, &[])];
    Ok(Box::new(Folder { fields, summary, index, gate: gate.clone() }))
}

struct Folder {
    fields: [Field; 2],
    summary: Summary,
    index: Index,
    gate: Gate,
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
        let (size, limit) = (stamp.size, self.summary.max_file_size);
        if size > limit {
            return Err(SampleError::new(say(&format_args!(
                "it has {size} bytes and the limit is {limit}; raise source.max_file_size"
            ))));
        }
        let read = file.read_exact(rows.row(row, FILE, &[size as usize])?);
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
        (0..self.len()).for_each(|index| visit(&self.locate(index).0));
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
        for (row, &index) in indices.iter().enumerate() {
            let (path, label) = self.locate(index);
            if rows.wants(FILE) {
                self.read(&path, row, rows)?;
            }
            rows.row(row, LABEL, &[])?.copy_from_slice(&(label as i64).to_ne_bytes());
        }
        Ok(())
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
