//! Scanners: each finds the pieces that one of the library's pre-tokenizers would.

use std::ops::Range;

use super::classes::{
    self, CASELESS, Class, LETTER, LOWER, MARK, NEWLINE, NOT_PUNCTUATION, NOT_WORD, NUMBER, OTHER,
    SPACE, UPPER, WHITE, WORD, lower_word, run, word,
};

pub trait Scan {
    /// The first piece from `start` on, which is before the end of `text`. It is empty only if
    /// there is none.
    fn next(&self, text: &str, start: usize) -> Range<usize>;
}

const CONTRACTIONS: &str = "'s|'t|'re|'ve|'m|'ll|'d";
const SPACES: &str = r"\s+(?!\S)|\s+";

/// The pattern that is built into the `ByteLevel` pre-tokenizer.
pub struct Gpt2;

impl Gpt2 {
    pub fn pattern() -> String {
        [CONTRACTIONS, r" ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+", SPACES].join("|")
    }
}

impl Scan for Gpt2 {
    #[inline(always)]
    fn next(&self, text: &str, start: usize) -> Range<usize> {
        let body = start + usize::from(text.as_bytes()[start] == b' ');
        let (class, after) = classes::at(text, body);
        start..if class & LETTER != 0 {
            word(text, body, LETTER)
        } else if class & (OTHER | MARK) != 0 {
            contraction(text, start, false).unwrap_or_else(|| run(text, after, OTHER | MARK))
        } else if class & NUMBER != 0 {
            run(text, after, NUMBER)
        } else {
            spaces(text, start)
        }
    }
}

/// The pattern of GPT-4 and Llama 3, and Qwen's variants.
#[derive(Clone, Copy)]
pub struct Gpt4 {
    /// The most digits in a piece.
    pub digits: usize,
    /// Whether marks count as letters.
    pub marks: bool,
}

impl Gpt4 {
    pub fn pattern(self) -> String {
        let (letter, symbol) = match self.marks {
            true => (r"[\p{L}\p{M}]", r"[^\s\p{L}\p{M}\p{N}]"),
            false => (r"\p{L}", r"[^\s\p{L}\p{N}]"),
        };
        let (word, number) = (format!(r"[^\r\n\p{{L}}\p{{N}}]?{letter}+"), number(self.digits));
        format!(r"(?i:{CONTRACTIONS})|{word}|{number}| ?{symbol}+[\r\n]*|\s*[\r\n]+|{SPACES}")
    }
}

impl Scan for Gpt4 {
    #[inline(always)]
    fn next(&self, text: &str, start: usize) -> Range<usize> {
        if let Some(end) = contraction(text, start, true) {
            return start..end;
        }
        let (letter, symbol) =
            if self.marks { (LETTER | MARK, OTHER) } else { (LETTER, OTHER | MARK) };
        let (class, after) = classes::at(text, start);
        let body = if class & (SPACE | symbol) != 0 { after } else { start };
        start..if classes::at(text, body).0 & letter != 0 {
            word(text, body, letter)
        } else {
            no_word(text, start, self.digits, symbol, b"\r\n")
        }
    }
}

/// The pattern of GPT-4o, which also cuts before a capital, and Mistral's variant.
#[derive(Clone, Copy)]
pub struct Gpt4o {
    pub digits: usize,
    /// Whether a word takes in a contraction that follows it.
    pub contractions: bool,
}

impl Gpt4o {
    pub fn pattern(self) -> String {
        let (lead, upper) = (r"[^\r\n\p{L}\p{N}]?", r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]");
        let (lower, symbols) = (r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]", r" ?[^\s\p{L}\p{N}]+[\r\n/]*");
        let tail = if self.contractions { format!("(?i:{CONTRACTIONS})?") } else { String::new() };
        let words = format!("{lead}{upper}*{lower}+{tail}|{lead}{upper}+{lower}*{tail}");
        format!(r"{words}|{}|{symbols}|\s*[\r\n]+|{SPACES}", number(self.digits))
    }
}

impl Scan for Gpt4o {
    #[inline(always)]
    fn next(&self, text: &str, start: usize) -> Range<usize> {
        const EITHER: Class = CASELESS | MARK;
        // A mark may also lead a word, but the piece ends at the same place.
        let (class, after) = classes::at(text, start);
        let body = if class & (SPACE | OTHER) != 0 { after } else { start };
        let upper = run(text, body, UPPER | EITHER);
        let mut end = lower_word(text, upper, LOWER | EITHER);
        if end == body {
            return start..no_word(text, start, self.digits, OTHER | MARK, b"\r\n/");
        }
        if end == upper {
            // The pattern goes back to the last character that passes for lower case, if any.
            let kept = text[body..end].trim_end_matches(|c| classes::of(c) & UPPER != 0);
            if !kept.is_empty() {
                end = body + kept.len();
            }
        }
        start..contraction(text, end, true).filter(|_| self.contractions).unwrap_or(end)
    }
}

fn number(digits: usize) -> String {
    if digits == 1 { r"\p{N}".into() } else { format!(r"\p{{N}}{{1,{digits}}}") }
}

/// The end of one of [`CONTRACTIONS`] at `start`.
#[inline(always)]
fn contraction(text: &str, start: usize, any_case: bool) -> Option<usize> {
    let rest = text.as_bytes()[start..].strip_prefix(b"'")?;
    let letter = |at: usize| {
        rest.get(at).map_or(0, |&byte| if any_case { byte.to_ascii_lowercase() } else { byte })
    };
    match [letter(0), letter(1)] {
        [b's' | b't' | b'm' | b'd', _] => Some(start + 2),
        [b'r' | b'v', b'e'] | [b'l', b'l'] => Some(start + 3),
        // The long s is an s when case is ignored.
        [0xc5, 0xbf] if any_case => Some(start + 3),
        _ => None,
    }
}

/// The end of [`SPACES`]: a run of whitespace leaves its last character to whatever follows.
fn spaces(text: &str, start: usize) -> usize {
    let end = run(text, start, WHITE);
    match text.floor_char_boundary(end - 1) {
        last if last > start && end < text.len() => last,
        _ => end,
    }
}

/// The end of a piece that is no word, in the later patterns: digits, symbols followed by any of
/// `trail`, whitespace up to its last line end, or other whitespace.
#[inline(always)]
fn no_word(text: &str, start: usize, digits: usize, symbol: Class, trail: &[u8]) -> usize {
    let body = start + usize::from(text.as_bytes()[start] == b' ');
    if classes::at(text, body).0 & symbol != 0 {
        let end = run(text, body, symbol);
        return end + text.as_bytes()[end..].iter().take_while(|byte| trail.contains(byte)).count();
    }
    let mut end = start;
    if classes::at(text, start).0 & NUMBER != 0 {
        for _ in 0..digits {
            match classes::at(text, end) {
                (class, after) if class & NUMBER != 0 => end = after,
                _ => break,
            }
        }
        return end;
    }
    loop {
        match classes::at(text, run(text, end, SPACE)) {
            (NEWLINE, after) => end = after,
            _ => return if end > start { end } else { spaces(text, start) },
        }
    }
}

/// The pre-tokenizers that drop whitespace. A piece is a run of `word`, a run of `symbols`, or
/// else one character.
#[derive(Clone, Copy)]
pub struct Spaced {
    word: Class,
    symbols: Class,
}

impl Spaced {
    pub const BERT: Spaced = Spaced { word: NOT_PUNCTUATION, symbols: 0 };
    pub const WHITESPACE: Spaced = Spaced { word: WORD, symbols: NOT_WORD };
    pub const WHITESPACE_SPLIT: Spaced = Spaced { word: WORD | NOT_WORD, symbols: 0 };
}

impl Scan for Spaced {
    #[inline(always)]
    fn next(&self, text: &str, start: usize) -> Range<usize> {
        let start = run(text, start + usize::from(text.as_bytes()[start] == b' '), WHITE);
        let (class, after) = classes::at(text, start);
        start..if class & self.word != 0 {
            word(text, start, self.word)
        } else {
            run(text, after, self.symbols)
        }
    }
}

/// Cuts before each of SentencePiece's marks for a space.
pub struct Marked {
    pub mark: String,
    /// Whether a space counts as a mark.
    pub spaces: bool,
    /// Cuts only after these characters, if they are given.
    pub after: Option<Characters>,
}

impl Scan for Marked {
    #[inline(always)]
    fn next(&self, text: &str, start: usize) -> Range<usize> {
        let (bytes, first) = (text.as_bytes(), self.mark.as_bytes()[0]);
        let space = if self.spaces { b' ' } else { first };
        let is_cut = |&at: &usize| {
            let last = || text[..at].chars().next_back();
            (bytes[at] == b' ' || text[at..].starts_with(&self.mark))
                && self.after.as_ref().is_none_or(|after| last().is_some_and(|c| after.has(c)))
        };
        let found = memchr::memchr2_iter(first, space, &bytes[start + 1..]);
        start..found.map(|at| start + 1 + at).find(is_cut).unwrap_or(text.len())
    }
}

/// A set that answers quickly for ASCII.
pub struct Characters {
    ascii: [bool; 128],
    sorted: Vec<char>,
}

impl Characters {
    pub fn new(mut all: Vec<char>) -> Characters {
        all.sort_unstable();
        let ascii = std::array::from_fn(|byte| all.binary_search(&(byte as u8).into()).is_ok());
        Characters { ascii, sorted: all }
    }

    #[inline(always)]
    fn has(&self, character: char) -> bool {
        let ascii = self.ascii.get(character as usize).copied();
        ascii.unwrap_or_else(|| self.sorted.binary_search(&character).is_ok())
    }
}
