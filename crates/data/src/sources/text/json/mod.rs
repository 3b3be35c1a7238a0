//! JSON as Python reads it, in place and with no tree of values.
//!
//! Unlike `serde_json`, this takes `NaN`, `Infinity` and lone surrogates, which Python writes, and
//! it keeps long integers as they are.

mod strings;

use std::ops::{Deref, Range};

pub use self::strings::unescape;
use super::scalar::{Scalar, digits, digits_end, exponent_end};
use super::search::{below, equal, find};

/// Python loads and pickles values this deep with room to spare.
const MAX_DEPTH: usize = 128;

/// Python refuses a longer integer.
const MAX_DIGITS: usize = 4300;

/// Lists with more axes stay nested data.
pub const MAX_RANK: usize = 4;

const UNKNOWN: usize = usize::MAX;

const WORDS: [(&[u8], Scalar<'static>); 5] = [
    (b"true", Scalar::Bool(true)),
    (b"false", Scalar::Bool(false)),
    (b"NaN", Scalar::Float(b"NaN")),
    (b"Infinity", Scalar::Float(b"inf")),
    (b"-Infinity", Scalar::Float(b"-inf")),
];

/// An error unless `text` is one JSON value that Python can load. It speaks of the text as "it".
pub fn check(text: &str) -> Result<(), String> {
    let mut parser = Parser::new(text.as_bytes());
    parser.value().and_then(|_| parser.finish()).map_err(|flaw| parser.explain(flaw))
}

#[derive(Clone, Copy, Debug)]
pub enum Flaw {
    NoObject,
    NoValue,
    NoKey,
    NoColon,
    NoComma,
    NoEnd,
    Escape,
    Control,
    Depth,
}

/// The extents of a list whose rows all have one length. A number alone has none.
#[derive(Clone, Copy, Debug, Default)]
pub struct Shape {
    rank: usize,
    extents: [usize; MAX_RANK],
}

impl Deref for Shape {
    type Target = [usize];

    fn deref(&self) -> &[usize] {
        &self.extents[..self.rank]
    }
}

impl Shape {
    /// The shape in a field of `declared` extents. An empty list suits any that has an axis.
    #[inline]
    pub fn within(self, declared: &[Option<usize>]) -> Option<Shape> {
        if self.rank == declared.len() {
            return Some(self);
        }
        let extent = |axis| declared.get(axis).filter(|_| axis > 0).and_then(|it| *it).unwrap_or(0);
        let empty = Shape { rank: declared.len(), extents: std::array::from_fn(extent) };
        (*self == [0] && !declared.is_empty()).then_some(empty)
    }
}

/// What lies between a string's quotes.
#[derive(Clone, Copy)]
pub struct Quoted<'a> {
    pub bytes: &'a [u8],
    pub has_escapes: bool,
}

/// It does not check that the bytes are UTF-8.
#[derive(Clone)]
pub struct Parser<'a> {
    bytes: &'a [u8],
    at: usize,
}

impl<'a> Parser<'a> {
    pub fn new(bytes: &'a [u8]) -> Parser<'a> {
        Parser { bytes, at: 0 }
    }

    /// Goes past white space, and gives the next byte, or 0 at the end.
    #[inline(always)]
    pub fn peek(&mut self) -> u8 {
        loop {
            match self.bytes.get(self.at) {
                Some(b' ' | b'\t' | b'\n' | b'\r') => self.at += 1,
                next => return next.copied().unwrap_or(0),
            }
        }
    }

    #[inline(always)]
    fn eat(&mut self, byte: u8) -> bool {
        let is_next = self.peek() == byte;
        if is_next {
            self.at += 1;
        }
        is_next
    }

    #[inline(always)]
    fn require(&mut self, byte: u8, flaw: Flaw) -> Result<(), Flaw> {
        if self.eat(byte) { Ok(()) } else { Err(flaw) }
    }

    pub fn finish(&mut self) -> Result<(), Flaw> {
        self.peek();
        if self.at == self.bytes.len() { Ok(()) } else { Err(Flaw::NoEnd) }
    }

    /// Reads on from the opening quote.
    #[inline]
    fn string(&mut self) -> Result<Quoted<'a>, Flaw> {
        let (bytes, start, mut has_escapes) = (self.bytes, self.at, false);
        let mut at = start;
        let flaw = loop {
            at = find(bytes, at, |word| equal(word, b'"') | equal(word, b'\\') | below(word, b' '));
            match &bytes[at..] {
                [b'"', ..] => {
                    self.at = at + 1;
                    return Ok(Quoted { bytes: &bytes[start..at], has_escapes });
                }
                [b'\\', b'"' | b'\\' | b'/' | b'b' | b'f' | b'n' | b'r' | b't', ..] => at += 2,
                [b'\\', ..] => {
                    let run = at;
                    while strings::unit(bytes, at).is_some() {
                        at += 6;
                    }
                    if at == run {
                        break Flaw::Escape;
                    }
                }
                _ => break Flaw::Control,
            }
            has_escapes = true;
        };
        self.at = at;
        Err(flaw)
    }

    #[inline(always)]
    fn scalar(&mut self) -> Option<Scalar<'a>> {
        let sign = usize::from(self.peek() == b'-');
        let (bytes, start) = (self.bytes, self.at);
        let (whole, magnitude) = digits(bytes, start + sign);
        let count = whole - start - sign;
        if count == 0 {
            let (word, scalar) = WORDS.iter().find(|(word, _)| bytes[start..].starts_with(word))?;
            self.at += word.len();
            return Some(*scalar);
        }
        if bytes[start + sign] == b'0' && count > 1 {
            return None;
        }
        let fraction = match bytes[whole..] {
            [b'.', b'0'..=b'9', ..] => digits_end(bytes, whole + 2),
            _ => whole,
        };
        let end = exponent_end(bytes, fraction);
        if end == whole && count > MAX_DIGITS {
            return None;
        }
        self.at = end;
        let text = &bytes[start..end];
        Some(if end == whole { Scalar::integer(text, magnitude) } else { Scalar::Float(text) })
    }

    fn null(&mut self) -> bool {
        let is_null = self.bytes[self.at..].starts_with(b"null");
        self.at += if is_null { 4 } else { 0 };
        is_null
    }

    /// Reads an object. `each` is given a key, and must read its value.
    #[inline(always)]
    pub fn members(
        &mut self,
        mut each: impl FnMut(&mut Self, Quoted<'a>) -> Result<(), Flaw>,
    ) -> Result<(), Flaw> {
        self.require(b'{', Flaw::NoObject)?;
        if self.eat(b'}') {
            return Ok(());
        }
        loop {
            self.require(b'"', Flaw::NoKey)?;
            let key = self.string()?;
            self.require(b':', Flaw::NoColon)?;
            each(self, key)?;
            if !self.eat(b',') {
                return self.require(b'}', Flaw::NoComma);
            }
        }
    }

    /// Goes past any value, and tells where it lies.
    #[inline]
    pub fn value(&mut self) -> Result<Range<usize>, Flaw> {
        self.peek();
        let start = self.at;
        self.skip(0).map(|()| start..self.at)
    }

    #[inline(always)]
    fn skip(&mut self, depth: usize) -> Result<(), Flaw> {
        match self.peek() {
            b'"' => {
                self.at += 1;
                self.string().map(drop)
            }
            b'{' | b'[' => self.skip_nested(depth + 1),
            b'n' if self.null() => Ok(()),
            _ => self.scalar().map(drop).ok_or(Flaw::NoValue),
        }
    }

    fn skip_nested(&mut self, depth: usize) -> Result<(), Flaw> {
        if depth > MAX_DEPTH {
            return Err(Flaw::Depth);
        }
        if !self.eat(b'[') {
            return self.members(|parser, _| parser.skip(depth));
        }
        if self.eat(b']') {
            return Ok(());
        }
        loop {
            self.skip(depth)?;
            if !self.eat(b',') {
                return self.require(b']', Flaw::NoComma);
            }
        }
    }

    /// Reads a scalar or a list of them that has a shape, if `each` takes them all. Otherwise it
    /// stays where it is. A null in a list is `None`.
    #[inline]
    pub fn grid(&mut self, mut each: impl FnMut(Option<Scalar<'a>>) -> bool) -> Option<Shape> {
        let (start, mut shape) = (self.at, Shape { rank: 0, extents: [UNKNOWN; MAX_RANK] });
        while shape.rank < MAX_RANK && self.eat(b'[') {
            shape.rank += 1;
        }
        self.at = start;
        let is_read = match shape.rank {
            0 => self.scalar().is_some_and(|scalar| each(Some(scalar))),
            rank => self.axis(&mut shape.extents[..rank], &mut each),
        };
        if !is_read {
            self.at = start;
        }
        is_read.then_some(shape)
    }

    fn axis(
        &mut self,
        extents: &mut [usize],
        each: &mut impl FnMut(Option<Scalar<'a>>) -> bool,
    ) -> bool {
        let ([extent, inner @ ..], true) = (extents, self.eat(b'[')) else { return false };
        let mut count = 0;
        let mut goes_on = self.peek() != b']';
        while goes_on {
            let is_read = match inner {
                [] => match self.scalar() {
                    None => self.null() && each(None),
                    scalar => each(scalar),
                },
                _ => self.axis(inner, each),
            };
            if !is_read {
                return false;
            }
            count += 1;
            goes_on = self.eat(b',');
        }
        [UNKNOWN, count].contains(&std::mem::replace(extent, count)) && self.eat(b']')
    }

    /// Puts a flaw that has just been met into words.
    #[cold]
    pub fn explain(&self, flaw: Flaw) -> String {
        let rest = &self.bytes[self.at..];
        let number = rest.strip_prefix(b"-").unwrap_or(rest);
        let what = match flaw {
            Flaw::Depth => {
                return format!("it is nested more than {MAX_DEPTH} deep, which is the limit");
            }
            Flaw::NoValue if digits_end(number, 0) > MAX_DIGITS => {
                return format!("an integer has more than {MAX_DIGITS} digits, which is the limit");
            }
            Flaw::NoObject => return format!("it is no JSON object: {}", super::excerpt(rest)),
            _ if rest.is_empty() => return "it is not JSON: it ends too early".into(),
            Flaw::NoValue => "expected a value",
            Flaw::NoKey => "expected a key in double quotes",
            Flaw::NoColon => "expected a colon",
            Flaw::NoComma => "expected a comma or a closing bracket",
            Flaw::NoEnd => "expected the end",
            Flaw::Escape => "a string has an unknown escape",
            Flaw::Control => "a string has a control character that is not escaped",
        };
        format!("it is not JSON: {what} at byte {}, before {}", self.at + 1, super::excerpt(rest))
    }
}

#[cfg(test)]
mod tests {
    use proptest::{collection::vec, prelude::*, sample::select, test_runner::RngSeed};

    use super::*;

    const PIECES: &[&str] = &[
        "[", "]", "{", "}", "{\"a\":", ",", ":", " ", "\"", "\"é\"", "\\", "\\u00e9", "\\n", "\t",
        "0", "1", "-", ".", "e-", "true", "null", "[1,2]",
    ];

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: RngSeed::Fixed(0), cases: 20_000, ..Default::default()
        })]

        #[test]
        fn standard_json_is_judged_as_serde_judges_it(pieces in vec(select(PIECES), 0..7)) {
            let text = pieces.concat();
            let is_json = serde_json::from_str::<serde_json::Value>(&text).is_ok();
            prop_assert_eq!(check(&text).is_ok(), is_json);
            let mut parser = Parser::new(text.as_bytes());
            prop_assert!(is_json || parser.grid(|_| true).is_none() || parser.finish().is_err());
        }
    }

    #[test]
    fn only_a_list_with_even_rows_has_a_shape() {
        let shape = |text: &str| Parser::new(text.as_bytes()).grid(|_| true).map(|it| it.to_vec());
        assert_eq!(shape(" [ [1, 2.5, NaN] , [4,5,6] ]"), Some(vec![2, 3]));
        assert_eq!(shape("[[], []]"), Some(vec![2, 0]));
        for uneven in ["[[1], []]", "[[], [1]]", "[1, [2]]", "[[1], 2]", "[[[[[1]]]]]", "null"] {
            assert_eq!(shape(uneven), None, "{uneven}");
        }
    }
}
