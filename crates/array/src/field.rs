//! What is known of a field before any sample is loaded.

use serde::{Deserialize, Serialize};

use crate::{DType, Shape, index};

/// How a field's elements are to be understood.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum FieldKind {
    /// Numbers. Samples are stacked on a new axis, and padded to the largest.
    Array,
    /// A byte string, such as an encoded image. Samples are laid end to end.
    Bytes,
    /// Bytes that are UTF-8, and reach Python as a `str`.
    Text,
    /// Text that is one JSON value, and reaches Python as what `json.loads` makes of it.
    Json,
}

impl FieldKind {
    /// What a field of this kind holds, for messages.
    #[doc(hidden)]
    pub fn contents(self) -> &'static str {
        match self {
            FieldKind::Array => "numbers",
            FieldKind::Bytes => "bytes",
            FieldKind::Text => "text",
            FieldKind::Json => "nested data",
        }
    }
}

/// One named part of every sample of a source.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Field {
    pub name: String,
    #[doc(hidden)]
    pub kind: FieldKind,
    pub dtype: DType,
    /// One sample's extents; `None` for an axis that only loading can tell.
    pub shape: Vec<Option<usize>>,
}

impl Field {
    /// The most axes that a sample may have. With the batch axis, that is all NumPy 1 allows.
    pub const MAX_RANK: usize = 31;

    /// An array with the same shape in every sample.
    pub fn fixed(name: impl Into<String>, dtype: DType, shape: &[usize]) -> Field {
        Field::array(name, dtype, shape.iter().copied().map(Some).collect())
    }

    /// An array whose extents may differ between samples.
    pub fn array(name: impl Into<String>, dtype: DType, shape: Vec<Option<usize>>) -> Field {
        Field { name: name.into(), kind: FieldKind::Array, dtype, shape }
    }

    /// A byte string of any length.
    pub fn bytes(name: impl Into<String>) -> Field {
        Field { name: name.into(), kind: FieldKind::Bytes, dtype: DType::U8, shape: vec![None] }
    }

    /// A UTF-8 string of any length.
    pub fn text(name: impl Into<String>) -> Field {
        Field { kind: FieldKind::Text, ..Field::bytes(name) }
    }

    /// One JSON value, as text.
    #[doc(hidden)]
    pub fn json(name: impl Into<String>) -> Field {
        Field { kind: FieldKind::Json, ..Field::bytes(name) }
    }

    pub fn is_fixed(&self) -> bool {
        self.shape.iter().all(Option::is_some)
    }

    /// The shape of every sample, if they all have the same.
    #[doc(hidden)]
    pub fn fixed_shape(&self) -> Option<Shape> {
        self.shape.iter().copied().collect()
    }

    /// The size of one sample, if they all have the same and it does not overflow.
    pub fn fixed_bytes(&self) -> Option<usize> {
        index::byte_size(&self.fixed_shape()?, self.dtype).ok()
    }

    /// Whether a sample of this field may have `shape`.
    #[doc(hidden)]
    #[inline]
    pub fn admits(&self, shape: &[usize]) -> bool {
        shape.len() == self.shape.len()
            && self.shape.iter().zip(shape).all(|(known, &got)| known.is_none_or(|n| n == got))
    }
}
