//! Scanning a source's files in parallel, and keeping each one's result in the user's cache folder.
//!
//! A cached file is named after the format, the keys and the path. It is a [`Packed`] list: the
//! file's state, its shard and warnings, and its table. So a changed file's index is replaced, and
//! a scan that is interrupted goes on with the files that it had not finished.

use std::convert::Infallible;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, SystemTime};
use std::{io, thread};

use ringfeed_plan::Digest;
use ringfeed_protocol::spec::{SpecError, Table};

use super::splits::{self, Naming};
use super::{Block, Catalog, Fault, Format, Input, Scan, Shard, guarded, tolerance};
use crate::files::wrapping::Expansion;
use crate::files::{self, File, Mark, Object, Tag, Version};
use crate::progress::Meter;
use crate::sources::file::time_to_settle;
use crate::sources::gate::Gate;
use crate::sources::npy::MAX_ROWS;
use crate::sources::packed::{Packed, Packer, pack};
use crate::sources::{cache, encode, parallel, try_decode};

/// The most files whose errors are spelt out, and the same for warnings.
const MAX_LINES: usize = 20;

/// The bytes at each end of a file that its fingerprint covers. It never changes.
const ENDS: u64 = 4096;

const LFS_POINTER: &[u8] = b"version https://git-lfs";

struct Scanned<F: Format> {
    shard: Shard<F::Summary>,
    warnings: Vec<String>,
    table: Vec<u8>,
}

struct Scanner<'a, F> {
    format: F,
    table: &'a Table<'a>,
    gate: &'a Gate,
    expansion: Expansion,
    meter: Meter,
    /// The warning that a result could not be cached.
    trouble: OnceLock<String>,
}

pub fn index<F: Format>(table: &Table, gate: &Gate) -> Result<Vec<u8>, SpecError> {
    table.allow(&[&["kind", "path"], F::KEYS, &[Expansion::KEY, "sizes"]].concat())?;
    let (path, format, expansion) = (table.require("path")?, F::new(table)?, Expansion::of(table)?);
    let (objects, passed) = files::find(&path, gate, F::is_data)?;
    splits::refuse(&path, &objects, F::is_data, Naming::Any)?;
    let bytes = objects.iter().map(|object| object.size).fold(0, u64::saturating_add);
    let (meter, trouble) = (Meter::new("indexing", bytes), OnceLock::new());
    let scanner = Scanner { format, table, gate, expansion, meter, trouble };
    let Ok(results) =
        parallel::try_map(&objects, |object| Ok::<_, Infallible>(scanner.file(object)));

    let (mut shards, mut tables, mut errors, mut warnings) = (vec![], vec![], vec![], vec![]);
    for (object, result) in objects.iter().zip(results) {
        match result {
            Ok(scanned) => {
                warnings
                    .extend(scanned.warnings.iter().map(|warning| format!("{object}: {warning}")));
                shards.push(scanned.shard);
                tables.push(scanned.table);
            }
            Err(why) => errors.push(format!("cannot load {object}: {why}")),
        }
    }
    if !shards.is_empty() {
        tolerance::excuse(&mut errors);
    }
    if !errors.is_empty() {
        return Err(path.error(abridged(errors, "files cannot be loaded").join("\n")));
    }
    if shards.iter().map(Shard::rows).fold(0, u64::saturating_add) > MAX_ROWS {
        return Err(path.error(format!("the files have more than {MAX_ROWS} samples")));
    }
    let mut warnings = abridged(warnings, "such warnings are left out");
    if passed.count() > 0 {
        warnings.push(format!("passed over as no data: {passed}"));
    }
    warnings.extend(scanner.trouble.get().cloned());
    let (fields, schema) = scanner.format.schema(table, &shards, &mut warnings)?;
    shards.iter_mut().for_each(|shard| F::slim(&mut shard.summary));
    let mut index = Packer::default();
    index.push(&[&encode(&Catalog::<F> { shards, fields, schema, warnings })]);
    tables.into_iter().for_each(|table| index.push(&[&table]));
    Ok(index.finish())
}

fn abridged(mut lines: Vec<String>, rest: &str) -> Vec<String> {
    let more = lines.split_off(lines.len().min(MAX_LINES)).len();
    lines.extend((more > 0).then(|| format!("{more} more {rest}")));
    lines
}

/// The keys that decide how a file is read.
pub(super) fn keys(table: &Table) -> String {
    let own = table.entries().filter(|(name, _)| !["path", "sizes"].contains(name));
    own.map(|(name, entry)| format!("{name}={} ", entry.value)).collect()
}

impl<F: Format> Scanner<'_, F> {
    fn file(&self, object: &Object) -> Result<Scanned<F>, String> {
        let file = Arc::new(File::open(object, self.gate).map_err(|error| error.to_string())?);
        let (keys, scope, path) = (keys(self.table), self.gate.scope(), &object.path);
        let key = format!("{} {} {keys} {scope} {path:?}", F::NAME, env!("CARGO_PKG_VERSION"));
        let name = cache::name(key.as_bytes());
        let state = encode(&(object.size, &object.version, file.touched));
        let folder = cache::folder("indexes");
        let stored = folder.as_ref().and_then(|folder| cache::read(&folder.join(&name)));
        if let Some(scanned) = stored.and_then(|body| self.restore(&body, &state, object)) {
            self.meter.add(object.size);
            return Ok(scanned);
        }

        let settling = settling(&file);
        thread::sleep(settling.unwrap_or_default());
        let mut told = 0;
        let advance = |count| {
            told += count;
            self.meter.add(count);
        };
        let scanned = guarded(|| self.scan(&file, advance));
        self.meter.add(object.size.saturating_sub(told));
        let mut scanned = match file.trouble(self.gate) {
            Some(trouble) => Err(trouble),
            None => scanned.map_err(|fault| fault.to_string()),
        }?;
        if settling.is_some() {
            // A URL may hold a secret.
            let path = std::mem::take(&mut scanned.shard.object.path);
            let body =
                pack(&[&state, &encode(&(&scanned.shard, &scanned.warnings)), &scanned.table]);
            scanned.shard.object.path = path;
            if let Err(warning) = cache::store(folder.as_deref(), &name, &body, "scans the files") {
                self.trouble.get_or_init(|| warning);
            }
        }
        Ok(scanned)
    }

    fn restore(&self, body: &[u8], state: &[u8], object: &Object) -> Option<Scanned<F>> {
        let sections = Packed::new(body);
        sections.get(0).filter(|&stored| stored == state)?;
        let (shard, warnings) = try_decode(sections.get(1)?).ok()?;
        let shard = Shard { object: object.clone(), ..shard };
        Some(Scanned { shard, warnings, table: sections.get(2)?.into() })
    }

    fn scan(&self, file: &Arc<File>, advance: impl FnMut(u64)) -> Result<Scanned<F>, Fault> {
        let object = file.object.clone();
        let lead = end(file, 0)?;
        if lead.starts_with(LFS_POINTER) {
            return Err("it is a Git LFS pointer; run `git lfs pull` to fetch the data".into());
        }
        let mut input = Input::new(file, F::SHELL, self.expansion, advance)?;
        let Scan { summary, table, mut blocks, warnings } = self.format.scan(&mut input)?;
        let wrapping = input.wrapping;
        if !wrapping.is_plain() {
            let rows = blocks.iter().map(|block| block.rows).sum();
            blocks =
                vec![Block { rows, bytes: Vec::from_iter(Some(0..object.size)), is_coded: false }];
        }
        let mut digest = Digest::default();
        let tail = end(file, object.size.saturating_sub(ENDS))?;
        [&object.size.to_le_bytes()[..], &lead, &tail].into_iter().for_each(|it| digest.bytes(it));
        let shard = Shard { object, summary, blocks, wrapping, fingerprint: digest.0 };
        Ok(Scanned { shard, warnings, table })
    }
}

fn end(file: &File, offset: u64) -> io::Result<Vec<u8>> {
    let mut bytes = vec![0; ENDS.min(file.object.size) as usize];
    file.read_at(&mut bytes, offset).map(|()| bytes)
}

/// How long until any further change to the file would show; `None` if its state proves nothing.
fn settling(file: &File) -> Option<Duration> {
    match (&file.object.version, file.touched) {
        (Version::Remote(Mark { tag: Tag::Unknown(_), .. }), _) => None,
        (_, Some((seconds, nanoseconds))) => {
            time_to_settle(seconds, nanoseconds, SystemTime::now())
        }
        (_, None) => Some(Duration::ZERO),
    }
}
