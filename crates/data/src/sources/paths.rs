//! Turning a path, a glob, a pattern with braces or a list of them into the files that they name.

use std::ffi::OsString;
use std::fs::FileType;
use std::path::{Path, PathBuf};

use glob::{MatchOptions, Pattern};
use ringfeed_protocol::spec::{Entry, Key, SpecError};

use super::gate::{Gate, is_refusal, leads_nowhere};
use super::order::natural;
use super::report::shown;
use super::{braces, parallel};
use crate::files::listing::{self, Listed};
use crate::files::{Object, is_url};

/// A file or folder that a spec names.
pub struct Named {
    pub path: PathBuf,
    /// The value that named it, for errors.
    pub key: Key,
    /// Whether a glob found it.
    pub matched: bool,
    /// What it is, if it is a remote file.
    pub object: Option<Object>,
}

/// What `entry` names: a list's items as written, and each glob's matches in natural order. The
/// result is never empty.
pub fn expand(entry: &Entry, gate: &Gate) -> Result<Vec<Named>, SpecError> {
    let mut found = Vec::new();
    for (item, written) in items(entry)? {
        let named = |path, matched, object| Named { path, key: item.key.clone(), matched, object };
        if is_url(written) {
            let listed = listing::resolve(written, gate).map_err(|message| item.error(message))?;
            found.extend(listed.into_iter().map(|(listed, matched)| match listed {
                Listed::File(file) => named(file.path.clone().into(), matched, Some(file)),
                Listed::Folder(url) => named(url.into(), matched, None),
            }));
        } else {
            let paths = resolve(written, gate).map_err(|message| item.error(message))?;
            found.extend(paths.into_iter().map(|(path, matched)| named(path, matched, None)));
        }
    }
    Ok(found)
}

/// The one string that `entry` is, or those of its list.
pub fn items<'a>(entry: &Entry<'a>) -> Result<Vec<(Entry<'a>, &'a str)>, SpecError> {
    let items = if entry.value.is_array() { entry.list()? } else { vec![entry.clone()] };
    if items.is_empty() {
        return Err(entry.error("the list is empty; give at least one path"));
    }
    let with_text = |item: Entry<'a>| match item.value.as_str() {
        Some(written) if !written.is_empty() => Ok((item, written)),
        _ => Err(item.expected("a path or a glob")),
    };
    items.into_iter().map(with_text).collect()
}

/// The local paths that `written` names, each with whether a glob found it. Braces count only if
/// no name has them.
pub fn resolve(written: &str, gate: &Gate) -> Result<Vec<(PathBuf, bool)>, String> {
    let marked = |(paths, matched): (Vec<_>, _)| paths.into_iter().map(move |path| (path, matched));
    let why = match resolve_unbraced(written, gate) {
        Ok(found) => return Ok(marked(found).collect()),
        Err(why) => why,
    };
    let all = braces::expand(written)?;
    if all == [written] {
        return Err(why);
    }
    let found = parallel::try_map(&all, |written| resolve_unbraced(written, gate))?;
    Ok(found.into_iter().flat_map(marked).collect())
}

pub fn is_glob(text: &str) -> bool {
    text.contains(['*', '?', '['])
}

fn resolve_unbraced(written: &str, gate: &Gate) -> Result<(Vec<PathBuf>, bool), String> {
    let path: PathBuf = gate.base().join(written).components().collect();
    match gate.exists(&path) {
        Ok(true) => return Ok((vec![path], false)),
        Ok(false) => {}
        Err(error) => {
            let name = if is_refusal(&error) { Path::new(written) } else { &path };
            return Err(format!("cannot read {}: {error}", shown(name)));
        }
    }
    let hint = if written.starts_with(['~', '$']) {
        "; \"~\" and variables are not expanded, so write the path in full"
    } else {
        ""
    };
    if !is_glob(written) {
        return Err(format!("{} does not exist{hint}", shown(path)));
    }
    let mut matches = matching(written, gate)?;
    if matches.is_empty() {
        return Err(format!("no file matches {}{hint}", shown(path)));
    }
    matches.sort_by(|a, b| natural(a.as_os_str(), b.as_os_str()));
    matches.dedup();
    Ok((matches, true))
}

fn exists(path: &Path, gate: &Gate) -> Result<bool, String> {
    gate.exists(path).map_err(|error| format!("cannot read {}: {error}", shown(path)))
}

/// The `glob` crate's own walk is not used, because it leaves out names that are not UTF-8.
fn matching(glob: &str, gate: &Gate) -> Result<Vec<PathBuf>, String> {
    let options = MatchOptions { require_literal_leading_dot: true, ..MatchOptions::new() };
    let mut paths = vec![gate.base().to_path_buf()];
    for part in Path::new(glob).iter().map(|part| part.to_string_lossy()).filter(|part| part != ".")
    {
        let pattern = Pattern::new(&part)
            .map_err(|error| format!("{} is not a valid glob: {}", shown(glob), error.msg));
        let mut next = Vec::new();
        while let Some(folder) = paths.pop() {
            let literal = folder.join(&*part);
            // A folder on the way may be above the roots, so only whole paths are looked for.
            if !is_glob(&part) || exists(&literal, gate)? {
                next.push(literal);
            } else if part == "**" {
                // Links are not followed here, so that a loop cannot trap the walk.
                let below = entries(&folder, gate)?.into_iter().filter(|(name, kind)| {
                    kind.is_dir() && !name.as_encoded_bytes().starts_with(b".")
                });
                paths.extend(below.map(|(name, _)| folder.join(name)));
                next.push(folder);
            } else {
                let pattern = pattern.as_ref()?;
                let names = entries(&folder, gate)?.into_iter().map(|(name, _)| name);
                let matches =
                    names.filter(|name| pattern.matches_with(&name.to_string_lossy(), options));
                next.extend(matches.map(|name| folder.join(name)));
            }
        }
        paths = next;
    }
    let found = |path: PathBuf| exists(&path, gate).map(|is| is.then_some(path)).transpose();
    paths.into_iter().filter_map(found).collect()
}

fn entries(folder: &Path, gate: &Gate) -> Result<Vec<(OsString, FileType)>, String> {
    match gate.entries(folder) {
        Err(error) if leads_nowhere(&error) => Ok(Vec::new()),
        listed => listed.map_err(|error| format!("cannot list {}: {error}", shown(folder))),
    }
}

#[cfg(test)]
mod tests {
    use std::ffi::OsStr;
    use std::fs;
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
        let found = expand(&entry, &Gate::unconfined(&base))
            .map_err(|e| e.to_string().replace(&shown(&base), "."))?;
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
