//! The classes of characters that pre-tokenizers tell apart.
//!
//! Beyond ASCII, the library is asked about each character once, so its tables decide.

use std::sync::LazyLock;
use std::sync::atomic::{AtomicU16, Ordering::Relaxed};

use tokenizers::pre_tokenizers::bert::BertPreTokenizer;
use tokenizers::utils::SysRegex;
use tokenizers::{OffsetReferential, OffsetType, PreTokenizedString, PreTokenizer};

/// A set of the bits below.
pub type Class = u16;

// Every character is exactly one of these eight.
pub const UPPER: Class = 1;
pub const LOWER: Class = 1 << 1;
pub const CASELESS: Class = 1 << 2;
pub const MARK: Class = 1 << 3;
pub const NUMBER: Class = 1 << 4;
/// A carriage return or a line feed.
pub const NEWLINE: Class = 1 << 5;
/// Any other whitespace.
pub const SPACE: Class = 1 << 6;
pub const OTHER: Class = 1 << 7;

// All but whitespace is one of these two, by `\w`,
pub const WORD: Class = 1 << 8;
pub const NOT_WORD: Class = 1 << 9;

// and one of these two, by BERT's idea of punctuation.
const PUNCTUATION: Class = 1 << 10;
pub const NOT_PUNCTUATION: Class = 1 << 11;

pub const LETTER: Class = UPPER | LOWER | CASELESS;
pub const WHITE: Class = NEWLINE | SPACE;

static ASCII: [Class; 128] = {
    let (mut table, mut byte) = ([0; 128], 0u8);
    while byte < 128 {
        table[byte as usize] = match byte {
            b'A'..=b'Z' => UPPER | WORD | NOT_PUNCTUATION,
            b'a'..=b'z' => LOWER | WORD | NOT_PUNCTUATION,
            b'0'..=b'9' => NUMBER | WORD | NOT_PUNCTUATION,
            b'\r' | b'\n' => NEWLINE,
            b' ' | b'\t' | 0x0b | 0x0c => SPACE,
            b'_' => OTHER | WORD | PUNCTUATION,
            b'!'..=b'~' => OTHER | NOT_WORD | PUNCTUATION,
            _ => OTHER | NOT_WORD | NOT_PUNCTUATION,
        };
        byte += 1;
    }
    table
};

/// 0 for a character that has not been met. Only the pages that are written take memory.
static KNOWN: [AtomicU16; 0x11_0000] = [const { AtomicU16::new(0) }; 0x11_0000];

pub fn of(character: char) -> Class {
    let known = &KNOWN[character as usize];
    if known.load(Relaxed) == 0 {
        known.store(ask(character), Relaxed);
    }
    known.load(Relaxed)
}

#[cold]
fn ask(character: char) -> Class {
    static PATTERNS: LazyLock<[SysRegex; 6]> = LazyLock::new(|| {
        [r"[\p{Lu}\p{Lt}]", r"\p{Ll}", r"[\p{Lm}\p{Lo}]", r"\p{M}", r"\p{N}", r"\w"]
            .map(|pattern| SysRegex::new(pattern).expect("the patterns are valid"))
    });
    if character.is_whitespace() {
        return if matches!(character, '\r' | '\n') { NEWLINE } else { SPACE };
    }
    let alone = character.to_string();
    let is = |pattern: usize| PATTERNS[pattern].find_iter(&alone).next().is_some();
    let mut kinds = [UPPER, LOWER, CASELESS, MARK, NUMBER].into_iter().enumerate();
    let kind = kinds.find(|&(pattern, _)| is(pattern)).map_or(OTHER, |(_, kind)| kind);

    let mut pair = PreTokenizedString::from(format!("a{character}"));
    let is_punctuation = BertPreTokenizer.pre_tokenize(&mut pair).is_ok()
        && pair.get_splits(OffsetReferential::Original, OffsetType::None).len() == 2;
    kind | if is(5) { WORD } else { NOT_WORD }
        | if is_punctuation { PUNCTUATION } else { NOT_PUNCTUATION }
}

/// The class of the character that starts at `start`, and where it ends. The end of the text has
/// no class.
#[inline(always)]
pub fn at(text: &str, start: usize) -> (Class, usize) {
    match text.as_bytes().get(start) {
        Some(&byte) if byte < 128 => (ASCII[usize::from(byte)], start + 1),
        _ => text[start..].chars().next().map_or((0, start), |c| (of(c), start + c.len_utf8())),
    }
}

/// The end of the run of characters from `start` on that are in any of `classes`.
#[inline(always)]
pub fn run(text: &str, mut start: usize, classes: Class) -> usize {
    loop {
        match at(text, start) {
            (class, end) if class & classes != 0 => start = end,
            _ => return start,
        }
    }
}

/// The same for `classes` that hold every ASCII letter.
#[inline(always)]
pub fn word(text: &str, start: usize, classes: Class) -> usize {
    run(text, skip_letters(text, start, 0x20), classes)
}

/// The same for `classes` that hold every lower-case ASCII letter.
#[inline(always)]
pub fn lower_word(text: &str, start: usize, classes: Class) -> usize {
    run(text, skip_letters(text, start, 0), classes)
}

/// Passes bytes that `case` turns into `a` to `z`, eight at a time, so that a word's length costs
/// no branch. It may stop early near the end of the text.
#[inline(always)]
fn skip_letters(text: &str, mut start: usize, case: u8) -> usize {
    let each = |byte: u8| u64::from_ne_bytes([byte; 8]);
    while let Some(&eight) = text.as_bytes().get(start..).and_then(<[u8]>::first_chunk) {
        let bytes = u64::from_le_bytes(eight);
        let low = (bytes | each(case)) & each(0x7f);
        // A byte's top bit says whether it has reached the bound. No sum carries into the next.
        let letters = (low + each(0x80 - b'a')) & !(low + each(0x7f - b'z')) & !bytes;
        let others = !letters & each(0x80);
        if others != 0 {
            return start + others.trailing_zeros() as usize / 8;
        }
        start += 8;
    }
    start
}

#[test]
fn the_ascii_table_is_what_the_library_says() {
    for byte in 0..128u8 {
        assert_eq!(ASCII[usize::from(byte)], ask(byte.into()), "{byte}");
    }
}
