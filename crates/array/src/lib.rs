//! Dtypes, shapes and strides, and collation into a given buffer.

#![forbid(unsafe_code)]

mod collate;
mod dtype;
mod field;
pub mod index;

pub use collate::{CollateError, Merge, Sample, fill, merged_shape, real_elements, scatter};
pub use dtype::{DType, Element, Number, Scalar};
pub use field::{Field, FieldKind};

/// The extent of each axis, outermost first.
pub type Shape = smallvec::SmallVec<[usize; 4]>;

/// The step of each axis, in elements.
pub type Strides = smallvec::SmallVec<[usize; 4]>;
