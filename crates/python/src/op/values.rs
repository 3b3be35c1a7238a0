//! A sample's fields as Python values, and back.

use numpy::{PyArrayDescr, PyArrayDescrMethods, PyUntypedArray, PyUntypedArrayMethods};
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedStr;
use pyo3::types::{PyBool, PyBytes, PyFloat, PyInt, PyList, PyString};
use ringfeed_array::{DType, Field, FieldKind, Number};
use ringfeed_data::python::{Call, Take, Value};
use ringfeed_source::SampleError;

use crate::ndarray;

/// Why a call gave no sample.
pub enum Trouble {
    Raised(PyErr),
    /// What is wrong with the result.
    Returned(String),
    Taken(SampleError),
}

impl From<PyErr> for Trouble {
    fn from(error: PyErr) -> Trouble {
        Trouble::Raised(error)
    }
}

impl From<String> for Trouble {
    fn from(why: String) -> Trouble {
        Trouble::Returned(why)
    }
}

pub struct Converter {
    dtypes: Vec<(DType, Py<PyArrayDescr>)>,
    /// `_python_op.plain`, for every value that is not of the commonest types.
    plain: Py<PyAny>,
    /// `json.loads`, and `_python_op.nested` for the way back.
    loads: Py<PyAny>,
    nested: Py<PyAny>,
}

impl Converter {
    pub fn new(py: Python<'_>) -> PyResult<Converter> {
        // That module imports `ml_dtypes`, which teaches NumPy the name of bfloat16.
        let module = py.import("ringfeed._python_op")?;
        let describe = |&dtype: &DType| Ok((dtype, PyArrayDescr::new(py, dtype.name())?.unbind()));
        Ok(Converter {
            dtypes: DType::ALL.iter().map(describe).collect::<PyResult<_>>()?,
            plain: module.getattr("plain")?.unbind(),
            loads: py.import("json")?.getattr("loads")?.unbind(),
            nested: module.getattr("nested")?.unbind(),
        })
    }

    /// A copy, which the function may keep or change.
    pub fn to_python<'py>(
        &self,
        py: Python<'py>,
        (field, bytes, shape): (&Field, &[u8], &[usize]),
    ) -> PyResult<Bound<'py, PyAny>> {
        match field.kind {
            FieldKind::Array => {}
            FieldKind::Text => return Ok(PyString::from_bytes(py, bytes)?.into_any()),
            FieldKind::Json => {
                return self.loads.bind(py).call1((PyString::from_bytes(py, bytes)?,));
            }
            _ => return Ok(PyBytes::new(py, bytes).into_any()),
        }
        let dtype = self.dtypes.iter().find(|(dtype, _)| *dtype == field.dtype);
        let dtype = dtype.expect("every dtype is listed").1.bind(py);
        // SAFETY: a sample's bytes are a contiguous array of its field's dtype and of its shape.
        unsafe { ndarray::copy(dtype, shape, bytes) }
    }

    /// Hands `value` to `take` as the field `name`.
    pub fn give(
        &self,
        call: &Call<'_>,
        name: &str,
        value: &Bound<'_, PyAny>,
        take: Take<'_>,
    ) -> Result<(), Trouble> {
        let mut take = |value: Value<'_>| take(name, value).map_err(Trouble::Taken);
        let refuse = |why: String| format!("\"{name}\" {why}");
        if call.is_nested(name)
            && let Some(text) = self.json(value, true).map_err(refuse)?
        {
            return take(Value::Json(&text));
        }
        self.read(value, &mut take).unwrap_or_else(|_| {
            let plain = self.plain.bind(value.py()).call1((value,));
            let taken = plain.map_err(unreadable).and_then(|plain| self.read(&plain, &mut take));
            let as_nested = |why| Ok(take(Value::Json(&self.json(value, false)?.ok_or(why)?)));
            taken.or_else(as_nested).map_err(refuse)?
        })
    }

    /// `value` as JSON, if it is a nested value.
    fn json(
        &self,
        value: &Bound<'_, PyAny>,
        is_expected: bool,
    ) -> Result<Option<PyBackedStr>, String> {
        let text = self.nested.bind(value.py()).call1((value, is_expected));
        text.and_then(|text| text.extract()).map_err(unreadable)
    }

    /// What `take` makes of `value`, or why that is not of a plain type.
    fn read<T>(
        &self,
        value: &Bound<'_, PyAny>,
        take: &mut dyn FnMut(Value<'_>) -> T,
    ) -> Result<T, String> {
        if let Ok(array) = value.cast_exact::<PyUntypedArray>() {
            return self.read_array(array).map(take);
        }
        if let Ok(bytes) = value.cast_exact::<PyBytes>() {
            return Ok(take(Value::Bytes(bytes.as_bytes())));
        }
        if let Ok(text) = value.cast_exact::<PyString>() {
            let text =
                text.to_str().map_err(|_| "is a str that UTF-8 cannot hold; return bytes")?;
            return Ok(take(Value::Text(text)));
        }
        let mut nest = Nest::default();
        nest.add(value, 0)?;
        Ok(take(Value::Numbers { dtype: nest.dtype, shape: &nest.shape, numbers: &nest.numbers }))
    }

    fn read_array<'a>(&self, array: &'a Bound<'_, PyUntypedArray>) -> Result<Value<'a>, String> {
        let (own, shape) = (array.dtype(), array.shape());
        let all = || self.dtypes.iter().map(|(dtype, known)| (*dtype, known.bind(array.py())));
        let (dtype, _) = all()
            .find(|(_, known)| known.is(&own))
            .or_else(|| all().find(|(_, known)| known.kind() != b'V' && known.is_equiv_to(&own)))
            .ok_or_else(|| format!("has the dtype {own}; return bools, integers or floats"))?;
        if shape.len() > Field::MAX_RANK || !array.is_c_contiguous() {
            return Err(too_deep());
        }
        let bytes = match shape.iter().product::<usize>() * dtype.size() {
            0 => &[],
            // SAFETY: a contiguous array has this many bytes at its data pointer. The borrow keeps
            // it alive, and no Python code runs on this thread before they are copied.
            len => unsafe { std::slice::from_raw_parts(ndarray::data(array), len) },
        };
        Ok(Value::Array { dtype, shape, bytes })
    }
}

fn unreadable(error: PyErr) -> String {
    format!("cannot be read: {error}")
}

fn too_deep() -> String {
    format!("has more than {} axes", Field::MAX_RANK)
}

/// A number, or nested lists of numbers, as far as they have been read.
#[derive(Default)]
struct Nest {
    shape: Vec<usize>,
    numbers: Vec<Number>,
    /// The widest so far, of bool, int64 and float64.
    dtype: Option<DType>,
}

impl Nest {
    fn add(&mut self, value: &Bound<'_, PyAny>, depth: usize) -> Result<(), String> {
        let ragged = || "has lists of unequal lengths; pad them, or return several fields".into();
        if let Ok(list) = value.cast_exact::<PyList>() {
            if depth == Field::MAX_RANK {
                return Err(too_deep());
            }
            if depth == self.shape.len() && self.numbers.is_empty() {
                self.shape.push(list.len());
            }
            if self.shape.get(depth) != Some(&list.len()) {
                return Err(ragged());
            }
            return list.iter().try_for_each(|item| self.add(&item, depth + 1));
        }
        let (number, dtype) = if value.is_exact_instance_of::<PyInt>() {
            let whole = value.extract::<i64>().map(i128::from);
            let whole = whole.or_else(|_| value.extract::<u64>().map(i128::from));
            (Number::Int(whole.map_err(|_| "holds an integer of more than 64 bits")?), DType::I64)
        } else if let Ok(real) = value.cast_exact::<PyFloat>() {
            (Number::Float(real.value()), DType::F64)
        } else if let Ok(bit) = value.cast_exact::<PyBool>() {
            (Number::Int(bit.is_true().into()), DType::Bool)
        } else {
            let found = value.get_type().name().map(|name| name.to_string()).unwrap_or_default();
            return Err(format!(
                "holds a value of type {found}; return an array, a tensor, a number, lists of \
                 numbers, bytes, a str, or a dict or a list of what JSON can hold"
            ));
        };
        if depth != self.shape.len() {
            return Err(ragged());
        }
        if dtype == DType::F64 || matches!(self.dtype, None | Some(DType::Bool)) {
            self.dtype = Some(dtype);
        }
        self.numbers.push(number);
        Ok(())
    }
}
