//! What the text of a cell may stand for.

use crate::sources::text::scalar::{Scalar, digits, digits_end, exponent_end};
use crate::sources::text::survey::{Class, Element};

/// Whether a cell in a column of numbers has no value. These are pyarrow's words, but for NaN.
#[inline]
pub fn is_null(cell: &[u8]) -> bool {
    matches!(
        cell.trim_ascii(),
        b"" | b"NA" | b"N/A" | b"n/a" | b"#NA" | b"#N/A" | b"#N/A N/A" | b"NULL" | b"null"
    )
}

/// `point` is the decimal mark.
#[inline]
pub fn scalar(cell: &[u8], point: u8) -> Option<Scalar<'_>> {
    let cell = cell.trim_ascii();
    let sign = usize::from(matches!(cell, [b'-' | b'+', ..]));
    let (whole, magnitude) = digits(cell, sign);
    if whole == cell.len() {
        return (whole > sign).then(|| Scalar::integer(cell, magnitude));
    }
    let fraction = if cell[whole] == point { digits_end(cell, whole + 1) } else { whole };
    if whole > sign || fraction > whole + 1 {
        return (exponent_end(cell, fraction) == cell.len()).then_some(Scalar::Float(cell));
    }
    let is_word = |word: &&[u8]| cell[sign..].eq_ignore_ascii_case(word);
    match cell {
        b"true" | b"True" | b"TRUE" => Some(Scalar::Bool(true)),
        b"false" | b"False" | b"FALSE" => Some(Scalar::Bool(false)),
        _ => [&b"nan"[..], b"inf", b"infinity"].iter().any(is_word).then_some(Scalar::Float(cell)),
    }
}

/// Whether a cell that is no number would be one in another convention, as `1,5` or `1,234.5`.
pub fn is_marked(cell: &[u8], point: u8) -> bool {
    let cell = cell.trim_ascii();
    let unsigned = cell.strip_prefix(b"-").unwrap_or(cell);
    let is_grouped = |mark: u8, point: u8| {
        let (lead, mut at) = (digits_end(unsigned, 0), digits_end(unsigned, 0));
        while unsigned.get(at) == Some(&mark) && digits_end(unsigned, at + 1) == at + 4 {
            at += 4;
        }
        let end = if unsigned.get(at) == Some(&point) { digits_end(unsigned, at + 1) } else { at };
        lead <= 3 && at > lead && end == unsigned.len()
    };
    let other = if point == b'.' { b',' } else { b'.' };
    unsigned.first().is_some_and(u8::is_ascii_digit)
        && (scalar(cell, other).is_some() || is_grouped(other, point))
}

#[inline]
pub fn classify(cell: &[u8], point: u8) -> Class {
    let element = match scalar(cell, point) {
        Some(Scalar::Int(_)) if matches!(cell, [b'0', b'0'..=b'9', ..]) => Element::Padded,
        Some(scalar) => Element::of(scalar),
        None if is_null(cell) => return Class::Null,
        None if is_marked(cell, point) => Element::Marked,
        None => return Class::Text,
    };
    Class::Grid(element, 0)
}

#[test]
fn cells_are_told_apart() {
    use Element::*;
    let all = |cells: &[&str], class| {
        cells.iter().for_each(|it| assert_eq!(classify(it.as_bytes(), b'.'), class, "{it}"));
    };
    all(&["0", " -12 ", "+3", "-9223372036854775808"], Class::Grid(Int, 0));
    all(&["9223372036854775808"], Class::Grid(Big, 0));
    all(&["1.", ".5", "-1e5", "2.5E-3", "NaN", "-inf"], Class::Grid(Float, 0));
    all(&["1,5", "-1,234.5", "1,234,567"], Class::Grid(Marked, 0));
    all(&["-", ".", "e5", "1e", "1.2.3", "1,2,3", "1 2", "0x1f", "1_0", "-true"], Class::Text);
}
