//! A worker for data with no index: gzipped shards of JSON lines such as `{"tokens": [5, 3, 8]}`.
//!
//!     source = { kind = "command", command = ["./gzip_worker"], args = ["0.jsonl.gz", "1.jsonl.gz"] }

use std::fs::File;
use std::io::{BufRead, BufReader};

use flate2::read::MultiGzDecoder;
use ringfeed::source::{DType, Field, Records, Rows, SampleError, Sequential};

#[derive(serde::Deserialize)]
struct Document {
    tokens: Vec<i32>,
}

struct Shards {
    fields: [Field; 1],
    paths: Vec<String>,
}

impl Sequential for Shards {
    fn fields(&self) -> &[Field] {
        &self.fields
    }

    fn parts(&self) -> usize {
        self.paths.len()
    }

    fn read(&mut self, part: usize, records: &mut Records<'_>) -> Result<(), SampleError> {
        let text = BufReader::new(MultiGzDecoder::new(File::open(&self.paths[part])?));
        text.split(b'\n').try_for_each(|line| records.push(line?))
    }

    fn decode(&mut self, line: &[u8], row: usize, rows: &mut dyn Rows) -> Result<(), SampleError> {
        let document: Document = serde_json::from_slice(line)?;
        rows.set_slice(row, 0, &document.tokens)
    }

    fn name(&self, part: usize) -> String {
        self.paths[part].clone()
    }
}

fn main() {
    ringfeed::source::serve_sequential(|paths| {
        Ok(Shards { fields: [Field::array("tokens", DType::I32, vec![None])], paths })
    })
}
