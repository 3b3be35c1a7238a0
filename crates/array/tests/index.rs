//! Index arithmetic: worked examples, and agreement with ndarray.

use ndarray::{ArrayD, Dimension, IxDyn, s};
use proptest::{collection::vec, prelude::*, test_runner::RngSeed};
use ringfeed_array::{DType, Number, Scalar, fill, index::*, scatter};

#[test]
fn strides_of_contiguous_arrays() {
    assert_eq!(contiguous_strides(&[2, 3, 4]).unwrap()[..], [12, 4, 1]);
    assert!(contiguous_strides(&[]).unwrap().is_empty());
}

#[test]
fn ravel_and_unravel_check_bounds() {
    assert_eq!(ravel(&[1, 2, 3], &[2, 3, 4]), Ok(23));
    assert_eq!(unravel(17, &[2, 3, 4]).unwrap()[..], [1, 1, 1]);
    assert!(unravel(24, &[2, 3, 4]).is_err());
    assert!(unravel(0, &[2, 0]).is_err());
    assert!(ravel(&[0, 3, 0], &[2, 3, 4]).is_err());
    assert!(ravel(&[0, 0], &[2, 3, 4]).is_err());
}

#[test]
fn shapes_broadcast_as_in_numpy() {
    assert_eq!(broadcast_shape(&[8, 1, 6, 1], &[7, 1, 5]).unwrap()[..], [8, 7, 6, 5]);
    assert_eq!(broadcast_shape(&[2, 3], &[2]), None);
    assert_eq!(broadcast_shape(&[0], &[1]).unwrap()[..], [0]);
}

#[test]
fn broadcast_axes_have_no_stride() {
    let into = |from: &[usize]| broadcast_strides(from, &[2, 3, 4]).map(|strides| strides.to_vec());
    assert_eq!(into(&[3, 1]).unwrap(), [0, 1, 0]);
    assert_eq!(into(&[2, 1, 4]).unwrap(), [4, 0, 1]);
    assert_eq!(into(&[4]).unwrap(), [0, 0, 1]);
    assert!(into(&[1, 2, 3, 4]).is_err());
}

#[test]
fn sizes_are_checked_for_overflow() {
    let huge = [1 << 40, 1 << 40];
    assert!(element_count(&huge).is_err());
    assert!(contiguous_strides(&[0, 1 << 40, 1 << 40]).is_err());
    assert!(byte_size(&[1 << 61], DType::F64).is_err());
    assert_eq!(broadcast_shape(&[1 << 40, 1], &[1 << 40]), None);
}

/// An array in which each element holds its own offset.
fn offsets(shape: &[usize]) -> ArrayD<usize> {
    ArrayD::from_shape_vec(IxDyn(shape), (0..shape.iter().product()).collect()).unwrap()
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::with_cases(1000) })]

    #[test]
    fn offsets_agree_with_ndarray(shape in vec(0..5usize, 0..5)) {
        let array = offsets(&shape);
        prop_assert_eq!(element_count(&shape), Ok(array.len()));
        if !array.is_empty() {
            let strides: Vec<_> = contiguous_strides(&shape)?.iter().map(|&s| s as isize).collect();
            prop_assert_eq!(strides, array.strides());
        }
        for (position, &offset) in array.indexed_iter() {
            prop_assert_eq!(ravel(position.slice(), &shape), Ok(offset));
            prop_assert_eq!(&unravel(offset, &shape)?[..], position.slice());
        }
        prop_assert!(unravel(array.len(), &shape).is_err());
    }

    #[test]
    fn broadcasting_agrees_with_ndarray(a in vec(0..3usize, 0..4), b in vec(0..3usize, 0..4)) {
        let (left, right) = (offsets(&a), offsets(&b));
        let strides = broadcast_strides(&a, &b);
        prop_assert_eq!(strides.is_ok(), left.broadcast(&b[..]).is_some());
        for (position, &offset) in left.broadcast(&b[..]).iter().flat_map(|v| v.indexed_iter()) {
            let steps = position.slice().iter().zip(strides.as_ref().unwrap());
            prop_assert_eq!(steps.map(|(at, step)| at * step).sum::<usize>(), offset);
        }
        // ndarray panics on operands that do not broadcast.
        let sum = std::panic::catch_unwind(|| (&left + &right).shape().to_vec());
        prop_assert_eq!(broadcast_shape(&a, &b).map(|shape| shape.to_vec()), sum.ok());
    }

    #[test]
    fn placing_agrees_with_assigning_to_a_slice(shape in vec(0..4usize, 3), extra in vec(0..3usize, 3)) {
        let row_shape: Vec<_> = shape.iter().zip(&extra).map(|(a, b)| a + b).collect();
        let sample = offsets(&shape).mapv(|offset| offset as i16);
        let mut expected = ArrayD::from_elem(IxDyn(&row_shape), -300i16);
        expected.slice_mut(s![..shape[0], ..shape[1], ..shape[2]]).assign(&sample);

        let bytes = |array: &ArrayD<i16>| array.iter().flat_map(|v| v.to_ne_bytes()).collect::<Vec<_>>();
        let mut row = vec![0x55; expected.len() * 2];
        let pad = Scalar::new(DType::I16, Number::Int(-300)).unwrap();
        fill(&mut row, &pad);
        scatter(&mut row, &contiguous_strides(&row_shape).unwrap(), &bytes(&sample), &shape, 2);
        prop_assert_eq!(row, bytes(&expected));
    }
}
