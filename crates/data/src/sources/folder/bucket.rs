//! Listing the classes and files under a folder in a bucket, as [`walk`](super::walk) would find
//! them in a copy of it.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::{OsStr, OsString};

use super::notes::{Note, Notes};
use super::walk::{Class, Filter, Listing};
use crate::files::Object;
use crate::files::listing::{self, Depth, Listed};
use crate::sources::gate::Gate;
use crate::sources::packed::Packer;
use crate::sources::{encode, junk, parallel};

pub fn list(root: &str, filter: &Filter, gate: &Gate) -> Result<Listing, String> {
    let (mut notes, mut loose, mut folders) = (Notes::default(), Vec::new(), Vec::new());
    let mut entries = listing::list(root, "", Depth::Level, gate)?;
    // UTF-8 keeps the order of code points, by which Python sorts.
    entries.sort_unstable_by(|a, b| a.url().cmp(b.url()));
    for entry in entries {
        let name = OsString::from(entry.name());
        match entry {
            Listed::File(file) if is_sample(&name, &file, filter, &mut notes) => loose.push(file),
            Listed::File(_) => {}
            Listed::Folder(url) if filter.lists(&name) => folders.push((name, url)),
            Listed::Folder(url) if junk::is_folder(&name) => notes.add(Note::Junk, url),
            Listed::Folder(url) if filter.classes.is_some() => notes.add(Note::Unlisted, url),
            Listed::Folder(url) => folders.push((name, url)),
        }
    }
    let mut classes = Vec::new();
    for (class, own) in parallel::try_map(&folders, |(name, url)| walk(name, url, filter, gate))? {
        classes.push(class);
        notes.merge(own);
    }
    let name = OsStr::new(root.rsplit('/').next().unwrap_or_default());
    let is_flat = !loose.is_empty() && classes.iter().all(|class| class.len() == 0);
    if is_flat && (filter.classes.is_none() || filter.lists(name)) {
        classes = vec![class(name, root, loose)];
    } else {
        loose.iter().for_each(|file| notes.add(Note::OutsideClasses, &file.path));
    }
    Ok(Listing { classes, notes })
}

fn is_sample(name: &OsStr, file: &Object, filter: &Filter, notes: &mut Notes) -> bool {
    let note = if junk::is_file(name) {
        Note::Junk
    } else if !filter.has_extension(name) {
        Note::OtherExtension
    } else {
        return true;
    };
    notes.add(note, &file.path);
    false
}

/// Every sample at any depth under a class's `folder`.
fn walk(
    name: &OsStr,
    folder: &str,
    filter: &Filter,
    gate: &Gate,
) -> Result<(Class, Notes), String> {
    let (mut notes, mut junk, mut files) = (Notes::default(), BTreeSet::new(), BTreeMap::new());
    for entry in listing::list(folder, "", Depth::All, gate)? {
        let (Listed::File(file), Some(path)) = (&entry, entry.url().get(folder.len() + 1..)) else {
            continue;
        };
        let (below, name) = path.rsplit_once('/').unwrap_or(("", path));
        let parts = Vec::from_iter(below.split('/'));
        if let Some(depth) = parts.iter().position(|part| junk::is_folder(part.as_ref())) {
            junk.insert(format!("{folder}/{}", parts[..=depth].join("/")));
        } else if is_sample(name.as_ref(), file, filter, &mut notes) {
            files.insert((below.to_owned(), name.to_owned()), file.clone());
        }
    }
    junk.iter().for_each(|folder| notes.add(Note::Junk, folder));
    Ok((class(name, folder, files.into_values()), notes))
}

fn class(name: &OsStr, folder: &str, files: impl IntoIterator<Item = Object>) -> Class {
    let (mut names, mut versions) = (Packer::default(), Packer::default());
    for Object { path, size, version } in files {
        names.push(&[&path.as_encoded_bytes()[folder.len() + 1..]]);
        versions.push(&[&encode(&(size, version))]);
    }
    let (files, versions) = (names.finish(), versions.finish());
    Class { name: name.into(), folder: folder.into(), files, versions }
}
