//! Reading one number of many samples, without their other fields.

use std::slice::ChunksExact;

use ringfeed_protocol::spec::{Entry, SpecError};
use ringfeed_source::{Field, FieldKind, Rows, SampleError, Source};

use crate::buffer::Buffer;
use crate::sources::probe::row_bytes;

/// The most samples in one read.
const GROUP: usize = 4096;

/// The most bytes of other fields in one read, should the source write them all the same.
const GROUP_BYTES: usize = 8 << 20;

/// The position of the field that `name` names, which must be a single number, as `example` is.
/// `who_sees` starts a sentence.
pub fn position(
    fields: &[Field],
    name: &Entry,
    who_sees: &str,
    example: &str,
) -> Result<usize, SpecError> {
    let names: Vec<_> = fields.iter().map(|field| field.name.as_str()).zip(0..).collect();
    let position = name.choice(&names).map_err(|SpecError { key, message, .. }| {
        key.error(format!("{message}; {who_sees} the source's own fields, before the ops"))
    })?;
    let Field { name: field, kind, shape, .. } = &fields[position];
    if *kind != FieldKind::Array || shape.iter().any(|&extent| extent != Some(1)) {
        return Err(name.error(format!(
            "\"{field}\" is not a single number; name a field that is, such as {example}"
        )));
    }
    Ok(position)
}

/// Rows that keep one field of a single number.
pub struct OneField {
    fields: Vec<Field>,
    wanted: usize,
    count: usize,
    values: Buffer,
    /// Every other field of every row is written over the one before.
    others: Buffer,
}

impl OneField {
    pub fn new(fields: &[Field], wanted: usize) -> OneField {
        let (values, others) = Default::default();
        OneField { fields: fields.into(), wanted, count: 0, values, others }
    }

    /// The most samples to read at a time.
    pub fn group(&self) -> usize {
        let fixed = self.fields.iter().filter_map(Field::fixed_bytes);
        (GROUP_BYTES / fixed.fold(1, usize::saturating_add)).clamp(1, GROUP)
    }

    /// The bytes of each sample's number.
    pub fn read(
        &mut self,
        source: &mut dyn Source,
        samples: &[u64],
    ) -> Result<ChunksExact<'_, u8>, SampleError> {
        self.count = samples.len();
        source.get_into(samples, self)?;
        let (wanted, size) = (self.wanted, self.fields[self.wanted].dtype.size());
        Ok(self.column(wanted).chunks_exact(size))
    }
}

impl Rows for OneField {
    fn column(&mut self, field: usize) -> &mut [u8] {
        let size = self.fields[field].fixed_bytes().expect("only a fixed field has a column");
        let buffer = if field == self.wanted { &mut self.values } else { &mut self.others };
        buffer.room(size * self.count)
    }

    fn row(&mut self, row: usize, field: usize, shape: &[usize]) -> Result<&mut [u8], SampleError> {
        let size = row_bytes(&self.fields[field], shape)?;
        if field == self.wanted {
            return Ok(&mut self.column(field)[row * size..][..size]);
        }
        Ok(self.others.room(size))
    }

    fn wants(&self, field: usize) -> bool {
        field == self.wanted
    }
}
