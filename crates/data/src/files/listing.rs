//! What a URL names: an object, a folder in a bucket, or the matches of a glob or of braces. The
//! rules are those of local [`paths`](crate::sources::paths).

use std::ffi::OsStr;
use std::io::{self, ErrorKind};

use glob::{MatchOptions, Pattern};

use super::{Object, remote};
use crate::sources::gate::Gate;
use crate::sources::order::natural;
use crate::sources::paths::is_glob;
use crate::sources::report::shown;
use crate::sources::{braces, parallel};

#[cfg_attr(not(feature = "buckets"), allow(dead_code))]
#[derive(Clone, PartialEq, Eq)]
pub enum Listed {
    File(Object),
    /// Its URL has no final slash.
    Folder(String),
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Depth {
    /// Enough to tell whether there is anything.
    Glimpse,
    /// The files and folders of one level.
    Level,
    /// The files at every depth.
    All,
}

impl Listed {
    pub fn url(&self) -> &str {
        match self {
            Listed::File(object) => object.path.to_str().unwrap_or_default(),
            Listed::Folder(url) => url,
        }
    }

    pub fn name(&self) -> &str {
        self.url().rsplit('/').next().unwrap_or_default()
    }

    fn into_folder(self) -> Option<String> {
        if let Listed::Folder(url) = self { Some(url) } else { None }
    }
}

/// What is in a bucket's `folder` and has a name that starts with `lead`.
pub fn list(folder: &str, lead: &str, depth: Depth, gate: &Gate) -> Result<Vec<Listed>, String> {
    remote::list(&format!("{folder}/{lead}"), depth, gate)
        .map_err(|error| format!("cannot list {}: {error}", shown(folder)))
}

/// What `written` names, each with whether a glob found it. The result is never empty.
pub fn resolve(written: &str, gate: &Gate) -> Result<Vec<(Listed, bool)>, String> {
    let all = braces::expand(written)?;
    let found = for_all(&all, |url| resolve_unbraced(url, gate));
    match found {
        Err(why) if all != [written] => resolve_unbraced(written, gate).map_err(|_| why),
        found => found,
    }
}

/// Each request is nearly all latency, so many more are made at once than there are cores.
fn for_all<T: Send>(
    urls: &[String],
    work: impl Fn(&String) -> Result<Vec<T>, String> + Sync,
) -> Result<Vec<T>, String> {
    let shares = Vec::from_iter(urls.chunks(urls.len().div_ceil(8).max(1)));
    let done = parallel::try_map(&shares, |share| parallel::try_map(share, &work))?;
    Ok(done.into_iter().flatten().flatten().collect())
}

fn resolve_unbraced(url: &str, gate: &Gate) -> Result<Vec<(Listed, bool)>, String> {
    let unreadable = |error: io::Error| format!("cannot read {}: {error}", shown(url));
    let file = |object| vec![(Listed::File(object), false)];
    let Some(path) = url.strip_prefix("s3://") else {
        return remote::head(url.as_ref(), gate).map(file).map_err(unreadable);
    };
    if is_glob(path) {
        let mut matches = matching(path, gate)?;
        if matches.is_empty() {
            return Err(format!("no file matches {}", shown(url)));
        }
        matches.sort_by(|a, b| natural(OsStr::new(a.url()), OsStr::new(b.url())));
        matches.dedup();
        return Ok(matches.into_iter().map(|found| (found, true)).collect());
    }
    let may_be_file = path.contains('/') && !path.ends_with('/');
    let as_file = match may_be_file.then(|| remote::head(url.as_ref(), gate)) {
        Some(Ok(object)) => return Ok(file(object)),
        // A policy that lets a folder's files be read says nothing of the folder's own name.
        Some(Err(e)) if matches!(e.kind(), ErrorKind::NotFound | ErrorKind::PermissionDenied) => {
            Some(unreadable(e))
        }
        Some(Err(error)) => return Err(unreadable(error)),
        None => None,
    };
    let folder = url.trim_end_matches('/');
    match list(folder, "", Depth::Glimpse, gate) {
        Ok(some) if !some.is_empty() => Ok(vec![(Listed::Folder(folder.into()), false)]),
        Ok(_) => Err(as_file.unwrap_or_else(|| format!("{} does not exist", shown(url)))),
        Err(why) => Err(as_file.unwrap_or(why)),
    }
}

/// `glob` starts with the bucket.
fn matching(glob: &str, gate: &Gate) -> Result<Vec<Listed>, String> {
    let options = MatchOptions { require_literal_leading_dot: true, ..MatchOptions::new() };
    let mut parts = glob.split('/').filter(|part| !matches!(*part, "" | ".")).peekable();
    let mut found = vec![Listed::Folder(format!("s3://{}", parts.next().unwrap_or_default()))];
    while let Some(part) = parts.next() {
        let folders = Vec::from_iter(found.into_iter().filter_map(Listed::into_folder));
        found = if part == "**" {
            at_any_depth(folders, gate)?
        } else if !is_glob(part) && parts.peek().is_some() {
            folders.iter().map(|folder| Listed::Folder(format!("{folder}/{part}"))).collect()
        } else {
            let lead = part.split(['*', '?', '[']).next().unwrap_or_default();
            for_all(&folders, |folder| {
                let mut entries = list(folder, lead, Depth::Level, gate)?;
                if entries.iter().any(|entry| entry.name() == part) {
                    entries.retain(|entry| entry.name() == part);
                } else {
                    let invalid = |error: glob::PatternError| {
                        let glob = shown(format!("s3://{glob}"));
                        format!("{glob} is not a valid glob: {}", error.msg)
                    };
                    let pattern = Pattern::new(part).map_err(invalid)?;
                    entries.retain(|entry| pattern.matches_with(entry.name(), options));
                }
                Ok(entries)
            })?
        };
    }
    Ok(found)
}

/// `level`, and the folders under it that are not hidden.
fn at_any_depth(mut level: Vec<String>, gate: &Gate) -> Result<Vec<Listed>, String> {
    let mut all = Vec::new();
    while !level.is_empty() {
        let below = for_all(&level, |folder| {
            let entries = list(folder, "", Depth::Level, gate)?.into_iter();
            let plain = entries.filter(|entry| !entry.name().starts_with('.'));
            Ok(plain.filter_map(Listed::into_folder).filter(|it| it.len() > folder.len()).collect())
        })?;
        all.extend(std::mem::replace(&mut level, below).into_iter().map(Listed::Folder));
    }
    Ok(all)
}
