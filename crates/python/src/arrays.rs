//! A batch as NumPy arrays.

use std::ffi::c_int;
use std::ptr::null_mut;

use numpy::npyffi::{self, NPY_ARRAY_WRITEABLE, NpyTypes, PY_ARRAY_API, npy_intp};
use numpy::{PyArray1, PyArrayDescr, PyArrayDescrMethods};
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyDict, PyList, PyString, PyTuple};
use ringfeed::internal::{Field, FieldKind, RawColumn};
use ringfeed::{Batch, DType};

use crate::errors::raise;

/// A field up to this size is copied if another is at least eight times as large, so that keeping a
/// batch's labels holds no slot.
const SMALL_FIELD: usize = 64 << 10;

/// The base of every view of a slot. The slot returns to the ring when the last view dies.
#[pyclass(frozen, module = "ringfeed._native")]
struct Lease(Batch);

/// Each field's name, and its dtype unless it holds bytes.
pub struct Schema(Vec<(Py<PyString>, Option<Py<PyArrayDescr>>)>);

impl Schema {
    pub fn new(py: Python<'_>, fields: &[Field]) -> PyResult<Schema> {
        let describe = |field: &Field| {
            if field.dtype == DType::BF16 {
                // Importing it teaches NumPy the name.
                py.import("ml_dtypes")?;
            }
            let dtype = PyArrayDescr::new(py, field.dtype.name())?.unbind();
            let name = PyString::intern(py, &field.name).unbind();
            Ok((name, (field.kind == FieldKind::Array).then_some(dtype)))
        };
        fields.iter().map(describe).collect::<PyResult<_>>().map(Schema)
    }

    /// The arguments of `ringfeed.Batch`.
    pub fn convert<'py>(&self, py: Python<'py>, batch: Batch) -> PyResult<Bound<'py, PyTuple>> {
        let lease = Bound::new(py, Lease(batch))?;
        let batch = &lease.get().0;
        let largest = batch.raw_columns().map(|raw| raw.len).max().unwrap_or(0);
        let (fields, lengths) = (PyDict::new(py), PyDict::new(py));
        for ((name, dtype), raw) in self.0.iter().zip(batch.raw_columns()) {
            let value = match dtype {
                Some(dtype) => {
                    let is_small = raw.len <= SMALL_FIELD.min(largest / 8);
                    array(dtype.bind(py), &raw, (!is_small).then_some(&lease))?
                }
                None => {
                    let mut rows = batch.bytes(name.to_str(py)?).map_err(raise)?;
                    rows.resize(batch.rows(), b"");
                    PyList::new(py, rows.iter().map(|row| PyBytes::new(py, row)))?.into_any()
                }
            };
            fields.set_item(name, value)?;
            if !raw.column.lengths.is_empty() {
                lengths.set_item(name, int64(py, &raw.column.lengths))?;
            }
        }
        let indices = int64(py, batch.indices());
        (fields, lengths, indices, batch.rows(), batch.epoch(), batch.step()).into_pyobject(py)
    }
}

fn int64<'py>(py: Python<'py>, values: &[u64]) -> Bound<'py, PyArray1<i64>> {
    PyArray1::from_slice(py, bytemuck::cast_slice(values))
}

/// A view of `raw` that keeps `lease` alive, or with no lease a copy of it.
fn array<'py>(
    dtype: &Bound<'py, PyArrayDescr>,
    raw: &RawColumn<'_>,
    lease: Option<&Bound<'py, Lease>>,
) -> PyResult<Bound<'py, PyAny>> {
    let (py, shape) = (dtype.py(), &raw.column.shape);
    let (data, flags) =
        if lease.is_some() { (raw.data, NPY_ARRAY_WRITEABLE) } else { (null_mut(), 0) };
    // SAFETY: the header was checked, so the extents fit an `npy_intp`, which has `usize`'s layout,
    // and `raw` is a contiguous array of this shape and dtype. NumPy only reads the extents, and it
    // takes over the references to the dtype and to the base. A view's memory lives as long as its
    // base; given no memory, NumPy allocates `raw.len` bytes.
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
        match lease {
            Some(lease) => {
                if PY_ARRAY_API.PyArray_SetBaseObject(py, made.cast(), lease.clone().into_ptr()) < 0
                {
                    return Err(PyErr::fetch(py));
                }
            }
            None => {
                let own = (*npyffi::_PyArray_GET_ITEM_DATA(made.cast())).data;
                own.cast::<u8>().copy_from_nonoverlapping(raw.data, raw.len);
            }
        }
        Ok(array)
    }
}
