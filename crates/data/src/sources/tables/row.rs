//! Writing a column's value into a field.

use ringfeed_array::Shape;
use ringfeed_source::{DType, Field, Rows};

use super::cells::{Cells, damaged};
use super::columns::Form;
use super::fill::Fill;
use super::json;
use super::types::{Layout, Type, Value};
use crate::files::Limit;
use crate::sources::report::shown;
use crate::sources::shards::Fault;

/// The most bytes of a path that an error shows.
const MAX_PATH: u64 = 4096;

pub struct Reader<'a, 'r> {
    pub cells: Cells<'a>,
    pub json: &'a mut json::Buffers,
    pub limit: Limit,
    pub trusts_text: bool,
    pub rows: &'a mut (dyn Rows + 'r),
    pub row: usize,
}

impl Reader<'_, '_> {
    #[inline]
    pub fn field(
        &mut self,
        field: usize,
        declared: &Field,
        form: &Form,
        fill: &Fill,
        value: Value,
    ) -> Result<(), Fault> {
        let written = match (self.cells.resolve(value), form) {
            (Err(fault), _) => Err(fault),
            (Ok(None), _) => self.null(field, declared, fill),
            (Ok(Some(value)), Form::String) => self.string(field, value),
            (Ok(Some(value)), Form::Array { extents, tensor }) => {
                self.array(field, extents, tensor, fill, value)
            }
            (Ok(Some(value)), &Form::File { bytes }) => {
                self.file(field, declared, bytes, fill, value)
            }
            (Ok(Some(value)), Form::Json) => self.nested(field, value),
        };
        written.map_err(|fault| match fault {
            Fault::Data(why) => format!("in the column {:?}, {why}", declared.name).into(),
            named => named,
        })
    }

    #[inline]
    fn string(&mut self, field: usize, value: Value) -> Result<(), Fault> {
        let span = self.cells.string(value)?;
        let out = self.rows.row(self.row, field, &[self.limit.admit(span.len)?])?;
        self.cells.read(span, out)?;
        if !self.trusts_text && matches!(value.ty, Type::Bytes { is_text: true, .. }) {
            json::text(out)?;
        }
        Ok(())
    }

    fn nested(&mut self, field: usize, value: Value) -> Result<(), Fault> {
        let text = self.json.write(&mut self.cells, self.limit, value)?;
        self.rows.row(self.row, field, &[text.len()])?.copy_from_slice(text);
        Ok(())
    }

    fn file(
        &mut self,
        field: usize,
        declared: &Field,
        bytes: usize,
        fill: &Fill,
        Value { ty, array, index }: Value,
    ) -> Result<(), Fault> {
        let Type::Struct { fields, .. } = ty else { unreachable!("a file is a struct") };
        let part = |at: usize| fields[at].1.at(array.child(at), index);
        if let Some(bytes) = self.cells.resolve(part(bytes))? {
            return self.string(field, bytes);
        }
        let Some(path) = self.cells.resolve(part(1 - bytes))? else {
            return self.null(field, declared, fill);
        };
        let span = self.cells.string(path)?;
        let mut path = vec![0; span.len.min(MAX_PATH) as usize];
        self.cells.read(span, &mut path)?;
        Err(format!(
            "there is only the path {} and not the file's bytes; write the dataset with \
             `save_to_disk`, which puts them in",
            shown(&*String::from_utf8_lossy(&path))
        )
        .into())
    }

    /// Lists of equal lengths have their numbers side by side, so all are read at once.
    fn array(
        &mut self,
        field: usize,
        extents: &[Option<usize>],
        tensor: &[usize],
        fill: &Fill,
        Value { mut ty, mut array, index }: Value,
    ) -> Result<(), Fault> {
        let (mut range, mut shape) = (index..index + 1, Shape::new());
        for &declared in extents {
            let Type::List(layout, item) = ty else { unreachable!("an axis is a list") };
            if !shape.is_empty() && array.buffer(0).len > 0 {
                for index in range.clone() {
                    if !self.cells.bit(array.buffer(0), index)? {
                        return Err("an inner list is null, so the lists are no array".into());
                    }
                }
            }
            let first = match range.is_empty() {
                true => 0..declared.unwrap_or(0) as u64,
                false => self.cells.range(*layout, array, range.start)?,
            };
            let extent = first.end - first.start;
            if !matches!(layout, Layout::Fixed(_)) {
                for index in range.start + 1..range.end {
                    let other = self.cells.range(*layout, array, index)?;
                    if other.end - other.start != extent {
                        return Err(ragged(extent, other.end - other.start));
                    }
                }
            }
            if let Some(declared) = declared.filter(|&it| it as u64 != extent) {
                return Err(
                    format!("a list has {extent} items and its type says {declared}").into()
                );
            }
            let count = extent.saturating_mul(range.end - range.start);
            (ty, array) = (item, array.child(0));
            range = first.start..first.start.saturating_add(count);
            if range.end > array.len() {
                return Err(damaged());
            }
            shape.push(extent as usize);
        }
        if !tensor.is_empty() {
            shape.pop();
            shape.extend_from_slice(tensor);
        }

        let &Type::Number(dtype) = ty else { unreachable!("an array holds numbers") };
        let (count, size, values) = (range.end - range.start, dtype.size(), array.buffer(1));
        let span = match dtype {
            DType::Bool => values.part(0, range.end.div_ceil(8), 1)?,
            _ => values.part(range.start, count, size as u64)?,
        };
        self.limit.admit(count * size as u64)?;
        let out = self.rows.row(self.row, field, &shape)?;
        if dtype == DType::Bool {
            for (out, index) in out.iter_mut().zip(range.clone()) {
                *out = self.cells.bit(span, index)?.into();
            }
        } else {
            self.cells.read(span, out)?;
        }
        if !extents.is_empty() && array.buffer(0).len > 0 {
            for (out, index) in out.chunks_exact_mut(size).zip(range) {
                if !self.cells.bit(array.buffer(0), index)? {
                    let why = "an item is null; give a number for the column in source.fill";
                    out.copy_from_slice(fill.element.as_ref().ok_or(why)?.bytes());
                }
            }
        }
        Ok(())
    }

    #[cold]
    fn null(&mut self, field: usize, declared: &Field, fill: &Fill) -> Result<(), Fault> {
        if let Some((shape, bytes)) = &fill.whole {
            self.rows.row(self.row, field, shape)?.copy_from_slice(bytes);
            return Ok(());
        }
        let why = "the value is null; give one for the column in source.fill, or leave the column \
                   out of source.columns";
        let element = fill.element.as_ref().ok_or(why)?.bytes();
        let shape: Shape = declared.shape.iter().map(|extent| extent.unwrap_or(0)).collect();
        let out = self.rows.row(self.row, field, &shape)?;
        out.chunks_exact_mut(element.len()).for_each(|out| out.copy_from_slice(element));
        Ok(())
    }
}

#[cold]
fn ragged(one: u64, other: u64) -> Fault {
    format!(
        "the inner lists have {one} and {other} items, so they are no array; pad them, or leave \
         the column out of source.columns"
    )
    .into()
}
