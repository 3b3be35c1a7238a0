//! Names that turn up among data and are none.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;

const FOLDERS: &[&str] = &[
    "__MACOSX",
    "__pycache__",
    "@eaDir",
    "$RECYCLE.BIN",
    "System Volume Information",
    "lost+found",
];

const FILES: &[&str] = &[".DS_Store", "Thumbs.db", "desktop.ini"];

/// What authors and writing jobs leave beside shards, by the part before the first dot.
const NOTES: &[&str] =
    &["README", "LICENSE", "LICENCE", "_SUCCESS", "_metadata", "_common_metadata"];

pub fn is_folder(name: &OsStr) -> bool {
    name.as_bytes().starts_with(b".") || FOLDERS.iter().any(|junk| name == *junk)
}

pub fn is_file(name: &OsStr) -> bool {
    name.as_bytes().starts_with(b"._") || FILES.iter().any(|junk| name == *junk)
}

/// Whether a file or folder is passed over among shards, and inside a tar.
pub fn is_aside(name: &OsStr) -> bool {
    let stem = name.as_bytes().split(|&byte| byte == b'.').next().unwrap_or_default();
    is_folder(name) || is_file(name) || NOTES.iter().any(|note| stem == note.as_bytes())
}
