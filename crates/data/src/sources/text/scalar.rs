//! Numbers and truth values as text spells them, and turning them into elements without a change.

use ringfeed_source::DType;
use smallvec::SmallVec;

/// Up to here, every integer is a float64.
const EXACT: f64 = (1u64 << f64::MANTISSA_DIGITS) as f64;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Scalar<'a> {
    Bool(bool),
    Int(i64),
    /// An integer beyond int64.
    Big(&'a [u8]),
    /// Its point may be a comma.
    Float(&'a [u8]),
}

/// Where the digits from `at` end.
#[inline(always)]
pub fn digits_end(bytes: &[u8], mut at: usize) -> usize {
    while bytes.get(at).is_some_and(u8::is_ascii_digit) {
        at += 1;
    }
    at
}

/// The same, with their value modulo 2^64.
#[inline(always)]
pub fn digits(bytes: &[u8], mut at: usize) -> (usize, u64) {
    let mut value = 0u64;
    while let Some(digit @ b'0'..=b'9') = bytes.get(at) {
        value = value.wrapping_mul(10).wrapping_add(u64::from(digit - b'0'));
        at += 1;
    }
    (at, value)
}

/// Where the exponent at `at` ends, which is `at` if there is none.
#[inline(always)]
pub fn exponent_end(bytes: &[u8], at: usize) -> usize {
    match bytes[at..] {
        [b'e' | b'E', b'0'..=b'9', ..] => digits_end(bytes, at + 2),
        [b'e' | b'E', b'+' | b'-', b'0'..=b'9', ..] => digits_end(bytes, at + 3),
        _ => at,
    }
}

fn parse<T: std::str::FromStr>(text: &[u8]) -> Option<T> {
    str::from_utf8(text).ok()?.parse().ok()
}

fn float(text: &[u8]) -> Option<f64> {
    let point = |&byte| if byte == b',' { b'.' } else { byte };
    parse(text).or_else(|| parse(&text.iter().map(point).collect::<SmallVec<[u8; 32]>>()))
}

impl<'a> Scalar<'a> {
    /// `text` is digits, perhaps after a sign, and `magnitude` is what [`digits`] made of them.
    #[inline(always)]
    pub fn integer(text: &'a [u8], magnitude: u64) -> Scalar<'a> {
        match text {
            _ if text.len() > 18 => parse(text).map_or(Scalar::Big(text), Scalar::Int),
            [b'-', ..] => Scalar::Int(-(magnitude as i64)),
            _ => Scalar::Int(magnitude as i64),
        }
    }

    #[inline(always)]
    fn int64(self) -> Option<i64> {
        match self {
            Scalar::Int(value) => Some(value),
            Scalar::Float(text) => {
                float(text).filter(|it| it.fract() == 0.0 && it.abs() < EXACT).map(|it| it as i64)
            }
            _ => None,
        }
    }

    #[inline(always)]
    fn float64(self) -> Option<f64> {
        match self {
            Scalar::Float(text) => float(text),
            Scalar::Int(value) => Some(value as f64).filter(|&it| it as i128 == i128::from(value)),
            Scalar::Big(text) => float(text).filter(|it| format!("{it:.0}").as_bytes() == text),
            Scalar::Bool(_) => None,
        }
    }

    /// Adds it to `out` as bool, int64 or float64, and tells whether that holds it.
    #[inline(always)]
    pub fn push(self, dtype: DType, out: &mut Vec<u8>) -> bool {
        let word = match (dtype, self) {
            (DType::Bool, Scalar::Bool(bit)) => {
                out.push(bit.into());
                return true;
            }
            (DType::I64, _) => self.int64().map(i64::to_ne_bytes),
            (DType::F64, _) => self.float64().map(f64::to_ne_bytes),
            _ => None,
        };
        word.map(|word| out.extend_from_slice(&word)).is_some()
    }
}
