//! Turning a path, a glob or a list of them into the files that they name.

use std::fs;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use glob::{MatchOptions, Pattern};
use ringfeed_protocol::spec::{Entry, Key, SpecError};

use super::order::natural;
use super::report::shown;

/// A file or folder that a spec names.
pub struct Named {
    pub path: PathBuf,
    /// The value that named it, for errors.
    pub key: Key,
    /// Whether a glob found it.
    pub matched: bool,
}

/// What `entry` names: a list's items as written, and each glob's matches in natural order. The
/// result is never empty.
pub fn expand(entry: &Entry, base: &Path) -> Result<Vec<Named>, SpecError> {
    let items = if entry.value.is_array() { entry.list()? } else { vec![entry.clone()] };
    if items.is_empty() {
        return Err(entry.error("the list is empty; give at least one path"));
    }
    let mut found = Vec::new();
    for item in items {
        let written = item.value.as_str().filter(|text| !text.is_empty());
        let written = written.ok_or_else(|| item.expected("a path or a glob"))?;
        let (paths, matched) = resolve(written, base).map_err(|message| item.error(message))?;
        found.extend(paths.into_iter().map(|path| Named { path, key: item.key.clone(), matched }));
    }
    Ok(found)
}

/// Whether `error` means that a path leads nowhere, as opposed to somewhere that cannot be read.
pub fn leads_nowhere(error: &io::Error) -> bool {
    matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory)
        || error.raw_os_error() == Some(libc::ELOOP)
}

fn is_glob(text: &str) -> bool {
    text.contains(['*', '?', '['])
}

fn resolve(written: &str, base: &Path) -> Result<(Vec<PathBuf>, bool), String> {
    let path: PathBuf = base.join(written).components().collect();
    if exists(&path)? {
        return Ok((vec![path], false));
    }
    let hint = if written.starts_with(['~', '$']) {
        "; \"~\" and variables are not expanded, so write the path in full"
    } else if written.contains("://") {
        "; URLs are not supported, so give a local path"
    } else {
        ""
    };
    if !is_glob(written) {
        return Err(format!("{} does not exist{hint}", shown(path)));
    }
    let mut matches = matching(written, base)?;
    if matches.is_empty() {
        return Err(format!("no file matches {}{hint}", shown(path)));
    }
    matches.sort_by(|a, b| natural(a.as_os_str(), b.as_os_str()));
    matches.dedup();
    Ok((matches, true))
}

/// A broken link exists, so that it is refused by name and not left out.
fn exists(path: &Path) -> Result<bool, String> {
    match path.symlink_metadata() {
        Ok(_) => Ok(true),
        Err(error) if leads_nowhere(&error) => Ok(false),
        Err(error) => Err(format!("cannot read {}: {error}", shown(path))),
    }
}

/// The `glob` crate's own walk is not used, because it leaves out names that are not UTF-8.
fn matching(glob: &str, base: &Path) -> Result<Vec<PathBuf>, String> {
    let options = MatchOptions { require_literal_leading_dot: true, ..MatchOptions::new() };
    let mut paths = vec![base.to_path_buf()];
    for part in Path::new(glob).iter().map(|part| part.to_string_lossy()).filter(|part| part != ".")
    {
        let pattern = Pattern::new(&part)
            .map_err(|error| format!("{} is not a valid glob: {}", shown(glob), error.msg));
        let mut next = Vec::new();
        while let Some(folder) = paths.pop() {
            let literal = folder.join(&*part);
            if exists(&literal)? {
                next.push(literal);
            } else if part == "**" {
                // Links are not followed here, so that a loop cannot trap the walk.
                let below = entries(&folder)?.into_iter().filter(|entry| {
                    entry.file_type().is_ok_and(|kind| kind.is_dir())
                        && !entry.file_name().as_encoded_bytes().starts_with(b".")
                });
                paths.extend(below.map(|entry| entry.path()));
                next.push(folder);
            } else if is_glob(&part) {
                let pattern = pattern.as_ref()?;
                let matches = entries(&folder)?.into_iter().filter(|entry| {
                    pattern.matches_with(&entry.file_name().to_string_lossy(), options)
                });
                next.extend(matches.map(|entry| entry.path()));
            }
        }
        paths = next;
    }
    Ok(paths)
}

fn entries(folder: &Path) -> Result<Vec<fs::DirEntry>, String> {
    match fs::read_dir(folder).and_then(Iterator::collect) {
        Err(error) if leads_nowhere(&error) => Ok(Vec::new()),
        listed => listed.map_err(|error| format!("cannot list {}: {error}", shown(folder))),
    }
}

#[cfg(test)]
mod tests {
    use std::ffi::OsStr;
    use std::os::unix::{ffi::OsStrExt, fs::symlink};

    use serde_json::{Value, json};

    use super::*;

    /// What `value` names among `files`, in a base folder whose own name looks like a glob.
    fn named(files: &[&[u8]], value: Value) -> Result<Vec<String>, String> {
        let temp = tempfile::tempdir().unwrap();
        let base = temp.path().join(OsStr::from_bytes(b"[a]*\xff"));
        for file in files {
            let path = base.join(OsStr::from_bytes(file));
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, "").unwrap();
        }
        symlink(".", base.join("loop")).unwrap();
        let entry = Entry { key: Key::of(&["path"]), value: &value };
        let found = expand(&entry, &base).map_err(|e| e.to_string().replace(&shown(&base), "."))?;
        Ok(found.iter().map(|named| shown(named.path.strip_prefix(&base).unwrap())).collect())
    }

    #[test]
    fn lists_keep_their_order_and_globs_are_sorted() {
        let files: &[&[u8]] = &[b"z", b"p10.npy", b"p9.npy", b"p\xe9.npy", b"._p9.npy"];
        let found = named(files, json!(["z", "./*.npy"])).unwrap();
        assert_eq!(found, ["z", "p9.npy", "p10.npy", "p\\xe9.npy"]);
    }

    #[test]
    fn a_name_that_exists_is_not_a_glob() {
        let files: &[&[u8]] = &[b"x[1]/a", b"x1/b"];
        assert_eq!(named(files, json!("x[1]")).unwrap(), ["x[1]"]);
        assert_eq!(named(files, json!("x[1]/*")).unwrap(), ["x[1]/a"]);
        assert_eq!(named(files, json!("x[0-9]/*")).unwrap(), ["x1/b"]);
    }

    #[test]
    fn two_stars_reach_every_depth() {
        let files: &[&[u8]] = &[b"x", b"a/x", b"a/b/x", b"a/b/y", b".git/x"];
        assert_eq!(named(files, json!("**/x")).unwrap(), ["a/b/x", "a/x", "x"]);
    }

    #[test]
    fn what_names_nothing_is_refused() {
        for (value, message) in [
            (json!("y"), "path: ./y does not exist"),
            (json!(["x", "y*"]), "path[1]: no file matches ./y*"),
            (json!("~/x"), "path: ./~/x does not exist; \"~\" and variables are not expanded"),
            (json!("x["), "path: x[ is not a valid glob"),
            (json!([]), "path: the list is empty"),
            (json!(""), "path: expected a path or a glob"),
            (json!(3), "path: expected a path or a glob, found 3"),
        ] {
            let error = named(&[b"x"], value).unwrap_err();
            assert!(error.starts_with(message), "{error}");
        }
    }
}
