//! What the sources' tests share.

use ringfeed_protocol::spec::{Entry, Key, Table};
use ringfeed_source::{Field, Rows, SampleError, Source};
use serde_json::Value;

pub fn table(source: &Value) -> Table<'_> {
    Entry { key: Key::of(&["source"]), value: source }.table().unwrap()
}

/// Each field's rows, end to end. They start out dirty, as a reused slot does.
pub fn load(source: &mut dyn Source, indices: &[u64]) -> Result<Vec<Vec<u8>>, SampleError> {
    let fields = source.fields().to_vec();
    let dirty = |field: &Field| vec![0xa5; field.fixed_bytes().unwrap_or(0) * indices.len()];
    let mut buffers = Buffers { columns: fields.iter().map(dirty).collect(), fields };
    source.get_into(indices, &mut buffers).map(|()| buffers.columns)
}

struct Buffers {
    fields: Vec<Field>,
    columns: Vec<Vec<u8>>,
}

impl Rows for Buffers {
    fn column(&mut self, field: usize) -> &mut [u8] {
        &mut self.columns[field]
    }

    fn row(&mut self, row: usize, field: usize, shape: &[usize]) -> Result<&mut [u8], SampleError> {
        assert!(self.fields[field].admits(shape));
        let column = &mut self.columns[field];
        if let Some(size) = self.fields[field].fixed_bytes() {
            return Ok(&mut column[row * size..][..size]);
        }
        let start = column.len();
        column.resize(start + shape.iter().product::<usize>(), 0xa5);
        Ok(&mut column[start..])
    }
}
