//! Reading one number of every sample, for the views that look at a field.
//!
//! A label is that number as a `u64` that compares as the number does, whatever its dtype.

use std::collections::BTreeSet;

use half::{bf16, f16};
use ringfeed_array::{Number, Scalar};
use ringfeed_plan::{MAX_LISTED, Selection, TooMany};
use ringfeed_protocol::spec::{Entry, SpecError};
use ringfeed_source::{DType, Field, Source};

use super::one_field::{self, OneField};
use crate::sources::CLASS_FIELD;

const SIGN: u64 = 1 << 63;

/// The labels of a source, or of one source of a mix.
pub struct Labels<'a> {
    pub source: &'a mut dyn Source,
    /// The index in `source` of a selection's sample 0.
    pub first: u64,
}

impl Labels<'_> {
    /// The position of the field that `name` names.
    fn position(&self, name: &Entry) -> Result<usize, SpecError> {
        one_field::position(self.source.fields(), name, "views see", "a label")
    }

    /// The label of each selected sample.
    pub fn read(&mut self, name: &Entry, selection: &Selection) -> Result<Vec<u64>, SpecError> {
        let (wanted, fields) = (self.position(name)?, self.source.fields());
        if selection.len() > MAX_LISTED {
            let many = TooMany(selection.len());
            return Err(name.error(format!("{many}; put a range or a split before it")));
        }
        let (mut rows, dtype) = (OneField::new(fields, wanted), fields[wanted].dtype);
        let group = rows.group();
        let mut labels = Vec::with_capacity(selection.len() as usize);
        for start in (0..selection.len()).step_by(group) {
            let mut samples = selection.samples(start..start + group as u64);
            samples.iter_mut().for_each(|sample| *sample += self.first);
            let values = rows.read(self.source, &samples).map_err(|error| name.error(error))?;
            labels.extend(values.map(|bytes| label(dtype, bytes)));
        }
        Ok(labels)
    }

    /// Whether a label is among `values` and within `bounds`, as far as those are given.
    pub fn test(
        &self,
        name: &Entry,
        values: Option<&[Entry]>,
        [min, max]: &[Option<Entry>; 2],
    ) -> Result<impl Fn(u64) -> bool + use<>, SpecError> {
        let field = &self.source.fields()[self.position(name)?];
        let written = |entry: &Entry| self.written(field, entry);
        let values = values.map(|values| values.iter().map(written).collect());
        let values: Option<BTreeSet<_>> = values.transpose()?;
        let low = min.as_ref().map(written).transpose()?;
        let high = max.as_ref().map(written).transpose()?;
        if let Some((min, max)) = min.as_ref().zip(max.as_ref()).filter(|_| low > high) {
            return Err(max.error(format!("{} is less than min ({})", max.value, min.value)));
        }
        let nan = Scalar::new(field.dtype, Number::Float(f64::NAN));
        let nan = nan.map(|nan| label(field.dtype, nan.bytes()));
        Ok(move |label| {
            values.as_ref().is_none_or(|values| values.contains(&label))
                && low.is_none_or(|low| label >= low && Some(label) != nan)
                && high.is_none_or(|high| label <= high)
        })
    }

    /// The label of a number in the spec, or of a class's name.
    fn written(&self, field: &Field, entry: &Entry) -> Result<u64, SpecError> {
        let (classes, dtype) = (self.source.classes(), field.dtype);
        let number = if entry.value.is_string() && field.name == CLASS_FIELD && !classes.is_empty()
        {
            let names: Vec<_> = classes.iter().map(String::as_str).zip(0..).collect();
            Number::Int(entry.choice(&names)?)
        } else {
            entry.number()?
        };
        let scalar = Scalar::new(dtype, number)
            .ok_or_else(|| entry.error(format!("{number} does not fit the field's {dtype}")))?;
        Ok(label(dtype, scalar.bytes()))
    }
}

/// Both zeros have one label, and every NaN has the highest.
fn label(dtype: DType, bytes: &[u8]) -> u64 {
    macro_rules! read {
        ($type:ty) => {
            bytemuck::pod_read_unaligned::<$type>(bytes).into()
        };
    }
    let signed = |value: i64| value as u64 ^ SIGN;
    let real = |value: f64| match value {
        _ if value.is_nan() => u64::MAX,
        _ if value < 0.0 => !value.to_bits(),
        _ => value.to_bits() | SIGN,
    };
    match dtype {
        DType::Bool => (bytes[0] != 0).into(),
        DType::U8 => read!(u8),
        DType::U16 => read!(u16),
        DType::U32 => read!(u32),
        DType::U64 => read!(u64),
        DType::I8 => signed(read!(i8)),
        DType::I16 => signed(read!(i16)),
        DType::I32 => signed(read!(i32)),
        DType::I64 => signed(read!(i64)),
        DType::F16 => real(read!(f16)),
        DType::BF16 => real(read!(bf16)),
        DType::F32 => real(read!(f32)),
        DType::F64 => real(read!(f64)),
        other => unreachable!("no source has {other} fields"),
    }
}

#[test]
fn labels_compare_as_their_numbers_do() {
    let reals = [f64::NEG_INFINITY, -2.0, -0.5, 0.0, 0.5, 1.0, 100.0, f64::INFINITY, f64::NAN];
    for &dtype in DType::ALL {
        let of = |real| Some(label(dtype, Scalar::new(dtype, Number::Float(real))?.bytes()));
        let labels: Vec<_> = reals.into_iter().filter_map(of).collect();
        assert!(labels.len() >= 2 && labels.is_sorted_by(|a, b| a < b), "{dtype}");
        assert_eq!(of(-0.0), of(0.0));
    }
}
