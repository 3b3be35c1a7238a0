//! Listing the classes and samples under one folder, in the order of torchvision's `ImageFolder`.

use std::collections::{BTreeSet, HashMap};
use std::ffi::{OsStr, OsString};
use std::fs::Metadata;
use std::io;
use std::os::unix::{ffi::OsStrExt, fs::MetadataExt};
use std::path::{Path, PathBuf};

use super::notes::{Note, Notes};
use super::witness::Witnesses;
use crate::sources::gate::{Gate, is_lasting, is_refusal, leads_nowhere};
use crate::sources::order::sort_as_python;
use crate::sources::packed::{Packed, Packer};
use crate::sources::report::{shown, text};
use crate::sources::{junk, parallel};

/// The most ways in which one class may reach one folder. A few folders that all link to each
/// other have billions.
const MAX_VISITS: u32 = 1000;

/// Which files and folders count.
#[derive(serde::Serialize)]
pub struct Filter {
    /// Each with its dot. Case does not matter.
    pub extensions: Vec<String>,
    pub classes: Option<BTreeSet<String>>,
}

impl Filter {
    pub fn has_extension(&self, name: &OsStr) -> bool {
        let name = name.as_bytes();
        self.extensions.iter().any(|extension| {
            name[name.len().saturating_sub(extension.len())..]
                .eq_ignore_ascii_case(extension.as_bytes())
        })
    }

    pub fn lists(&self, name: &OsStr) -> bool {
        self.classes.as_ref().is_some_and(|classes| classes.contains(&text(name)))
    }
}

#[derive(Debug, PartialEq)]
pub struct Class {
    pub name: OsString,
    pub folder: PathBuf,
    /// The samples' paths from `folder`, as a [`Packed`] list.
    pub files: Vec<u8>,
    /// The same of their sizes and versions, if they are remote.
    pub versions: Vec<u8>,
}

impl Class {
    pub fn len(&self) -> usize {
        Packed::new(&self.files).len()
    }
}

#[derive(Debug, PartialEq)]
pub struct Listing {
    pub classes: Vec<Class>,
    pub notes: Notes,
}

pub fn list(root: &Path, filter: &Filter, gate: &Gate) -> Result<(Listing, Witnesses), String> {
    let real = gate.resolve(root).map_err(|error| unreadable(root, error))?;
    let mut top = Walk::new(filter, gate, Vec::new());
    // A link to a folder above the root leads back to the root, and on the way to its neighbours.
    for above in real.ancestors().skip(1) {
        match gate.metadata(above) {
            Err(error) if !is_lasting(&error) => return Err(unreadable(root, error)),
            folder => top.chain.extend(folder.iter().map(identity)),
        }
    }
    let metadata = gate.metadata(root).map_err(|error| unreadable(root, error))?;
    let (loose, mut folders) = top.read(root, &metadata, true)?;
    folders.retain(|(name, _)| {
        let wanted = filter.classes.is_none() || filter.lists(name);
        wanted || {
            top.notes.add(Note::Unlisted, root.join(name));
            false
        }
    });
    let walked = parallel::try_map(&folders, |(name, metadata)| {
        let (mut walk, folder) = (Walk::new(filter, gate, top.chain.clone()), root.join(name));
        let files = walk.class(&folder, metadata)?;
        let class = Class { name: name.clone(), folder, files, versions: Vec::new() };
        Ok::<_, String>((class, walk.notes, walk.witnesses))
    })?;
    let mut classes = Vec::new();
    for (class, notes, witnesses) in walked {
        classes.push(class);
        top.notes.merge(notes);
        top.witnesses.merge(witnesses);
    }
    let name = root.file_name().or(real.file_name()).unwrap_or(root.as_os_str());
    let is_flat = !loose.is_empty() && classes.iter().all(|class| class.len() == 0);
    if is_flat && (filter.classes.is_none() || filter.lists(name)) {
        let files = pack_files(vec![(OsString::new(), loose)]);
        classes =
            vec![Class { name: name.into(), folder: root.into(), files, versions: Vec::new() }];
    } else {
        loose.iter().for_each(|file| top.notes.add(Note::OutsideClasses, root.join(file)));
    }
    Ok((Listing { classes, notes: top.notes }, top.witnesses))
}

fn unreadable(path: &Path, error: io::Error) -> String {
    format!("cannot list {}: {error}", shown(path))
}

type Identity = (u64, u64);

fn identity(folder: &Metadata) -> Identity {
    (folder.dev(), folder.ino())
}

/// The samples and the folders directly in a folder, each sorted.
type Contents = (Vec<OsString>, Vec<(OsString, Metadata)>);

struct Walk<'a> {
    filter: &'a Filter,
    gate: &'a Gate,
    /// The folders that lead to the one being read, and that one.
    chain: Vec<Identity>,
    notes: Notes,
    witnesses: Witnesses,
}

impl<'a> Walk<'a> {
    fn new(filter: &'a Filter, gate: &'a Gate, chain: Vec<Identity>) -> Walk<'a> {
        Walk { filter, gate, chain, notes: Notes::default(), witnesses: Witnesses::default() }
    }

    /// Every sample at any depth under `class`.
    fn class(&mut self, class: &Path, metadata: &Metadata) -> Result<Vec<u8>, String> {
        let mut found = Vec::new();
        let mut visits = HashMap::new();
        let mut pending = vec![(PathBuf::new(), metadata.clone(), self.chain.len())];
        while let Some((below, metadata, depth)) = pending.pop() {
            let path: PathBuf = class.components().chain(below.components()).collect();
            if *visits.entry(identity(&metadata)).and_modify(|n| *n += 1).or_insert(1) > MAX_VISITS
            {
                return Err(format!(
                    "links lead to {} in more than {MAX_VISITS} ways; remove the links between \
                     the folders",
                    shown(path)
                ));
            }
            self.chain.truncate(depth);
            let (samples, folders) = self.read(&path, &metadata, false)?;
            let folders = folders.into_iter().rev();
            pending.extend(folders.map(|(name, folder)| (below.join(name), folder, depth + 1)));
            found.push((below.into_os_string(), samples));
        }
        Ok(pack_files(found))
    }

    fn read(
        &mut self,
        path: &Path,
        metadata: &Metadata,
        is_root: bool,
    ) -> Result<Contents, String> {
        self.chain.push(identity(metadata));
        self.witnesses.add_folder(path, metadata, self.gate);
        let (mut samples, mut folders) = Contents::default();
        let mut entries = self.gate.entries(path).map_err(|error| unreadable(path, error))?;
        sort_as_python(&mut entries, |(name, _)| name);
        for (name, kind) in entries {
            let is_sample = self.filter.has_extension(&name) && !junk::is_file(&name);
            if kind.is_file() && is_sample {
                samples.push(name);
                continue;
            }
            let child = path.join(&name);
            let is_junk = junk::is_folder(&name) && !(is_root && self.filter.lists(&name));
            let is_sample_link = is_sample && kind.is_symlink();
            let is_unlisted = is_root && self.filter.classes.is_some() && !self.filter.lists(&name);
            let target = (kind.is_dir() || kind.is_symlink()).then(|| self.gate.metadata(&child));
            let target = match target {
                // What is passed over whatever it is may lie outside the roots.
                Some(Err(error)) if is_refusal(&error) => {
                    if is_sample || !(is_junk || is_unlisted) {
                        return Err(unreadable(&child, error));
                    }
                    self.notes.add(if is_junk { Note::Junk } else { Note::Unlisted }, child);
                    continue;
                }
                Some(Err(error)) if is_sample_link && is_lasting(&error) => None,
                Some(Err(error)) if is_sample_link || !(leads_nowhere(&error) || is_junk) => {
                    return Err(unreadable(&child, error));
                }
                target => target.and_then(Result::ok),
            };
            let note = match &target {
                Some(folder) if folder.is_dir() && is_junk => Note::Junk,
                Some(folder) if self.chain.contains(&identity(folder)) => Note::Loop,
                Some(folder) if folder.is_dir() => {
                    folders.push((name, folder.clone()));
                    continue;
                }
                // A link that is named as a sample is one wherever it leads, as it is for
                // torchvision. So a million of them need no check before a cached listing is used.
                Some(file) if is_sample && file.is_file() => {
                    samples.push(name);
                    continue;
                }
                _ if is_sample_link => {
                    samples.push(name);
                    Note::BrokenSample
                }
                _ if junk::is_file(&name) => Note::Junk,
                None if kind.is_symlink() => Note::BrokenLink,
                _ if kind.is_file() || kind.is_symlink() => Note::OtherExtension,
                _ => Note::NotRegular,
            };
            if kind.is_symlink() {
                self.witnesses.add(&child, target.as_ref());
            }
            self.notes.add(note, child);
        }
        Ok((samples, folders))
    }
}

/// torchvision sorts a class's folders by their whole paths, so `a-b` comes between `a` and `a/b`.
fn pack_files(mut folders: Vec<(OsString, Vec<OsString>)>) -> Vec<u8> {
    sort_as_python(&mut folders, |(path, _)| path);
    let mut packer = Packer::default();
    for (path, names) in folders {
        let slash: &[u8] = if path.is_empty() { b"" } else { b"/" };
        names.iter().for_each(|name| packer.push(&[path.as_bytes(), slash, name.as_bytes()]));
    }
    packer.finish()
}
