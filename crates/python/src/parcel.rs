//! How a drop-in's batch lies in its slot: its buffers, a pickle that refers to them, and a table.
//!
//! The table has the start and the end of each buffer, then those of the pickle, and last the
//! number of buffers, all as words. Each buffer starts on a multiple of [`ALIGN`].

use std::ops::Range;
use std::ptr::null_mut;

use numpy::npyffi::{self, NPY_ARRAY_WRITEABLE, NpyTypes, PY_ARRAY_API, npy_intp};
use numpy::{PyArrayDescrMethods, dtype};
use pyo3::prelude::*;

pub const ALIGN: usize = 64;
const WORD: usize = size_of::<usize>();

/// The pickle and the table, to be written at `start`.
pub fn trailer(start: usize, pickle: &[u8], buffers: &[Range<usize>]) -> Vec<u8> {
    let pickled = start..start + pickle.len();
    let bounds = buffers.iter().chain([&pickled]).flat_map(|range| [range.start, range.end]);
    let words = bounds.chain([buffers.len()]).flat_map(usize::to_ne_bytes);
    pickle.iter().copied().chain(words).collect()
}

/// Where the pickle and the buffers lie, if all are inside `parcel`.
pub fn read(parcel: &[u8]) -> Option<(Range<usize>, Vec<Range<usize>>)> {
    let (rest, count) = parcel.split_last_chunk::<WORD>()?;
    let table = usize::from_ne_bytes(*count).checked_add(1)?.checked_mul(2 * WORD)?;
    let words = rest[rest.len().checked_sub(table)?..].as_chunks::<WORD>().0;
    let range = |[start, end]: &[[u8; WORD]; 2]| {
        let range = usize::from_ne_bytes(*start)..usize::from_ne_bytes(*end);
        parcel.get(range.clone()).map(|_| range)
    };
    let mut ranges: Vec<_> = words.as_chunks().0.iter().map(range).collect::<Option<_>>()?;
    Some((ranges.pop()?, ranges))
}

/// A writable NumPy array of `len` bytes: a view of the given memory, or else new and not filled.
///
/// # Safety
/// The memory must be valid for as long as its owner lives.
pub unsafe fn byte_array<'py>(
    py: Python<'py>,
    len: usize,
    memory: Option<(*mut u8, Bound<'py, PyAny>)>,
) -> PyResult<Bound<'py, PyAny>> {
    let (data, flags) =
        memory.as_ref().map_or((null_mut(), 0), |(data, _)| (*data, NPY_ARRAY_WRITEABLE));
    // SAFETY: NumPy only reads the extent, and refuses a negative one. It takes over the references
    // to the dtype and to the base, which keeps the memory alive.
    unsafe {
        let made = PY_ARRAY_API.PyArray_NewFromDescr(
            py,
            npyffi::get_type_object(py, NpyTypes::PyArray_Type),
            dtype::<u8>(py).into_dtype_ptr(),
            1,
            &mut (len as npy_intp),
            null_mut(),
            data.cast(),
            flags,
            null_mut(),
        );
        let array = Bound::from_owned_ptr_or_err(py, made)?;
        if let Some((_, owner)) = memory
            && PY_ARRAY_API.PyArray_SetBaseObject(py, made.cast(), owner.into_ptr()) < 0
        {
            return Err(PyErr::fetch(py));
        }
        Ok(array)
    }
}
