//! Telling whether what was made of a source's files, and kept, still holds.

use std::io;
use std::os::unix::{ffi::OsStrExt, fs::MetadataExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use ringfeed_protocol::spec::Recipe;
use ringfeed_source::Index;
use xxhash_rust::xxh3::{Xxh3, xxh3_128};

use crate::files::{Object, is_url};
use crate::ops;
use crate::sources::file::time_to_settle;
use crate::sources::gate::Gate;
use crate::sources::{Builtin, parallel};

/// The paths that are held at a time, and that one thread looks at in one go.
const PATHS: usize = 16 << 10;
const SHARE: usize = 64;

/// A source's classes and files, and the files that its ops load, as they are now.
pub struct State {
    pub digest: [u8; 16],
    /// How long until any further change would show; `None` if the files' times prove nothing.
    pub settling: Option<Duration>,
    /// Why the files that ops load are not all known.
    pub gap: Option<String>,
}

impl State {
    /// The files that ops load count if the source's `index` is given.
    pub fn of(recipe: &Recipe, source: &dyn Builtin, index: Option<&Index>, gate: &Gate) -> State {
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
