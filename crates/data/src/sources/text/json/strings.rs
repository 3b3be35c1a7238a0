//! Undoing the escapes in a JSON string.

use crate::sources::text::search::{equal, find};

/// Each hexadecimal digit's value, and -1 for other bytes.
const HEX: [i8; 256] = {
    let (mut table, mut byte) = ([-1; 256], 0);
    while byte < table.len() {
        if let Some(value) = (byte as u8 as char).to_digit(16) {
            table[byte] = value as i8;
        }
        byte += 1;
    }
    table
};

/// The UTF-16 unit that an escape such as `\u00e9` at `at` stands for.
#[inline(always)]
pub fn unit(bytes: &[u8], at: usize) -> Option<u32> {
    let &[b'\\', b'u', a, b, c, d] = bytes.get(at..)?.first_chunk()? else { return None };
    let value = |digit: u8| i32::from(HEX[usize::from(digit)]);
    u32::try_from(value(a) << 12 | value(b) << 8 | value(c) << 4 | value(d)).ok()
}

/// Adds to `out` what `bytes` stand for, which the parser has found between quotes. It stops at a
/// lone surrogate, which UTF-8 cannot hold, and gives that.
pub fn unescape(bytes: &[u8], out: &mut Vec<u8>) -> Result<(), u32> {
    out.reserve(bytes.len());
    let mut at = 0;
    while at < bytes.len() {
        if bytes[at] != b'\\' {
            let end = find(bytes, at, |word| equal(word, b'\\'));
            out.extend_from_slice(&bytes[at..end]);
            at = end;
        } else if let Some(mut code) = unit(bytes, at) {
            at += 6;
            if let 0xd800..0xdc00 = code
                && let Some(low @ 0xdc00..0xe000) = unit(bytes, at)
            {
                (code, at) = (0x10000 + ((code - 0xd800) << 10) + (low - 0xdc00), at + 6);
            }
            // A copy of a fixed size is much quicker.
            let mut encoded = [0; 4];
            let len = out.len() + char::from_u32(code).ok_or(code)?.encode_utf8(&mut encoded).len();
            out.extend_from_slice(&encoded);
            out.truncate(len);
        } else {
            out.extend(bytes.get(at + 1).map(|&letter| match letter {
                b'n' => b'\n',
                b't' => b'\t',
                b'r' => b'\r',
                b'b' => 0x08,
                b'f' => 0x0c,
                itself => itself,
            }));
            at += 2;
        }
    }
    Ok(())
}
