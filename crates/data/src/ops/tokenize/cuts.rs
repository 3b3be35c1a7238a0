//! Where a text may be cut, going by the tokenizer's pre-tokenizers.
//!
//! Each pre-tokenizer works on the pieces of the one before, one piece at a time, and so does the
//! model. So once a scanner has found a pre-tokenizer's pieces, a piece's ids depend on it alone.

use std::collections::HashSet;

use tokenizers::pre_tokenizers::metaspace::PrependScheme;
use tokenizers::pre_tokenizers::split::{Split, SplitPattern};
use tokenizers::{
    Model, ModelWrapper, PreTokenizerWrapper, Result, SplitDelimiterBehavior, Tokenizer,
};

use super::scan::{Characters, Gpt2, Gpt4, Gpt4o, Marked, Spaced};

/// A tokenizer's pre-tokenizers, as stages in this order.
pub struct Cuts {
    pub early: Vec<Early>,
    pub prefix: Prefix,
    pub scanner: Scanner,
    pub spelling: Spelling,
    /// Left to the library, for each piece that is new.
    pub late: Vec<PreTokenizerWrapper>,
}

/// A pre-tokenizer whose pieces may be too long to remember.
pub enum Early {
    Digits { each: bool },
    Pattern(Box<Split>),
}

/// Puts a space before a text that starts with neither a space nor `mark`.
#[derive(Clone, Copy)]
pub struct Prefix {
    pub scheme: PrependScheme,
    pub mark: char,
}

pub enum Scanner {
    Gpt2,
    Gpt4(Gpt4),
    Gpt4o(Gpt4o),
    Spaced(Spaced),
    Marked(Box<Marked>),
    Whole,
}

/// How a piece is written in the vocabulary.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Spelling {
    Same,
    /// A printable character for each byte.
    Bytes,
    /// This character for each space.
    Mark(char),
}

impl Cuts {
    /// `None` if the ids depend on the library's offsets.
    pub fn new(tokenizer: &Tokenizer) -> Option<Cuts> {
        use PreTokenizerWrapper as P;
        let stages = tokenizer.get_pre_tokenizer().map_or(Vec::new(), flatten);
        // The library tells the first piece by its offset, which any earlier stage may move.
        let needs_offsets = |stage: &P| matches!(stage, P::Metaspace(m) if m.prepend_scheme == PrependScheme::First);
        if stages.iter().skip(usize::from(tokenizer.get_normalizer().is_none())).any(needs_offsets)
        {
            return None;
        }

        let (mut early, mut rest) = (Vec::new(), &stages[..]);
        loop {
            early.push(match rest.first() {
                Some(P::Digits(digits)) => Early::Digits { each: digits.individual_digits },
                Some(P::Split(split)) if isolates(split) && scanner(split).is_none() => {
                    Early::Pattern(Box::new(split.clone()))
                }
                _ => break,
            });
            rest = &rest[1..];
        }

        let mut prefix = Prefix { scheme: PrependScheme::Never, mark: ' ' };
        let mut spelling = Spelling::Same;
        let marked = |mark: char, spaces, after| {
            Scanner::Marked(Box::new(Marked { mark: mark.into(), spaces, after }))
        };
        // Without a pre-tokenizer that cuts, the vocabulary may still show where words end.
        let by_vocabulary = |mark, spaces| match word_ends(tokenizer.get_model(), mark) {
            Some(ends) if rest.len() <= 1 => marked(mark, spaces, Some(ends)),
            _ => Scanner::Whole,
        };
        let found = match rest.first() {
            None => Some(by_vocabulary('▁', false)),
            Some(P::BertPreTokenizer(_)) => Some(Scanner::Spaced(Spaced::BERT)),
            Some(P::Whitespace(_)) => Some(Scanner::Spaced(Spaced::WHITESPACE)),
            Some(P::WhitespaceSplit(_)) => Some(Scanner::Spaced(Spaced::WHITESPACE_SPLIT)),
            Some(P::Split(split)) => scanner(split),
            Some(P::ByteLevel(level)) => {
                if level.add_prefix_space {
                    prefix.scheme = PrependScheme::Always;
                }
                spelling = Spelling::Bytes;
                Some(if level.use_regex { Scanner::Gpt2 } else { Scanner::Whole })
            }
            Some(P::Metaspace(meta)) => {
                let mark = meta.get_replacement();
                (prefix, spelling) =
                    (Prefix { scheme: meta.prepend_scheme, mark }, Spelling::Mark(mark));
                Some(if meta.split { marked(mark, true, None) } else { by_vocabulary(mark, true) })
            }
            Some(_) => None,
        };
        let mut late = rest.get(usize::from(found.is_some())..).unwrap_or_default();
        if let (Spelling::Same, [P::ByteLevel(level), others @ ..]) = (spelling, late)
            && !(level.add_prefix_space || level.use_regex)
        {
            (spelling, late) = (Spelling::Bytes, others);
        }
        let scanner = found.unwrap_or(Scanner::Whole);
        Some(Cuts { early, prefix, scanner, spelling, late: late.to_vec() })
    }
}

pub fn flatten(stage: &PreTokenizerWrapper) -> Vec<PreTokenizerWrapper> {
    match stage {
        PreTokenizerWrapper::Sequence(stages) => stages.as_ref().iter().flat_map(flatten).collect(),
        stage => vec![stage.clone()],
    }
}

fn isolates(split: &Split) -> bool {
    split.behavior == SplitDelimiterBehavior::Isolated
}

fn scanner(split: &Split) -> Option<Scanner> {
    let SplitPattern::Regex(pattern) = &split.pattern else { return None };
    let mut known = vec![(Gpt2::pattern(), Scanner::Gpt2)];
    for (digits, flag) in [(1, false), (1, true), (3, false), (3, true)] {
        let (gpt4, gpt4o) = (Gpt4 { digits, marks: flag }, Gpt4o { digits, contractions: flag });
        known.push((gpt4.pattern(), Scanner::Gpt4(gpt4)));
        known.push((gpt4o.pattern(), Scanner::Gpt4o(gpt4o)));
    }
    // These patterns match all of any text, so removing what they do not match is the same.
    let keeps_matches = split.invert && split.behavior == SplitDelimiterBehavior::Removed;
    let (_, scanner) = known.into_iter().find(|(known, _)| known == pattern)?;
    (isolates(split) || keeps_matches).then_some(scanner)
}

/// The characters that no merge of a BPE model joins to a `mark` after them.
///
/// A merge makes a token of the vocabulary from its two halves. So it is enough that both
/// characters are tokens themselves, and that no token holds the pair.
fn word_ends(model: &ModelWrapper, mark: char) -> Option<Characters> {
    let ModelWrapper::BPE(bpe) = model else { return None };
    let mut affixes = bpe.continuing_subword_prefix.iter().chain(&bpe.end_of_word_suffix);
    if bpe.ignore_merges || affixes.any(|affix| !affix.is_empty()) {
        return None;
    }
    bpe.token_to_id(&mark.to_string())?;
    let vocabulary = bpe.get_vocab();
    // Merges go by id, so an id must stand for one text.
    if vocabulary.values().collect::<HashSet<_>>().len() < vocabulary.len() {
        return None;
    }
    let before_marks = vocabulary.keys().flat_map(|token| {
        token.match_indices(mark).filter_map(|(at, _)| token[..at].chars().next_back())
    });
    // A space may stand for a mark.
    let joined: HashSet<_> = before_marks.chain([' ']).collect();
    let alone = vocabulary.keys().filter_map(|token| token.parse().ok());
    Some(Characters::new(alone.filter(|character| !joined.contains(character)).collect()))
}

impl Early {
    /// Calls `visit` with each piece of `text`. Some may be empty.
    pub fn split(&self, mut text: &str, visit: &mut dyn FnMut(&str) -> Result<()>) -> Result<()> {
        match self {
            Early::Digits { each } => {
                while let Some((start, digit)) = text.char_indices().find(|(_, c)| c.is_numeric()) {
                    let mut rest = &text[start + digit.len_utf8()..];
                    if !each {
                        rest = rest.trim_start_matches(char::is_numeric);
                    }
                    visit(&text[..start])?;
                    visit(&text[start..text.len() - rest.len()])?;
                    text = rest;
                }
                visit(text)
            }
            Early::Pattern(split) => {
                let mut done = 0;
                for (start, end) in split.regex.find_iter(text) {
                    visit(&text[done..start])?;
                    visit(&text[start..end])?;
                    done = end;
                }
                visit(&text[done..])
            }
        }
    }
}

impl Prefix {
    /// `is_first` says whether `text` is the very start of its sample.
    pub fn is_due(self, text: &str, is_first: bool) -> bool {
        let wanted = match self.scheme {
            PrependScheme::Always => true,
            PrependScheme::First => is_first,
            PrependScheme::Never => false,
        };
        wanted && !text.starts_with([' ', self.mark])
    }
}

impl Spelling {
    pub fn write(self, piece: &str, out: &mut String) {
        match self {
            Spelling::Same => out.push_str(piece),
            Spelling::Bytes => out.extend(piece.bytes().map(stand_in)),
            Spelling::Mark(mark) => {
                out.extend(piece.chars().map(|c| if c == ' ' { mark } else { c }));
            }
        }
    }
}

/// A byte's character in a byte-level vocabulary: itself if that is visible, and else the next
/// free one from U+0100 on.
fn stand_in(byte: u8) -> char {
    let earlier = match byte {
        0..=0x20 => byte,
        0x7f..=0xa0 => byte - 0x7f + 33,
        0xad => 67,
        _ => return byte.into(),
    };
    char::from_u32(0x100 + u32::from(earlier)).expect("these are all characters")
}

#[test]
fn published_patterns_have_scanners() {
    let llama_3 = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";
    let qwen_3_5 = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";
    let mistral = r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+";
    let gpt_2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+";
    let has_scanner = |pattern: &str| {
        let pattern = SplitPattern::Regex(pattern.into());
        scanner(&Split::new(pattern, SplitDelimiterBehavior::Isolated, false).unwrap()).is_some()
    };
    assert_eq!([llama_3, qwen_3_5, mistral, gpt_2].map(has_scanner), [true; 4]);
    assert!(!has_scanner(&llama_3.replace("{1,3}", "{1,2}")));
}
