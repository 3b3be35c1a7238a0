//! The `tokens` source: windows of one length over flat files of tokens.

use std::io::Read;
use std::path::Path;

use ringfeed_protocol::spec::{Key, SpecError, Table};
use ringfeed_source::{DType, Field, Index, Rows, SampleError, Source};
use serde::{Deserialize, Serialize};

use super::gate::Gate;
use super::npy::{Array, Column, Header, Part, Span};
use super::paths::{self, Named};
use super::report::{Tally, shown};
use super::starts::Starts;
use super::{Builtin, Opened, decode, encode};
use crate::files::Object;

#[derive(Serialize, Deserialize)]
struct Summary {
    array: Array,
    length: usize,
    stride: usize,
}

impl Summary {
    /// No window spans two files.
    fn windows(&self, part: &Part) -> u64 {
        let room = part.header.rows.checked_sub(self.length as u64);
        room.map_or(0, |room| room / self.stride as u64 + 1)
    }
}

pub fn index(table: &Table, gate: &Gate) -> Result<Vec<u8>, SpecError> {
    table.allow(&["kind", "path", "dtype", "length", "stride", "sizes"])?;
    let length = table.require("length")?.int(1..=u32::MAX as usize)?;
    let stride = table.or("stride", length, |stride| stride.int(1..=u32::MAX as usize))?;
    let dtype = table.maybe("dtype", |entry| match entry.dtype()? {
        dtype if dtype.is_integer() => Ok(dtype),
        _ => Err(entry.expected("an integer dtype such as \"uint16\"")),
    })?;
    let (path, dtype_key) = (table.require("path")?, table.key.child("dtype"));
    let parts =
        paths::expand(&path, gate)?.into_iter().map(|file| part(file, dtype, &dtype_key, gate));
    let array = Array::join("tokens", &path, parts.collect::<Result<_, _>>()?)?;
    let longest = array.parts.iter().map(|part| part.header.rows).max().unwrap_or(0);
    if longest < length as u64 {
        return Err(table.key.child("length").error(format!(
            "no window of {length} tokens fits in {}; give a length of at most {longest}",
            array.files()
        )));
    }
    Ok(encode(&Summary { array, length, stride }))
}

/// Reads an `.npy` file's header, or makes one up for a raw file.
fn part(
    named: Named,
    dtype: Option<DType>,
    dtype_key: &Key,
    gate: &Gate,
) -> Result<Part, SpecError> {
    let (name, key) = (shown(&named.path), named.key.clone());
    let refuse = |why: String| key.error(format!("cannot load {name}: {why}"));
    let (object, file) = Part::open(&named, gate).map_err(|error| refuse(error.to_string()))?;
    let mut lead = Vec::new();
    file.take(32).read_to_end(&mut lead).map_err(|error| refuse(error.to_string()))?;
    // Raw tokens can be any bytes, so only marks too long to occur by chance are heeded.
    let has_header =
        [&b"\x93NUMPY"[..], b"version https://git-lfs"].iter().any(|mark| lead.starts_with(mark));
    if has_header || named.path.extension().is_some_and(|end| end == "npy" || end == "npz") {
        let part = Part::read(named, gate)?;
        let (found, Header { dtype: stored, row_shape, .. }) = (part.describe(), &part.header);
        if !stored.is_integer() || !row_shape.is_empty() {
            return Err(key.error(format!("{found}, but tokens are integers on one axis")));
        }
        if dtype.is_some_and(|dtype| dtype != *stored) {
            let mend = "leave this key out, and use the op cast for another dtype";
            return Err(dtype_key.error(format!("{name} holds {stored}; {mend}")));
        }
        return Ok(part);
    }
    let Some(dtype) = dtype else {
        return Err(dtype_key.error(format!("this key is required, since {name} has no header")));
    };
    if !object.size.is_multiple_of(dtype.size() as u64) {
        return Err(refuse(format!(
            "its {} bytes are not a whole number of {dtype} tokens; check {dtype_key}, and that \
             the file is whole",
            object.size
        )));
    }
    Ok(Part { header: Header::raw(dtype, object.size as usize), object })
}

pub fn open(table: &Table, index: Index, gate: &Gate) -> Opened {
    let summary: Summary = decode(table, (*index).as_ref())?;
    let Summary { array, length, .. } = &summary;
    Ok(Box::new(Tokens {
        fields: [Field::fixed(&array.name, array.field().dtype, &[*length])],
        starts: Starts::of(array.parts.iter().map(|part| summary.windows(part))),
        column: Column::for_spans(array.parts.clone(), *length, gate)
            .map_err(|error| table.key.child("path").error(error))?,
        spans: Vec::new(),
        summary,
    }))
}

struct Tokens {
    summary: Summary,
    fields: [Field; 1],
    /// The windows of each file.
    starts: Starts,
    column: Column,
    /// The windows being read.
    spans: Vec<Span>,
}

impl Tokens {
    fn span(&self, index: u64) -> Span {
        let (part, window) = self.starts.locate(index);
        Span { part, row: window as usize * self.summary.stride, len: self.summary.length }
    }
}

impl Source for Tokens {
    fn fields(&self) -> &[Field] {
        &self.fields
    }

    fn len(&self) -> u64 {
        self.starts.total()
    }

    fn get_into(&mut self, indices: &[u64], rows: &mut dyn Rows) -> Result<(), SampleError> {
        self.spans.clear();
        for &index in indices {
            self.spans.push(self.span(index));
        }
        let (out, size) = (rows.column(0), self.summary.length * self.fields[0].dtype.size());
        self.column.read_spans(&self.spans, |row, stored| {
            stored.copy_to(&mut out[row * size..][..size]);
            Ok(())
        })
    }

    fn blocks(&self) -> Vec<u64> {
        self.starts.lens()
    }

    fn name(&self, index: u64) -> String {
        let Span { part, row, .. } = self.span(index);
        format!("the window at token {row} of {}", self.summary.array.parts[part].object)
    }

    fn warnings(&self) -> Vec<String> {
        let Summary { array, length, .. } = &self.summary;
        let short = array.parts.iter().filter(|part| self.summary.windows(part) == 0);
        let short: Tally = short.map(|part| &part.object.path).collect();
        let short = (short.count() > 0)
            .then(|| format!("passed over files of fewer than {length} tokens: {short}"));
        short.into_iter().chain(Array::overlong([array])).collect()
    }
}

impl Builtin for Tokens {
    fn files(&self, visit: &mut dyn FnMut(&Path)) {
        self.summary.array.parts.iter().for_each(|part| part.visit_local(visit));
    }

    fn remote_objects(&self, visit: &mut dyn FnMut(&Object)) {
        self.summary.array.parts.iter().for_each(|part| part.visit_remote(visit));
    }
}
