//! Reading the samples of indexed files.

use std::collections::{HashMap, VecDeque};
use std::fmt::Display;
use std::io;
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use nix::sys::resource::{Resource, getrlimit};
use ringfeed_plan::Digest;
use ringfeed_protocol::spec::Table;
use ringfeed_source::{Field, Index, Lookahead, Rows, SampleError, Source};

use super::decode::{Library, Undecoded};
use super::held::{self, Held};
use super::{Content, Format, Shard, guarded};
use crate::files::{File, Object};
use crate::sources::gate::Gate;
use crate::sources::{Builtin, Opened};

/// The default of `shuffle_blocks` for files that cannot be read anywhere cheaply.
const SHUFFLE_BLOCKS: u64 = 8;

/// A source keeps at most this part of the process's descriptors.
const DESCRIPTOR_SHARE: u64 = 32;

/// A block that was asked for is not asked for again within this time.
const EXPECTED_FOR: Duration = Duration::from_secs(1);

/// So many consecutive samples do not come by chance.
const STREAK: u64 = 8;

pub fn open<F: Format>(table: &Table, index: Index, gate: &Gate) -> Opened {
    let library = Library::<F>::open(table, index, gate)?;
    let shards = &library.catalog.shards;
    let is_coded = shards.iter().any(Shard::needs_decoding);
    let is_remote = shards.iter().any(|shard| shard.object.is_remote());
    let direct = (!is_coded && !is_remote).then(|| F::direct(&library.catalog, gate));
    let (descriptors, _) = getrlimit(Resource::RLIMIT_NOFILE).map_err(|e| table.key.error(e))?;
    Ok(Box::new(Shards {
        direct: direct.unwrap_or(Ok(None)).map_err(|error| table.key.error(error))?,
        held: Held::new(if is_coded { library.blocks.total() as usize } else { 0 }),
        files: Files {
            open: shards.iter().map(|_| None).collect(),
            order: VecDeque::new(),
            most: (descriptors / DESCRIPTOR_SHARE).clamp(2, 1 << 14) as usize,
        },
        scratch: Default::default(),
        places: Vec::new(),
        expected: HashMap::new(),
        streak: (0, 0),
        followed: 0..0,
        library: Arc::new(library),
        is_coded,
        is_remote,
    }))
}

struct Shards<F: Format> {
    library: Arc<Library<F>>,
    direct: Option<Box<dyn Source>>,
    held: Held,
    files: Files,
    scratch: F::Scratch,
    /// For each sample of the group: its block, and its row in that.
    places: Vec<(usize, u64)>,
    expected: HashMap<usize, Instant>,
    /// The index after the latest one read, and how many in a row have led up to that.
    streak: (u64, u64),
    /// The blocks that have been asked for because of that.
    followed: Range<usize>,
    /// Whether any file is so.
    is_coded: bool,
    is_remote: bool,
}

/// The files that are open, one for each shard.
struct Files {
    open: Vec<Option<Box<File>>>,
    /// Oldest first.
    order: VecDeque<usize>,
    most: usize,
}

impl Files {
    fn get(&mut self, shard: usize, object: &Object, gate: &Gate) -> io::Result<&File> {
        if self.open[shard].is_none() && self.order.len() >= self.most {
            self.order.pop_front().into_iter().for_each(|oldest| self.open[oldest] = None);
        }
        Ok(match &mut self.open[shard] {
            Some(file) => file,
            closed => {
                let file = closed.insert(Box::new(File::open(object, gate)?));
                self.order.push_back(shard);
                file
            }
        })
    }
}

impl<F: Format> Shards<F> {
    fn read(&mut self, row: usize, rows: &mut dyn Rows) -> Result<(), Undecoded> {
        let (library, (block, row_in_block)) = (&*self.library, self.places[row]);
        let at = library.at(block, row_in_block);
        let content = if library.needs_decoding(at) {
            Content::Decoded(self.held.get(library, block)?)
        } else {
            let file = self.files.get(at.shard, &library.shard(at).object, &library.gate);
            Content::File(file.map_err(|error| Undecoded::Unread(error.to_string()))?)
        };
        let read = guarded(|| library.format.read(at, content, &mut self.scratch, row, rows));
        read.map_err(|fault| {
            let trouble = match content {
                Content::File(file) => file.trouble(&library.gate),
                Content::Decoded(_) => None,
            };
            trouble.map_or_else(|| fault.into(), Undecoded::Unread)
        })
    }

    /// The blocks of the group, each once.
    fn blocks_in_group(&self) -> Vec<usize> {
        let mut blocks: Vec<_> = self.places.iter().map(|&(block, _)| block).collect();
        blocks.sort_unstable();
        blocks.dedup();
        blocks
    }

    /// Gets the group's `blocks` under way together. Workers that need the same ones then decode
    /// one each, instead of all waiting for the first.
    fn gather(&mut self, blocks: &[usize]) {
        self.held.trim();
        let library = &*self.library;
        let is_missing = |&&block: &&usize| {
            library.needs_decoding(library.at(block, 0)) && !self.held.has(block)
        };
        let missing: Vec<_> = blocks.iter().filter(is_missing).copied().collect();
        if missing.len() > 1 {
            missing.iter().for_each(|&block| library.fetch(library.at(block, 0)));
            missing.iter().for_each(|&block| drop(held::prepare(library, block)));
        }
    }

    fn expect_block(&mut self, block: usize, decodes: bool) {
        let (now, at) = (Instant::now(), self.library.at(block, 0));
        let is_coded = self.library.needs_decoding(at);
        let is_recent = |since: &Instant| now - *since < EXPECTED_FOR;
        if is_coded && self.held.has(block) || self.expected.get(&block).is_some_and(is_recent) {
            return;
        }
        self.expected.retain(|_, since| is_recent(since));
        self.expected.insert(block, now);
        self.library.fetch(at);
        if is_coded && decodes {
            self.held.expect(&self.library, block);
        }
    }

    /// Fetches ahead of one who reads in order, as the length index and the views do. They are not
    /// told what comes.
    fn follow(&mut self, indices: &[u64]) {
        for &index in indices {
            self.streak = (index + 1, if index == self.streak.0 { self.streak.1 + 1 } else { 0 });
        }
        if let Some(&(block, _)) = self.places.last().filter(|_| self.streak.1 >= STREAK) {
            let end = (block + 3).min(self.library.blocks.total() as usize);
            // To ask again for what has been read would keep it in the disk cache.
            let from = if self.followed.contains(&block) { self.followed.end } else { block };
            (from..end).for_each(|block| self.expect_block(block, false));
            self.followed = block..end;
        }
    }

    /// Runs after the copy. A write moves a file's time before it changes any byte, so if the files
    /// are still those of the index, then so were the rows.
    fn verify(&self, blocks: &[usize]) -> Result<(), SampleError> {
        let mut shards: Vec<_> = blocks.iter().map(|&at| self.library.at(at, 0).shard).collect();
        shards.dedup();
        shards.into_iter().map(|at| &self.library.catalog.shards[at].object).try_for_each(
            |object| {
                let checked = object.check(&self.library.gate);
                checked.map_err(|why| SampleError::io(cannot_read(object, why)))
            },
        )
    }

    fn objects(&self) -> impl Iterator<Item = &Object> {
        self.library.catalog.shards.iter().map(|shard| &shard.object)
    }
}

fn cannot_read(what: impl Display, why: impl Display) -> String {
    format!("cannot read {what}: {why}")
}

impl<F: Format> Source for Shards<F> {
    fn fields(&self) -> &[Field] {
        &self.library.catalog.fields
    }

    fn len(&self) -> u64 {
        self.library.rows.total()
    }

    fn get_into(&mut self, indices: &[u64], rows: &mut dyn Rows) -> Result<(), SampleError> {
        if let Some(direct) = &mut self.direct {
            return direct.get_into(indices, rows);
        }
        self.places.clear();
        self.places.extend(indices.iter().map(|&index| self.library.rows.locate(index)));
        if self.is_remote {
            self.follow(indices);
        }
        let blocks = self.blocks_in_group();
        if self.is_coded {
            self.gather(&blocks);
        }
        for (row, &index) in indices.iter().enumerate() {
            self.read(row, rows).map_err(|fault| match fault {
                Undecoded::Damaged(why) => SampleError::new(cannot_read(self.name(index), why)),
                Undecoded::Unread(why) => SampleError::io(cannot_read(self.name(index), why)),
            })?;
        }
        self.verify(&blocks)
    }

    fn blocks(&self) -> Vec<u64> {
        self.library.rows.lens()
    }

    fn shuffle_blocks(&self) -> u64 {
        let is_compressed = |shard: &Shard<_>| {
            shard.wrapping.is_compressed || shard.blocks.iter().any(|block| block.is_coded)
        };
        let is_slow = self.is_remote || self.library.catalog.shards.iter().any(is_compressed);
        if is_slow { SHUFFLE_BLOCKS } else { 0 }
    }

    fn lookahead(&self) -> Lookahead {
        let rows = self.len().div_ceil(self.library.blocks.total().max(1));
        Lookahead {
            each: false,
            block_rows: if self.is_coded || self.is_remote { rows } else { 0 },
        }
    }

    fn expect(&mut self, indices: &[u64]) {
        if self.is_coded || self.is_remote {
            indices.iter().for_each(|&at| self.expect_block(self.library.rows.locate(at).0, true));
        }
    }

    fn request(&mut self, index: u64) {
        if self.is_coded || self.is_remote || self.direct.is_some() {
            return;
        }
        let (library, (block, row)) = (&*self.library, self.library.rows.locate(index));
        let at = library.at(block, row);
        if let Ok(file) = self.files.get(at.shard, &library.shard(at).object, &library.gate) {
            library.format.request(at, file);
        }
    }

    fn name(&self, index: u64) -> String {
        let (block, row) = self.library.rows.locate(index);
        let at = self.library.at(block, row);
        format!("{} of {}", self.library.format.name(at), self.library.shard(at).object)
    }

    fn origin(&self, index: u64) -> Option<&Path> {
        let at = self.library.at(self.library.rows.locate(index).0, 0);
        Some(self.library.shard(at).object.path.as_ref())
    }

    fn classes(&self) -> &[String] {
        F::classes(&self.library.catalog.schema)
    }

    fn warnings(&self) -> Vec<String> {
        self.library.catalog.warnings.clone()
    }
}

impl<F: Format> Builtin for Shards<F> {
    fn files(&self, visit: &mut dyn FnMut(&Path)) {
        self.objects().filter(|object| !object.is_remote()).for_each(|it| visit(it.path.as_ref()));
    }

    fn remote_objects(&self, visit: &mut dyn FnMut(&Object)) {
        self.objects().filter(|object| object.is_remote()).for_each(visit);
    }

    fn fingerprint(&self, digest: &mut Digest) {
        let shards = self.library.catalog.shards.iter();
        shards.for_each(|shard| digest.bytes(&shard.fingerprint.to_le_bytes()));
    }

    fn is_probed(&self, _: u64) -> bool {
        false
    }
}
