//! Merging samples into the rows of a batch.

use crate::{DType, Scalar, Shape};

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

/// Copies `sample` into the leading corner of `row`, and writes `pad` over the rest, so that every
/// byte of `row` is written once.
///
/// # Panics
/// If `shape` does not fit in `row_shape`, or a buffer is shorter than its shape.
pub fn place(row: &mut [u8], row_shape: &[usize], sample: &[u8], shape: &[usize], pad: &Scalar) {
    let written = if sample.is_empty() {
        0
    } else if shape.get(1..) == row_shape.get(1..) {
        row[..sample.len()].copy_from_slice(sample);
        sample.len()
    } else {
        let step = row.len() / row_shape[0];
        let parts = sample.chunks_exact(sample.len() / shape[0]);
        for (part, out) in parts.zip(row.chunks_exact_mut(step)) {
            place(out, &row_shape[1..], part, &shape[1..], pad);
        }
        step * shape[0]
    };
    fill(&mut row[written..], pad);
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Number;

    fn stack(samples: &[(&[usize], &[i8])], pad: i128) -> (Vec<usize>, Vec<i8>) {
        let described =
            samples.iter().map(|(shape, _)| Sample { index: 0, dtype: DType::I8, shape });
        let (dtype, row_shape) = merged_shape(described).unwrap();
        let pad = Scalar::new(dtype, Number::Int(pad)).unwrap();
        let mut out = Vec::new();
        for (shape, values) in samples {
            let mut row = vec![99; row_shape.iter().product()];
            let bytes: Vec<u8> = values.iter().map(|&value| value as u8).collect();
            place(&mut row, &row_shape, &bytes, shape, &pad);
            out.extend(row.iter().map(|&byte| byte as i8));
        }
        (row_shape.to_vec(), out)
    }

    #[test]
    fn every_axis_is_padded_at_its_end() {
        let flat = stack(&[(&[3], &[1, 2, 3]), (&[1], &[4])], -1);
        assert_eq!(flat, (vec![3], vec![1, 2, 3, 4, -1, -1]));
        let square = stack(&[(&[1, 2], &[1, 2]), (&[2, 1], &[3, 4])], 0);
        assert_eq!(square, (vec![2, 2], vec![1, 2, 0, 0, 3, 0, 4, 0]));
    }

    #[test]
    fn numbers_and_empty_arrays_merge() {
        assert_eq!(stack(&[(&[], &[3]), (&[], &[6])], 0), (vec![], vec![3, 6]));
        assert_eq!(stack(&[(&[0, 2], &[]), (&[1, 1], &[5])], 7), (vec![1, 2], vec![7, 7, 5, 7]));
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
