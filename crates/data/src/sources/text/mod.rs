//! The sources `jsonl`, `csv` and `lines`: text files with one sample in each record.
//!
//! A scan notes where each record starts and what each column holds. A bad record keeps its place,
//! and fails when it is read.

mod column;
mod columns;
mod csv;
pub mod json;
mod jsonl;
mod lines;
mod places;
mod scalar;
mod search;
mod survey;
mod window;

use ringfeed_protocol::spec::{Entry, SpecError, Table};

pub use self::csv::Csv;
pub use self::jsonl::Jsonl;
pub use self::lines::Lines;
use super::shards::Shard;

const MAX_LINE_SIZE: &str = "max_line_size";
const DEFAULT_MAX_LINE_SIZE: u64 = 64 << 20;

/// The characters of a value that a message quotes.
const EXCERPT: usize = 40;

fn max_line_size(table: &Table) -> Result<usize, SpecError> {
    let bytes = table.or(MAX_LINE_SIZE, DEFAULT_MAX_LINE_SIZE, Entry::size)?;
    Ok(bytes.min(isize::MAX as u64 / 2) as usize)
}

fn require_rows<S>(table: &Table, shards: &[Shard<S>]) -> Result<(), SpecError> {
    if shards.iter().any(|shard| shard.rows() > 0) {
        return Ok(());
    }
    let others = if shards.len() > 1 { " or the other files" } else { "" };
    Err(table.key.child("path").error(format!("found no row in {}{others}", shards[0].object)))
}

/// A line that ends a DOS file counts too.
fn is_blank(bytes: &[u8]) -> bool {
    bytes.iter().all(|&byte| byte.is_ascii_whitespace() || byte == 0x1a)
}

fn utf8(bytes: &[u8]) -> Result<&str, String> {
    str::from_utf8(bytes).map_err(|error| {
        let at = error.valid_up_to();
        format!(
            "it is not UTF-8 (byte {} is {:#04x}); if the file is in another encoding, such as \
             Latin-1 or Windows-1252, save it as UTF-8",
            at + 1,
            bytes[at]
        )
    })
}

/// The start of a value, for a message.
fn excerpt(bytes: &[u8]) -> String {
    let text = String::from_utf8_lossy(&bytes[..bytes.len().min(4 * EXCERPT + 1)]);
    match text.char_indices().nth(EXCERPT) {
        Some((end, _)) => format!("{}...", &text[..end]),
        None => text.into(),
    }
}

fn counted(count: u64, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}
