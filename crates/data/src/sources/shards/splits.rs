//! Refusing a folder that holds several splits of a dataset, which would train on the test set.

use std::collections::BTreeSet;
use std::path::Path;

use ringfeed_protocol::spec::{Entry, SpecError};

use super::bare;
use crate::files::Object;
use crate::sources::report::{Tally, shown};

const SPLITS: &[&str] = &["train", "test", "validation", "valid", "val", "dev"];

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Naming {
    /// A usual word anywhere in a name tells its split, so `train_a` goes with `train_b`.
    Any,
    /// `datasets` wrote the files, and their names end in those of the splits.
    Datasets,
}

/// `objects` are the files that the key `path` names.
pub fn refuse<'a>(
    path: &Entry,
    objects: impl IntoIterator<Item = &'a Object>,
    is_data: fn(&str) -> bool,
    naming: Naming,
) -> Result<(), SpecError> {
    let is_folder = |written: &&str| {
        let last = written.rsplit('/').next().unwrap_or_default();
        !last.contains(['*', '?', '[', '{']) && !is_data(&last.to_lowercase())
    };
    let Some(folder) = path.value.as_str().filter(is_folder) else { return Ok(()) };
    let files: Vec<_> = objects.into_iter().map(|object| Path::new(&object.path)).collect();
    let stems: BTreeSet<_> = files.iter().map(|file| stem(file)).collect();
    let split = |stem: &String| {
        let word = usual(stem).filter(|_| naming == Naming::Any);
        word.or(stem.rsplit('-').next()).unwrap_or_default().to_owned()
    };
    let splits: BTreeSet<_> = stems.iter().map(split).collect();
    // The cache of `datasets` has files named DATASET-SPLIT.arrow, whatever the splits are called.
    let datasets: BTreeSet<_> = stems.iter().map(|it| it.rsplit_once('-').map(|it| it.0)).collect();
    let is_cache = naming == Naming::Datasets && datasets.len() == 1 && !datasets.contains(&None);
    if splits.len() < 2 || !is_cache && !splits.iter().any(|split| usual(split).is_some()) {
        return Ok(());
    }
    let example = stems.iter().find(|stem| usual(stem) == Some("train")).or(stems.first());
    let ending = files[0].extension().unwrap_or_default().to_string_lossy();
    let glob = |stem: &str| shown(format!("{}/{stem}*.{ending}", folder.trim_end_matches('/')));
    Err(path.error(format!(
        "the folder holds several splits: {}; choose one with a glob such as {}, or all with {}",
        Tally::from_iter(&splits),
        glob(example.map_or("", String::as_str)),
        glob(""),
    )))
}

/// The last word of `stem` that commonly names a split.
fn usual(stem: &str) -> Option<&'static str> {
    let mut words = stem.rsplit(|it: char| !it.is_alphabetic());
    words.find_map(|word| SPLITS.iter().copied().find(|split| split.eq_ignore_ascii_case(word)))
}

/// A file's name without its endings and its number, be that `-7` or `-00007-of-00009-HASH`.
fn stem(path: &Path) -> String {
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    let name = bare(&name).rsplit_once('.').map_or(&*name, |(stem, _)| stem);
    let is_count = |at: &usize| name[..*at].ends_with(|it: char| it.is_ascii_digit());
    let name = &name[..name.rfind("-of-").filter(is_count).unwrap_or(name.len())];
    name.trim_end_matches(|it: char| it.is_ascii_digit() || "-_.".contains(it)).into()
}
