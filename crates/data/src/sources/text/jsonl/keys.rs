//! Numbering the keys of rows. Most rows have them in the order of the row before.

use std::collections::HashMap;

use crate::sources::text::columns::MAX_COLUMNS;
use crate::sources::text::excerpt;
use crate::sources::text::json::{Flaw, Parser, Quoted, unescape};

/// The most that all the names may take.
pub const MAX_BYTES: usize = 1 << 20;

#[derive(Default)]
pub struct Keys {
    pub names: Vec<Box<[u8]>>,
    numbers: HashMap<Box<[u8]>, usize>,
    /// For each place in a row, the key that was there last.
    guesses: Vec<usize>,
    bytes: usize,
    unescaped: Vec<u8>,
}

impl Keys {
    /// These get the first numbers.
    pub fn of<'a>(names: impl IntoIterator<Item = &'a String>) -> Keys {
        let names: Vec<Box<[u8]>> = names.into_iter().map(|name| name.as_bytes().into()).collect();
        Keys { numbers: names.iter().cloned().zip(0..).collect(), names, ..Keys::default() }
    }

    /// `None` for a new key once there are too many.
    #[inline]
    fn number(&mut self, key: Quoted<'_>, place: usize) -> Option<usize> {
        let mut name = key.bytes;
        if key.has_escapes {
            self.unescaped.clear();
            // A key with a lone surrogate keeps its escapes.
            name = unescape(name, &mut self.unescaped).map_or(name, |()| &self.unescaped);
        }
        if let Some(&guess) = self.guesses.get(place).filter(|&&it| *self.names[it] == *name) {
            return Some(guess);
        }
        let number = match self.numbers.get(name) {
            Some(&number) => number,
            None if self.names.len() >= MAX_COLUMNS || self.bytes + name.len() > MAX_BYTES => {
                return None;
            }
            None => {
                self.bytes += name.len();
                self.numbers.insert(name.into(), self.names.len());
                self.names.push(name.into());
                self.names.len() - 1
            }
        };
        if place < MAX_COLUMNS {
            self.guesses.resize(self.guesses.len().max(place + 1), 0);
            self.guesses[place] = number;
        }
        Some(number)
    }

    /// Reads a line. `each` is given a key's number, and must read its value.
    #[inline(always)]
    pub fn walk<'a>(
        &mut self,
        line: &'a [u8],
        mut each: impl FnMut(&mut Parser<'a>, Option<usize>) -> Result<(), Flaw>,
    ) -> Result<(), String> {
        let (mut parser, mut place, mut failed) = (Parser::new(line), 0, None);
        let read = parser.members(|parser, key| {
            place += 1;
            each(parser, self.number(key, place - 1)).inspect_err(|_| failed = Some(key.bytes))
        });
        read.and_then(|()| parser.finish()).map_err(|flaw| match failed {
            Some(key) => format!("in the column \"{}\", {}", excerpt(key), parser.explain(flaw)),
            None => parser.explain(flaw),
        })
    }
}
