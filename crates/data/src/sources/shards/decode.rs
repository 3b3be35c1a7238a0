//! An opened index, and decoding its blocks into the disk cache.

use std::io::{self, Write};
use std::sync::Arc;

use ringfeed_protocol::spec::{SpecError, Table};
use ringfeed_source::Index;

use super::{At, Catalog, Fault, Format, Input, Shard, guarded, join_near};
use crate::files::File;
use crate::files::disk::Entry;
use crate::files::wrapping::Expansion;
use crate::sources::gate::Gate;
use crate::sources::packed::Packed;
use crate::sources::starts::Starts;
use crate::sources::{decode, encode};

/// The disk cache's folder for decoded blocks.
pub const KIND: &str = "blocks";

/// What a reader and the threads that work ahead for it share. Blocks are numbered through all files.
pub struct Library<F: Format> {
    pub format: F,
    pub catalog: Catalog<F>,
    pub gate: Gate,
    /// The samples of each block, and the blocks of each shard.
    pub rows: Starts,
    pub blocks: Starts,
    index: Index,
    expansion: Expansion,
    /// With a file's state and a block's number, this decides the decoded bytes.
    key: Vec<u8>,
}

/// Why a block or a sample gives no bytes.
pub enum Undecoded {
    /// It will be the same at every try.
    Damaged(String),
    Unread(String),
}

impl From<Fault> for Undecoded {
    fn from(fault: Fault) -> Undecoded {
        match fault {
            Fault::Named(error) if error.is_io() => Undecoded::Unread(error.to_string()),
            fault => Undecoded::Damaged(fault.to_string()),
        }
    }
}

impl<F: Format> Library<F> {
    pub fn open(table: &Table, index: Index, gate: &Gate) -> Result<Library<F>, SpecError> {
        let catalog: Catalog<F> =
            decode(table, Packed::new((*index).as_ref()).get(0).unwrap_or_default())?;
        let all = catalog.shards.iter().flat_map(|shard| &shard.blocks);
        let names = (F::NAME, env!("CARGO_PKG_VERSION"), super::index::keys(table));
        let schema = xxhash_rust::xxh3::xxh3_128(&encode(&(&catalog.fields, &catalog.schema)));
        Ok(Library {
            format: F::new(table)?,
            gate: gate.clone(),
            rows: Starts::of(all.map(|block| block.rows)),
            blocks: Starts::of(catalog.shards.iter().map(|shard| shard.blocks.len() as u64)),
            expansion: Expansion::of(table)?,
            key: encode(&(names, schema)),
            catalog,
            index,
        })
    }

    #[inline]
    pub fn at(&self, block: usize, row_in_block: u64) -> At<'_, F> {
        let (shard, within) = self.blocks.locate(block as u64);
        let first = self.rows.start(block - within as usize);
        At {
            catalog: &self.catalog,
            shard,
            summary: &self.catalog.shards[shard].summary,
            table: Packed::new((*self.index).as_ref()).get(1 + shard).unwrap_or_default(),
            block: within as usize,
            row: self.rows.start(block) - first + row_in_block,
            row_in_block,
        }
    }

    pub fn shard(&self, at: At<'_, F>) -> &Shard<F::Summary> {
        &self.catalog.shards[at.shard]
    }

    pub fn needs_decoding(&self, at: At<'_, F>) -> bool {
        !self.shard(at).wrapping.is_plain() || self.shard(at).blocks[at.block].is_coded
    }

    /// Opens the file of a block, and tells where its decoded bytes go.
    pub fn entry(&self, at: At<'_, F>) -> io::Result<(Arc<File>, Entry)> {
        let file = File::open(&self.shard(at).object, &self.gate)?;
        let entry = Entry::new(KIND, &encode(&(&self.key, &file.object, file.touched, at.block)));
        Ok((Arc::new(file), entry))
    }

    pub fn decode(
        &self,
        at: At<'_, F>,
        file: &Arc<File>,
        out: &mut dyn Write,
    ) -> Result<(), Undecoded> {
        tracing::debug!("decoding block {} of {}", at.block, file.object);
        let decoded = guarded(|| {
            if self.shard(at).wrapping.is_plain() {
                self.fetch(at);
                return self.format.decode(at, file, self.expansion, out);
            }
            let mut input = Input::new(file, F::SHELL, self.expansion, drop)?;
            io::copy(&mut input, out).map(drop).map_err(Fault::from)
        });
        match file.trouble(&self.gate) {
            Some(trouble) => Err(Undecoded::Unread(trouble)),
            None => Ok(decoded?),
        }
    }

    fn is_decoded(&self, at: At<'_, F>) -> bool {
        self.needs_decoding(at) && self.entry(at).is_ok_and(|(_, entry)| entry.open().is_some())
    }

    /// Starts fetching a block, if it is remote. A wrapped file is fetched as it is decoded.
    pub fn fetch(&self, at: At<'_, F>) {
        let Shard { object, blocks, wrapping, .. } = self.shard(at);
        if !object.is_remote() || self.is_decoded(at) {
            return;
        }
        let most = if wrapping.is_plain() { u64::MAX } else { super::BLOCK_BYTES };
        let mut all = blocks[at.block].bytes.clone();
        join_near(&mut all);
        all.iter().for_each(|bytes| object.expect(bytes.start..bytes.end.min(most)));
    }
}
