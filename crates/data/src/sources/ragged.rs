//! The `ragged` source: sample `i` is `values[offsets[i]:offsets[i + 1]]`.
//!
//! The offsets stay in their files, so the index does not grow with the number of samples.

use std::path::Path;

use ringfeed_array::Shape;
use ringfeed_protocol::spec::{Entry, SpecError, Table};
use ringfeed_source::{Field, Index, Rows, SampleError, Source};
use serde::{Deserialize, Serialize};

use super::gate::Gate;
use super::npy::{Array, Column, Integers, Part, Span};
use super::report::Tally;
use super::starts::Starts;
use super::{Builtin, Opened, decode, encode};
use crate::files::Object;

/// The most rows in a sample, which is what a table of lengths can hold.
const MAX_LENGTH: i128 = u32::MAX as i128;

#[derive(Serialize, Deserialize)]
struct Summary {
    /// Named as the field is. Each of its files goes with the file of `offsets` in the same place.
    values: Array,
    offsets: Array,
    warnings: Vec<String>,
}

pub fn index(table: &Table, gate: &Gate) -> Result<Vec<u8>, SpecError> {
    table.allow(&["kind", "values", "offsets", "field", "sizes"])?;
    let name = table.or("field", "tokens", Entry::str)?;
    if name.is_empty() {
        return Err(table.key.child("field").error("a field's name cannot be empty"));
    }
    let (values_entry, entry) = (table.require("values")?, table.require("offsets")?);
    let values = Array::read(name, &values_entry, gate)?;
    if values.field().shape.len() == Field::MAX_RANK {
        let (files, limit) = (values.files(), Field::MAX_RANK);
        return Err(values_entry.error(format!("{files} has over {limit} axes; reshape it")));
    }
    let offsets = Array::read("offsets", &entry, gate)?;
    let first = &offsets.parts[0];
    if !first.header.dtype.is_integer() || !first.header.row_shape.is_empty() {
        let found = first.describe();
        return Err(entry.error(format!("{found}, but offsets are integers on one axis")));
    }
    if offsets.parts.len() != values.parts.len() {
        return Err(entry.error(format!(
            "the files of offsets ({}) and of values ({}) do not pair up; give each file of \
             values one of offsets, in the same order",
            offsets.files(),
            values.files(),
        )));
    }
    Array::admit([&values, &offsets]).map_err(|why| values_entry.error(why))?;
    let mut reader = Integers::open(&offsets, gate).map_err(|error| entry.error(error))?;
    let mut partly_read = Tally::default();
    for (part, pair) in offsets.parts.iter().zip(&values.parts).enumerate() {
        if !check(&mut reader, part, pair).map_err(|error| entry.error(error))? {
            partly_read.add(&pair.1.object.path);
        }
    }
    let mut warnings = Vec::from_iter(Array::overlong([&values, &offsets]));
    if partly_read.count() > 0 {
        warnings.push(format!(
            "some values of {partly_read} are in no sample, since the offsets do not run from 0 \
             to the number of values; n samples need n + 1 offsets"
        ));
    }
    Ok(encode(&Summary { values, offsets, warnings }))
}

/// Refuses offsets that mark out no samples, and tells whether they cover all the values.
fn check(
    reader: &mut Integers,
    part: usize,
    (offsets, values): (&Part, &Part),
) -> Result<bool, SampleError> {
    let (file, end) = (&offsets.object, i128::from(values.header.rows));
    let refuse = |position: usize, offset: i128, before: i128| {
        let why = if offset < 0 {
            "which is negative; save the offsets as int64 if their dtype overflowed".into()
        } else if offset < before {
            format!(
                "so the offsets go backwards from {before}; they must be running totals of lengths"
            )
        } else if offset > end {
            format!(
                "past the end of the {end} values in {}; name files that belong together",
                values.object
            )
        } else {
            format!("which makes a sample longer than the limit of {MAX_LENGTH}; split it")
        };
        SampleError::new(format!("offset {position} of {file} is {offset}, {why}"))
    };
    let (mut first, mut last) = (None, 0);
    reader.scan(part, |start, some| {
        if first.is_none() {
            (first, last) = (Some(some[0]), some[0].max(0));
        }
        for (position, &offset) in (start..).zip(some) {
            if offset < last || offset > end || offset - last > MAX_LENGTH {
                return Err(refuse(position, offset, last));
            }
            last = offset;
        }
        Ok(())
    })?;
    let empty = || SampleError::new(format!("{file} has no entry; n samples need n + 1 offsets"));
    Ok(first.ok_or_else(empty)? == 0 && last == end)
}

pub fn open(table: &Table, index: Index, gate: &Gate) -> Opened {
    let summary: Summary = decode(table, (*index).as_ref())?;
    let Summary { values, offsets, .. } = &summary;
    let starts = Starts::of(offsets.parts.iter().map(|part| part.header.rows.saturating_sub(1)));
    let mut field = values.field();
    field.shape.insert(0, None);
    let mean_rows = values.rows / starts.total().max(1);
    Ok(Box::new(Ragged {
        fields: [field],
        starts,
        offsets: Integers::open(offsets, gate)
            .map_err(|error| table.key.child("offsets").error(error))?,
        values: Column::for_spans(values.parts.clone(), mean_rows as usize, gate)
            .map_err(|error| table.key.child("values").error(error))?,
        spans: Vec::new(),
        summary,
    }))
}

struct Ragged {
    summary: Summary,
    fields: [Field; 1],
    /// The samples of each pair of files.
    starts: Starts,
    offsets: Integers,
    values: Column,
    /// For the samples being read: first their two offsets, then their values.
    spans: Vec<Span>,
}

impl Source for Ragged {
    fn fields(&self) -> &[Field] {
        &self.fields
    }

    fn len(&self) -> u64 {
        self.starts.total()
    }

    fn get_into(&mut self, indices: &[u64], rows: &mut dyn Rows) -> Result<(), SampleError> {
        self.spans.clear();
        self.spans.extend(indices.iter().map(|&index| {
            let (part, row) = self.starts.locate(index);
            Span { part, row: row as usize, len: 2 }
        }));
        let bounds = self.offsets.read(&self.spans)?.as_chunks().0;
        let parts = &self.summary.values.parts;
        for (span, &[start, end]) in self.spans.iter_mut().zip(bounds) {
            // A writer can change a file and leave its time as it was.
            if start < 0 || end < start || end > parts[span.part].header.rows.into() {
                return Err(self.summary.offsets.parts[span.part].changed("changed"));
            }
            (span.row, span.len) = (start as usize, (end - start) as usize);
        }
        let mut shape = Shape::from_slice(&parts[0].header.row_shape);
        shape.insert(0, 0);
        self.values.read_spans(&self.spans, |row, stored| {
            shape[0] = self.spans[row].len;
            stored.copy_to(rows.row(row, 0, &shape)?);
            Ok(())
        })
    }

    fn blocks(&self) -> Vec<u64> {
        self.starts.lens()
    }

    fn name(&self, index: u64) -> String {
        let (part, sample) = self.starts.locate(index);
        format!("sample {sample} of {}", self.summary.values.parts[part].object)
    }

    fn warnings(&self) -> Vec<String> {
        self.summary.warnings.clone()
    }

    fn extents(&mut self, _: usize, _: usize) -> Result<Option<Vec<u32>>, SampleError> {
        let mut out = Vec::with_capacity(self.len() as usize);
        for part in 0..self.summary.offsets.parts.len() {
            let mut last = None;
            self.offsets.scan(part, |_, some| {
                out.extend(last.map(|last: i128| (some[0] - last) as u32));
                out.extend(some.windows(2).map(|pair| (pair[1] - pair[0]) as u32));
                last = some.last().copied();
                Ok(())
            })?;
        }
        Ok(Some(out))
    }
}

impl Builtin for Ragged {
    fn files(&self, visit: &mut dyn FnMut(&Path)) {
        let Summary { values, offsets, .. } = &self.summary;
        values.parts.iter().chain(&offsets.parts).for_each(|part| part.visit_local(visit));
    }

    fn remote_objects(&self, visit: &mut dyn FnMut(&Object)) {
        let Summary { values, offsets, .. } = &self.summary;
        values.parts.iter().chain(&offsets.parts).for_each(|part| part.visit_remote(visit));
    }
}
