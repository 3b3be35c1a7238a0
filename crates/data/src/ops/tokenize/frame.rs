//! What becomes of a text's ids: truncation, the special tokens around them, and `eos`.

use std::panic::{AssertUnwindSafe, catch_unwind};

use ringfeed_protocol::printable;
use ringfeed_protocol::spec::{Entry, SpecError, Table};
use serde_json::Value;
use tokenizers::{Encoding, PostProcessor, Token, Tokenizer, TruncationDirection};

/// Stands for the text in the post-processor's result.
const TEXT: u32 = u32::MAX;

/// The names that models give the end of a text or of a turn.
const END_TOKENS: &[&str] = &[
    "</s>",
    "<end_of_turn>",
    "<eos>",
    "<|end_of_text|>",
    "<|endoftext|>",
    "<|end|>",
    "<|eot_id|>",
    "<|im_end|>",
    "[EOS]",
    "[SEP]",
];

pub struct Frame {
    /// The result, with [`TEXT`] for the text's ids.
    template: Vec<u32>,
    /// The most ids of the text that are kept.
    room: usize,
    keeps_end: bool,
}

impl Frame {
    pub fn new(keys: &Table<'_>, tokenizer: &Tokenizer) -> Result<Frame, SpecError> {
        let specials = keys.or("add_special_tokens", true, Entry::bool)?;
        let mut template = template(tokenizer, specials).ok_or_else(|| {
            keys.key.child("tokenizer").error("its post-processor fails on a single text")
        })?;
        template.extend(keys.or("eos", None, |entry| eos(entry, tokenizer))?);

        let added = template.iter().filter(|&&id| id != TEXT).count();
        let room =
            keys.or("max_length", usize::MAX, |entry| match entry.int(1..=usize::MAX)? {
                most if most > added => Ok(most - added),
                most => Err(entry.error(format!(
                    "{most} leaves no room for text, since the special tokens and eos take {added}"
                ))),
            })?;
        let side = tokenizer.get_truncation().map(|saved| saved.direction);
        Ok(Frame { template, room, keeps_end: side == Some(TruncationDirection::Left) })
    }

    /// How many of a text's first ids are enough.
    pub fn enough(&self) -> usize {
        if self.keeps_end { usize::MAX } else { self.room }
    }

    /// The result for a text with `ids`, in parts.
    pub fn around<'a>(&'a self, ids: &'a [u32]) -> impl Iterator<Item = &'a [u32]> + Clone {
        let excess = ids.len().saturating_sub(self.room);
        let kept = if self.keeps_end { &ids[excess..] } else { &ids[..ids.len() - excess] };
        self.template.chunks(1).map(move |id| if id == [TEXT] { kept } else { id })
    }
}

fn template(tokenizer: &Tokenizer, specials: bool) -> Option<Vec<u32>> {
    let Some(processor) = tokenizer.get_post_processor() else { return Some(vec![TEXT]) };
    let text = Encoding::from_tokens(vec![Token::new(TEXT, String::new(), (0, 0))], 0);
    let result = catch_unwind(AssertUnwindSafe(|| processor.process(text, None, specials)));
    Some(result.ok()?.ok()?.get_ids().to_vec())
}

fn eos(entry: &Entry<'_>, tokenizer: &Tokenizer) -> Result<Option<u32>, SpecError> {
    let mut specials = Vec::from_iter(tokenizer.get_added_tokens_decoder());
    specials.retain(|(_, token)| token.special);
    specials.sort_by_key(|(id, token)| (!END_TOKENS.contains(&&*token.content), *id));
    let refuse = |why: String| {
        let names = specials.iter().map(|(_, token)| format!("\"{}\"", printable(&token.content)));
        let some = Vec::from_iter(names.take(8)).join(", ");
        entry.error(match specials.len() {
            0 => format!("{why}; it has no special tokens"),
            1..=8 => format!("{why}; its special tokens are {some}"),
            _ => format!("{why}; among its special tokens are {some}"),
        })
    };
    let id = match entry.value {
        Value::Bool(false) => return Ok(None),
        Value::Bool(true) => {
            match specials.partition_point(|(_, token)| END_TOKENS.contains(&&*token.content)) {
                1 => Ok(specials[0].0),
                _ => Err("the file does not tell which token ends a text, so name it".into()),
            }
        }
        Value::String(text) => tokenizer
            .token_to_id(text)
            .ok_or_else(|| format!("the tokenizer has no token \"{}\"", printable(text))),
        Value::Number(_) => {
            let id = entry.int(0..=i32::MAX as u32)?;
            let token = tokenizer.id_to_token(id);
            token.map(|_| id).ok_or_else(|| format!("the tokenizer has no token with the id {id}"))
        }
        _ => return Err(entry.expected("a token's text, its id or true")),
    };
    id.map(Some).map_err(refuse)
}
