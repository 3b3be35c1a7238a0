//! A tokenizer's normalizers, without the offsets on which the library spends most of its time.

use tokenizers::normalizers::Replace;
use tokenizers::{Decoder, NormalizedString, Normalizer, NormalizerWrapper, Result};

use super::memo::{Key, Memo};

pub enum Step {
    /// Works on a character, a grapheme, or a character and its marks, so nothing reaches over the
    /// start of a printable ASCII character. It leaves those as they are, or `lowers` their case.
    Local {
        normalizer: NormalizerWrapper,
        lowers: bool,
    },
    Replace {
        from: String,
        to: String,
    },
    ReplacePattern(Box<Replace>),
    Prepend(String),
    Strip {
        left: bool,
        right: bool,
    },
}

/// Patterns that converted tokenizers use. With one that matches an empty text, the library's
/// offsets would change the result.
const PATTERNS: [&str; 3] = [" {2,}", r"\s+", r"\s{2,}|[\n\r\t]"];

/// In the memo, for a text that stays as it is. The others are kept as their characters.
const UNCHANGED: u32 = u32::MAX;

/// The steps of `normalizer`, if there is one for each of its parts.
pub fn steps(normalizer: &NormalizerWrapper) -> Option<Vec<Step>> {
    use NormalizerWrapper as N;
    Some(vec![match normalizer {
        N::Sequence(parts) => {
            let parts: Option<Vec<_>> = parts.as_ref().iter().map(steps).collect();
            return Some(parts?.into_iter().flatten().collect());
        }
        N::ByteLevel(_) => return None,
        N::Prepend(prepend) => Step::Prepend(prepend.prepend.clone()),
        N::StripNormalizer(strip) => {
            Step::Strip { left: strip.strip_left, right: strip.strip_right }
        }
        N::Replace(replace) => match pattern(replace)? {
            (from, false) if !from.is_empty() => {
                Step::Replace { from, to: replace.content.clone() }
            }
            (from, true) if PATTERNS.contains(&&*from) => {
                Step::ReplacePattern(Box::new(replace.clone()))
            }
            _ => return None,
        },
        N::BertNormalizer(_)
        | N::Lowercase(_)
        | N::NFC(_)
        | N::NFD(_)
        | N::NFKC(_)
        | N::NFKD(_)
        | N::Nmt(_)
        | N::Precompiled(_)
        | N::StripAccents(_) => {
            let printable = String::from_iter(' '..='~');
            let result = by_library(normalizer, &printable).ok()?;
            let lowers = result == printable.to_ascii_lowercase();
            (lowers || result == printable)
                .then(|| Step::Local { normalizer: normalizer.clone(), lowers })?
        }
    }])
}

/// What `replace` looks for, and whether that is a regular expression. The field is private.
pub fn pattern(replace: &Replace) -> Option<(String, bool)> {
    let saved = serde_json::to_value(replace).ok()?;
    let (kind, pattern) = saved["pattern"].as_object()?.iter().next()?;
    Some((pattern.as_str()?.into(), kind == "Regex"))
}

impl Step {
    /// The normalized `text`. `kind` is this step's own in the memo.
    pub fn apply(&self, text: &str, memo: &mut Memo, kind: usize) -> Result<String> {
        Ok(match self {
            Step::Local { normalizer, lowers } => local(normalizer, *lowers, text, memo, kind)?,
            Step::Replace { from, to } => match from.parse::<char>() {
                Ok(from) => text.replace(from, to),
                Err(_) => text.replace(from, to),
            },
            // As a decoder, it makes the same replacements.
            Step::ReplacePattern(replace) => replace.decode(vec![text.into()])?,
            Step::Prepend(_) if text.is_empty() => String::new(),
            Step::Prepend(start) => [start, text].concat(),
            Step::Strip { left, right } => {
                let text = if *left { text.trim_start() } else { text };
                if *right { text.trim_end() } else { text }.into()
            }
        })
    }
}

/// Copies printable ASCII, and gives the library each run of anything else, with the character
/// before it.
fn local(
    normalizer: &NormalizerWrapper,
    lowers: bool,
    text: &str,
    memo: &mut Memo,
    kind: usize,
) -> Result<String> {
    let (bytes, mut out, mut known) = (text.as_bytes(), String::with_capacity(text.len()), vec![]);
    let mut done = 0;
    while done < text.len() {
        let odd = done + printable_len(&bytes[done..]);
        let start = if odd == text.len() { odd } else { odd.saturating_sub(1) };
        let copied = out.len();
        out.push_str(&text[done..start]);
        if lowers {
            out[copied..].make_ascii_lowercase();
        }
        if start == text.len() {
            break;
        }

        let is_end = |&at: &usize| is_printable(bytes[at]) && !text[..at].ends_with(may_join_next);
        done = (odd + 1..text.len()).find(is_end).unwrap_or(text.len());
        let (run, key) = (&text[start..done], Key::new(kind, bytes, start..done));
        known.clear();
        if !memo.get(key, run.as_bytes(), &mut known) {
            match by_library(normalizer, run)? {
                result if result == run => known.push(UNCHANGED),
                result => known.extend(result.chars().map(u32::from)),
            }
            memo.put(key, run.as_bytes(), &known);
        }
        match known[..] {
            [UNCHANGED] => out.push_str(run),
            _ => out.extend(known.iter().copied().filter_map(char::from_u32)),
        }
    }
    Ok(out)
}

fn by_library(normalizer: &NormalizerWrapper, text: &str) -> Result<String> {
    let mut text = NormalizedString::from(text);
    normalizer.normalize(&mut text)?;
    Ok(text.get().into())
}

fn is_printable(byte: u8) -> bool {
    matches!(byte, b' '..=b'~')
}

fn printable_len(bytes: &[u8]) -> usize {
    // With no early exit within a block, the compiler uses vectors.
    let is_clean = |block: &&[u8; 16]| block.iter().fold(true, |all, &b| all & is_printable(b));
    let clean = 16 * bytes.as_chunks().0.iter().take_while(is_clean).count();
    clean + bytes[clean..].iter().take_while(|&&byte| is_printable(byte)).count()
}

/// True for all of Unicode's "Prepend" characters, which form a grapheme with whatever follows.
fn may_join_next(character: char) -> bool {
    matches!(
        u32::from(character),
        0x600..=0x605 | 0x6dd | 0x70f | 0x890 | 0x891 | 0x8e2 | 0xd4e | 0x11000..0x12000
    )
}
