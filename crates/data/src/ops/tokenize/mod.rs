//! `tokenize`: text becomes the ids that the tokenizers library gives it.
//!
//! The library spends most of its time on offsets and on allocating each word. So [`encoder`] finds
//! the library's own pieces with a scanner, and asks the library only about those that are new.

mod added;
mod classes;
mod cuts;
mod encoder;
mod frame;
mod load;
mod memo;
mod normalize;
mod parse;
mod scan;

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use ringfeed_array::{DType, Field, FieldKind};
use ringfeed_protocol::spec::{Entry, Recipe, SpecError, Table};

use self::frame::Frame;
use self::load::{Loaded, load};
use self::memo::Memo;
use super::graph::{Fit, Graph, Value, Work};
use super::op::{Fault, Input, Op};
use super::store::Output;
use crate::buffer::KEPT_BYTES;
use crate::sources::gate::Gate;

const OUTPUT: &str = "tokens";

/// The library may need over a hundred times a text's size.
const MAX_BYTES: u64 = 16 << 20;

const VERB: &str = "tokenize";

struct Tokenize {
    loaded: Arc<Loaded>,
    frame: Frame,
    max_bytes: u64,
    /// Whether the input is a file's bytes, which may start with a byte-order mark.
    is_file: bool,
    /// Borrowed from `loaded` for a group of samples.
    memo: Option<Memo>,
    ids: Vec<u32>,
}

pub fn add(keys: &Table<'_>, graph: &mut Graph) -> Result<(), SpecError> {
    let own = ["tokenizer", "add_special_tokens", "max_length", "eos", "max_bytes"];
    let mut text = graph.choose(keys, &own, "text", |value| match value.field.kind {
        FieldKind::Text => Fit::Usual,
        FieldKind::Bytes => Fit::Possible,
        _ => Fit::No,
    })?;
    let name = &mut text.value.field.name;
    if keys.get("output").is_none() && name != OUTPUT {
        if graph.fields.iter().any(|(other, _)| other == OUTPUT) {
            return Err(keys.key.error(format!(
                "there is a field \"{OUTPUT}\" already; name the new one with the key output"
            )));
        }
        let same = graph.fields.iter_mut().filter(|(other, _)| other == name);
        same.for_each(|(other, _)| *other = OUTPUT.into());
        *name = OUTPUT.into();
    }

    let max_bytes = keys.or("max_bytes", MAX_BYTES, Entry::size)?;
    let loaded = load(&keys.require("tokenizer")?, &graph.gate)?;
    let frame = Frame::new(keys, &loaded.encoder.tokenizer)?;
    let is_file = text.value.field.kind == FieldKind::Bytes;
    let op = Tokenize { loaded, frame, max_bytes, is_file, memo: None, ids: Vec::new() };
    let tokens = Value { field: Field::array(OUTPUT, DType::I32, vec![None]), layout: None };
    graph.add(keys, text, tokens, Work::Other(Box::new(op)))
}

impl Tokenize {
    fn text<'a>(&self, bytes: &'a [u8]) -> Result<&'a str, String> {
        if bytes.len() as u64 > self.max_bytes {
            let (len, most) = (bytes.len(), self.max_bytes);
            return Err(format!("it has {len} bytes, and the limit is {most}; raise max_bytes"));
        }
        let text = str::from_utf8(bytes).map_err(|error| match bytes {
            [0xff, 0xfe, ..] | [0xfe, 0xff, ..] => "it is UTF-16; save it as UTF-8".into(),
            _ => format!("it is not UTF-8, from byte {} on", error.valid_up_to()),
        })?;
        Ok(text.strip_prefix('\u{feff}').filter(|_| self.is_file).unwrap_or(text))
    }
}

impl Op for Tokenize {
    fn run(&mut self, input: Input<'_>, output: Output<'_>) -> Result<(), Fault> {
        let refuse = |why| Fault::Data { verb: VERB, why };
        let text = self.text(input.bytes).map_err(refuse)?;
        let memo = self.memo.take().map_or_else(|| self.loaded.take_memo(), Ok);
        let memo = memo.map_err(|error| Fault::Other { verb: VERB, why: error.to_string() })?;
        let memo = self.memo.insert(memo);

        self.ids.clear();
        let encode = || self.loaded.encoder.encode(text, self.frame.enough(), memo, &mut self.ids);
        // The memo only ever gets finished results, so it is sound after a panic.
        catch_unwind(AssertUnwindSafe(encode))
            .unwrap_or_else(|_| Err("the tokenizers library fails on it".into()))
            .map_err(|error| refuse(error.to_string()))?;

        let parts = self.frame.around(&self.ids);
        let bits = parts.clone().flatten().fold(0, |bits, id| bits | id);
        if i32::try_from(bits).is_err() {
            return Err(refuse("the tokenizer gives it an id that does not fit int32".into()));
        }
        let mut room = output.room(&[parts.clone().map(<[u32]>::len).sum()])?;
        for part in parts {
            let (head, rest) = room.split_at_mut(size_of_val(part));
            head.copy_from_slice(bytemuck::cast_slice(part));
            room = rest;
        }
        Ok(())
    }

    fn trim(&mut self) {
        if let Some(memo) = self.memo.take() {
            self.loaded.return_memo(memo);
        }
        if self.ids.capacity() * size_of::<u32>() > KEPT_BYTES {
            self.ids = Vec::new();
        }
    }
}

impl Drop for Tokenize {
    fn drop(&mut self) {
        // Measuring lengths leaves a memo from each of its threads.
        self.trim();
        self.loaded.shed_memos();
    }
}

/// Turns the ids that a `tokenize` op has made back into text.
pub struct Detokenizer {
    field: String,
    loaded: Arc<Loaded>,
}

/// The way back from `recipe`'s last `tokenize` op, if it has one.
pub fn detokenizer(recipe: &Recipe) -> Result<Option<Detokenizer>, SpecError> {
    let ops = recipe.ops().list()?;
    let Some(op) = ops.iter().rfind(|op| op.value["op"] == "tokenize") else { return Ok(None) };
    let keys = op.table()?;
    let field = keys.or("output", OUTPUT, Entry::str)?.into();
    Ok(Some(Detokenizer { field, loaded: load(&keys.require("tokenizer")?, &Gate::of(recipe))? }))
}

impl Detokenizer {
    /// The name under which the op gives its ids.
    pub fn field(&self) -> &str {
        &self.field
    }

    /// The text of `ids`, with its special tokens. Ids that the tokenizer lacks are left out.
    pub fn decode(&self, ids: &[u32]) -> String {
        let tokenizer = &self.loaded.encoder.tokenizer;
        let decoded = catch_unwind(AssertUnwindSafe(|| tokenizer.decode(ids, false)));
        // A decoder that fails leaves the tokens as the vocabulary spells them.
        decoded.ok().and_then(Result::ok).unwrap_or_else(|| {
            Vec::from_iter(ids.iter().filter_map(|&id| tokenizer.id_to_token(id))).join(" ")
        })
    }
}
