//! Printing for the user.

use std::io::{self, Write};

use ringfeed::internal::{Bar, FieldKind};
use ringfeed_protocol::{printable, progress};

use super::Result;

/// Prints a line to standard error, in one write, since others may be writing there too.
pub fn complain(text: impl std::fmt::Display) {
    let line = format!("ringfeed: {}\n", printable(&text.to_string()));
    let _ = io::stderr().write_all(line.as_bytes());
}

/// Prints a line. A reader that has gone, such as `head`, is no error.
pub fn say(text: impl std::fmt::Display) -> Result {
    match writeln!(io::stdout(), "{text}") {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => Err(error.into()),
        _ => Ok(()),
    }
}

/// Does `work`, and shows its meters on a terminal if it takes long.
pub fn with_bar<T>(what: &str, work: impl FnOnce() -> T) -> T {
    let mut bar = Bar::start();
    progress::watch(what, |headway| bar.show(headway), work)
}

/// For a field that is no array.
pub fn kind_name(kind: FieldKind) -> &'static str {
    match kind {
        FieldKind::Text => "text",
        FieldKind::Json => "JSON",
        _ => "bytes",
    }
}

pub fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}
