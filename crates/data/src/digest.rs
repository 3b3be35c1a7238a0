//! A digest that tells one dataset from another, cheaply and wherever it lies.
//!
//! It covers each source's length and fields, a folder's file names, and a few samples as they are
//! before the ops, or for shards each file's size and ends. It also covers a tokenizer's file, and
//! the blocks where a source chooses to be shuffled by them. Saved states hold it, so it must come out the same in every release.

use ringfeed_array::index::byte_size;
use ringfeed_plan::Digest;
use ringfeed_protocol::outline::Digests;
use ringfeed_protocol::spec::{Recipe, SpecError};
use ringfeed_source::{Field, Index, Rows, SampleError, Source, outward};

use crate::ops;
use crate::sources::{self, Builtin};

/// The most samples that are read, and the bytes after which no further one is.
const PROBES: u64 = 32;
const PROBE_BYTES: usize = 4 << 20;

/// A sample with a larger field is left out.
const MAX_FIELD: usize = 128 << 20;

const TRIES: usize = 3;

pub fn of(recipe: &Recipe, index: &Index, source: &mut dyn Builtin) -> Result<Digests, SpecError> {
    let (mut digest, mut files) = (Digest::default(), Digest::default());
    outward(source, &mut |bytes| digest.bytes(bytes));
    let mut parts = vec![(recipe.source().table()?, index.clone())];
    while let Some((table, index)) = parts.pop() {
        let members = sources::members(&table, &index)?;
        if table.require("kind")?.str()?.ends_with("_folder") {
            sources::file_names(&index).for_each(|name| digest.bytes(name));
        } else if members.is_empty() {
            // The index of arrays has each file's inode, size and time.
            files.bytes((*index).as_ref());
        }
        parts.extend(members);
    }
    source.fingerprint(&mut digest);
    // Data that moves into a bucket gets another default, and with that another order.
    if recipe.shuffle_blocks().is_none() && source.shuffle_blocks() > 0 {
        digest.word(source.shuffle_blocks());
    }
    let ops = ops::inputs::digest(recipe)?;
    if ops != 0 {
        digest.word(ops);
    }
    let fields = source.fields().to_vec();
    let mut sample = Sample { rows: vec![Vec::new(); fields.len()], fields, read: 0 };
    for index in probes(source.len()) {
        let is_due = source.is_probed(index) && sample.read < PROBE_BYTES && sample.fits();
        if is_due && sample.load(source, index) {
            let mut named: Vec<_> = sample.fields.iter().zip(&sample.rows).collect();
            named.sort_by_key(|(field, _)| &field.name);
            named.iter().for_each(|(_, row)| digest.bytes(bytemuck::cast_slice(row)));
        }
    }
    Ok(Digests { data: digest.0, files: files.0, ops, ..Digests::default() })
}

/// Spread evenly from the first sample to the last, in an order that any start of is spread too.
fn probes(len: u64) -> impl Iterator<Item = u64> {
    let count = len.min(PROBES);
    let turns = (0..PROBES).map(|turn| turn.reverse_bits() >> (u64::BITS - PROBES.ilog2()));
    let place = move |turn| u128::from(turn) * u128::from(len - 1) / u128::from((count - 1).max(1));
    turns.filter(move |&turn| turn < count).map(move |turn| place(turn) as u64)
}

/// Room for one sample.
struct Sample {
    fields: Vec<Field>,
    rows: Vec<Vec<u64>>,
    read: usize,
}

impl Sample {
    fn fits(&self) -> bool {
        self.fields.iter().filter_map(Field::fixed_bytes).all(|bytes| bytes <= MAX_FIELD)
    }

    /// A sample that cannot be read must not keep a loader from starting, so it is left out. If it
    /// can be read later, a state is refused for it, and never taken wrongly.
    fn load(&mut self, source: &mut dyn Source, index: u64) -> bool {
        let read = self.read;
        let mut tries = (0..TRIES).map(|_| {
            self.read = read;
            source.get_into(&[index], self)
        });
        tries.find(|tried| !tried.as_ref().is_err_and(SampleError::is_io)) == Some(Ok(()))
    }

    fn room(&mut self, field: usize, bytes: usize) -> &mut [u8] {
        self.read += bytes;
        self.rows[field].clear();
        self.rows[field].resize(bytes.div_ceil(8), 0);
        &mut bytemuck::cast_slice_mut(&mut self.rows[field])[..bytes]
    }
}

impl Rows for Sample {
    fn column(&mut self, field: usize) -> &mut [u8] {
        self.room(field, self.fields[field].fixed_bytes().expect("only a fixed field has a column"))
    }

    fn row(&mut self, _: usize, field: usize, shape: &[usize]) -> Result<&mut [u8], SampleError> {
        let bytes = byte_size(shape, self.fields[field].dtype).ok();
        Ok(self.room(field, bytes.filter(|&bytes| bytes <= MAX_FIELD).ok_or("it is too large")?))
    }
}
