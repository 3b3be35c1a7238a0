//! The length index: measured records, kept in the user's cache folder.
//!
//! A file's name is a digest of the source and the ops, and it holds a digest of the data's state
//! followed by the records. So measuring changed data replaces the file.

use std::os::unix::{ffi::OsStrExt, fs::MetadataExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};
use std::{io, thread};

use ringfeed_array::Field;
use ringfeed_protocol::spec::Recipe;
use ringfeed_source::Index;
use xxhash_rust::xxh3::{Xxh3, xxh3_128};

use super::measure;
use crate::files::{Object, is_url};
use crate::ops;
use crate::sources::file::time_to_settle;
use crate::sources::gate::Gate;
use crate::sources::report::shown;
use crate::sources::{Builtin, cache, parallel};

/// Raise the number with any change to the records, or to the shapes that an op makes.
const FORMAT: &str = concat!("ringfeed lengths 1 ", env!("CARGO_PKG_VERSION"));

/// The paths that are held at a time, and that one thread looks at in one go.
const PATHS: usize = 16 << 10;
const SHARE: usize = 64;

/// The records of `source`, which `ops` names and which give `fields`. Unless they are stored,
/// `measure` finds them.
pub fn measured(
    recipe: &Recipe,
    source: &dyn Builtin,
    what: (&str, &[Field]),
    folder: Option<&Path>,
    measure: impl FnOnce() -> Result<Vec<u32>, String>,
) -> Result<Vec<u32>, String> {
    stored_or(recipe, (source, None), what, folder, measure)
}

/// The same for records that come of running the ops, and so depend on the files that those load.
/// `index` is the source's own.
pub fn after_ops(
    recipe: &Recipe,
    index: &Index,
    source: &dyn Builtin,
    what: (&str, &[Field]),
    folder: Option<&Path>,
    measure: impl FnOnce() -> Result<Vec<u32>, String>,
) -> Result<Vec<u32>, String> {
    stored_or(recipe, (source, Some(index)), what, folder, measure)
}

fn stored_or(
    recipe: &Recipe,
    (source, index): (&dyn Builtin, Option<&Index>),
    (ops, fields): (&str, &[Field]),
    folder: Option<&Path>,
    measure: impl FnOnce() -> Result<Vec<u32>, String>,
) -> Result<Vec<u32>, String> {
    let gate = Gate::of(recipe);
    let (spec, base, scope) = (recipe.source().value, gate.base(), gate.scope());
    let name =
        format!("{:032x}", xxh3_128(format!("{FORMAT} {spec} {ops} {base:?} {scope}").as_bytes()));
    let (len, before) = (source.len() as usize, State::of(recipe, source, index, &gate));
    let stored = folder.filter(|_| before.settling.is_some());
    let stored = stored.and_then(|folder| cache::read(&folder.join(&name)));
    let stored = stored.as_deref().and_then(|body| body.strip_prefix(&before.digest));
    if let Some(records) =
        stored.filter(|records| records.len() == 4 * len * measure::width(fields))
    {
        return Ok(records.as_chunks().0.iter().map(|word| u32::from_le_bytes(*word)).collect());
    }
    thread::sleep(before.settling.unwrap_or_default());
    let records = measure()?;
    if State::of(recipe, source, index, &gate).digest != before.digest {
        return Err("the data changed while it was measured".into());
    }
    before.gap.inspect(|why| tracing::warn!("every attach measures the lengths: {why}"));
    if let Some(folder) = folder.filter(|_| before.settling.is_some()) {
        let words = records.iter().flat_map(|word| word.to_le_bytes());
        if let Err(error) =
            cache::write(folder, &name, &Vec::from_iter(before.digest.into_iter().chain(words)))
        {
            tracing::warn!(
                "cannot write to {} ({error}), so every attach measures the lengths anew; set \
                 XDG_CACHE_HOME to a writable folder with room",
                shown(folder)
            );
        }
    }
    Ok(records)
}

/// A source's classes and files, and the files that its ops load, as they are now.
struct State {
    digest: [u8; 16],
    /// How long until any further change would show; `None` if the files' times prove nothing.
    settling: Option<Duration>,
    /// Why the files that ops load are not all known.
    gap: Option<String>,
}

impl State {
    /// The files that ops load count if the source's `index` is given.
    fn of(recipe: &Recipe, source: &dyn Builtin, index: Option<&Index>, gate: &Gate) -> State {
        let (mut hasher, mut settling) = (Xxh3::new(), Some(Duration::ZERO));
        // With the paths, these decide the labels.
        hasher.update(format!("{:?}", source.classes()).as_bytes());
        hasher.update(&ops::inputs::digest(recipe).unwrap_or_default().to_le_bytes());
        source.remote_objects(&mut |object| hasher.update(format!("{object:?}").as_bytes()));
        let mut flush = |paths: &mut Vec<PathBuf>| {
            // Segments of one recording name it many times over.
            paths.dedup();
            let shares: Vec<_> = paths.chunks(SHARE).collect();
            let look = |share: &&[PathBuf]| {
                let looks = share.iter().map(|path| Look::at(path, gate));
                looks.collect::<io::Result<Vec<_>>>()
            };
            let looks = parallel::try_map(&shares, look).inspect_err(|_| settling = None);
            for (path, look) in paths.iter().zip(looks.into_iter().flatten().flatten()) {
                hasher.update(path.as_os_str().as_bytes());
                hasher.update(&look.digest.to_le_bytes());
                settling = settling.zip(look.settling).map(|(a, b)| a.max(b));
            }
            paths.clear();
        };
        let mut paths = Vec::new();
        let mut add = |path: PathBuf| {
            paths.push(path);
            if paths.len() == PATHS {
                flush(&mut paths);
            }
        };
        source.files(&mut |path| add(path.into()));
        let named = index.map_or(Ok(()), |index| ops::named::visit_all(recipe, index, add));
        flush(&mut paths);
        let (settling, gap) = (settling.filter(|_| named.is_ok()), named.err());
        State { digest: hasher.digest128().to_le_bytes(), settling, gap }
    }
}

/// The same of one file.
struct Look {
    digest: u128,
    settling: Option<Duration>,
}

impl Look {
    fn at(path: &Path, gate: &Gate) -> io::Result<Look> {
        if is_url(path) {
            let object = format!("{:?}", Object::at(path, gate)?);
            return Ok(Look {
                digest: xxh3_128(object.as_bytes()),
                settling: Some(Duration::ZERO),
            });
        }
        let file = gate.metadata(path)?;
        // The change time moves even where a tool puts the modification time back.
        let (changed, nanoseconds) = (file.ctime(), file.ctime_nsec());
        let (inode, size) = (file.ino() as i64, file.size() as i64);
        let words = [inode, size, file.mtime(), file.mtime_nsec(), changed, nanoseconds];
        let settling = time_to_settle(changed, nanoseconds, SystemTime::now());
        Ok(Look { digest: xxh3_128(bytemuck::bytes_of(&words)), settling })
    }
}
