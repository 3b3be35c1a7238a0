//! Text to ids: the library's stages in the library's order, with a memo in front of the model.

use std::borrow::Cow;
use std::ops::Range;

use tokenizers::{
    Model, OffsetReferential, OffsetType, PreTokenizedString, PreTokenizer, Result, Tokenizer,
};

use super::added::{Added, Part};
use super::cuts::{Cuts, Early, Scanner};
use super::memo::{KINDS, Key, MAX_BYTES, Memo};
use super::normalize::{self, Step};
use super::scan::{Gpt2, Scan};

// The kinds of text in the memo: a scanner's pieces, the model's words, and one for each step of
// the normalizer.
const PIECE: usize = 0;
const WORD: usize = 1;
const FIRST_STEP: usize = 2;

/// The pieces that are found before any is looked up, while their entries come from memory.
const BATCH: usize = 32;

pub struct Encoder {
    pub tokenizer: Tokenizer,
    /// `None` leaves everything before the model to the library.
    stages: Option<Stages>,
}

struct Stages {
    raw_tokens: Added,
    steps: Vec<Step>,
    normalized_tokens: Added,
    cuts: Cuts,
}

impl Stages {
    fn new(tokenizer: &Tokenizer) -> Option<Stages> {
        let steps = tokenizer.get_normalizer().map_or(Some(Vec::new()), normalize::steps);
        Some(Stages {
            raw_tokens: Added::new(tokenizer, false)?,
            steps: steps.filter(|steps| FIRST_STEP + steps.len() <= KINDS)?,
            normalized_tokens: Added::new(tokenizer, true)?,
            cuts: Cuts::new(tokenizer)?,
        })
    }
}

impl Encoder {
    pub fn new(tokenizer: Tokenizer) -> Encoder {
        Encoder { stages: Stages::new(&tokenizer), tokenizer }
    }

    /// Appends the ids of `text` to `ids`, with no special tokens around them. It may stop once
    /// there are `enough`. `memo` must serve no other encoder.
    pub fn encode(
        &self,
        text: &str,
        enough: usize,
        memo: &mut Memo,
        ids: &mut Vec<u32>,
    ) -> Result<()> {
        let tokenizer = &self.tokenizer;
        let mut run = Run { tokenizer, memo, ids, enough, spelt: String::new() };
        let Some(stages) = &self.stages else {
            let added = tokenizer.get_added_vocabulary();
            let text = added.extract_and_normalize(tokenizer.get_normalizer(), text);
            return run.by_library(text, tokenizer.get_pre_tokenizer(), true);
        };
        stages.raw_tokens.split(text, |part| match part {
            Part::Token(id) => run.token(id),
            Part::Text(range) => run.normalize(stages, &text[range.clone()], range.start == 0),
        })
    }
}

/// The work on one text. Each method hands its results to the next.
struct Run<'a> {
    tokenizer: &'a Tokenizer,
    memo: &'a mut Memo,
    ids: &'a mut Vec<u32>,
    enough: usize,
    spelt: String,
}

impl Run<'_> {
    fn token(&mut self, id: u32) -> Result<()> {
        self.ids.push(id);
        Ok(())
    }

    fn normalize(&mut self, stages: &Stages, text: &str, is_first: bool) -> Result<()> {
        let mut text = Cow::Borrowed(text);
        for (step, kind) in stages.steps.iter().zip(FIRST_STEP..) {
            text = step.apply(&text, self.memo, kind)?.into();
        }
        stages.normalized_tokens.split(&text, |part| match part {
            Part::Token(id) => self.token(id),
            Part::Text(range) => {
                let is_first = is_first && range.start == 0;
                self.cut(&stages.cuts, &stages.cuts.early, &text[range], is_first)
            }
        })
    }

    fn cut(&mut self, cuts: &Cuts, early: &[Early], text: &str, is_first: bool) -> Result<()> {
        if text.is_empty() || self.ids.len() >= self.enough {
            return Ok(());
        }
        if let [stage, early @ ..] = early {
            return stage.split(text, &mut |piece| self.cut(cuts, early, piece, false));
        }
        let prefixed = cuts.prefix.is_due(text, is_first).then(|| [" ", text].concat());
        let text = prefixed.as_deref().unwrap_or(text);
        match &cuts.scanner {
            Scanner::Gpt2 => self.scan(cuts, &Gpt2, text),
            Scanner::Gpt4(scanner) => self.scan(cuts, scanner, text),
            Scanner::Gpt4o(scanner) => self.scan(cuts, scanner, text),
            Scanner::Spaced(scanner) => self.scan(cuts, scanner, text),
            Scanner::Marked(scanner) => self.scan(cuts, &**scanner, text),
            Scanner::Whole => {
                let key = Key::new(PIECE, text.as_bytes(), 0..text.len());
                self.piece(cuts, key, text, 0..text.len())
            }
        }
    }

    #[inline(never)]
    fn scan(&mut self, cuts: &Cuts, scanner: &impl Scan, text: &str) -> Result<()> {
        let (mut batch, mut done) = ([(Key::default(), 0, 0); BATCH], 0);
        while done < text.len() && self.ids.len() < self.enough {
            let mut count = 0;
            while count < BATCH && done < text.len() {
                let Range { start, end } = scanner.next(text, done);
                done = end;
                if start < end {
                    let key = Key::new(PIECE, text.as_bytes(), start..end);
                    self.memo.prefetch(key);
                    batch[count] = (key, start, end);
                    count += 1;
                }
            }
            for &(key, start, end) in &batch[..count] {
                self.piece(cuts, key, text, start..end)?;
            }
        }
        Ok(())
    }

    #[inline(always)]
    fn piece(&mut self, cuts: &Cuts, key: Key, text: &str, range: Range<usize>) -> Result<()> {
        match self.memo.get(key, &text.as_bytes()[range.clone()], self.ids) {
            true => Ok(()),
            false => self.new_piece(cuts, key, &text[range]),
        }
    }

    #[cold]
    fn new_piece(&mut self, cuts: &Cuts, key: Key, piece: &str) -> Result<()> {
        let before = self.ids.len();
        self.spelt.clear();
        cuts.spelling.write(piece, &mut self.spelt);
        if cuts.late.is_empty() {
            let tokens = self.tokenizer.get_model().tokenize(&self.spelt)?;
            self.ids.extend(tokens.iter().map(|token| token.id));
        } else {
            self.by_library(self.spelt.as_str().into(), &cuts.late, piece.len() > MAX_BYTES)?;
        }
        self.memo.put(key, piece.as_bytes(), &self.ids[before..]);
        Ok(())
    }

    /// The words of a text that `is_long` are remembered, since the text itself will not be.
    fn by_library<'a, P: PreTokenizer + 'a>(
        &mut self,
        mut text: PreTokenizedString,
        stages: impl IntoIterator<Item = &'a P>,
        is_long: bool,
    ) -> Result<()> {
        stages.into_iter().try_for_each(|stage| stage.pre_tokenize(&mut text))?;
        for (word, _, added) in text.get_splits(OffsetReferential::Normalized, OffsetType::None) {
            let (bytes, before) = (word.as_bytes(), self.ids.len());
            if let Some(tokens) = added {
                self.ids.extend(tokens.iter().map(|token| token.id));
            } else if !word.is_empty() {
                let key = Key::new(WORD, bytes, 0..bytes.len());
                if !self.memo.get(key, bytes, self.ids) {
                    let tokens = self.tokenizer.get_model().tokenize(word)?;
                    self.ids.extend(tokens.iter().map(|token| token.id));
                    if is_long {
                        self.memo.put(key, bytes, &self.ids[before..]);
                    }
                }
            }
        }
        Ok(())
    }
}
