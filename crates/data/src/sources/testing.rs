//! What the sources' tests share.

use std::collections::HashMap;
use std::fs;
use std::path::Path;

use ringfeed_protocol::spec::{Entry, Key, Table};
use ringfeed_source::{Field, Rows, SampleError, Source};
use serde_json::{Value, json};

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

/// Saves `values` as an int64 array of `shape`.
pub fn save(folder: &Path, name: &str, shape: &[usize], values: &[i64]) {
    let shape: String = shape.iter().map(|extent| format!("{extent},")).collect();
    let text = format!("{{'descr': '=i8', 'fortran_order': False, 'shape': ({shape})}}\n");
    let lead = [b"\x93NUMPY\x02\0", &(text.len() as u32).to_le_bytes()[..]].concat();
    let bytes = [&lead, text.as_bytes(), bytemuck::cast_slice(values)].concat();
    fs::write(folder.join(name), bytes).unwrap();
}

/// Saves `samples`, and returns the source that reads them.
pub fn ragged(folder: &Path, name: &str, samples: &[Vec<i64>]) -> Value {
    let (values, offsets) = (format!("{name}-values"), format!("{name}-offsets"));
    let ends = (0..=samples.len()).map(|count| samples[..count].concat().len() as i64);
    save(folder, &offsets, &[samples.len() + 1], &ends.collect::<Vec<_>>());
    save(folder, &values, &[samples.concat().len()], &samples.concat());
    json!({"kind": "ragged", "values": values, "offsets": offsets})
}

/// The int64 elements of each field of each of `indices`, loaded as one group.
pub fn numbers(
    source: &mut dyn Source,
    indices: &[u64],
) -> Result<Vec<Vec<Vec<i64>>>, SampleError> {
    let fields = source.fields().to_vec();
    let width = |field: &Field| field.fixed_bytes().map(|bytes| bytes / 8);
    let column = |field: &Field| vec![-77; width(field).unwrap_or(0) * indices.len()];
    let (columns, cells) = (fields.iter().map(column).collect(), HashMap::new());
    let mut rows = Numbers { fields: fields.clone(), columns, cells };
    source.get_into(indices, &mut rows)?;
    let cell = |row: usize, field: usize| match width(&fields[field]) {
        Some(width) => rows.columns[field][row * width..][..width].to_vec(),
        None => rows.cells[&(row, field)].clone(),
    };
    Ok((0..indices.len()).map(|row| (0..fields.len()).map(|f| cell(row, f)).collect()).collect())
}

struct Numbers {
    fields: Vec<Field>,
    columns: Vec<Vec<i64>>,
    cells: HashMap<(usize, usize), Vec<i64>>,
}

impl Rows for Numbers {
    fn column(&mut self, field: usize) -> &mut [u8] {
        assert!(self.fields[field].is_fixed());
        bytemuck::cast_slice_mut(&mut self.columns[field])
    }

    fn row(&mut self, row: usize, field: usize, shape: &[usize]) -> Result<&mut [u8], SampleError> {
        assert!(self.fields[field].admits(shape));
        if let Some(size) = self.fields[field].fixed_bytes() {
            return Ok(&mut self.column(field)[row * size..][..size]);
        }
        let bytes = shape.iter().product::<usize>() * self.fields[field].dtype.size();
        assert!(self.cells.insert((row, field), vec![0; bytes.div_ceil(8)]).is_none());
        Ok(&mut bytemuck::cast_slice_mut(self.cells.get_mut(&(row, field)).unwrap())[..bytes])
    }
}
