//! Which of a file's columns are read, and as what.

use std::collections::HashMap;

use arrow_schema::{DataType, Field as ArrowField, Fields, Schema};
use ringfeed_source::Field;
use serde::{Deserialize, Serialize};

use super::Keys;
use super::types::Type;
use crate::files::Limit;
use crate::sources::report::Tally;

#[derive(Serialize, Deserialize)]
pub struct Summary {
    pub columns: Vec<Column>,
    /// The names of the column `label`, if that is a `ClassLabel`.
    pub classes: Vec<String>,
    /// Whether `datasets` wrote the file.
    pub has_features: bool,
    /// Whether pandas' index was left out.
    pub has_index: bool,
}

#[derive(Serialize, Deserialize)]
pub struct Column {
    /// Among all of the file's.
    pub position: usize,
    pub field: Field,
    /// What its integers count, if they are times.
    pub unit: Option<String>,
    pub ty: Type,
    pub form: Form,
}

#[derive(Serialize, Deserialize)]
pub enum Form {
    /// Numbers within as many lists as there are extents. The innermost may be a tensor.
    Array {
        extents: Vec<Option<usize>>,
        tensor: Vec<usize>,
    },
    String,
    /// Hugging Face's struct of `bytes` and `path`, and which of the two is `bytes`.
    File {
        bytes: usize,
    },
    Json,
}

/// `stored` are the columns as their buffers are read, and `schema` as their writer meant them.
pub fn choose(keys: &Keys, stored: &Fields, schema: &Schema) -> Result<Summary, String> {
    let names = || stored.iter().map(|field| field.name().as_str());
    let is_index = |name: &&str| name.starts_with("__index_level_") && name.ends_with("__");
    let wanted: Vec<_> = match &keys.columns {
        Some(columns) => columns.iter().map(String::as_str).collect(),
        None => names().filter(|name| !is_index(name)).collect(),
    };
    if wanted.is_empty() {
        return Err("it has no column".into());
    }
    let mut positions = HashMap::new();
    for (position, name) in names().enumerate() {
        positions.entry(name).and_modify(|known| *known = None).or_insert(Some(position));
    }
    let mend = "name the columns to read in `columns`";
    let column = |name: &&str| match positions.get(name) {
        None => Err(format!("it has no column {name:?}, only {}", Tally::from_iter(names()))),
        Some(None) => Err(format!("it has several columns named {name:?}; {mend}")),
        Some(&Some(at)) => column(at, &stored[at], schema.field(at), keys.limit)
            .map_err(|why| format!("the column {name:?} {why}; or {mend}")),
    };
    let features = schema.metadata().get("huggingface");
    Ok(Summary {
        columns: wanted.iter().map(column).collect::<Result<_, _>>()?,
        classes: features
            .filter(|_| wanted.contains(&"label"))
            .and_then(classes)
            .unwrap_or_default(),
        has_features: features.is_some(),
        has_index: keys.columns.is_none() && names().any(|name| is_index(&name)),
    })
}

fn classes(metadata: impl AsRef<str>) -> Option<Vec<String>> {
    let metadata: serde_json::Value = serde_json::from_str(metadata.as_ref()).ok()?;
    let label =
        metadata.pointer("/info/features/label").filter(|it| it["_type"] == "ClassLabel")?;
    label["names"].as_array()?.iter().map(|name| name.as_str().map(String::from)).collect()
}

fn column(
    position: usize,
    stored: &ArrowField,
    meant: &ArrowField,
    limit: Limit,
) -> Result<Column, String> {
    let ty = Type::of(stored)
        .map_err(|inner| format!("holds {inner}, which cannot be delivered; cast it"))?;
    let (name, mut leaf, mut depth) = (stored.name(), ty.plain(), 0);
    while let Type::List(_, item) = leaf {
        (leaf, depth) = (item, depth + 1);
    }
    let (field, form, unit) = match (leaf, file(ty.plain())) {
        (_, Some(bytes)) => (Field::bytes(name), Form::File { bytes }, None),
        (&Type::Number(dtype), _) => {
            let Axes { mut extents, tensor, unit } = Axes::of(meant)?;
            extents.resize(depth, None);
            let lists = &extents[..depth - usize::from(!tensor.is_empty())];
            let shape = lists.iter().copied().chain(tensor.iter().copied().map(Some)).collect();
            let field = Field::array(name, dtype, shape);
            if field.shape.len() > Field::MAX_RANK {
                return Err(format!("has more than {} axes; flatten it", Field::MAX_RANK));
            }
            let fixed = field.shape.iter().flatten().map(|&extent| extent.max(1) as u64);
            let size = fixed.fold(dtype.size() as u64, u64::saturating_mul);
            limit.admit(size).map_err(|why| format!("has too large a shape: {why}"))?;
            (field, Form::Array { extents, tensor }, unit)
        }
        (&Type::Bytes { is_text, .. }, _) if depth == 0 => {
            (if is_text { Field::text(name) } else { Field::bytes(name) }, Form::String, None)
        }
        _ => {
            let mut has_bytes = false;
            ty.visit(&mut |inner| has_bytes |= matches!(inner, Type::Bytes { is_text: false, .. }));
            if has_bytes {
                let why = "holds bytes within a list or a struct, which cannot be delivered";
                return Err(format!("{why}; give them a column of their own"));
            }
            (Field::json(name), Form::Json, None)
        }
    };
    Ok(Column { position, field, unit, ty, form })
}

/// The place of `bytes`, if `ty` is a struct of that and `path`.
fn file(ty: &Type) -> Option<usize> {
    let Type::Struct { fields, .. } = ty else { return None };
    let find = |wanted: &str, text: bool| {
        fields.iter().position(|(name, ty)| match ty.plain() {
            Type::Bytes { is_text, .. } => name == wanted && *is_text == text,
            other => name == wanted && matches!(other, Type::Null),
        })
    };
    find("path", true).and(find("bytes", false)).filter(|_| fields.len() == 2)
}

/// What a column's type and its extensions tell of its numbers.
#[derive(Default)]
struct Axes {
    extents: Vec<Option<usize>>,
    tensor: Vec<usize>,
    unit: Option<String>,
}

impl Axes {
    fn of(mut field: &ArrowField) -> Result<Axes, String> {
        use DataType::*;
        let (mut axes, mut declared) = (Axes::default(), Vec::new().into_iter());
        loop {
            let extension = field.extension_type_name().unwrap_or_default();
            let details = field.extension_type_metadata().unwrap_or_default();
            // `Array2D` and its kin are plain lists, with their shape and dtype beside them.
            if extension.starts_with("datasets.")
                && let Ok((shape, _)) =
                    serde_json::from_str::<(Vec<Option<usize>>, String)>(details)
            {
                declared = shape.into_iter();
            }
            let data_type = match field.data_type() {
                Dictionary(_, values) => values,
                other => other,
            };
            let (item, extent) = match data_type {
                List(item) | LargeList(item) | ListView(item) | LargeListView(item) => {
                    (item, declared.next().flatten())
                }
                FixedSizeList(item, size) => (item, usize::try_from(*size).ok()),
                Timestamp(unit, _) => {
                    return Ok(Axes { unit: Some(format!("Timestamp({unit})")), ..axes });
                }
                leaf => {
                    return Ok(Axes { unit: leaf.is_temporal().then(|| leaf.to_string()), ..axes });
                }
            };
            axes.extents.push(extent);
            axes.tensor = match extension {
                "arrow.fixed_shape_tensor" => tensor(details, extent)?,
                _ => Vec::new(),
            };
            field = item;
        }
    }
}

fn tensor(details: &str, size: Option<usize>) -> Result<Vec<usize>, &'static str> {
    #[derive(Deserialize)]
    struct Tensor {
        shape: Vec<usize>,
        permutation: Option<Vec<usize>>,
    }
    let fits = |it: &Tensor| it.shape.iter().try_fold(1usize, |a, &b| a.checked_mul(b)) == size;
    let Tensor { shape, permutation } = serde_json::from_str(details)
        .ok()
        .filter(|it| size.is_some() && fits(it))
        .ok_or("is a tensor whose shape does not fit its lists; write it again")?;
    match permutation.is_none_or(|order| order.is_sorted()) {
        true => Ok(shape),
        false => Err("is a tensor with permuted axes; write it from a C-contiguous array"),
    }
}
