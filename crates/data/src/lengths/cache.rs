//! The length index: measured records, kept in the user's cache folder.
//!
//! A file's name is a digest of the source and the ops, and it holds a digest of the data's state
//! followed by the records. So measuring changed data replaces the file.

use std::os::unix::{ffi::OsStrExt, fs::MetadataExt};
use std::path::{Path, PathBuf};
use std::thread;
use std::time::{Duration, SystemTime};

use ringfeed_array::Field;
use ringfeed_protocol::spec::Recipe;
use xxhash_rust::xxh3::{Xxh3, xxh3_128};

use super::measure;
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

/// The records of `source` after the ops, which `ops` names and which give `fields`. Unless they
/// are stored, `measure` finds them.
pub fn measured(
    recipe: &Recipe,
    source: &dyn Builtin,
    (ops, fields): (&str, &[Field]),
    folder: Option<&Path>,
    measure: impl FnOnce() -> Result<Vec<u32>, String>,
) -> Result<Vec<u32>, String> {
    let gate = Gate::of(recipe);
    let (spec, base, scope) = (recipe.source().value, gate.base(), gate.scope());
    let name =
        format!("{:032x}", xxh3_128(format!("{FORMAT} {spec} {ops} {base:?} {scope}").as_bytes()));
    let (len, before) = (source.len() as usize, State::of(recipe, source, &gate));
    let stored = folder.and_then(|folder| cache::read(&folder.join(&name)));
    let stored = stored.as_deref().and_then(|body| body.strip_prefix(&before.digest));
    if let Some(records) =
        stored.filter(|records| records.len() == 4 * len * measure::width(fields))
    {
        return Ok(records.as_chunks().0.iter().map(|word| u32::from_le_bytes(*word)).collect());
    }
    thread::sleep(before.settling.unwrap_or_default());
    let records = measure()?;
    if State::of(recipe, source, &gate).digest != before.digest {
        return Err("the data changed while it was measured".into());
    }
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

/// A source's classes and files, as they are now.
struct State {
    digest: [u8; 16],
    /// How long until any further change would show; `None` if the files' times prove nothing.
    settling: Option<Duration>,
}

impl State {
    fn of(recipe: &Recipe, source: &dyn Builtin, gate: &Gate) -> State {
        let (mut hasher, mut settling) = (Xxh3::new(), Some(Duration::ZERO));
        // With the paths, these decide the labels.
        hasher.update(format!("{:?}", source.classes()).as_bytes());
        hasher.update(&ops::inputs::digest(recipe).unwrap_or_default().to_le_bytes());
        source.remote_objects(&mut |object| hasher.update(format!("{object:?}").as_bytes()));
        let mut flush = |paths: &mut Vec<PathBuf>| {
            let shares: Vec<_> = paths.chunks(SHARE).collect();
            let look = |share: &&[PathBuf]| {
                Ok::<_, ()>(Vec::from_iter(share.iter().map(|path| gate.metadata(path))))
            };
            let files = parallel::try_map(&shares, look).unwrap_or_default();
            let now = SystemTime::now();
            for (path, file) in paths.iter().zip(files.into_iter().flatten()) {
                hasher.update(path.as_os_str().as_bytes());
                let Ok(file) = file else {
                    settling = None;
                    continue;
                };
                // The change time moves even where a tool puts the modification time back.
                let (changed, nanoseconds) = (file.ctime(), file.ctime_nsec());
                let (inode, size) = (file.ino() as i64, file.size() as i64);
                let words = [inode, size, file.mtime(), file.mtime_nsec(), changed, nanoseconds];
                hasher.update(bytemuck::bytes_of(&words));
                settling =
                    settling.zip(time_to_settle(changed, nanoseconds, now)).map(|(a, b)| a.max(b));
            }
            paths.clear();
        };
        let mut paths = Vec::new();
        source.files(&mut |path| {
            paths.push(path.into());
            if paths.len() == PATHS {
                flush(&mut paths);
            }
        });
        flush(&mut paths);
        State { digest: hasher.digest128().to_le_bytes(), settling }
    }
}
