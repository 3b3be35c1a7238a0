//! Reading the rows of one field from its files.

mod spans;

use std::fmt::Display;
use std::fs::File;
use std::io;

use ringfeed_source::SampleError;

pub use self::spans::Span;
use super::header::Header;
use super::mapping::{self, Mapping};
use super::readahead::Readahead;
use super::watch::Watch;
use super::{Part, convert, copy};
use crate::files::Version;
use crate::sources::file::Stamp;
use crate::sources::gate::Gate;
use crate::sources::parallel;
use crate::sources::starts::Starts;

/// The most files that a field keeps mapped. By default a process may have 65,530 mappings.
pub const MAX_MAPPED: usize = 8192;

/// The most rows read at a time, which bounds the files that must be mapped at once.
const GROUP_ROWS: usize = 4096;

/// Each shuffled row of a huge file leaves a page table behind, which only unmapping frees. Files
/// that exceed memory are unmapped after this many rows.
const ROWS_PER_MAPPING: usize = 4096;

/// Where a sample is.
#[derive(Clone, Copy)]
struct Place {
    part: usize,
    row: usize,
}

pub struct Column {
    gate: Gate,
    parts: Vec<Part>,
    /// The rows of each part.
    starts: Starts,
    /// One for each part, made when it is first read.
    mappings: Vec<Option<Mapping>>,
    mapped: usize,
    /// These keep the copies of remote parts in the disk cache.
    _pins: Vec<Mapping>,
    rows_since_unmapping: usize,
    /// One for each part, as far as descriptors allow. A field with one file has none.
    watches: Vec<Option<Watch>>,
    readahead: Readahead,
    /// The rows being read.
    places: Vec<Place>,
    /// The parts that hold them, each once.
    touched: Vec<usize>,
    is_touched: Vec<bool>,
}

impl Column {
    pub fn open(parts: Vec<Part>, gate: &Gate) -> Result<Column, SampleError> {
        Column::for_spans(parts, 1, gate)
    }

    /// A column from which about `span_rows` consecutive rows are read at a time.
    pub fn for_spans(
        parts: Vec<Part>,
        span_rows: usize,
        gate: &Gate,
    ) -> Result<Column, SampleError> {
        parts.iter().try_for_each(|part| part.check_path(gate))?;
        let remote = Vec::from_iter(parts.iter().filter(|part| part.object.is_remote()));
        let pins = parallel::try_map(&remote, |part| part.map(gate).map(|(mapping, _)| mapping))?;
        let bytes = parts.iter().map(|part| part.object.size).fold(0, u64::saturating_add);
        Ok(Column {
            gate: gate.clone(),
            starts: Starts::of(parts.iter().map(|part| part.header.rows)),
            mappings: parts.iter().map(|_| None).collect(),
            mapped: 0,
            _pins: pins,
            rows_since_unmapping: 0,
            watches: parts.iter().map(|_| None).collect(),
            readahead: Readahead::new(parts[0].header.row_bytes.saturating_mul(span_rows), bytes),
            places: Vec::new(),
            touched: Vec::new(),
            is_touched: vec![false; parts.len()],
            parts,
        })
    }

    pub fn parts(&self) -> &[Part] {
        &self.parts
    }

    pub fn name(&self, index: u64) -> String {
        let Place { part, row } = locate(&self.starts, index);
        format!("row {row} of {}", self.parts[part].object)
    }

    pub fn read(&mut self, indices: &[u64], out: &mut [u8]) -> Result<(), SampleError> {
        let row_bytes = self.parts[0].header.row_bytes;
        if row_bytes == 0 {
            return Ok(());
        }
        let outs =
            out[..indices.len() * row_bytes].chunks_mut(row_bytes.saturating_mul(GROUP_ROWS));
        for (indices, out) in indices.chunks(GROUP_ROWS).zip(outs) {
            self.find(indices);
            self.map()?;
            let disk_reads = self.readahead.disk_reads();
            if self.readahead.is_due() {
                self.request();
            }
            mapping::guarded(&self.mappings, || self.fill(out));
            self.readahead.learn(disk_reads);
            self.verify()?;
        }
        Ok(())
    }

    fn find(&mut self, indices: &[u64]) {
        self.places.clear();
        self.places.extend(indices.iter().map(|&index| locate(&self.starts, index)));
        self.touch();
    }

    fn touch(&mut self) {
        self.touched.drain(..).for_each(|part| self.is_touched[part] = false);
        for &Place { part, .. } in &self.places {
            if !self.is_touched[part] {
                self.is_touched[part] = true;
                self.touched.push(part);
            }
        }
    }

    fn map(&mut self) -> Result<(), SampleError> {
        if self.readahead.exceeds_memory() {
            if self.rows_since_unmapping >= ROWS_PER_MAPPING {
                self.mappings.fill_with(|| None);
                (self.mapped, self.rows_since_unmapping) = (0, 0);
            }
            self.rows_since_unmapping += self.places.len();
        }
        for &part in &self.touched {
            if self.mappings[part].as_ref().is_some_and(|mapping| !mapping.has_failed()) {
                continue;
            }
            if self.mapped >= MAX_MAPPED {
                // In a shuffled order, no file is likelier than another to be needed next.
                let idle =
                    self.mappings.iter_mut().zip(&self.is_touched).filter(|(_, used)| !**used);
                self.mapped -=
                    idle.filter_map(|(idle, _)| idle.take()).take(MAX_MAPPED / 8).count();
            }
            let (mapping, file) = self.parts[part].map(&self.gate)?;
            if self.parts.len() > 1 && !self.parts[part].object.is_remote() {
                // Looking at the path after the watch has begun leaves no moment unwatched.
                let watch = Watch::new(file);
                self.parts[part].check_path(&self.gate)?;
                self.watches[part] = watch;
            }
            let before = self.mappings[part].replace(mapping);
            self.mapped += usize::from(before.is_none());
        }
        Ok(())
    }

    fn mapping(&self, part: usize) -> &Mapping {
        self.mappings[part].as_ref().expect("the parts being read are mapped")
    }

    fn data(&self, part: usize) -> &[u8] {
        &self.mapping(part).bytes()[self.parts[part].header.start..]
    }

    fn request(&self) {
        for run in self.places.chunk_by(|a, b| a.part == b.part && a.row + 1 == b.row) {
            let Place { part, row } = run[0];
            let Header { start, row_bytes, fortran, .. } = self.parts[part].header;
            // The kernel's own readahead is the better one for rows in order.
            if !fortran && (run.len() == 1 || run.len() < self.places.len()) {
                self.mapping(part).request(start + row * row_bytes, run.len() * row_bytes);
            }
        }
    }

    fn fill(&self, mut out: &mut [u8]) {
        let header = |place: &Place| &self.parts[place.part].header;
        // Rows of different files are copied together, so that prefetching spans them.
        let alike = |a: &Place, b: &Place| {
            let layouts = || [a, b].map(|place| (header(place).fortran, header(place).swapped));
            a.part == b.part || matches!(layouts(), [(false, a), (false, b)] if a == b)
        };
        for run in self.places.chunk_by(alike) {
            let header = header(&run[0]);
            let size = header.row_bytes;
            let out = out.split_off_mut(..run.len() * size).expect("there is room for every row");
            if header.fortran {
                let rows = run.iter().map(|place| place.row);
                convert::from_fortran(self.data(run[0].part), header, rows, out);
            } else {
                let rows =
                    run.iter().map(|place| &self.data(place.part)[place.row * size..][..size]);
                copy::gather(&rows.collect::<Vec<_>>(), out);
            }
            convert::finish(header, out);
        }
    }

    /// Runs after the copy. A write moves a file's time before it changes any byte, so if the
    /// stamps are still those of the index, then so were the rows.
    fn verify(&self) -> Result<(), SampleError> {
        for (position, &part) in self.touched.iter().enumerate() {
            // A watch cannot see a folder or a link on the way to its file being swapped. The
            // mapping is still whole then, and every group looks at one path to find that out.
            if position == 0 || !self.watches[part].as_ref().is_some_and(Watch::is_quiet) {
                self.parts[part].check_path(&self.gate)?;
            }
            if self.mapping(part).has_failed() {
                return Err(self.parts[part].error("the file system reported an I/O error"));
            }
        }
        Ok(())
    }
}

fn locate(starts: &Starts, index: u64) -> Place {
    let (part, row) = starts.locate(index);
    Place { part, row: row as usize }
}

impl Part {
    fn error(&self, why: impl Display) -> SampleError {
        SampleError::io(format!("cannot read {}: {why}", self.object))
    }

    pub fn changed(&self, change: &str) -> SampleError {
        self.error(format!(
            "the file was {change} after the loader attached; make a new loader to read it"
        ))
    }

    fn check_path(&self, gate: &Gate) -> Result<(), SampleError> {
        self.object.check(gate).map_err(|error| self.error(error))
    }

    fn unreadable(&self, error: io::Error) -> SampleError {
        if error.kind() == io::ErrorKind::NotFound {
            self.changed("removed")
        } else {
            self.error(error)
        }
    }

    fn map(&self, gate: &Gate) -> Result<(Mapping, File), SampleError> {
        let file = if let Version::Local(stamp) = &self.object.version {
            let opened = gate.open(self.object.path.as_ref());
            let (file, metadata) = opened.map_err(|error| self.unreadable(error))?;
            if let Some(change) = Stamp::of(&metadata).change_since(stamp) {
                return Err(self.changed(change));
            }
            file
        } else {
            self.object.local_copy(gate).map_err(|error| self.error(error))?
        };
        Ok((Mapping::new(&file, self.header.end).map_err(|error| self.error(error))?, file))
    }
}
