//! A source and rows that live in memory, for tests and benchmarks of the ops.

use ringfeed_protocol::spec::{SpecError, StreamSpec};
use ringfeed_source::{Field, Rows, SampleError, Source};
use serde_json::{Value, json};

/// One field of one sample.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Array {
    pub shape: Vec<usize>,
    pub bytes: Vec<u8>,
}

impl Array {
    pub fn new<T: bytemuck::NoUninit>(shape: &[usize], values: &[T]) -> Array {
        Array { shape: shape.into(), bytes: bytemuck::cast_slice(values).into() }
    }
}

/// Each field, with its array for every sample.
#[derive(Clone, Default)]
pub struct Memory {
    fields: Vec<Field>,
    columns: Vec<Vec<Array>>,
}

impl Memory {
    pub fn with(mut self, field: Field, samples: impl IntoIterator<Item = Array>) -> Memory {
        self.fields.push(field);
        self.columns.push(samples.into_iter().collect());
        self
    }

    /// Encoded images, in the field `image`.
    pub fn files(files: impl IntoIterator<Item = Vec<u8>>) -> Memory {
        let array = |bytes: Vec<u8>| Array { shape: vec![bytes.len()], bytes };
        Memory::default().with(Field::bytes("image"), files.into_iter().map(array))
    }

    pub fn ops(&self, ops: Value) -> Result<Box<dyn Source>, SpecError> {
        self.seeded(ops, 0)
    }

    pub fn seeded(&self, ops: Value, seed: u64) -> Result<Box<dyn Source>, SpecError> {
        let spec = json!({ "source": {}, "ops": ops, "seed": seed, "batch": { "size": 1 } });
        let recipe = StreamSpec::parse(&spec, "/".into())?.recipe;
        ringfeed_data::apply_ops(&recipe, Box::new(self.clone()))
    }
}

impl Source for Memory {
    fn fields(&self) -> &[Field] {
        &self.fields
    }

    fn len(&self) -> u64 {
        self.columns[0].len() as u64
    }

    fn get_into(&mut self, indices: &[u64], rows: &mut dyn Rows) -> Result<(), SampleError> {
        for (field, samples) in self.columns.iter().enumerate() {
            let samples = indices.iter().map(|&index| &samples[index as usize]).enumerate();
            if self.fields[field].is_fixed() {
                let column = rows.column(field);
                for (row, Array { bytes, .. }) in samples {
                    column[row * bytes.len()..][..bytes.len()].copy_from_slice(bytes);
                }
            } else {
                for (row, Array { shape, bytes }) in samples {
                    rows.row(row, field, shape)?.copy_from_slice(bytes);
                }
            }
        }
        Ok(())
    }
}

/// Aligned memory, full of stale bytes.
struct Room(Vec<u64>, usize);

impl Room {
    fn new(len: usize) -> Room {
        Room(vec![0xa5a5_a5a5_a5a5_a5a5; len.div_ceil(8)], len)
    }

    fn bytes(&mut self) -> &mut [u8] {
        &mut bytemuck::cast_slice_mut(&mut self.0)[..self.1]
    }
}

/// A sample's shape and bytes.
type Cell = (Vec<usize>, Room);

/// Rows for a group of samples.
pub struct Group {
    fields: Vec<Field>,
    columns: Vec<Room>,
    /// By field and row, for fields whose shape varies.
    cells: Vec<Vec<Option<Cell>>>,
    pub skipped: Vec<bool>,
}

impl Group {
    pub fn new(fields: &[Field], len: usize) -> Group {
        Group {
            fields: fields.into(),
            skipped: vec![false; len],
            columns: fields.iter().map(|f| Room::new(len * f.fixed_bytes().unwrap_or(0))).collect(),
            cells: fields.iter().map(|_| (0..len).map(|_| None).collect()).collect(),
        }
    }

    pub fn array(&mut self, row: usize, field: usize) -> Array {
        match self.fields[field].fixed_shape() {
            Some(shape) => Array::new(&shape, self.row(row, field, &shape).unwrap()),
            None => {
                let (shape, room) = self.cells[field][row].as_mut().expect("the row is written");
                Array::new(shape, room.bytes())
            }
        }
    }
}

impl Rows for Group {
    fn skip(&mut self, row: usize) -> Result<(), SampleError> {
        self.skipped[row] = true;
        Ok(())
    }

    fn column(&mut self, field: usize) -> &mut [u8] {
        assert!(self.fields[field].is_fixed());
        self.columns[field].bytes()
    }

    fn row(&mut self, row: usize, field: usize, shape: &[usize]) -> Result<&mut [u8], SampleError> {
        assert!(self.fields[field].admits(shape), "{shape:?} in {:?}", self.fields[field]);
        let len = shape.iter().product::<usize>() * self.fields[field].dtype.size();
        if self.fields[field].is_fixed() {
            return Ok(&mut self.columns[field].bytes()[row * len..][..len]);
        }
        let cell = &mut self.cells[field][row];
        assert!(cell.is_none(), "a row is asked for once");
        Ok(cell.insert((shape.into(), Room::new(len))).1.bytes())
    }
}
