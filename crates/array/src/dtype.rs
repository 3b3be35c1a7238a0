//! Element types, and single values of them.

use std::fmt;

use half::{bf16, f16};
use serde::{Deserialize, Serialize};

mod sealed {
    pub trait Sealed {}
}

/// A Rust type that stands for a [`DType`].
pub trait Element: Copy + Send + Sync + 'static + sealed::Sealed {
    /// The dtype with this type's size and meaning.
    const DTYPE: DType;
}

macro_rules! dtypes {
    ($($variant:ident $name:literal $type:ty,)*) => {
        /// The type of an array's elements, always in the machine's byte order.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
        #[non_exhaustive]
        pub enum DType {
            $(#[doc = concat!("NumPy's `", $name, "`.")] $variant,)*
        }

        impl DType {
            /// Every dtype.
            pub const ALL: &[DType] = &[$(DType::$variant,)*];

            /// The name that NumPy and specs use.
            pub const fn name(self) -> &'static str {
                match self { $(DType::$variant => $name,)* }
            }

            /// Bytes per element.
            pub const fn size(self) -> usize {
                match self { $(DType::$variant => size_of::<$type>(),)* }
            }
        }

        $(
            impl sealed::Sealed for $type {}
            impl Element for $type { const DTYPE: DType = DType::$variant; }
        )*
    };
}

dtypes! {
    Bool "bool" bool,
    U8 "uint8" u8,
    U16 "uint16" u16,
    U32 "uint32" u32,
    U64 "uint64" u64,
    I8 "int8" i8,
    I16 "int16" i16,
    I32 "int32" i32,
    I64 "int64" i64,
    F16 "float16" f16,
    BF16 "bfloat16" bf16,
    F32 "float32" f32,
    F64 "float64" f64,
}

impl DType {
    #[doc(hidden)]
    pub fn is_integer(self) -> bool {
        use DType::*;
        matches!(self, U8 | U16 | U32 | U64 | I8 | I16 | I32 | I64)
    }

    /// The value of one element of an integer dtype. A uint64 beyond `i64` wraps, as in NumPy.
    #[inline]
    pub fn integer(self, element: &[u8]) -> i64 {
        let is_signed = matches!(self, DType::I8 | DType::I16 | DType::I32);
        match *element {
            [a] if is_signed => (a as i8).into(),
            [a] => a.into(),
            [a, b] if is_signed => i16::from_ne_bytes([a, b]).into(),
            [a, b] => u16::from_ne_bytes([a, b]).into(),
            [a, b, c, d] if is_signed => i32::from_ne_bytes([a, b, c, d]).into(),
            [a, b, c, d] => u32::from_ne_bytes([a, b, c, d]).into(),
            _ => element.try_into().map_or(0, i64::from_ne_bytes),
        }
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

/// A number as a spec gives it, before its dtype is known.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Number {
    Int(i128),
    Float(f64),
}

impl fmt::Display for Number {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Number::Int(value) => value.fmt(f),
            Number::Float(value) => write!(f, "{value:?}"),
        }
    }
}

/// The bytes of one element.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Scalar {
    bytes: [u8; 8],
    size: usize,
}

impl Scalar {
    /// Zero, in `dtype`.
    pub fn zero(dtype: DType) -> Scalar {
        Scalar { bytes: [0; 8], size: dtype.size() }
    }

    /// `number` in `dtype`, or `None` if it is out of range, or has a fraction that an integer
    /// would lose. Floats round to the nearest value.
    pub fn new(dtype: DType, number: Number) -> Option<Scalar> {
        let (whole, real) = match number {
            Number::Int(value) => (Some(value), value as f64),
            Number::Float(value) => ((value.fract() == 0.0).then_some(value as i128), value),
        };
        let mut scalar = Scalar::zero(dtype);
        let out = &mut scalar.bytes[..dtype.size()];
        macro_rules! int {
            ($type:ty) => {
                out.copy_from_slice(&<$type>::try_from(whole?).ok()?.to_ne_bytes())
            };
        }
        macro_rules! float {
            ($value:expr) => {{
                let value = Some($value).filter(|value| value.is_finite() == real.is_finite())?;
                out.copy_from_slice(&value.to_ne_bytes())
            }};
        }
        match dtype {
            DType::Bool => out[0] = u8::try_from(whole?).ok().filter(|&bit| bit <= 1)?,
            DType::U8 => int!(u8),
            DType::U16 => int!(u16),
            DType::U32 => int!(u32),
            DType::U64 => int!(u64),
            DType::I8 => int!(i8),
            DType::I16 => int!(i16),
            DType::I32 => int!(i32),
            DType::I64 => int!(i64),
            DType::F16 => float!(f16::from_f64(real)),
            DType::BF16 => float!(bf16::from_f64(real)),
            DType::F32 => float!(real as f32),
            DType::F64 => float!(real),
        }
        Some(scalar)
    }

    pub fn bytes(&self) -> &[u8] {
        &self.bytes[..self.size.clamp(1, 8)]
    }
}

#[cfg(test)]
mod tests {
    use super::{Number::*, *};

    fn bytes(dtype: DType, number: Number) -> Option<Vec<u8>> {
        Scalar::new(dtype, number).map(|scalar| scalar.bytes().to_vec())
    }

    #[test]
    fn numbers_that_fit_are_encoded() {
        assert_eq!(bytes(DType::I16, Int(-2)).unwrap(), (-2i16).to_ne_bytes());
        assert_eq!(bytes(DType::U8, Float(255.0)).unwrap(), [255]);
        assert_eq!(bytes(DType::U64, Int(u64::MAX.into())).unwrap(), [255; 8]);
        assert_eq!(bytes(DType::BF16, Int(1)).unwrap(), 0x3f80u16.to_ne_bytes());
        assert_eq!(bytes(DType::F16, Float(f64::NEG_INFINITY)).unwrap(), 0xfc00u16.to_ne_bytes());
    }

    #[test]
    fn numbers_that_do_not_fit_are_refused() {
        for (dtype, number) in [
            (DType::U8, Int(-1)),
            (DType::I8, Int(128)),
            (DType::Bool, Int(2)),
            (DType::I32, Float(0.5)),
            (DType::I64, Float(f64::NAN)),
            (DType::I64, Float(f64::INFINITY)),
            (DType::F16, Int(70_000)),
            (DType::F32, Float(1e300)),
        ] {
            assert_eq!(bytes(dtype, number), None, "{number} as {dtype}");
        }
    }
}
