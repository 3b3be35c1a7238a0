//! The tags that programs put around any kind of audio file.

/// `file` without the ID3v2 tags at its start.
pub fn after_id3(mut file: &[u8]) -> &[u8] {
    while let [b'I', b'D', b'3', _, _, flags, a, b, c, d, ..] = *file {
        let size = [a, b, c, d].iter().fold(0, |size, &byte| size << 7 | usize::from(byte & 0x7f));
        let footer = if flags & 0x10 == 0 { 0 } else { 10 };
        file = file.get(10 + size + footer..).unwrap_or_default();
    }
    file
}

/// Whether `rest`, which follows a file's audio, is nothing or a tag.
pub fn is_end(rest: &[u8]) -> bool {
    rest.is_empty() || [&b"TAG"[..], b"ID3", b"APETAGEX"].iter().any(|tag| rest.starts_with(tag))
}
