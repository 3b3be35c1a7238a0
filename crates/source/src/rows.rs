//! Where a source writes its samples.

use ringfeed_array::{DType, Element};

use crate::SampleError;

/// The rows of a group of samples, most often in the very batch that the trainer will get.
///
/// A field is known by its position in the source's fields. The rows hold stale values, so all of
/// each must be written. Most sources need only the typed methods of `dyn Rows`: `set`, `set_slice`
/// and `array`.
pub trait Rows {
    /// The bytes of all rows of a field with a fixed shape, one row after another.
    ///
    /// # Panics
    /// If the field's shape varies.
    fn column(&mut self, field: usize) -> &mut [u8];

    /// The bytes of one row of any field, as a contiguous array of `shape`, aligned for its dtype.
    /// Ask once for each row. A shape that the field does not admit is an error.
    fn row(&mut self, row: usize, field: usize, shape: &[usize]) -> Result<&mut [u8], SampleError>;

    /// Whether anything will look at a field. If not, a source may save itself the writing.
    fn wants(&self, _field: usize) -> bool {
        true
    }

    /// Leaves a row's sample out of the stream. Its fields need not be written. Only a source that
    /// says that it [filters](crate::Source::filters) may do this.
    fn skip(&mut self, _row: usize) -> Result<(), SampleError> {
        Err(SampleError::new("a sample was filtered out where every one must be kept"))
    }

    /// Refuses a dtype that is not the field's. Every user's source gets rows that check this.
    #[doc(hidden)]
    fn check_dtype(&self, _field: usize, _dtype: DType) -> Result<(), SampleError> {
        Ok(())
    }
}

impl dyn Rows + '_ {
    /// Writes a row of a field that has no axis, such as a label.
    pub fn set<T: Element>(
        &mut self,
        row: usize,
        field: usize,
        value: T,
    ) -> Result<(), SampleError> {
        self.array(row, field, &[]).map(|one| one[0] = value)
    }

    /// Writes a row of a field that has one axis, such as tokens or a byte string.
    pub fn set_slice<T: Element>(
        &mut self,
        row: usize,
        field: usize,
        values: &[T],
    ) -> Result<(), SampleError> {
        self.array(row, field, &[values.len()]).map(|all| all.copy_from_slice(values))
    }

    /// One row of any field, to be filled in place: the elements of an array of `shape`, with the
    /// last axis running fastest. Ask once for each row.
    pub fn array<T: Element>(
        &mut self,
        row: usize,
        field: usize,
        shape: &[usize],
    ) -> Result<&mut [T], SampleError> {
        self.check_dtype(field, T::DTYPE)?;
        let bytes = self.row(row, field, shape)?;
        if T::DTYPE == DType::Bool {
            bytes.fill(0);
        }
        // SAFETY: `Element` is sealed. Its types have no padding, and any bytes are a value of each
        // but `bool`, for which they have just been zeroed.
        match unsafe { bytes.align_to_mut() } {
            ([], elements, []) => Ok(elements),
            _ => Err(SampleError::new(format!("field {field} does not hold {}", T::DTYPE))),
        }
    }
}
