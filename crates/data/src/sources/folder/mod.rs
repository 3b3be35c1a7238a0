//! The `image_folder` and `audio_folder` sources: a folder for each class, and a sample for each
//! file in it.
//!
//! The index is a [`packed`] list: a head, and then the files of each run. The head is such a list
//! too: a [`Summary`], and then the versions of each run's files.

mod bucket;
mod cache;
mod edits;
mod notes;
mod read;
#[cfg(test)]
mod tests;
mod walk;
mod witness;

use std::collections::{BTreeSet, HashMap};
use std::ffi::OsString;
use std::path::Path;

use ringfeed_protocol::spec::{Entry, SpecError, Table};
use serde::{Deserialize, Serialize};

use self::notes::{Note, Notes};
pub use self::read::open;
use self::walk::{Class, Filter};
use super::gate::Gate;
use super::order::sort_as_python;
use super::paths::{self, Named};
use super::report::{Tally, shown, text};
use super::{DEFAULT_MAX_FILE_SIZE, distinct_strings, is_kind, junk, packed};
use crate::files::is_url;

/// What a folder's files are.
struct Medium {
    field: &'static str,
    /// What messages call one.
    noun: &'static str,
    extensions: &'static [&'static str],
}

/// The extensions are torchvision's, so that both find the same samples.
const IMAGES: Medium = Medium {
    field: "image",
    noun: "image",
    extensions: &[".jpg", ".jpeg", ".png", ".ppm", ".bmp", ".pgm", ".tif", ".tiff", ".webp"],
};

const AUDIO: Medium = Medium {
    field: "audio",
    noun: "recording",
    extensions: &[".wav", ".flac", ".mp3", ".ogg", ".oga"],
};

fn medium(table: &Table) -> &'static Medium {
    if is_kind(table, "audio_folder") { &AUDIO } else { &IMAGES }
}

#[derive(Serialize, Deserialize)]
struct Summary {
    len: u64,
    classes: Vec<String>,
    runs: Vec<Run>,
    max_file_size: u64,
    attached: edits::Time,
    warnings: Vec<String>,
}

/// The samples from one class folder.
#[derive(Serialize, Deserialize)]
struct Run {
    /// The index of the first.
    start: u64,
    folder: OsString,
    label: usize,
}

pub fn index(table: &Table, gate: &Gate) -> Result<Vec<u8>, SpecError> {
    index_with_cache(table, gate, super::cache::folder("listings").as_deref())
}

pub(super) fn index_with_cache(
    table: &Table,
    gate: &Gate,
    cache: Option<&Path>,
) -> Result<Vec<u8>, SpecError> {
    table.allow(&["kind", "path", "classes", "extensions", "max_file_size", "sizes"])?;
    let path = table.require("path")?;
    let listed = table.maybe("classes", distinct_strings)?;
    let max_file_size = table.or("max_file_size", DEFAULT_MAX_FILE_SIZE, Entry::size)?;
    let Medium { noun, extensions: standard, .. } = medium(table);
    let standard = standard.iter().map(|&extension| extension.into()).collect();
    let filter = Filter {
        extensions: table.or("extensions", standard, extensions)?,
        classes: listed.clone().map(BTreeSet::from_iter),
    };

    let (mut found, mut notes, mut warnings) = (Vec::new(), Notes::default(), Vec::new());
    let roots = roots(&path, noun, gate, &mut notes)?;
    for root in &roots {
        let listing = match root.path.to_str().filter(|path| is_url(path)) {
            Some(url) => bucket::list(url, &filter, gate),
            None => cache::listing(&root.path, &filter, gate, cache, &mut warnings),
        };
        let listing = listing.map_err(|message| root.key.error(message))?;
        if listing.classes.iter().all(|class| class.len() == 0) {
            let wanted = filter.extensions.join(" ");
            let lead = format!("found no {noun} ({wanted}) in {}", shown(&root.path));
            let lines: Vec<_> = [lead].into_iter().chain(listing.notes.lines(noun)).collect();
            return Err(root.key.error(lines.join("; ")));
        }
        found.extend(listing.classes);
        notes.merge(listing.notes);
    }

    let classes = listed.unwrap_or_else(|| sorted_names(&found));
    let labels: HashMap<_, _> = classes.iter().zip(0..).collect();
    found.retain(|class| class.len() > 0);
    let (mut runs, mut len, mut is_empty) = (Vec::new(), 0, vec![true; classes.len()]);
    for class in &found {
        let label = labels[&text(&class.name)];
        runs.push(Run { start: len, folder: class.folder.clone().into(), label });
        len += class.len() as u64;
        is_empty[label] = false;
    }
    for (name, _) in classes.iter().zip(is_empty).filter(|(_, is_empty)| *is_empty) {
        notes.add(Note::EmptyClass, name);
    }
    warnings.dedup();
    warnings.extend(notes.lines(noun));

    let attached = edits::now();
    let summary = super::encode(&Summary { len, classes, runs, max_file_size, attached, warnings });
    let head = [&summary].into_iter().chain(found.iter().map(|class| &class.versions));
    let head = packed::pack(&head.map(Vec::as_slice).collect::<Vec<_>>());
    let sections = [&head].into_iter().chain(found.iter().map(|class| &class.files));
    Ok(packed::pack(&sections.map(Vec::as_slice).collect::<Vec<_>>()))
}

/// Every sample's name within its class folder.
pub fn file_names(index: &ringfeed_source::Index) -> impl Iterator<Item = &[u8]> {
    let runs = packed::Packed::new((**index).as_ref()).iter().skip(1);
    runs.flat_map(|files| packed::Packed::new(files).iter())
}

/// The folders that `path` names. A glob may also match files and junk, which are passed over.
fn roots(
    path: &Entry,
    noun: &str,
    gate: &Gate,
    notes: &mut Notes,
) -> Result<Vec<Named>, SpecError> {
    let (mut roots, mut others) = (Vec::new(), Tally::default());
    for named in paths::expand(path, gate)? {
        let is_file = match is_url(&named.path) {
            true => named.object.is_some(),
            false => gate.metadata(&named.path).is_ok_and(|found| found.is_file()),
        };
        if named.matched && !is_file && named.path.file_name().is_some_and(junk::is_folder) {
            notes.add(Note::Junk, &named.path);
        } else if named.matched && is_file {
            notes.add(Note::OutsideClasses, &named.path);
        } else if is_file {
            let file = shown(&named.path);
            return Err(named
                .key
                .error(format!("{file} is a file; name the folder of the {noun}s")));
        } else {
            roots.push(named);
            continue;
        }
        others.add(&named.path);
    }
    if roots.is_empty() {
        return Err(path.error(format!("no folder of {noun}s matches, only {others}")));
    }
    Ok(roots)
}

fn sorted_names(classes: &[Class]) -> Vec<String> {
    let mut names: Vec<_> = classes.iter().map(|class| &class.name).collect();
    sort_as_python(&mut names, |name| name);
    names.dedup();
    names.into_iter().map(|name| text(name)).collect()
}

fn extensions(entry: &Entry) -> Result<Vec<String>, SpecError> {
    let dotted = |written: &String| format!(".{}", written.trim_start_matches('.'));
    Ok(distinct_strings(entry)?.iter().map(dotted).collect())
}
