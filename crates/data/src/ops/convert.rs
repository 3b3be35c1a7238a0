//! Conversion between dtypes, a tile at a time, by way of a type that holds the input exactly.

use bytemuck::{Pod, cast_slice, cast_slice_mut};
use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};
use ringfeed_array::{DType, Number};

use crate::simd::Simd;

/// Elements converted at a time: few enough to stay in the first-level cache.
pub const TILE: usize = 1024;

/// A type that elements pass through.
pub trait Lane: Pod {
    /// Reads `tile.len()` elements of `dtype`.
    fn widen(simd: Simd, dtype: DType, from: &[u8], tile: &mut [Self]);

    /// Writes at most [`TILE`] elements as `dtype`. Returns false if one is out of its range, or
    /// has a fraction that an integer would lose.
    fn narrow(simd: Simd, tile: &[Self], dtype: DType, to: &mut [u8]) -> bool;

    fn number(self) -> Number;
}

/// The first value in `tile` that does not fit `dtype`.
pub fn misfit<L: Lane>(simd: Simd, tile: &[L], dtype: DType) -> Option<Number> {
    let mut room = [0u64];
    let room = &mut cast_slice_mut(&mut room)[..dtype.size()];
    tile.iter().find(|&&value| !L::narrow(simd, &[value], dtype, room)).map(|value| value.number())
}

#[inline(always)]
fn map<A: Pod, B>(from: &[u8], to: &mut [B], convert: impl Fn(A) -> B) {
    to.iter_mut().zip(cast_slice(from)).for_each(|(to, from)| *to = convert(*from));
}

/// Has no early exit, so that it vectorises.
#[inline(always)]
fn try_map<A: Copy, B: Pod>(from: &[A], to: &mut [u8], convert: impl Fn(A) -> (B, bool)) -> bool {
    cast_slice_mut(to).iter_mut().zip(from).fold(true, |all_fit, (to, from)| {
        let fits;
        (*to, fits) = convert(*from);
        all_fit & fits
    })
}

/// `value` as the integer type `$to`, and whether that is exact.
macro_rules! whole {
    (Int, $lane:ty, $to:ty) => {
        |value: $lane| (value as $to, <$to>::try_from(value).is_ok())
    };
    // `as` saturates, and the largest integer may round back up to a float that is beyond it.
    (Float, $lane:ty, $to:ty) => {
        |value: $lane| {
            let (whole, beyond) = (value as $to, (<$to>::MAX as u128 + 1) as $lane);
            (whole, (whole as $lane == value) & (value < beyond))
        }
    };
}

macro_rules! lanes {
    ($($lane:ident $kind:ident,)*) => {$(
        #[allow(clippy::unnecessary_cast, clippy::useless_conversion)]
        impl Lane for $lane {
            fn widen(simd: Simd, dtype: DType, from: &[u8], tile: &mut [$lane]) {
                simd.run(#[inline(always)] || match dtype {
                    DType::Bool => map(from, tile, |value: u8| value.min(1) as $lane),
                    DType::U8 => map(from, tile, |value: u8| value as $lane),
                    DType::U16 => map(from, tile, |value: u16| value as $lane),
                    DType::U32 => map(from, tile, |value: u32| value as $lane),
                    DType::U64 => map(from, tile, |value: u64| value as $lane),
                    DType::I8 => map(from, tile, |value: i8| value as $lane),
                    DType::I16 => map(from, tile, |value: i16| value as $lane),
                    DType::I32 => map(from, tile, |value: i32| value as $lane),
                    DType::I64 => map(from, tile, |value: i64| value as $lane),
                    DType::F16 => {
                        let singles = &mut [0.0; TILE][..tile.len()];
                        cast_slice::<_, f16>(from).convert_to_f32_slice(singles);
                        map(cast_slice(singles), tile, |value: f32| value as $lane)
                    }
                    DType::BF16 => map(from, tile, |value: bf16| value.to_f32() as $lane),
                    DType::F32 => map(from, tile, |value: f32| value as $lane),
                    DType::F64 => map(from, tile, |value: f64| value as $lane),
                    _ => unreachable!("{dtype} has no conversion"),
                })
            }

            fn narrow(simd: Simd, tile: &[$lane], dtype: DType, to: &mut [u8]) -> bool {
                // Infinities and NaNs stay what they are; only a finite value can overflow.
                let is_special = |value: $lane| !(value as f64).is_finite();
                simd.run(#[inline(always)] || match dtype {
                    DType::Bool => try_map(tile, to, |value| {
                        let is_one = value == 1 as $lane;
                        (u8::from(is_one), is_one | (value == 0 as $lane))
                    }),
                    DType::U8 => try_map(tile, to, whole!($kind, $lane, u8)),
                    DType::U16 => try_map(tile, to, whole!($kind, $lane, u16)),
                    DType::U32 => try_map(tile, to, whole!($kind, $lane, u32)),
                    DType::U64 => try_map(tile, to, whole!($kind, $lane, u64)),
                    DType::I8 => try_map(tile, to, whole!($kind, $lane, i8)),
                    DType::I16 => try_map(tile, to, whole!($kind, $lane, i16)),
                    DType::I32 => try_map(tile, to, whole!($kind, $lane, i32)),
                    DType::I64 => try_map(tile, to, whole!($kind, $lane, i64)),
                    // Both 16-bit floats are rounded by way of float32, as torch does.
                    DType::F16 => {
                        let singles = &mut [0.0f32; TILE][..tile.len()];
                        let fit = try_map(tile, cast_slice_mut(singles), |value| {
                            (value as f32, ((value as f32).abs() < 65520.0) | is_special(value))
                        });
                        cast_slice_mut::<_, f16>(to).convert_from_f32_slice(singles);
                        fit
                    }
                    DType::BF16 => try_map(tile, to, |value| {
                        let short = bf16::from_f32(value as f32);
                        (short, short.is_finite() | is_special(value))
                    }),
                    DType::F32 => try_map(tile, to, |value| {
                        (value as f32, (value as f32).is_finite() | is_special(value))
                    }),
                    DType::F64 => try_map(tile, to, |value| (value as f64, true)),
                    _ => unreachable!("{dtype} has no conversion"),
                })
            }

            fn number(self) -> Number {
                Number::$kind(self.into())
            }
        }
    )*};
}

lanes! {
    f32 Float,
    f64 Float,
    i64 Int,
    u64 Int,
}
