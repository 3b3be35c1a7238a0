//! Index arithmetic for row-major arrays, by NumPy's rules. Strides count elements.

use crate::{DType, Shape, Strides};

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum IndexError {
    #[error("an array of shape {0:?} is too large to address")]
    Overflow(Shape),
    #[error("position {position:?} is outside shape {shape:?}")]
    OutOfBounds { position: Shape, shape: Shape },
    #[error("shape {from:?} cannot be broadcast to {to:?}")]
    Broadcast { from: Shape, to: Shape },
}

/// `unit` times the extents. As in NumPy, an empty axis does not excuse an overflow in the others.
#[inline]
fn product(shape: &[usize], unit: usize) -> Result<usize, IndexError> {
    let span = shape
        .iter()
        .try_fold(unit, |size, &extent| size.checked_mul(extent.max(1)))
        .filter(|&size| isize::try_from(size).is_ok())
        .ok_or_else(|| IndexError::Overflow(shape.into()))?;
    Ok(if shape.contains(&0) { 0 } else { span })
}

pub fn element_count(shape: &[usize]) -> Result<usize, IndexError> {
    product(shape, 1)
}

#[inline]
pub fn byte_size(shape: &[usize], dtype: DType) -> Result<usize, IndexError> {
    product(shape, dtype.size())
}

pub fn contiguous_strides(shape: &[usize]) -> Result<Strides, IndexError> {
    element_count(shape)?;
    let mut strides = Strides::from_elem(1, shape.len());
    for axis in (1..shape.len()).rev() {
        strides[axis - 1] = strides[axis] * shape[axis].max(1);
    }
    Ok(strides)
}

/// The offset of `position` in a contiguous array.
pub fn ravel(position: &[usize], shape: &[usize]) -> Result<usize, IndexError> {
    element_count(shape)?;
    if position.len() != shape.len() || position.iter().zip(shape).any(|(at, extent)| at >= extent)
    {
        return Err(IndexError::OutOfBounds { position: position.into(), shape: shape.into() });
    }
    Ok(position.iter().zip(shape).fold(0, |offset, (at, extent)| offset * extent + at))
}

/// The position of the element at `offset` in a contiguous array.
pub fn unravel(offset: usize, shape: &[usize]) -> Result<Shape, IndexError> {
    if offset >= element_count(shape)? {
        return Err(IndexError::OutOfBounds { position: [offset][..].into(), shape: shape.into() });
    }
    let mut position = Shape::from_elem(0, shape.len());
    let mut rest = offset;
    for (at, extent) in position.iter_mut().zip(shape).rev() {
        *at = rest % extent;
        rest /= extent;
    }
    Ok(position)
}

/// The shape that both `a` and `b` broadcast to, if there is one.
pub fn broadcast_shape(a: &[usize], b: &[usize]) -> Option<Shape> {
    let (long, short) = if a.len() >= b.len() { (a, b) } else { (b, a) };
    let mut shape = Shape::from(long);
    for (extent, &other) in shape.iter_mut().rev().zip(short.iter().rev()) {
        if *extent == 1 {
            *extent = other;
        } else if other != 1 && other != *extent {
            return None;
        }
    }
    element_count(&shape).is_ok().then_some(shape)
}

/// Strides that read a contiguous array of shape `from` as if it had shape `to`.
pub fn broadcast_strides(from: &[usize], to: &[usize]) -> Result<Strides, IndexError> {
    element_count(to)?;
    if broadcast_shape(from, to).as_deref() != Some(to) {
        return Err(IndexError::Broadcast { from: from.into(), to: to.into() });
    }
    let mut strides = Strides::from_elem(0, to.len() - from.len());
    let own = contiguous_strides(from)?;
    strides.extend(own.iter().zip(from).map(|(&step, &extent)| if extent == 1 { 0 } else { step }));
    Ok(strides)
}
