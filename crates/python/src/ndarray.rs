//! NumPy arrays of any dtype, through NumPy's C interface.

use std::ffi::c_int;
use std::ptr::null_mut;

use numpy::npyffi::{self, NPY_ARRAY_WRITEABLE, NpyTypes, PY_ARRAY_API, npy_intp};
use numpy::{PyArrayDescr, PyArrayDescrMethods, PyUntypedArray};
use pyo3::prelude::*;

/// A writable, contiguous array: a view of `memory` that keeps its owner alive, or else new and not
/// filled.
///
/// # Safety
/// The memory must hold an array of this dtype and shape for as long as its owner lives.
pub unsafe fn new<'py>(
    dtype: &Bound<'py, PyArrayDescr>,
    shape: &[usize],
    memory: Option<(*mut u8, Bound<'py, PyAny>)>,
) -> PyResult<Bound<'py, PyAny>> {
    let py = dtype.py();
    let (data, flags) =
        memory.as_ref().map_or((null_mut(), 0), |(data, _)| (*data, NPY_ARRAY_WRITEABLE));
    // SAFETY: `npy_intp` has `usize`'s layout. NumPy only reads the extents, and refuses a negative
    // one. It takes over the references to the dtype and to the base, which keeps the memory alive.
    unsafe {
        let made = PY_ARRAY_API.PyArray_NewFromDescr(
            py,
            npyffi::get_type_object(py, NpyTypes::PyArray_Type),
            dtype.clone().into_dtype_ptr(),
            shape.len() as c_int,
            shape.as_ptr().cast::<npy_intp>().cast_mut(),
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

/// A new array with a copy of `bytes`.
///
/// # Safety
/// They must be a contiguous array of this dtype and shape.
pub unsafe fn copy<'py>(
    dtype: &Bound<'py, PyArrayDescr>,
    shape: &[usize],
    bytes: &[u8],
) -> PyResult<Bound<'py, PyAny>> {
    // SAFETY: given no memory, NumPy makes an array with as many bytes.
    unsafe {
        let array = new(dtype, shape, None)?;
        data(array.cast_unchecked()).copy_from_nonoverlapping(bytes.as_ptr(), bytes.len());
        Ok(array)
    }
}

/// Its first element.
pub fn data(array: &Bound<'_, PyUntypedArray>) -> *mut u8 {
    // SAFETY: the pointer is to a live array.
    unsafe { (*npyffi::_PyArray_GET_ITEM_DATA(array.as_ptr().cast())).data.cast() }
}
