//! Turning the key `path` into the files of a source, local and remote.

use std::ffi::OsStr;
use std::path::Path;

use ringfeed_protocol::spec::{Entry, SpecError};

use super::listing::{self, Depth, Listed};
use super::{Object, is_url};
use crate::sources::gate::Gate;
use crate::sources::order::natural;
use crate::sources::report::{Tally, shown};
use crate::sources::{junk, parallel, paths};

/// The files that `entry` names, and those that were passed over. A folder stands for the files
/// directly in it whose names, in lower case, are `is_data`.
pub fn find(
    entry: &Entry,
    gate: &Gate,
    is_data: fn(&str) -> bool,
) -> Result<(Vec<Object>, Tally), SpecError> {
    let (mut objects, mut passed) = (Vec::new(), Tally::default());
    for (item, written) in paths::items(entry)? {
        let found = match is_url(written) {
            true => remote(written, gate, is_data, &mut passed),
            false => local(written, gate, is_data, &mut passed),
        };
        let found = found.map_err(|why| item.error(why))?;
        if found.is_empty() {
            let others = (passed.count() > 0).then(|| format!(", only {passed}"));
            let (place, others) = (shown(written), others.unwrap_or_default());
            return Err(item.error(format!("found no file of this kind at {place}{others}")));
        }
        objects.extend(found);
    }
    Ok((objects, passed))
}

fn unreadable(path: impl AsRef<OsStr>, error: std::io::Error) -> String {
    format!("cannot read {}: {error}", shown(path))
}

fn remote(
    written: &str,
    gate: &Gate,
    is_data: fn(&str) -> bool,
    passed: &mut Tally,
) -> Result<Vec<Object>, String> {
    let is_aside = |found: &Listed| junk::is_aside(found.name().as_ref());
    let named = listing::resolve(written, gate)?;
    let contents = parallel::try_map(&named, |(found, matched)| match found {
        Listed::Folder(url) if !(*matched && (is_aside(found) || written.contains("**"))) => {
            listing::list(url, "", Depth::Level, gate)
        }
        _ => Ok(Vec::new()),
    })?;
    let mut files = Vec::new();
    for ((found, matched), mut entries) in named.into_iter().zip(contents) {
        if matched && is_aside(&found) {
            passed.add(found.url());
        } else if let Listed::File(object) = found {
            files.push(object);
        }
        entries.sort_by(|a, b| natural(a.name().as_ref(), b.name().as_ref()));
        for entry in entries {
            let is_wanted = is_data(&entry.name().to_lowercase()) && !is_aside(&entry);
            match entry {
                Listed::File(object) if is_wanted => files.push(object),
                other => passed.add(other.url()),
            }
        }
    }
    Ok(files)
}

fn local(
    written: &str,
    gate: &Gate,
    is_data: fn(&str) -> bool,
    passed: &mut Tally,
) -> Result<Vec<Object>, String> {
    let is_data = |name: &OsStr| is_data(&name.to_string_lossy().to_lowercase());
    let is_folder = |path: &Path| gate.metadata(path).is_ok_and(|found| found.is_dir());
    let mut files = Vec::new();
    for (path, matched) in paths::resolve(written, gate)? {
        if matched && path.file_name().is_some_and(junk::is_aside) {
            passed.add(path);
        } else if !is_folder(&path) {
            files.push(path);
        } else if matched && written.contains("**") {
            // The glob reaches what is in it.
        } else {
            let mut entries = gate.entries(&path).map_err(|error| unreadable(&path, error))?;
            entries.sort_by(|(a, _), (b, _)| natural(a, b));
            for (name, kind) in entries {
                match is_data(&name) && !junk::is_aside(&name) && !kind.is_dir() {
                    true => files.push(path.join(name)),
                    false => passed.add(path.join(name)),
                }
            }
        }
    }
    parallel::try_map(&files, |path| Object::at(path, gate).map_err(|e| unreadable(path, e)))
}
