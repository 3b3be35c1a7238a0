//! From the bytes of a `tokenizer.json` to the library's tokenizer.

use std::collections::BTreeMap;
use std::panic::catch_unwind;

use serde_json::value::RawValue;
use tokenizers::models::bpe::BPE;
use tokenizers::normalizers::{self, Replace, replace::ReplacePattern};
use tokenizers::pre_tokenizers::sequence::Sequence;
use tokenizers::pre_tokenizers::split::{Split, SplitPattern};
use tokenizers::{AddedToken, NormalizerWrapper, PreTokenizerWrapper, Result, Tokenizer};

use super::{cuts, normalize};

pub const CONVERT: &str = "transformers writes a tokenizer.json with \
                       AutoTokenizer.from_pretrained(MODEL).save_pretrained(FOLDER)";

type Parts<'a> = BTreeMap<String, &'a RawValue>;

/// The tokenizer, or what is wrong with the file.
pub fn parse(bytes: &[u8]) -> std::result::Result<Tokenizer, String> {
    let bytes = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes);
    let parts: Parts<'_> =
        serde_json::from_slice(bytes).map_err(|error| not_json(bytes, &error))?;
    // In a vocab.json, "model" is a word with a number.
    if !parts.get("model").is_some_and(|model| model.get().starts_with('{')) {
        return Err(format!(
            "it is JSON with no \"model\" table, like a vocab.json or a tokenizer_config.json; \
             {CONVERT}"
        ));
    }
    match catch_unwind(|| build(bytes, parts)) {
        Ok(built) => built.map_err(|error| format!("the tokenizers library refuses it: {error}")),
        Err(_) => Err("it is damaged, and the tokenizers library fails on it".into()),
    }
}

fn not_json(bytes: &[u8], error: &serde_json::Error) -> String {
    match bytes.trim_ascii_start() {
        [] => "it is empty".into(),
        [0xff, 0xfe, ..] | [0xfe, 0xff, ..] | [b'{', 0, ..] | [0, b'{', ..] => {
            "it is UTF-16; save it as UTF-8".into()
        }
        start if start.starts_with(b"version https://git-lfs") => {
            "it is a Git LFS pointer; `git lfs pull` fetches the file itself".into()
        }
        [b'{', ..] if error.is_eof() => "it is cut short".into(),
        [b'{', ..] => format!("it is not valid JSON: {error}"),
        _ if str::from_utf8(bytes).is_ok() => {
            format!("it is text that is not JSON, like a vocab.txt or a merges.txt; {CONVERT}")
        }
        _ => format!("it is binary, like SentencePiece's tokenizer.model; {CONVERT}"),
    }
}

fn build(bytes: &[u8], mut parts: Parts<'_>) -> Result<Tokenizer> {
    // The library would first copy the model into a JSON tree, twice, to find out its kind.
    let mut tokenizer = match serde_json::from_str::<BPE>(parts["model"].get()) {
        Ok(mut model) => {
            model.dropout = None;
            // The memo takes the place of this cache, which no thread ever frees.
            model.resize_cache(0);
            let added = parts.remove("added_tokens").map_or("[]", RawValue::get);
            let none = r#"{"type": "BPE", "vocab": {}, "merges": []}"#;
            parts.insert("model".into(), serde_json::from_str(none)?);
            let mut tokenizer: Tokenizer = serde_json::to_string(&parts)?.parse()?;
            tokenizer.with_model(model);
            tokenizer.add_tokens(serde_json::from_str::<Vec<AddedToken>>(added)?)?;
            tokenizer
        }
        Err(_) => str::from_utf8(bytes)?.parse()?,
    };

    if let Some(stages) = tokenizer.get_pre_tokenizer().map(cuts::flatten) {
        let stages = stages.into_iter().map(split_by_lines).collect::<Result<_>>()?;
        tokenizer.with_pre_tokenizer(Some(Sequence::new(stages)));
    }
    if let Some(normalizer) = tokenizer.get_normalizer().cloned().map(replace_by_lines) {
        tokenizer.with_normalizer(Some(normalizer?))?;
    }
    Ok(tokenizer)
}

/// The Python library's engine for patterns, Oniguruma, has `^` and `$` match at every line. This
/// is `pattern` with that meaning, unless it plainly has neither.
fn by_lines(pattern: &str) -> Option<String> {
    pattern.replace("[^", "").contains(['^', '$']).then(|| format!("(?m){pattern}"))
}

fn split_by_lines(stage: PreTokenizerWrapper) -> Result<PreTokenizerWrapper> {
    if let PreTokenizerWrapper::Split(split) = &stage
        && let SplitPattern::Regex(pattern) = &split.pattern
        && let Some(pattern) = by_lines(pattern)
    {
        return Ok(Split::new(SplitPattern::Regex(pattern), split.behavior, split.invert)?.into());
    }
    Ok(stage)
}

fn replace_by_lines(normalizer: NormalizerWrapper) -> Result<NormalizerWrapper> {
    if let NormalizerWrapper::Sequence(parts) = normalizer {
        let parts = parts.into_iter().map(replace_by_lines).collect::<Result<_>>()?;
        return Ok(normalizers::Sequence::new(parts).into());
    }
    if let NormalizerWrapper::Replace(replace) = &normalizer
        && let Some((pattern, true)) = normalize::pattern(replace)
        && let Some(pattern) = by_lines(&pattern)
    {
        return Ok(Replace::new(ReplacePattern::Regex(pattern), &replace.content)?.into());
    }
    Ok(normalizer)
}
