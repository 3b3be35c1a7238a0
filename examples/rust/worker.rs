//! A worker of your own: each line of some text files is a sample, labelled by its file.
//!
//!     cargo build --bins --examples && target/debug/ringfeed bench examples/rust/job.toml lines
//!
//! It tells the lines' lengths beforehand, so they are written straight into the batches.

use std::fs::File;
use std::io::{BufRead, BufReader};
use std::os::unix::fs::FileExt;

use ringfeed::source::{DType, Field, Rows, SampleError, Source};

/// Positions in the list of fields.
const TOKENS: usize = 0;
const LABEL: usize = 1;

/// The spec's `source.args`.
#[derive(serde::Deserialize)]
#[serde(deny_unknown_fields)]
struct Args {
    files: Vec<String>,
}

struct Line {
    file: usize,
    offset: u64,
    len: u32,
}

struct Lines {
    fields: [Field; 2],
    names: Vec<String>,
    files: Vec<File>,
    lines: Vec<Line>,
}

fn open(args: Args) -> Result<Lines, SampleError> {
    let (mut files, mut lines) = (Vec::new(), Vec::new());
    for name in &args.files {
        let file = File::open(name).map_err(|error| format!("{name}: {error}"))?;
        let mut offset = 0;
        for line in BufReader::new(&file).split(b'\n') {
            let len = u32::try_from(line?.len())?;
            lines.push(Line { file: files.len(), offset, len });
            offset += u64::from(len) + 1;
        }
        files.push(file);
    }
    let fields =
        [Field::array("tokens", DType::U8, vec![None]), Field::fixed("label", DType::I64, &[])];
    Ok(Lines { fields, names: args.files, files, lines })
}

impl Source for Lines {
    fn fields(&self) -> &[Field] {
        &self.fields
    }

    fn len(&self) -> u64 {
        self.lines.len() as u64
    }

    fn get_into(&mut self, indices: &[u64], rows: &mut dyn Rows) -> Result<(), SampleError> {
        for (row, &index) in indices.iter().enumerate() {
            let Line { file, offset, len } = self.lines[index as usize];
            let tokens = rows.array::<u8>(row, TOKENS, &[len as usize])?;
            self.files[file].read_exact_at(tokens, offset)?;
            rows.set(row, LABEL, file as i64)?;
        }
        Ok(())
    }

    // The methods from here on may be left out.

    fn extents(&mut self, _field: usize, _axis: usize) -> Result<Option<Vec<u32>>, SampleError> {
        Ok(Some(self.lines.iter().map(|line| line.len).collect()))
    }

    fn blocks(&self) -> Vec<u64> {
        self.lines.chunk_by(|a, b| a.file == b.file).map(|file| file.len() as u64).collect()
    }

    fn name(&self, index: u64) -> String {
        let Line { file, offset, .. } = self.lines[index as usize];
        format!("the line at byte {offset} of {}", self.names[file])
    }

    fn classes(&self) -> &[String] {
        &self.names
    }
}

fn main() {
    ringfeed::source::serve(open)
}
