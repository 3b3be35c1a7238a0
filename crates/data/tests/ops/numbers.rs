//! `cast` and `normalize`.

use ringfeed_array::{Number, Scalar};
use ringfeed_source::{DType, Field};
use serde_json::json;

use crate::memory::{Array, Memory};
use crate::{first, images};

#[test]
fn cast_agrees_with_scalars_between_all_dtypes() {
    let powers = [0, 1, 7, 8, 15, 16, 31, 32, 63, 64].map(|bits| 1i128 << bits);
    let whole = powers.into_iter().flat_map(|n| [n - 1, n, -n, -n - 1]).map(Number::Int);
    let real = [0.5, -1.25, 65504.0, 2f64.powi(127), 1e300, f64::INFINITY].map(Number::Float);
    for number in whole.chain(real) {
        for &from in DType::ALL {
            // Only numbers that `from` holds exactly have one right answer.
            let digits = match from {
                DType::BF16 => 8,
                DType::F16 => 11,
                DType::F32 => 24,
                DType::F64 => 53,
                _ => 64,
            };
            let is_exact = match number {
                Number::Int(n) => n.abs() < 1 << digits || n.unsigned_abs().is_power_of_two(),
                Number::Float(x) => x != 65504.0 || from != DType::BF16,
            };
            let Some(input) = Scalar::new(from, number).filter(|_| is_exact) else { continue };
            // Long enough for vector loops and their tails.
            let array = |scalar: Scalar| Array::new(&[67], &scalar.bytes().repeat(67));
            let memory = Memory::default().with(Field::fixed("x", from, &[67]), [array(input)]);
            for &to in DType::ALL {
                let got = first(&memory, json!([{ "op": "cast", "dtype": to.name() }])).ok();
                assert_eq!(got, Scalar::new(to, number).map(array), "{number}: {from} to {to}");
            }
        }
    }
}

#[test]
fn nan_is_a_float_but_no_integer() {
    let field = Field::fixed("x", DType::F32, &[]);
    let memory = Memory::default().with(field, [Array::new(&[], &[f32::NAN])]);
    let half = first(&memory, json!([{ "op": "cast", "dtype": "float16" }])).unwrap();
    assert!(bytemuck::pod_read_unaligned::<half::f16>(&half.bytes).is_nan());
    let error = first(&memory, json!([{ "op": "cast", "dtype": "int32" }])).unwrap_err();
    assert!(error.to_string().contains("holds NaN, which does not fit int32"), "{error}");
}

#[test]
fn normalize_finds_the_channel_axis() {
    let (mean, std) = ([0.485f32, 0.456, 0.406], [0.229f32, 0.224, 0.225]);
    let ops = json!([{ "op": "normalize", "mean": mean, "std": std }]);
    for (shape, span) in [(&[41, 37, 3][..], 1), (&[3, 41, 37], 41 * 37), (&[2, 3, 5, 7], 35)] {
        let memory = images(shape, 1);
        let bytes = first(&memory, json!([])).unwrap().bytes.into_iter().enumerate();
        let expected: Vec<_> = bytes
            .map(|(at, x)| (f32::from(x) / 255.0 - mean[at / span % 3]) / std[at / span % 3])
            .collect();
        assert_eq!(first(&memory, ops.clone()).unwrap(), Array::new(shape, &expected));
    }
}

#[test]
fn normalize_divides_only_uint8_and_refuses_overflow() {
    let field = Field::fixed("x", DType::I16, &[2]);
    let memory = Memory::default().with(field, [Array::new(&[2], &[10i16, 30_000])]);
    let ops =
        |std, dtype| json!([{ "op": "normalize", "mean": [2, 0], "std": std, "dtype": dtype }]);
    assert_eq!(first(&memory, ops(4.0, "float64")).unwrap(), Array::new(&[2], &[2.0, 7500.0]));
    let error = first(&memory, ops(0.25, "float16")).unwrap_err().to_string();
    assert!(error.contains("would hold 120000.0, which does not fit float16"), "{error}");
}
