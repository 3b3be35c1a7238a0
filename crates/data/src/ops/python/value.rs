//! What a function returns for one field, and writing it without changing it.

use half::{bf16, f16};
use ringfeed_array::{DType, Field, FieldKind, Number, Scalar, Shape};

#[derive(Clone, Copy)]
pub enum Value<'a> {
    /// Contiguous, and in the machine's byte order.
    Array {
        dtype: DType,
        shape: &'a [usize],
        bytes: &'a [u8],
    },
    /// A Python number or nested lists of them, which suit any dtype that holds them exactly.
    /// `dtype` is the one that they ask for, and an empty list asks for none.
    Numbers {
        dtype: Option<DType>,
        shape: &'a [usize],
        numbers: &'a [Number],
    },
    Bytes(&'a [u8]),
    Text(&'a str),
    /// A nested value, as JSON.
    Json(&'a str),
}

impl Value<'_> {
    /// The field of samples with just this form, unless it is an empty list.
    pub(super) fn field(self, name: &str) -> Option<Field> {
        match self {
            Value::Array { dtype, shape, .. } => Some(Field::fixed(name, dtype, shape)),
            Value::Numbers { dtype, shape, .. } => Some(Field::fixed(name, dtype?, shape)),
            Value::Bytes(_) => Some(Field::bytes(name)),
            Value::Text(_) => Some(Field::text(name)),
            Value::Json(_) => Some(Field::json(name)),
        }
    }

    /// Its shape as a sample of `field`, if it can be one.
    pub(super) fn shape_in(self, field: &Field) -> Option<Shape> {
        let shape = match (self, field.kind) {
            (Value::Array { dtype, shape, .. }, FieldKind::Array) if dtype == field.dtype => {
                Shape::from_slice(shape)
            }
            // An empty list cannot show the axes inside it.
            (Value::Numbers { dtype: None, shape, .. }, FieldKind::Array) => {
                let inner = field.shape.iter().skip(shape.len()).map(|extent| extent.unwrap_or(0));
                shape.iter().copied().chain(inner).collect()
            }
            (Value::Numbers { dtype, shape, .. }, FieldKind::Array)
                if field.dtype != DType::Bool || dtype == Some(DType::Bool) =>
            {
                Shape::from_slice(shape)
            }
            (Value::Bytes(bytes), FieldKind::Bytes) => Shape::from_slice(&[bytes.len()]),
            (Value::Text(text), FieldKind::Text) | (Value::Json(text), FieldKind::Json) => {
                Shape::from_slice(&[text.len()])
            }
            _ => return None,
        };
        field.admits(&shape).then_some(shape)
    }

    /// Fills a row of the shape that [`shape_in`](Value::shape_in) gave. The error is a number that
    /// `dtype` would change.
    pub(super) fn write(self, dtype: DType, row: &mut [u8]) -> Result<(), Number> {
        match self {
            Value::Array { bytes, .. } | Value::Bytes(bytes) => row.copy_from_slice(bytes),
            Value::Text(text) | Value::Json(text) => row.copy_from_slice(text.as_bytes()),
            Value::Numbers { numbers, .. } => {
                for (&number, element) in numbers.iter().zip(row.chunks_exact_mut(dtype.size())) {
                    element.copy_from_slice(exactly(dtype, number).ok_or(number)?.bytes());
                }
            }
        }
        Ok(())
    }
}

fn exactly(dtype: DType, number: Number) -> Option<Scalar> {
    let rounded: fn(f64) -> f64 = match dtype {
        DType::F16 => |real| f16::from_f64(real).to_f64(),
        DType::BF16 => |real| bf16::from_f64(real).to_f64(),
        DType::F32 => |real| (real as f32).into(),
        DType::F64 => |real| real,
        _ => return Scalar::new(dtype, number),
    };
    let is_exact = match number {
        Number::Int(whole) => rounded(whole as f64) as i128 == whole,
        Number::Float(real) => rounded(real) == real || real.is_nan(),
    };
    Scalar::new(dtype, number).filter(|_| is_exact)
}

#[test]
fn a_number_is_stored_exactly_or_not_at_all() {
    use Number::{Float, Int};
    let fits = |dtype, number| exactly(dtype, number).is_some();
    assert!(fits(DType::F64, Int(1 << 53)) && !fits(DType::F64, Int((1 << 53) + 1)));
    assert!(fits(DType::F32, Float(0.5)) && !fits(DType::F32, Float(0.1)));
    assert!(fits(DType::F16, Int(2048)) && !fits(DType::F16, Int(2049)));
    assert!(fits(DType::BF16, Float(f64::NAN)) && !fits(DType::BF16, Int(257)));
    assert!(fits(DType::U8, Float(2.0)) && !fits(DType::U8, Float(2.5)));
}
