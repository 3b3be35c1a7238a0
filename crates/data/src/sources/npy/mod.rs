//! The `npy` source: a sample is one row of each field's array.

mod column;
mod convert;
mod copy;
mod header;
mod integers;
mod literal;
mod mapping;
mod readahead;
#[cfg(test)]
mod tests;
mod watch;

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::io::Read;
use std::path::Path;
use std::sync::Arc;

use ringfeed_protocol::human_size;
use ringfeed_protocol::spec::{Entry, SpecError, Table};
use ringfeed_source::{Field, Index, Rows, SampleError, Source};
use serde::{Deserialize, Serialize};

pub use self::column::{Column, Span};
pub use self::convert::{arrange, finish, write_in_c_order};
pub use self::header::Header;
pub use self::integers::Integers;
use super::gate::Gate;
use super::paths::{self, Named};
use super::report::{Tally, shown};
use super::{Builtin, Opened, decode, encode};
use crate::files::{self, Object, disk};

/// Batches carry their samples' indices as int64.
pub const MAX_ROWS: u64 = i64::MAX as u64;

/// One of the files that are joined to make a field, as it was when the loader attached.
#[derive(Clone, Serialize, Deserialize)]
pub struct Part {
    pub object: Object,
    pub header: Header,
}

impl Part {
    pub fn read(named: Named, gate: &Gate) -> Result<Part, SpecError> {
        let refuse = |why| named.key.error(format!("cannot load {}: {why}", shown(&named.path)));
        let (object, file) = Part::open(&named, gate).map_err(|error| refuse(error.to_string()))?;
        Ok(Part { header: Header::read(file, object.size).map_err(refuse)?, object })
    }

    /// What the file is now, and its bytes from the start.
    pub fn open(named: &Named, gate: &Gate) -> std::io::Result<(Object, impl Read + use<>)> {
        let object = match &named.object {
            Some(object) => object.clone(),
            None if files::is_url(&named.path) => {
                return Err(std::io::Error::other("it is a folder, not a file"));
            }
            None => Object::at(&named.path, gate)?,
        };
        let file = Arc::new(files::File::open(&object, gate)?);
        Ok((object, file.cursor()))
    }

    /// For [`Builtin::files`].
    pub fn visit_local(&self, visit: &mut dyn FnMut(&Path)) {
        if !self.object.is_remote() {
            visit(self.object.path.as_ref());
        }
    }

    /// For [`Builtin::remote_objects`].
    pub fn visit_remote(&self, visit: &mut dyn FnMut(&Object)) {
        if self.object.is_remote() {
            visit(&self.object);
        }
    }

    pub fn describe(&self) -> String {
        let Header { dtype, row_shape, .. } = &self.header;
        format!("{} has {dtype} rows of shape {row_shape:?}", self.object)
    }
}

/// The files of one field. There is at least one, and their rows are alike.
#[derive(Serialize, Deserialize)]
pub struct Array {
    pub name: String,
    pub rows: u64,
    pub parts: Vec<Part>,
}

impl Array {
    pub fn read(name: &str, entry: &Entry, gate: &Gate) -> Result<Array, SpecError> {
        let parts = paths::expand(entry, gate)?.into_iter().map(|file| Part::read(file, gate));
        Array::join(name, entry, parts.collect::<Result<_, _>>()?)
    }

    pub fn join(name: &str, entry: &Entry, parts: Vec<Part>) -> Result<Array, SpecError> {
        let first = &parts[0].header;
        let mut rows = 0u64;
        for part in &parts {
            if (part.header.dtype, &part.header.row_shape) != (first.dtype, &first.row_shape) {
                return Err(entry.error(format!(
                    "{}, but {}; the files of a field may differ only in their first axis",
                    part.describe(),
                    parts[0].describe(),
                )));
            }
            rows = rows.saturating_add(part.header.rows);
        }
        let array = Array { name: name.into(), rows, parts };
        if rows > MAX_ROWS {
            return Err(entry.error(format!("more than {MAX_ROWS} rows in {}", array.files())));
        }
        Array::admit([&array]).map_err(|why| entry.error(why))?;
        Ok(array)
    }

    /// Refuses remote files that cannot all be in the disk cache, from which they are mapped.
    pub fn admit<'a>(arrays: impl IntoIterator<Item = &'a Array>) -> Result<(), String> {
        let objects = arrays.into_iter().flat_map(|array| &array.parts).map(|part| &part.object);
        let remote: BTreeMap<_, _> =
            objects.filter(|it| it.is_remote()).map(|it| (&it.path, it.size)).collect();
        let bytes = remote.values().copied().fold(0, u64::saturating_add);
        if bytes > 0 && bytes > disk::limit()? {
            return Err(format!(
                "remote arrays are kept whole in the disk cache, and {} ({}) is over its limit of \
                 {}; raise {} in the daemon's environment",
                remote.keys().collect::<Tally>(),
                human_size(bytes),
                human_size(disk::limit()?),
                disk::LIMIT_VARIABLE
            ));
        }
        Ok(())
    }

    /// A warning about files that go on after their array, as when `numpy.save` is called twice on
    /// one file.
    pub fn overlong<'a>(arrays: impl IntoIterator<Item = &'a Array>) -> Option<String> {
        let parts = arrays.into_iter().flat_map(|array| &array.parts);
        let overlong = parts.filter(|part| part.object.size > part.header.end as u64);
        let files: Tally = overlong.map(|part| &part.object.path).collect();
        let warning = || format!("only the first array is read, but more bytes follow in {files}");
        (files.count() > 0).then(warning)
    }

    pub fn files(&self) -> Tally {
        self.parts.iter().map(|part| &part.object.path).collect()
    }

    pub fn field(&self) -> Field {
        let header = &self.parts[0].header;
        Field::fixed(&self.name, header.dtype, &header.row_shape)
    }
}

pub fn index(table: &Table, gate: &Gate) -> Result<Vec<u8>, SpecError> {
    table.allow(&["kind", "fields", "sizes"])?;
    let fields = table.require("fields")?;
    let example = "a table of fields and their files, such as { x = \"x.npy\" }";
    let mut arrays: Vec<Array> = Vec::new();
    for (name, entry) in fields.table().map_err(|_| fields.expected(example))?.entries() {
        let array = Array::read(name, &entry, gate)?;
        if let Some(first) = arrays.first().filter(|first| first.rows != array.rows) {
            return Err(entry.error(format!(
                "there are {} rows in {}, but {} in {}; every field needs one row for each sample",
                array.rows,
                array.files(),
                first.rows,
                first.files(),
            )));
        }
        arrays.push(array);
    }
    if arrays.is_empty() {
        return Err(fields.error(format!("there is no field; give {example}")));
    }
    Array::admit(&arrays).map_err(|why| fields.error(why))?;
    Ok(encode(&arrays))
}

pub fn open(table: &Table, index: Index, gate: &Gate) -> Opened {
    let arrays: Vec<Array> = decode(table, (*index).as_ref())?;
    let overlong = Array::overlong(&arrays);
    let len = arrays.first().map_or(0, |array| array.rows);
    let fields = arrays.iter().map(Array::field).collect();
    let columns = arrays.into_iter().map(|Array { name, parts, .. }| {
        Column::open(parts, gate)
            .map_err(|error| table.key.child("fields").child(&name).error(error))
    });
    Ok(Box::new(Npy { len, fields, columns: columns.collect::<Result<_, _>>()?, overlong }))
}

/// Reads arrays that lie inside other files.
pub fn reader(arrays: Vec<Array>, gate: &Gate) -> Result<Box<dyn Source>, SampleError> {
    let (len, fields) = (arrays[0].rows, arrays.iter().map(Array::field).collect());
    let columns = arrays.into_iter().map(|array| Column::open(array.parts, gate));
    Ok(Box::new(Npy { len, fields, columns: columns.collect::<Result<_, _>>()?, overlong: None }))
}

struct Npy {
    len: u64,
    fields: Vec<Field>,
    columns: Vec<Column>,
    overlong: Option<String>,
}

impl Source for Npy {
    fn fields(&self) -> &[Field] {
        &self.fields
    }

    fn len(&self) -> u64 {
        self.len
    }

    fn get_into(&mut self, indices: &[u64], rows: &mut dyn Rows) -> Result<(), SampleError> {
        for (field, column) in self.columns.iter_mut().enumerate() {
            if rows.wants(field) {
                column.read(indices, rows.column(field))?;
            }
        }
        Ok(())
    }

    fn blocks(&self) -> Vec<u64> {
        let most_divided =
            self.columns.iter().map(Column::parts).min_by_key(|parts| Reverse(parts.len()));
        most_divided.into_iter().flatten().map(|part| part.header.rows).collect()
    }

    fn name(&self, index: u64) -> String {
        self.columns[0].name(index)
    }

    fn warnings(&self) -> Vec<String> {
        self.overlong.iter().cloned().collect()
    }
}

impl Builtin for Npy {
    fn files(&self, visit: &mut dyn FnMut(&Path)) {
        self.columns.iter().flat_map(Column::parts).for_each(|part| part.visit_local(visit));
    }

    fn remote_objects(&self, visit: &mut dyn FnMut(&Object)) {
        self.columns.iter().flat_map(Column::parts).for_each(|part| part.visit_remote(visit));
    }
}
