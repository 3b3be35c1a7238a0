//! What a listing found besides samples, for the user to hear of.

use std::collections::BTreeMap;
use std::ffi::OsStr;

use serde::{Deserialize, Serialize};

use crate::sources::report::Tally;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Note {
    Junk,
    OtherExtension,
    NotRegular,
    BrokenLink,
    Loop,
    OutsideClasses,
    Unlisted,
    EmptyClass,
    BrokenSample,
}

impl Note {
    fn sentence(self, count: usize, noun: &str) -> String {
        let some =
            |one: &str, many: &str| format!("{count} {}", if count == 1 { one } else { many });
        let (files, links) = (some("file", "files"), some("link", "links"));
        match self {
            Note::Junk => {
                let junk = some("file or folder", "files or folders");
                format!("passed over {junk} that other programs left")
            }
            Note::OtherExtension => format!("passed over {files} with none of the `extensions`"),
            Note::NotRegular => format!("passed over {files} of a special kind, such as a pipe"),
            Note::BrokenLink => format!("passed over {links} to nothing"),
            Note::Loop => format!("passed over {links} leading in a circle"),
            Note::OutsideClasses => format!("passed over {files} outside the class folders"),
            Note::Unlisted => format!("passed over {} not in `classes`", some("folder", "folders")),
            Note::EmptyClass => {
                format!("{} a label but no {noun}", some("class has", "classes have"))
            }
            Note::BrokenSample => {
                let links = some(&format!("{noun} links"), &format!("{noun}s link"));
                format!("{links} to no file and will fail to load")
            }
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Notes(BTreeMap<Note, Tally>);

impl Notes {
    pub fn add(&mut self, note: Note, name: impl AsRef<OsStr>) {
        self.0.entry(note).or_default().add(name);
    }

    pub fn merge(&mut self, other: Notes) {
        other.0.into_iter().for_each(|(note, tally)| self.0.entry(note).or_default().merge(tally));
    }

    /// One line for each kind of note. `noun` is what a sample is.
    pub fn lines(&self, noun: &str) -> impl Iterator<Item = String> {
        self.0
            .iter()
            .map(move |(note, tally)| format!("{}: {tally}", note.sentence(tally.count(), noun)))
    }
}
