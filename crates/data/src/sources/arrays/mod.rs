//! The `npz` and `safetensors` sources: files of named arrays. A sample is one row of each array.

mod npz;
mod safetensors;

use std::io::Write;
use std::marker::PhantomData;
use std::sync::Arc;

use ringfeed_protocol::spec::{SpecError, Table};
use ringfeed_source::{Field, Rows, SampleError, Source};
use serde::{Deserialize, Serialize};

pub use self::npz::Npz;
pub use self::safetensors::Safetensors;
use super::gate::Gate;
use super::npy::{self, Header, Part};
use super::report::Tally;
use super::shards::{
    At, BLOCK_BYTES, Block, Catalog, Content, Fault, Format, Input, Scan, Shard, Shell,
};
use crate::files::File;
use crate::files::wrapping::Expansion;

/// The most arrays that a source may read.
const MAX_ARRAYS: usize = 4096;

/// A kind of file that holds arrays by name.
pub trait Container: Send + Sync + 'static {
    const NAME: &str;
    const ENDING: &str;

    fn list(file: &Arc<File>) -> Result<Listing, Fault>;

    /// Writes the elements of a compressed or Fortran-order array, in C order.
    fn unpack(_file: &Arc<File>, _array: &Stored, _out: &mut dyn Write) -> Result<(), Fault> {
        unreachable!("a container with such arrays unpacks them")
    }
}

/// Every array of a file by name, or why that one cannot be read.
pub type Listing = Vec<(String, Result<Found, String>)>;

pub struct Found {
    /// Its offsets are the file's, unless the array is compressed.
    header: Header,
    /// The size in the file, if it is.
    packed: Option<u64>,
}

#[derive(Serialize, Deserialize)]
pub struct Stored {
    name: String,
    header: Header,
    /// Its place among all the file's arrays.
    position: usize,
    /// Where its first row is in the content, be that the file or the decoded block.
    start: u64,
}

pub struct Arrays<C> {
    columns: Option<Vec<String>>,
    container: PhantomData<C>,
}

impl<C> Arrays<C> {
    fn choose(&self, all: Listing) -> Result<Vec<(usize, String, Found)>, String> {
        let names: Tally = all.iter().map(|(name, _)| name).collect();
        let is_wanted = |name| self.columns.as_ref().is_none_or(|columns| columns.contains(&name));
        let mut chosen = Vec::new();
        for (position, (name, found)) in all.into_iter().enumerate() {
            if is_wanted(name.clone()) {
                let mend = "name the arrays to read in `columns`";
                let found =
                    found.map_err(|why| format!("in the array {name:?}, {why}, or {mend}"))?;
                chosen.push((position, name, found));
            }
            if chosen.len() > MAX_ARRAYS {
                return Err(format!(
                    "it has more than {MAX_ARRAYS} arrays, which is the limit. Each is a field, so \
                     stack those that are samples, or name those to read in `columns`"
                ));
            }
        }
        if let Some(columns) = &self.columns {
            if let Some(absent) = columns.iter().find(|&it| chosen.iter().all(|own| own.1 != *it)) {
                return Err(format!("it has no array {absent:?}, only {names}"));
            }
            chosen.sort_by_key(|(_, name, _)| columns.iter().position(|it| it == name));
        }
        let (_, first, found) = chosen.first().ok_or("it has no array")?;
        let rows = found.header.rows;
        match chosen.iter().find(|(_, _, other)| other.header.rows != rows) {
            Some((_, name, other)) => Err(format!(
                "the array {name:?} has {} rows, but {first:?} has {rows}; every field needs one \
                 row for each sample, so name those to read in `columns`",
                other.header.rows
            )),
            None => Ok(chosen),
        }
    }
}

fn size(header: &Header) -> u64 {
    (header.end - header.start) as u64
}

impl<C: Container> Format for Arrays<C> {
    const NAME: &str = C::NAME;
    const KEYS: &[&str] = &["columns"];
    const SHELL: Shell = Shell::Nothing;

    type Summary = Vec<Stored>;
    /// For each file and field, the array's place in the summary.
    type Schema = Vec<Vec<usize>>;
    type Scratch = ();

    fn new(table: &Table) -> Result<Arrays<C>, SpecError> {
        Ok(Arrays { columns: super::columns(table)?, container: PhantomData })
    }

    fn is_data(name: &str) -> bool {
        name.ends_with(C::ENDING)
    }

    fn scan(&self, input: &mut Input<'_>) -> Result<Scan<Vec<Stored>>, Fault> {
        let chosen = self.choose(C::list(input.file)?)?;
        let found = || chosen.iter().map(|(_, _, found)| found);
        let (rows, file_size) = (chosen[0].2.header.rows, input.file.object.size);
        let is_coded = found().any(|found| found.packed.is_some() || found.header.fortran);
        let blocks = if is_coded {
            let total = |of: &dyn Fn(&Found) -> u64| found().map(of).fold(0, u64::saturating_add);
            let packed = total(&|it| it.packed.unwrap_or(size(&it.header))).min(file_size);
            input.expansion.admit(packed, total(&|it| size(&it.header)))?;
            vec![Block { rows, bytes: Vec::from_iter(Some(0..file_size)), is_coded }]
        } else {
            let row_bytes =
                found().map(|it| it.header.row_bytes as u64).fold(0, u64::saturating_add);
            let step = BLOCK_BYTES.checked_div(row_bytes).unwrap_or(u64::MAX).max(1);
            let block = |first: u64| {
                let rows = step.min(rows - first);
                let offset = |it: &Header, row| it.start as u64 + row * it.row_bytes as u64;
                let bytes =
                    found().map(|it| offset(&it.header, first)..offset(&it.header, first + rows));
                Block { rows, bytes: bytes.collect(), is_coded }
            };
            (0..rows).step_by(step as usize).map(block).collect()
        };
        let mut decoded = 0;
        let summary = chosen.into_iter().map(|(position, name, Found { header, .. })| {
            let start = if is_coded { decoded } else { header.start as u64 };
            decoded += size(&header);
            Stored { name, header, position, start }
        });
        Ok(Scan { summary: summary.collect(), table: Vec::new(), blocks, warnings: Vec::new() })
    }

    fn schema(
        &self,
        table: &Table,
        shards: &[Shard<Vec<Stored>>],
        _: &mut Vec<String>,
    ) -> Result<(Vec<Field>, Vec<Vec<usize>>), SpecError> {
        let field = |it: &Stored| Field::fixed(&it.name, it.header.dtype, &it.header.row_shape);
        let describe = |Shard { object, summary, .. }: &Shard<Vec<Stored>>| {
            let array = |Stored { name, header, .. }: &Stored| {
                format!("{name} ({} rows of shape {:?})", header.dtype, header.row_shape)
            };
            format!("{object} has {}", summary.iter().map(array).collect::<Tally>())
        };
        let fields: Vec<_> = shards[0].summary.iter().map(field).collect();
        let places = |shard: &Shard<Vec<Stored>>| {
            let own: Vec<_> = shard.summary.iter().map(field).collect();
            let places = fields.iter().map(|field| own.iter().position(|own| own == field));
            places.collect::<Option<_>>().filter(|_| own.len() == fields.len()).ok_or_else(|| {
                table.key.child("path").error(format!(
                    "{}, but {}; the files may differ only in their number of rows",
                    describe(shard),
                    describe(&shards[0])
                ))
            })
        };
        let places = shards.iter().map(places).collect::<Result<_, _>>()?;
        Ok((fields, places))
    }

    fn decode(
        &self,
        at: At<'_, Self>,
        file: &Arc<File>,
        _: Expansion,
        out: &mut dyn Write,
    ) -> Result<(), Fault> {
        at.summary.iter().try_for_each(|array| {
            C::unpack(file, array, out).map_err(|why| format!("in {:?}, {why}", array.name).into())
        })
    }

    fn read(
        &self,
        at: At<'_, Self>,
        content: Content<'_>,
        (): &mut (),
        row: usize,
        rows: &mut dyn Rows,
    ) -> Result<(), Fault> {
        for (field, &place) in at.catalog.schema[at.shard].iter().enumerate() {
            let Stored { header, start, .. } = &at.summary[place];
            if rows.wants(field) {
                let out = &mut rows.column(field)[row * header.row_bytes..][..header.row_bytes];
                content.read_at(out, start + at.row * header.row_bytes as u64)?;
                npy::finish(header, out);
            }
        }
        Ok(())
    }

    /// The arrays lie in their files as those of `npy` do, and are mapped in the same way.
    fn direct(
        catalog: &Catalog<Self>,
        gate: &Gate,
    ) -> Result<Option<Box<dyn Source>>, SampleError> {
        let rows = catalog.shards.iter().map(Shard::rows).sum();
        let array = |(at, field): (usize, &Field)| {
            let part = |(shard, places): (&Shard<Vec<Stored>>, &Vec<usize>)| {
                let header = shard.summary[places[at]].header.clone();
                Part { object: shard.object.clone(), header }
            };
            let parts = catalog.shards.iter().zip(&catalog.schema).map(part).collect();
            npy::Array { name: field.name.clone(), rows, parts }
        };
        npy::reader(catalog.fields.iter().enumerate().map(array).collect(), gate).map(Some)
    }
}
