//! Merging samples into the rows of a batch.

use serde::{Deserialize, Serialize};

use crate::{DType, Scalar, Shape};

/// How the samples of a field make one array. Every other axis is padded at its end.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Merge {
    /// Stacked on a new first axis.
    First,
    /// Stacked on a new last axis.
    Last,
    /// End to end along one of their own axes.
    Concat(usize),
}

impl Merge {
    /// The shape of `rows` rows, given the `largest` extents and the `total` on a concat axis.
    pub fn shape(self, mut largest: Shape, rows: usize, total: usize) -> Shape {
        match self {
            Merge::First => largest.insert(0, rows),
            Merge::Last => largest.push(rows),
            Merge::Concat(axis) => largest[axis] = total,
        }
        largest
    }

    /// From the merged array's strides: the stride that leads from one sample to the next, and the
    /// strides of a sample's own axes.
    pub fn split(self, strides: &[usize]) -> (usize, &[usize]) {
        match self {
            Merge::First => (strides[0], &strides[1..]),
            Merge::Last => (1, &strides[..strides.len() - 1]),
            Merge::Concat(axis) => (strides[axis], strides),
        }
    }

    /// How many of those strides a sample of `shape` takes.
    pub fn span(self, shape: &[usize]) -> usize {
        if let Merge::Concat(axis) = self { shape[axis] } else { 1 }
    }
}

/// One field of one sample: a contiguous array.
#[derive(Clone, Copy, Debug)]
pub struct Sample<'a> {
    /// Names the sample in errors.
    pub index: u64,
    pub dtype: DType,
    pub shape: &'a [usize],
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum CollateError {
    #[error("there is no sample to take a dtype from")]
    NoDType,
    #[error("sample {index} is {found}, but the samples before it are {expected}")]
    DType { index: u64, found: DType, expected: DType },
    #[error("sample {index} has {found} axes, but the samples before it have {expected}")]
    Rank { index: u64, found: usize, expected: usize },
}

/// The dtype that `samples` share, and the smallest shape that holds each of them.
pub fn merged_shape<'a>(
    samples: impl IntoIterator<Item = Sample<'a>>,
) -> Result<(DType, Shape), CollateError> {
    let mut samples = samples.into_iter();
    let first = samples.next().ok_or(CollateError::NoDType)?;
    let mut merged = Shape::from(first.shape);
    for Sample { index, dtype, shape } in samples {
        if dtype != first.dtype {
            return Err(CollateError::DType { index, found: dtype, expected: first.dtype });
        }
        if shape.len() != merged.len() {
            return Err(CollateError::Rank { index, found: shape.len(), expected: merged.len() });
        }
        merged.iter_mut().zip(shape).for_each(|(largest, &extent)| *largest = extent.max(*largest));
    }
    Ok((first.dtype, merged))
}

/// Sets every element of `out` to `value`.
pub fn fill(out: &mut [u8], value: &Scalar) {
    fn repeat<const N: usize>(out: &mut [u8], element: [u8; N]) {
        out.as_chunks_mut().0.fill(element);
    }
    match *value.bytes() {
        [a, b] => repeat(out, [a, b]),
        [a, b, c, d] => repeat(out, [a, b, c, d]),
        [a, b, c, d, e, f, g, h] => repeat(out, [a, b, c, d, e, f, g, h]),
        ref byte => out.fill(byte[0]),
    }
}

/// Copies a contiguous `sample` of `shape` to the start of `out`, where its axes have `strides`.
/// An element has `size` bytes.
///
/// # Panics
/// If the sample does not fit.
pub fn scatter(out: &mut [u8], strides: &[usize], sample: &[u8], shape: &[usize], size: usize) {
    fn spread<const N: usize>(out: &mut [u8], stride: usize, sample: &[u8]) {
        let out = out.as_chunks_mut::<N>().0;
        for (at, element) in sample.as_chunks().0.iter().enumerate() {
            out[at * stride] = *element;
        }
    }
    if sample.is_empty() {
        return;
    }
    let mut axes = shape.iter().zip(strides).rev();
    let packed = axes.try_fold(1, |run, (&n, &stride)| (n == 1 || stride == run).then(|| run * n));
    match (packed, strides, size) {
        (Some(_), ..) => out[..sample.len()].copy_from_slice(sample),
        (_, &[stride], 1) => spread::<1>(out, stride, sample),
        (_, &[stride], 2) => spread::<2>(out, stride, sample),
        (_, &[stride], 4) => spread::<4>(out, stride, sample),
        (_, &[stride], _) => spread::<8>(out, stride, sample),
        _ => {
            for (at, part) in sample.chunks_exact(sample.len() / shape[0]).enumerate() {
                scatter(&mut out[at * strides[0] * size..], &strides[1..], part, &shape[1..], size);
            }
        }
    }
}

/// Which elements of a merged array of `shape` belong to `samples`, and are not padding. `None` if
/// the samples do not fit in it.
pub fn real_elements(merge: Merge, shape: &[usize], samples: &[&[usize]]) -> Option<Vec<bool>> {
    let own = match merge {
        Merge::First => shape.get(1..)?,
        Merge::Last => shape.split_last()?.1,
        Merge::Concat(axis) => shape.get(axis).map(|_| shape)?,
    };
    let strides = crate::index::contiguous_strides(shape).ok()?;
    let (step, strides) = merge.split(&strides);
    let mut left = match merge {
        Merge::First => shape[0],
        Merge::Last => shape[own.len()],
        Merge::Concat(axis) => shape[axis],
    };
    let (mut mask, mut ones, mut at) = (vec![0; shape.iter().product()], Vec::new(), 0);
    for &sample in samples {
        if sample.len() != own.len() || sample.iter().zip(own).any(|(n, most)| n > most) {
            return None;
        }
        left = left.checked_sub(merge.span(sample))?;
        ones.resize(sample.iter().product(), 1);
        scatter(mask.get_mut(at..).unwrap_or_default(), strides, &ones, sample, 1);
        at += step * merge.span(sample);
    }
    Some(mask.into_iter().map(|byte| byte != 0).collect())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Number, index};

    fn merge(how: Merge, samples: &[(&[usize], &[i8])], pad: i8) -> (Vec<usize>, Vec<i8>) {
        let shapes: Vec<&[usize]> = samples.iter().map(|(shape, _)| *shape).collect();
        let described = shapes.iter().map(|shape| Sample { index: 0, dtype: DType::I8, shape });
        let (dtype, largest) = merged_shape(described).unwrap();
        let shape = how.shape(largest, samples.len(), shapes.iter().map(|s| how.span(s)).sum());
        let strides = index::contiguous_strides(&shape).unwrap();
        let (step, strides) = how.split(&strides);
        let (mut out, mut at) = (vec![99; shape.iter().product()], 0);
        fill(&mut out, &Scalar::new(dtype, Number::Int(pad.into())).unwrap());
        for (shape, values) in samples {
            let bytes: Vec<u8> = values.iter().map(|&value| value as u8).collect();
            scatter(&mut out[at..], strides, &bytes, shape, 1);
            at += step * how.span(shape);
        }
        let out: Vec<i8> = out.into_iter().map(|byte| byte as i8).collect();
        let real: Vec<bool> = out.iter().map(|&value| value != pad).collect();
        assert_eq!(real_elements(how, &shape, &shapes), Some(real));
        (shape.to_vec(), out)
    }

    #[test]
    fn every_other_axis_is_padded_at_its_end() {
        let flat = merge(Merge::First, &[(&[3], &[1, 2, 3]), (&[1], &[4])], -1);
        assert_eq!(flat, (vec![2, 3], vec![1, 2, 3, 4, -1, -1]));
        let square = |how| merge(how, &[(&[1, 2], &[1, 2]), (&[2, 1], &[3, 4])], 0);
        assert_eq!(square(Merge::First), (vec![2, 2, 2], vec![1, 2, 0, 0, 3, 0, 4, 0]));
        assert_eq!(square(Merge::Concat(0)), (vec![3, 2], vec![1, 2, 3, 0, 4, 0]));
        assert_eq!(square(Merge::Concat(1)), (vec![2, 3], vec![1, 2, 3, 0, 0, 4]));
    }

    #[test]
    fn the_batch_axis_can_come_last() {
        let merged = merge(Merge::Last, &[(&[2], &[1, 2]), (&[2], &[4, 5])], 0);
        assert_eq!(merged, (vec![2, 2], vec![1, 4, 2, 5]));
    }

    #[test]
    fn numbers_and_empty_arrays_merge() {
        assert_eq!(merge(Merge::First, &[(&[], &[3]), (&[], &[6])], 0), (vec![2], vec![3, 6]));
        let merged = merge(Merge::First, &[(&[0, 2], &[]), (&[1, 1], &[5])], 7);
        assert_eq!(merged, (vec![2, 1, 2], vec![7, 7, 5, 7]));
    }

    #[test]
    fn a_group_has_one_dtype_and_one_rank() {
        let sample = |index, dtype, shape| Sample { index, dtype, shape };
        let first = sample(4, DType::F32, &[2]);
        assert_eq!(
            merged_shape([first, sample(9, DType::F64, &[2])]).unwrap_err().to_string(),
            "sample 9 is float64, but the samples before it are float32"
        );
        assert_eq!(
            merged_shape([first, sample(9, DType::F32, &[2, 1])]),
            Err(CollateError::Rank { index: 9, found: 2, expected: 1 })
        );
        assert_eq!(merged_shape([]), Err(CollateError::NoDType));
    }
}
