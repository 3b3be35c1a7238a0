//! A batch as NumPy arrays, or as another framework's.

use std::sync::Arc;

use numpy::{PyArray1, PyArrayDescr, PyArrayDescrMethods, PyUntypedArray, PyUntypedArrayMethods};
use pyo3::exceptions::{PyException, PyValueError};
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyDict, PyList, PyString, PyTuple};
use ringfeed::internal::{FieldKind, Merge, Output, RawColumn, real_elements};
use ringfeed::{Batch, DType};
use smallvec::SmallVec;

use crate::errors::{SampleError, raise};
use crate::{dlpack, ndarray, rings};

/// The size up to which an array is copied out of a slot whose `largest` has so many bytes, so that
/// keeping a batch's labels holds no slot.
pub fn copied_up_to(largest: usize) -> usize {
    (largest / 8).min(64 << 10)
}

/// The base of every view of a slot. The slot returns to the ring when the last view dies.
#[pyclass(frozen, module = "ringfeed._native")]
struct Lease(Arc<Batch>);

/// Which arrays batches hold, as `ringfeed._framework` has chosen.
#[derive(FromPyObject)]
pub struct Form {
    /// Passed on to each `ringfeed.Batch`.
    arrays: Py<PyAny>,
    /// Makes an array of a DLPack capsule. Without it, the arrays are NumPy's.
    from_dlpack: Option<Py<PyAny>>,
    /// Small fields stay in the slot too where all are about to be copied to a device.
    copies_small_fields: bool,
    pub gpu: Option<u32>,
}

pub struct Schema {
    /// Each output's name, its dtype unless it holds bytes, and its kind.
    outputs: Vec<(Py<PyString>, Option<Py<PyArrayDescr>>, FieldKind)>,
    /// For each that holds samples: how they are merged, their rank, and their shape if it is fixed.
    forms: Py<PyDict>,
    form: Form,
}

/// A merge as Python keeps it: the axis to concatenate along, or one of these.
const FIRST: isize = -1;
const LAST: isize = -2;

/// A flat mask of the real elements in an array of `shape`, whose `rows` have these shapes.
#[pyfunction]
pub fn token_mask(
    py: Python<'_>,
    merge: isize,
    shape: Vec<usize>,
    rows: Vec<Vec<usize>>,
) -> PyResult<Bound<'_, PyArray1<bool>>> {
    let merge = match merge {
        FIRST => Merge::First,
        LAST => Merge::Last,
        axis => Merge::Concat(axis as usize),
    };
    let mask = real_elements(merge, &shape, &rows.iter().map(Vec::as_slice).collect::<Vec<_>>());
    let mask =
        mask.ok_or_else(|| PyValueError::new_err("the field no longer holds its samples"))?;
    Ok(PyArray1::from_vec(py, mask))
}

/// A DLPack capsule of a contiguous array, or `None` if its dtype is none of ringfeed's. A field
/// that is in a slot stays there, and any other array is copied.
#[pyfunction]
pub fn to_dlpack<'py>(
    array: &Bound<'py, PyUntypedArray>,
    dtype: &str,
) -> PyResult<Option<Bound<'py, PyAny>>> {
    let (py, descr) = (array.py(), array.dtype());
    let Some(&dtype) = DType::ALL.iter().find(|known| known.name() == dtype) else {
        return Ok(None);
    };
    if !array.is_c_contiguous()
        || descr.itemsize() != dtype.size()
        || descr.is_native_byteorder() == Some(false)
    {
        return Ok(None);
    }
    let base = array.getattr(pyo3::intern!(py, "base"))?;
    let lease = base.cast::<Lease>().ok().map(|lease| &lease.get().0);
    // SAFETY: the array is contiguous, with elements of this size, and lives through the call. If its
    // base is a lease, it is a view of that batch.
    unsafe { dlpack::capsule(py, ndarray::data(array), dtype, array.shape(), lease) }.map(Some)
}

impl Schema {
    pub fn new(py: Python<'_>, outputs: &[Output], form: Form) -> PyResult<Schema> {
        let forms = PyDict::new(py);
        let describe = |output: &Output| {
            let field = &output.field;
            if field.dtype == DType::BF16 {
                // Importing it teaches NumPy the name.
                py.import("ml_dtypes")?;
            }
            let dtype = PyArrayDescr::new(py, field.dtype.name())?.unbind();
            let name = PyString::intern(py, &field.name);
            if output.source().is_some() {
                let merge = match output.merge {
                    Merge::First => FIRST,
                    Merge::Last => LAST,
                    Merge::Concat(axis) => axis as isize,
                };
                let fixed = field.fixed_shape().map(|shape| shape.to_vec());
                forms.set_item(&name, (merge, field.shape.len(), fixed))?;
            }
            let dtype = (field.kind == FieldKind::Array).then_some(dtype);
            Ok((name.unbind(), dtype, field.kind))
        };
        Ok(Schema {
            outputs: outputs.iter().map(describe).collect::<PyResult<_>>()?,
            forms: forms.unbind(),
            form,
        })
    }

    /// The arguments of `ringfeed._batch.assemble`. One who peeks has no use for nested fields.
    pub fn convert<'py>(
        &self,
        py: Python<'py>,
        batch: Batch,
        is_peek: bool,
    ) -> PyResult<Bound<'py, PyTuple>> {
        let lease = Bound::new(py, Lease(Arc::new(batch)))?;
        let (batch, header) = (&lease.get().0, lease.get().0.header());
        let columns: SmallVec<[_; 8]> = batch.raw_columns().collect();
        let largest = columns.iter().map(|raw| raw.len).max().unwrap_or(0);
        let small = if self.form.copies_small_fields { copied_up_to(largest) } else { 0 };
        if let (Some(_), Some(segment)) = (&self.form.from_dlpack, batch.segment()) {
            rings::note(py, segment);
        }
        let (fields, mut extents, mut nested) = (PyDict::new(py), None, Vec::new());
        for ((name, dtype, kind), raw) in self.outputs.iter().zip(columns) {
            let value = match dtype {
                // A batch's own numbers, such as `max_length_q`, are Python's.
                Some(dtype) if raw.column.shape.is_empty() => {
                    array(dtype.bind(py), &raw, None)?.call_method0("item")?
                }
                Some(dtype) => match &self.form.from_dlpack {
                    None => array(dtype.bind(py), &raw, (raw.len > small).then_some(&lease))?,
                    Some(from_dlpack) => {
                        let (column, lease) = (raw.column, (raw.len > small).then_some(batch));
                        // SAFETY: the header was checked, so `raw` is a contiguous array of this
                        // shape and dtype in the batch's memory.
                        let capsule = unsafe {
                            dlpack::capsule(py, raw.data, column.dtype, &column.shape, lease)
                        }?;
                        from_dlpack.bind(py).call1((capsule,))?
                    }
                },
                None if *kind == FieldKind::Json && is_peek => continue,
                None if *kind == FieldKind::Json => {
                    let values = nested_values(py, batch, name.to_str(py)?)?;
                    nested.push(values.clone());
                    values
                }
                None => {
                    let mut rows = batch.bytes(name.to_str(py)?).map_err(raise)?;
                    rows.resize(rows.len().max(header.rows), b"");
                    let row = |row: &[u8]| match *kind == FieldKind::Text {
                        true => PyString::from_bytes(py, row).map(Bound::into_any),
                        false => Ok(PyBytes::new(py, row).into_any()),
                    };
                    PyList::new(py, rows.into_iter().map(row).collect::<PyResult<Vec<_>>>()?)?
                        .into_any()
                }
            };
            fields.set_item(name, value)?;
            if !raw.column.extents.is_empty() {
                extents
                    .get_or_insert_with(|| PyDict::new(py))
                    .set_item(name, int64(py, &raw.column.extents))?;
            }
        }
        let sources = header.sources.iter().map(|&source| i64::from(source));
        let sources = (sources.len() > 0).then(|| PyArray1::from_iter(py, sources));
        let (count, rows, step) = (header.count, header.rows, header.step);
        let indices = int64(py, batch.indices());
        let (epoch, last_chunk, step_elements) =
            (batch.epoch(), header.last_chunk, header.step_elements);
        let rows = (&self.forms, extents, indices, sources, count, rows);
        let step = (epoch, step, last_chunk, step_elements);
        (fields, PyTuple::new(py, nested)?, rows, step, &self.form.arrays).into_pyobject(py)
    }
}

/// The list of a nested field: what `json.loads` makes of each row, and `None` for padding rows.
fn nested_values<'py>(py: Python<'py>, batch: &Batch, name: &str) -> PyResult<Bound<'py, PyAny>> {
    let (loads, values) = (py.import("json")?.getattr("loads")?, PyList::empty(py));
    for (text, sample) in batch.bytes(name).map_err(raise)?.into_iter().zip(batch.indices()) {
        let value = PyString::from_bytes(py, text).and_then(|text| loads.call1((text,)));
        values.append(value.map_err(|error| match error.is_instance_of::<PyException>(py) {
            true => SampleError::new_err(format!(
                "json.loads refuses the field {name:?} of sample {sample}: {error}"
            )),
            false => error,
        })?)?;
    }
    (values.len()..batch.header().rows).try_for_each(|_| values.append(py.None()))?;
    Ok(values.into_any())
}

fn int64<'py>(py: Python<'py>, values: &[impl bytemuck::Pod]) -> Bound<'py, PyArray1<i64>> {
    PyArray1::from_slice(py, bytemuck::cast_slice(values))
}

/// A view of `raw` that keeps `lease` alive, or with no lease a copy of it.
fn array<'py>(
    dtype: &Bound<'py, PyArrayDescr>,
    raw: &RawColumn<'_>,
    lease: Option<&Bound<'py, Lease>>,
) -> PyResult<Bound<'py, PyAny>> {
    let shape = &raw.column.shape;
    // SAFETY: the header was checked, so `raw` is a contiguous array of this shape and dtype, which
    // lives as long as its batch.
    unsafe {
        match lease {
            Some(lease) => ndarray::new(dtype, shape, Some((raw.data, lease.clone().into_any()))),
            None => ndarray::copy(dtype, shape, std::slice::from_raw_parts(raw.data, raw.len)),
        }
    }
}
