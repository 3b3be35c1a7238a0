//! The two orders of file names. Neither depends on the locale or on the file system.

use std::cmp::Ordering;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;

/// Sorts as Python sorts file names, which is what numbers torchvision's classes and samples.
pub fn sort_as_python<T>(items: &mut [T], name: impl Fn(&T) -> &OsStr) {
    if items.iter().all(|item| name(item).to_str().is_some()) {
        // UTF-8 keeps the order of code points.
        items.sort_unstable_by(|a, b| name(a).cmp(name(b)));
    } else {
        items.sort_by_cached_key(|item| code_points(name(item)));
    }
}

/// Python reads a byte that is not UTF-8 as the lone surrogate U+DC00 plus that byte.
fn code_points(name: &OsStr) -> Vec<u32> {
    let chunks = name.as_bytes().utf8_chunks().flat_map(|chunk| {
        let escaped = chunk.invalid().iter().map(|&byte| 0xdc00 + u32::from(byte));
        chunk.valid().chars().map(u32::from).chain(escaped)
    });
    chunks.collect()
}

/// Compares bytes, except that runs of digits compare as numbers: `part-2` precedes `part-10`.
pub fn natural(a: &OsStr, b: &OsStr) -> Ordering {
    tokens(a).cmp(tokens(b)).then_with(|| a.cmp(b))
}

/// A key for each number and each other byte. Numbers may have any length, so they compare by
/// their count of digits and then by the digits.
fn tokens(name: &OsStr) -> impl Iterator<Item = (u8, usize, &[u8])> {
    name.as_bytes().chunk_by(|a, b| a.is_ascii_digit() && b.is_ascii_digit()).map(|token| {
        if token[0].is_ascii_digit() {
            let digits = &token[token.iter().take_while(|&&digit| digit == b'0').count()..];
            (b'0', digits.len(), digits)
        } else {
            (token[0], 0, token)
        }
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn stray_bytes_sort_between_hangul_and_the_private_use_area() {
        let sorted: [&[u8]; 7] =
            [b"Z", b"a", "é".as_bytes(), "한".as_bytes(), b"\x80", b"\xff", "\u{e000}".as_bytes()];
        let mut names = sorted;
        names.reverse();
        sort_as_python(&mut names, |name| OsStr::from_bytes(name));
        assert_eq!(names, sorted);
    }

    #[test]
    fn numbers_sort_by_value() {
        let sorted =
            ["p-02", "p-2", "p-2a", "p-10", "p-99999999999999999999999", "p.1", "p0", "pa"];
        let mut names = sorted;
        names.reverse();
        names.sort_by(|a, b| natural(a.as_ref(), b.as_ref()));
        assert_eq!(names, sorted);
    }
}
