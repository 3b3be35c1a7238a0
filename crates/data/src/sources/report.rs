//! Naming files in errors and warnings.

use std::ffi::OsStr;
use std::fmt::{self, Write};
use std::os::unix::ffi::OsStrExt;

use ringfeed_protocol::printable;
use serde::{Deserialize, Serialize};

/// `name` as text. Bytes that are not UTF-8 become `\xNN`, so that two such names stay apart.
pub fn text(name: &OsStr) -> String {
    let mut out = String::new();
    for chunk in name.as_bytes().utf8_chunks() {
        out.push_str(chunk.valid());
        // Writing to a string cannot fail.
        let _ = write!(out, "{}", chunk.invalid().escape_ascii());
    }
    out
}

/// `path` as it may appear in a message. A URL loses its password and its query, which may be a
/// signature.
pub fn shown(path: impl AsRef<OsStr>) -> String {
    let text = text(path.as_ref());
    // A URL with a space before it has been taken for a path, and has lost a slash.
    let mangled = || text.split_once(":/").filter(|(lead, _)| lead.contains("http"));
    let Some((scheme, rest)) = text.split_once("://").or_else(mangled) else {
        return printable(&text);
    };
    // A password that is not escaped may hold any character.
    let host = rest.split(['/', '?', '#']).next().unwrap_or_default();
    let is_port = |text: &str| text.bytes().all(|byte| byte.is_ascii_digit() || byte == b']');
    let is_cut = host.rsplit_once(':').is_some_and(|(_, after)| !is_port(after));
    let login = if is_cut && !host.contains('@') { rest } else { host };
    let rest = &rest[login.rfind('@').map_or(0, |at| at + 1)..];
    // In a bucket's key, a question mark is a glob.
    let is_query = |&(_, query): &(&str, &str)| scheme != "s3" || query.contains('=');
    printable(&format!(
        "{scheme}://{}",
        rest.split_once('?').filter(is_query).map_or(rest, |it| it.0)
    ))
}

/// A count of files with the names of the first few, so that a million make one line.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Tally {
    count: usize,
    first: Vec<String>,
}

impl Tally {
    const NAMED: usize = 5;

    pub fn add(&mut self, name: impl AsRef<OsStr>) {
        self.count += 1;
        if self.first.len() < Tally::NAMED {
            self.first.push(shown(name));
        }
    }

    pub fn merge(&mut self, other: Tally) {
        self.count += other.count;
        self.first.extend(other.first);
        self.first.truncate(Tally::NAMED);
    }

    pub fn count(&self) -> usize {
        self.count
    }
}

impl<T: AsRef<OsStr>> FromIterator<T> for Tally {
    fn from_iter<I: IntoIterator<Item = T>>(names: I) -> Tally {
        let mut tally = Tally::default();
        names.into_iter().for_each(|name| tally.add(name));
        tally
    }
}

impl fmt::Display for Tally {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.first.join(", "))?;
        match self.count.saturating_sub(self.first.len()) {
            0 => Ok(()),
            rest => write!(f, " and {rest} more"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_tally_names_only_the_first_few() {
        let mut tally = Tally::from_iter(["a", "b", "c"]);
        assert_eq!(tally.to_string(), "a, b, c");
        tally.merge((0..100).map(|n| n.to_string()).collect());
        assert_eq!(tally.to_string(), "a, b, c, 0, 1 and 98 more");
    }

    #[test]
    fn a_url_loses_its_secrets() {
        for (url, plain) in [
            ("https://me:secret@host:1/a@b?sig=secret", "https://host:1/a@b"),
            ("https://host?sig=secret", "https://host"),
            ("s3://key:sec/r?et@bucket/a", "s3://bucket/a"),
            ("s3://bucket/a@b/?.tar", "s3://bucket/a@b/?.tar"),
        ] {
            assert_eq!(shown(url), plain);
        }
    }

    #[test]
    fn odd_bytes_are_escaped() {
        assert_eq!(shown(OsStr::from_bytes(b"caf\xc3\xa9 \xe9\n")), "café \\xe9\\n");
    }
}
