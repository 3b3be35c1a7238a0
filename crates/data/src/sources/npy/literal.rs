//! The part of Python's literal syntax that `.npy` headers use, parsed in one pass.

/// Deep enough to recognise any real structured dtype, and far from the end of the stack.
const MAX_DEPTH: usize = 32;

#[derive(Debug, PartialEq)]
pub enum Literal<'a> {
    Bool(bool),
    /// A whole number that is not negative.
    Extent(usize),
    /// What stands between the quotes, with escapes left as they are.
    Text(&'a [u8]),
    /// A tuple or a list.
    Sequence(Vec<Literal<'a>>),
    Dict(Vec<(Literal<'a>, Literal<'a>)>),
    /// Any other word or number. No valid key has such a value.
    Other,
}

impl<'a> Literal<'a> {
    /// A dict's value for `key`. As in Python, the last of equal keys wins.
    pub fn get(&self, key: &str) -> Option<&Literal<'a>> {
        let Literal::Dict(pairs) = self else { return None };
        let is_key = |name: &Literal| *name == Literal::Text(key.as_bytes());
        pairs.iter().rfind(|(name, _)| is_key(name)).map(|(_, value)| value)
    }

    pub fn extents(&self) -> Option<Vec<usize>> {
        let Literal::Sequence(items) = self else { return None };
        items
            .iter()
            .map(|item| if let &Literal::Extent(n) = item { Some(n) } else { None })
            .collect()
    }
}

pub fn parse(text: &[u8]) -> Result<Literal<'_>, String> {
    let mut parser = Parser { rest: text, length: text.len() };
    let value = parser.value(0)?;
    if parser.rest.trim_ascii().is_empty() { Ok(value) } else { Err(parser.stuck()) }
}

struct Parser<'a> {
    rest: &'a [u8],
    length: usize,
}

impl<'a> Parser<'a> {
    fn stuck(&self) -> String {
        format!("its header is damaged at character {}", self.length - self.rest.len())
    }

    /// Passes white space, and then `mark` if it is next.
    fn eat(&mut self, mark: u8) -> bool {
        self.rest = self.rest.trim_ascii_start();
        self.rest.strip_prefix(&[mark]).map(|rest| self.rest = rest).is_some()
    }

    fn value(&mut self, depth: usize) -> Result<Literal<'a>, String> {
        if depth > MAX_DEPTH {
            return Err(format!("its header is nested deeper than the limit of {MAX_DEPTH}"));
        }
        if self.eat(b'{') {
            let pair = |parser: &mut Self| {
                let key = parser.value(depth + 1)?;
                if parser.eat(b':') {
                    Ok((key, parser.value(depth + 1)?))
                } else {
                    Err(parser.stuck())
                }
            };
            return self.items(b'}', pair).map(Literal::Dict);
        }
        for (open, close) in [(b'(', b')'), (b'[', b']')] {
            if self.eat(open) {
                return self.items(close, |parser| parser.value(depth + 1)).map(Literal::Sequence);
            }
        }
        // Python 2 may mark a string with `u`.
        match self.rest.strip_prefix(b"u").unwrap_or(self.rest) {
            [quote @ (b'\'' | b'"'), rest @ ..] => self.text(*quote, rest),
            _ => self.word(),
        }
    }

    fn items<T>(
        &mut self,
        close: u8,
        item: impl Fn(&mut Self) -> Result<T, String>,
    ) -> Result<Vec<T>, String> {
        let mut items = Vec::new();
        while !self.eat(close) {
            items.push(item(self)?);
            if !self.eat(b',') && self.rest.first() != Some(&close) {
                return Err(self.stuck());
            }
        }
        Ok(items)
    }

    fn text(&mut self, quote: u8, rest: &'a [u8]) -> Result<Literal<'a>, String> {
        let mut end = 0;
        while *rest.get(end).ok_or_else(|| self.stuck())? != quote {
            end += if rest[end] == b'\\' { 2 } else { 1 };
        }
        self.rest = &rest[end + 1..];
        Ok(Literal::Text(&rest[..end]))
    }

    fn word(&mut self) -> Result<Literal<'a>, String> {
        let in_word = |byte: &&u8| byte.is_ascii_alphanumeric() || b"+-.".contains(byte);
        let word;
        (word, self.rest) = self.rest.split_at(self.rest.iter().take_while(in_word).count());
        match &*String::from_utf8_lossy(word) {
            "" => Err(self.stuck()),
            "True" => Ok(Literal::Bool(true)),
            "False" => Ok(Literal::Bool(false)),
            // Python 2 ends a long integer with `L`.
            word => Ok(word.trim_end_matches('L').parse().map_or(Literal::Other, Literal::Extent)),
        }
    }
}
