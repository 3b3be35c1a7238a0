//! The rows that a user's source writes to, which notice what it gets wrong.
//!
//! A sample of the wrong shape is a fault in the data. A slip in the source's code is not, so it is
//! never skipped.

use ringfeed_array::index::byte_size;

use super::{DType, Field, Rows, SampleError};

pub struct Checked<'a> {
    /// `None` while a sample is loaded only to see whether it can be.
    rows: Option<&'a mut dyn Rows>,
    fields: &'a [Field],
    filters: bool,
    count: usize,
    /// For each field, and in it for each row.
    written: Vec<bool>,
    /// Takes the values where there are no rows.
    scratch: Vec<u64>,
    /// An error that `rows` made and its row. Loading that alone would not repeat it.
    pub refused: Option<(usize, SampleError)>,
}

fn room(scratch: &mut Vec<u64>, bytes: usize) -> Option<&mut [u8]> {
    scratch.clear();
    scratch.try_reserve(bytes.div_ceil(8)).ok()?;
    scratch.resize(bytes.div_ceil(8), 0);
    Some(&mut bytemuck::cast_slice_mut(scratch)[..bytes])
}

impl<'a> Checked<'a> {
    pub fn new(
        rows: Option<&'a mut dyn Rows>,
        fields: &'a [Field],
        filters: bool,
        count: usize,
    ) -> Checked<'a> {
        let written = vec![false; fields.len() * count];
        Checked { rows, fields, filters, count, written, scratch: Vec::new(), refused: None }
    }

    /// The first row with a field that was left out, which would deliver stale bytes.
    pub fn missing(&self) -> Option<(usize, &'a Field)> {
        let wanted = (0..self.fields.len()).filter(|&field| self.wants(field));
        let gaps = wanted.filter_map(|field| {
            let written = &self.written[field * self.count..][..self.count];
            Some((written.iter().position(|&is_written| !is_written)?, &self.fields[field]))
        });
        gaps.min_by_key(|(row, _)| *row)
    }

    fn field(&self, field: usize) -> Result<&'a Field, SampleError> {
        let count = self.fields.len();
        self.fields
            .get(field)
            .ok_or_else(|| SampleError::io(format!("there is no field {field} among {count}")))
    }

    fn check_row(&self, row: usize) -> Result<(), SampleError> {
        match row < self.count {
            true => Ok(()),
            false => Err(SampleError::io(format!(
                "there is no row {row}: a row is a position in `indices`"
            ))),
        }
    }
}

impl Rows for Checked<'_> {
    fn column(&mut self, field: usize) -> &mut [u8] {
        let size = self.fields[field].fixed_bytes().expect("a field that varies has no column");
        self.written[field * self.count..][..self.count].fill(true);
        match &mut self.rows {
            Some(rows) => rows.column(field),
            None => room(&mut self.scratch, size * self.count).expect("there is too little memory"),
        }
    }

    fn row(&mut self, row: usize, field: usize, shape: &[usize]) -> Result<&mut [u8], SampleError> {
        self.check_row(row)?;
        let declared = self.field(field)?;
        let refuse = |why: String| format!("\"{}\" {why}", declared.name);
        if !declared.admits(shape) {
            let extent = |known: &Option<usize>| known.map_or("any".into(), |n| n.to_string());
            let own = declared.shape.iter().map(extent).collect::<Vec<_>>().join(", ");
            return Err(refuse(format!("has shape {shape:?}, but the field's is [{own}]")).into());
        }
        let was_written = std::mem::replace(&mut self.written[field * self.count + row], true);
        if was_written && !declared.is_fixed() {
            return Err(SampleError::io(refuse("was written twice".into())));
        }
        match &mut self.rows {
            Some(rows) => rows
                .row(row, field, shape)
                .inspect_err(|error| self.refused = Some((row, error.clone()))),
            None => {
                let too_large = || refuse(format!("has shape {shape:?}, which is too large"));
                let bytes = byte_size(shape, declared.dtype).map_err(|_| too_large())?;
                room(&mut self.scratch, bytes).ok_or_else(|| SampleError::io(too_large()))
            }
        }
    }

    fn wants(&self, field: usize) -> bool {
        self.rows.as_ref().is_none_or(|rows| rows.wants(field))
    }

    fn skip(&mut self, row: usize) -> Result<(), SampleError> {
        self.check_row(row)?;
        if !self.filters {
            return Err(SampleError::io(
                "it was skipped, so the source's `filters` must return true",
            ));
        }
        self.written.iter_mut().skip(row).step_by(self.count).for_each(|cell| *cell = true);
        let skipped = self.rows.as_mut().map_or(Ok(()), |rows| rows.skip(row));
        skipped.inspect_err(|error| self.refused = Some((row, error.clone())))
    }

    fn check_dtype(&self, field: usize, given: DType) -> Result<(), SampleError> {
        match self.field(field)? {
            Field { dtype, .. } if *dtype == given => Ok(()),
            Field { name, dtype, .. } => {
                Err(SampleError::io(format!("\"{name}\" is {dtype}, not {given}")))
            }
        }
    }
}
