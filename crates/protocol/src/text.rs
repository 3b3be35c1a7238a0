//! Text for people: sizes, and users' own text kept harmless in logs and terminals.

/// A number of bytes in binary units, such as `1.5 GiB`.
pub fn human_size(bytes: u64) -> String {
    bytesize::ByteSize(bytes).display().iec().to_string()
}

/// `text` with control characters escaped, so that a file name cannot start a line of its own or
/// drive the terminal.
pub fn printable(text: &str) -> String {
    let mut out = String::with_capacity(text.len());
    for character in text.chars() {
        // The last two ranges hold the line separators and the overrides of text direction.
        if character.is_control()
            || matches!(character, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
        {
            out.extend(character.escape_default());
        } else {
            out.push(character);
        }
    }
    out
}

/// A piece of a spec, up to the scheme of its first URL. The rest may have a password or a signature.
pub(crate) fn without_url(text: &str) -> String {
    text.split_once("://").map_or_else(|| text.into(), |(before, _)| format!("{before}://..."))
}

#[test]
fn only_control_characters_are_escaped() {
    assert_eq!(printable("café \"a\"\n\x1b[2J\u{202e}"), "café \"a\"\\n\\u{1b}[2J\\u{202e}");
}
