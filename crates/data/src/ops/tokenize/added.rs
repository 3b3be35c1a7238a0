//! Finding a tokenizer's added tokens, such as `<|endoftext|>`, by the library's rules.

use std::ops::Range;

use tokenizers::{AddedToken, Result, Tokenizer};

use super::classes::{self, WORD};

/// The tokens that are looked for before normalizing, or those that are looked for after it.
pub struct Added {
    /// Sorted by content, which is as it appears in the text.
    tokens: Vec<(AddedToken, u32)>,
    /// A bit for each pair of bytes with which a token may start.
    pairs: Vec<u64>,
    /// Their first bytes, if those are few, and rare enough to search for.
    firsts: Option<[u8; 3]>,
}

pub enum Part {
    Token(u32),
    /// Never empty.
    Text(Range<usize>),
}

impl Added {
    /// `None` if the normalizer leaves nothing of a token.
    pub fn new(tokenizer: &Tokenizer, normalized: bool) -> Option<Added> {
        let mut tokens = Vec::new();
        for (id, mut token) in tokenizer.get_added_tokens_decoder() {
            if token.normalized == normalized {
                if normalized {
                    token.content = tokenizer.id_to_token(id).filter(|text| !text.is_empty())?;
                }
                tokens.push((token, id));
            }
        }
        tokens.sort_by(|(a, a_id), (b, b_id)| (&a.content, a_id).cmp(&(&b.content, b_id)));

        let (mut pairs, mut firsts) = (vec![0; (1 << 16) / 64], Vec::new());
        for (token, _) in &tokens {
            let bytes = token.content.as_bytes();
            for second in bytes.get(1).map_or(0..=u8::MAX, |&second| second..=second) {
                let pair = usize::from(u16::from_be_bytes([bytes[0], second]));
                pairs[pair / 64] |= 1 << (pair % 64);
            }
            firsts.push(bytes[0]);
        }
        firsts.dedup();
        let is_few = (1..=3).contains(&firsts.len()) && firsts.iter().all(u8::is_ascii_punctuation);
        let firsts = is_few.then(|| [0, 1, 2].map(|place| firsts[place % firsts.len()]));
        Some(Added { tokens, pairs, firsts })
    }

    /// Calls `visit` with the tokens in `text`, and with what lies between them.
    pub fn split(&self, text: &str, mut visit: impl FnMut(Part) -> Result<()>) -> Result<()> {
        let is_word = |next: Option<char>| next.is_some_and(|c| classes::of(c) & WORD != 0);
        // The search goes on after a token's own text, even if the token has taken in more.
        let (mut searched, mut done, mut stripped) = (0, 0, 0);
        while let Some((mut start, (token, id))) = self.find(text.as_bytes(), searched) {
            let mut end = start + token.content.len();
            searched = end;
            if token.single_word
                && (is_word(text[..start].chars().next_back())
                    || is_word(text[end..].chars().next()))
            {
                continue;
            }
            if token.lstrip {
                start = done + text[done..start.max(done)].trim_end().len();
            }
            if token.rstrip {
                stripped = text.len() - text[end.max(stripped)..].trim_start().len();
                end = stripped;
            }
            if done < start {
                visit(Part::Text(done..start))?;
            }
            if start < end {
                visit(Part::Token(*id))?;
            }
            done = end;
        }
        if done < text.len() { visit(Part::Text(done..text.len())) } else { Ok(()) }
    }

    /// The leftmost token from `from` on, and the longest of those that start there.
    fn find(&self, text: &[u8], from: usize) -> Option<(usize, &(AddedToken, u32))> {
        let look = |at: usize| {
            let second = text.get(at + 1).copied().unwrap_or(0);
            let pair = usize::from(u16::from_be_bytes([text[at], second]));
            let may_start = self.pairs[pair / 64] >> (pair % 64) & 1 == 1;
            if may_start { Some((at, self.longest(&text[at..])?)) } else { None }
        };
        match self.firsts {
            Some([a, b, c]) => {
                memchr::memchr3_iter(a, b, c, &text[from..]).find_map(|at| look(from + at))
            }
            None if self.tokens.is_empty() => None,
            None => (from..text.len()).find_map(look),
        }
    }

    fn longest(&self, text: &[u8]) -> Option<&(AddedToken, u32)> {
        let (mut alike, mut longest) = (&self.tokens[..], None);
        for (depth, byte) in text.iter().enumerate() {
            let order = |token: &AddedToken| token.content.as_bytes().get(depth).cmp(&Some(byte));
            alike = &alike[alike.partition_point(|(token, _)| order(token).is_lt())..];
            alike = &alike[..alike.partition_point(|(token, _)| order(token).is_eq())];
            let Some(shortest) = alike.first() else { break };
            if shortest.0.content.len() == depth + 1 {
                longest = Some(shortest);
            }
        }
        longest
    }
}
