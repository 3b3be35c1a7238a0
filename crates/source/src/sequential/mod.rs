//! The [`Sequential`] trait, for data with no index, and what makes a [`Source`](crate::Source) of it.

mod indexed;
mod spill;
#[cfg(test)]
mod tests;

pub use self::indexed::Indexed;
use self::spill::{Spill, Stored};
use crate::{Field, Rows, SampleError};

/// Data in parts that can each be read only from its start, such as compressed shards.
///
/// A part is a run of records, and each record is one sample. Every worker reads the parts that are
/// in use, but decodes only its own samples, so leave the costly work to
/// [`decode`](Sequential::decode). A part must give the same records whenever it is read.
pub trait Sequential {
    /// The parts of each sample. [`Rows`] knows a field by its position here.
    fn fields(&self) -> &[Field];

    /// The number of parts.
    fn parts(&self) -> usize;

    /// Reads a part from its start to its end, and pushes each of its records.
    fn read(&mut self, part: usize, records: &mut Records<'_>) -> Result<(), SampleError>;

    /// Writes every field of a record's sample into row `row` of `rows`.
    fn decode(&mut self, record: &[u8], row: usize, rows: &mut dyn Rows)
    -> Result<(), SampleError>;

    /// Whether it may call [`Rows::skip`].
    fn filters(&self) -> bool {
        false
    }

    /// What users call a part, such as its file's path.
    fn name(&self, part: usize) -> String {
        format!("part {part}")
    }

    /// The names that the values of the field `label` stand for, if the data has classes.
    fn classes(&self) -> &[String] {
        &[]
    }
}

/// Takes the records of one part, in order.
pub struct Records<'a> {
    count: u64,
    /// `None` while they are only counted.
    keep: Option<(&'a mut Spill, &'a mut Stored)>,
}

impl Records<'_> {
    /// Adds a record. It fails if the folder for temporary files cannot take it.
    pub fn push(&mut self, record: impl AsRef<[u8]>) -> Result<(), SampleError> {
        self.count += 1;
        self.keep.as_mut().map_or(Ok(()), |(spill, stored)| spill.push(stored, record.as_ref()))
    }
}

/// Reads a part, and returns the number of its records.
pub fn count(source: &mut impl Sequential, part: usize) -> Result<u64, SampleError> {
    read(source, part, Records { count: 0, keep: None })
}

fn read(
    source: &mut impl Sequential,
    part: usize,
    mut records: Records<'_>,
) -> Result<u64, SampleError> {
    match source.read(part, &mut records) {
        Ok(()) => Ok(records.count),
        Err(error) => {
            Err(error.reworded(|why| format!("cannot read {}: {why}", source.name(part))))
        }
    }
}
