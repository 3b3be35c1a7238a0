//! How one column of `jsonl` or `csv` is read, and what stands in for its missing values.

use ringfeed_array::Number;
use ringfeed_protocol::spec::Entry;
use ringfeed_source::{DType, Field, Rows};
use serde::{Deserialize, Serialize};

use super::json::{Parser, Shape};
use super::scalar::Scalar;
use super::survey::Type;
use crate::sources::shards::Fault;
use crate::sources::widen;

#[derive(Serialize, Deserialize)]
pub struct Column {
    pub name: String,
    pub kind: Type,
    /// Whether the spec gives the type.
    pub is_forced: bool,
    /// The shape and the bytes of what stands in for a missing value.
    pub fill: Option<(Vec<usize>, Vec<u8>)>,
    /// The same for a null in a list.
    pub item: Option<Vec<u8>>,
    /// Whether a null is a value like any other: `None`, or in `csv` an empty text.
    pub keeps_nulls: bool,
}

impl Column {
    /// Writes the fill value. `lack` is what the row has, as in "the column has no value".
    pub fn write_fill(
        &self,
        lack: &str,
        (row, field): (usize, usize),
        rows: &mut dyn Rows,
    ) -> Result<(), Fault> {
        let (shape, bytes) = self.fill.as_ref().ok_or_else(|| {
            format!("the column {:?} {lack}; source.fill gives a value to stand in", self.name)
        })?;
        rows.row(row, field, shape)?.copy_from_slice(bytes);
        Ok(())
    }

    #[cold]
    pub fn misfit(&self, value: &str) -> Fault {
        let Column { name, kind, .. } = self;
        let mend = "source.types sets another type";
        format!("the column {name:?} is {kind}, which cannot hold {value}; {mend}").into()
    }

    #[cold]
    pub fn flawed(&self, why: impl std::fmt::Display) -> Fault {
        format!("in the column {:?}, {why}", self.name).into()
    }

    /// Takes a fill value, and makes `field` admit it.
    pub fn set_fill(&mut self, entry: &Entry, field: &mut Field) -> Option<()> {
        let (shape, bytes) = filling(entry, self.kind)?;
        self.fill = Some(match self.kind {
            Type::Text | Type::Json => (vec![bytes.len()], bytes),
            Type::Numbers(..) if shape.is_empty() => {
                let shape: Vec<_> = field.shape.iter().map(|extent| extent.unwrap_or(0)).collect();
                let row = self.item.insert(bytes).repeat(shape.iter().product());
                (shape, row)
            }
            Type::Numbers(..) => {
                let shape = shape.within(&field.shape)?;
                widen(&mut field.shape, shape.iter().copied().map(Some));
                (shape.to_vec(), bytes)
            }
        });
        Some(())
    }
}

/// The shape and the bytes of a fill value, as text or as numbers.
fn filling(entry: &Entry, kind: Type) -> Option<(Shape, Vec<u8>)> {
    let (shape, mut bytes) = (Shape::default(), Vec::new());
    match (kind, entry.number()) {
        (Type::Text, _) => Some((shape, entry.value.as_str()?.into())),
        (Type::Json, _) => Some((shape, entry.value.to_string().into())),
        (Type::Numbers(DType::F64, _), Ok(Number::Float(value))) => {
            Some((shape, value.to_ne_bytes().into()))
        }
        (Type::Numbers(dtype, _), _) => {
            let text = entry.value.to_string();
            let push = |item: Option<Scalar>| item.is_some_and(|it| it.push(dtype, &mut bytes));
            Parser::new(text.as_bytes()).grid(push).map(|shape| (shape, bytes))
        }
    }
}
