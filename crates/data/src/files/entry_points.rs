//! The JPEG index: one file in the cache folder for each source, with its images' entry points.
//!
//! The file starts with a word for each sample: where its record lies, or 0. A record is a word with
//! its sample and its room, a checksum, and the entries. The checksum covers the image's bytes too, so
//! a record that is stale, torn or damaged reads as absent, and is written again. That is also why
//! workers need no lock. Nothing is mapped: the file may be cut or removed at any moment.

#![allow(clippy::disallowed_methods, reason = "the paths are not a spec's")]

use std::fs::{self, File};
use std::io::{self, ErrorKind, Seek, Write};
use std::os::unix::fs::{DirBuilderExt, FileExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant, SystemTime};

use ringfeed_source::Source;
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed, xxh3_128};

use super::disk;
use crate::image::EntryStore;
use crate::sources::cache;
use crate::sources::report::shown;

const LIMIT_VARIABLE: &str = "RINGFEED_JPEG_INDEX";
const DEFAULT_LIMIT: u64 = 4 << 30;

/// Raise the number with any change to the records, or to what an entry means.
const FORMAT: &str = "ringfeed entry points 1";

const WORD: u64 = 8;
const HEAD_WORDS: usize = 2;
const ROOM_BITS: u32 = 24;

/// A worker measures the folder again when it has used this share of the room that was left.
const SHARE_OF_ROOM: u64 = 256;

/// An index that nobody has opened for this long makes way for another.
const UNUSED: Duration = Duration::from_secs(24 * 60 * 60);

/// One in use is opened again this often, which shows that it is, and finds room that has been freed.
const REOPEN_AFTER: Duration = Duration::from_secs(60 * 60);

/// The index of one image field of a source.
pub struct Index {
    /// What tells it from the source's other fields, and from what other users may see.
    label: String,
    limit: u64,
    /// Opened when an image first gains from it. `Some(None)` if that failed.
    opened: Option<Option<Opened>>,
}

struct Opened {
    path: PathBuf,
    file: File,
    appender: File,
    since: Instant,
    table: u64,
    /// What may be added before the folder is measured again; `None` once it is full.
    allowance: Option<u64>,
    /// Of the image at hand: its record, where that lies if it has room, and its bytes' digest.
    record: Vec<u64>,
    place: Option<u64>,
    digest: u64,
}

/// The index, for one sample.
pub struct Visit<'a> {
    pub index: &'a mut Index,
    pub source: &'a dyn Source,
    pub sample: u64,
}

impl Index {
    pub fn new(label: String) -> Result<Index, String> {
        let limit = disk::size_in(LIMIT_VARIABLE, DEFAULT_LIMIT)?;
        Ok(Index { label, limit, opened: (limit == 0).then_some(None) })
    }
}

impl EntryStore for Visit<'_> {
    fn recall(&mut self, file: &[u8], entries: &mut [u64]) -> bool {
        let Index { label, opened, .. } = self.index;
        opened.take_if(|it| it.as_ref().is_some_and(|it| it.since.elapsed() > REOPEN_AFTER));
        let open = || {
            let folder = cache::folder("jpeg")?;
            let warn = |error: &_| {
                let folder = shown(&folder);
                tracing::warn!("JPEGs get no index, since {folder} cannot be written ({error})");
            };
            Opened::new(&folder, label, self.source).inspect_err(warn).ok()
        };
        let Some(opened) = opened.get_or_insert_with(open) else { return false };
        (opened.place, opened.digest) = (None, xxh3_64(file));
        // What cannot be read is not there.
        let _ = opened.read(self.sample, entries);
        opened.place.is_some() || opened.allowance.is_some()
    }

    fn keep(&mut self, entries: &[u64]) {
        let Index { limit, opened: Some(Some(opened)), .. } = self.index else { return };
        match opened.write(self.sample, entries, *limit) {
            Err(error) if error.kind() == ErrorKind::NotFound => self.index.opened = None,
            Err(error) if opened.allowance.take().is_some() => {
                tracing::info!("{} stops growing: {error}", shown(&opened.path));
            }
            _ => {}
        }
    }
}

impl Opened {
    fn new(folder: &Path, label: &str, source: &dyn Source) -> io::Result<Opened> {
        // These tell the data, however a spec names it. Two sources that agree in them cost only time.
        let (len, ends) = (source.len(), [0, source.len() - 1].map(|sample| source.name(sample)));
        let name = xxh3_128(format!("{FORMAT} {label} {len} {ends:?}").as_bytes());
        let (path, table) = (folder.join(format!("{name:032x}")), len.saturating_mul(WORD));
        fs::DirBuilder::new().recursive(true).mode(0o700).create(folder)?;
        let mut options = File::options();
        let file = options.read(true).write(true).create(true).mode(0o600).open(&path)?;
        let appender = options.append(true).open(&path)?;
        file.set_modified(SystemTime::now())?;
        if file.metadata()?.len() < table {
            file.set_len(table)?;
        }
        let (since, (record, place, digest)) = (Instant::now(), Default::default());
        Ok(Opened { path, file, appender, since, table, allowance: Some(0), record, place, digest })
    }

    fn checksum(&self, entries: &[u64]) -> u64 {
        xxh3_64_with_seed(bytemuck::cast_slice(entries), self.digest)
    }

    fn read(&mut self, sample: u64, entries: &mut [u64]) -> io::Result<()> {
        let mut place = 0u64;
        self.file.read_exact_at(bytemuck::bytes_of_mut(&mut place), sample * WORD)?;
        if place < self.table {
            return Ok(());
        }
        self.record.resize(HEAD_WORDS + entries.len(), 0);
        self.file.read_exact_at(bytemuck::cast_slice_mut(&mut self.record), place)?;
        let ([owner, checksum], kept) =
            ([self.record[0], self.record[1]], &self.record[HEAD_WORDS..]);
        if owner >> ROOM_BITS == sample && owner % (1 << ROOM_BITS) >= entries.len() as u64 {
            self.place = Some(place);
            if checksum == self.checksum(kept) {
                entries.copy_from_slice(kept);
            }
        }
        Ok(())
    }

    fn write(&mut self, sample: u64, entries: &[u64], limit: u64) -> io::Result<()> {
        let head = [sample << ROOM_BITS | entries.len() as u64, self.checksum(entries)];
        self.record.clear();
        self.record.extend(head.iter().chain(entries));
        if let Some(place) = self.place {
            return self.file.write_all_at(bytemuck::cast_slice(&self.record[1..]), place + WORD);
        }
        let size = self.record.len() as u64 * WORD;
        let allowance = match self.allowance {
            Some(left) if left >= size => left,
            _ => self.make_room(limit, size)?,
        };
        self.allowance = Some(allowance - size);
        self.appender.write_all(bytemuck::cast_slice(&self.record))?;
        let place = self.appender.stream_position()?.saturating_sub(size);
        self.file.write_all_at(&place.to_ne_bytes(), sample * WORD)
    }

    /// Returns the next allowance, which is at least `size`.
    fn make_room(&self, limit: u64, size: u64) -> io::Result<u64> {
        // A file that has been removed would grow uncounted.
        if self.file.metadata()?.nlink() == 0 {
            return Err(ErrorKind::NotFound.into());
        }
        let mut all = Vec::new();
        for entry in fs::read_dir(self.path.with_file_name(""))?.flatten() {
            let Ok(facts) = entry.metadata() else { continue };
            all.push((facts.modified()?, facts.blocks() * 512, entry.path()));
        }
        all.sort_unstable();
        let mut used: u64 = all.iter().map(|(_, bytes, _)| bytes).sum();
        for (opened, bytes, path) in &all {
            let is_unused = *path != self.path && opened.elapsed().is_ok_and(|age| age > UNUSED);
            if used + size > limit && is_unused && fs::remove_file(path).is_ok() {
                used -= bytes;
            }
        }
        let disk = nix::sys::statvfs::fstatvfs(&self.file)?;
        let spare = disk.blocks_available().saturating_sub(disk.blocks() / 20);
        match limit.saturating_sub(used).min(spare.saturating_mul(disk.fragment_size())) {
            room if room >= size => Ok((room / SHARE_OF_ROOM).max(size)),
            _ => Err(io::Error::other(format!("its disk or {LIMIT_VARIABLE} has no more room"))),
        }
    }
}
