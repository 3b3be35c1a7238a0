//! The Arrow types that can be read, as far as they decide the layout.

use arrow_schema::{DataType, Field};
use ringfeed_source::DType;
use serde::{Deserialize, Serialize};

use super::sheet::Array;

#[derive(Serialize, Deserialize)]
pub enum Type {
    Null,
    /// Bools are bits.
    Number(DType),
    Bytes {
        layout: Layout,
        is_text: bool,
    },
    List(Layout, Box<Type>),
    Struct {
        fields: Vec<(String, Type)>,
        /// An entry of a map.
        is_pair: bool,
    },
    Dictionary {
        id: i64,
        key: DType,
        values: Box<Type>,
    },
}

/// How the extent of a string or a list is told.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum Layout {
    Offsets32,
    Offsets64,
    Fixed(u64),
    /// Of strings only.
    Views,
}

/// One element of an array.
#[derive(Clone, Copy)]
pub struct Value<'a> {
    pub ty: &'a Type,
    pub array: Array<'a>,
    pub index: u64,
}

fn dtype(data_type: &DataType) -> Option<DType> {
    use DataType::*;
    Some(match data_type {
        Boolean => DType::Bool,
        Int8 => DType::I8,
        Int16 => DType::I16,
        Int32 | Date32 | Time32(_) => DType::I32,
        Int64 | Date64 | Time64(_) | Timestamp(..) | Duration(_) => DType::I64,
        UInt8 => DType::U8,
        UInt16 => DType::U16,
        UInt32 => DType::U32,
        UInt64 => DType::U64,
        Float16 => DType::F16,
        Float32 => DType::F32,
        Float64 => DType::F64,
        _ => return None,
    })
}

impl Type {
    /// The error is the type within it that cannot be read.
    pub fn of(field: &Field) -> Result<Type, &DataType> {
        Type::with(field, field.data_type())
    }

    fn with<'a>(field: &Field, data_type: &'a DataType) -> Result<Type, &'a DataType> {
        use Layout::{Offsets32, Offsets64, Views};
        let bytes = |layout, is_text| Type::Bytes { layout, is_text };
        let fixed = |size: &i32| u64::try_from(*size).map(Layout::Fixed).map_err(|_| data_type);
        Ok(match data_type {
            DataType::Null => Type::Null,
            DataType::Utf8 => bytes(Offsets32, true),
            DataType::LargeUtf8 => bytes(Offsets64, true),
            DataType::Utf8View => bytes(Views, true),
            DataType::Binary => bytes(Offsets32, false),
            DataType::LargeBinary => bytes(Offsets64, false),
            DataType::BinaryView => bytes(Views, false),
            DataType::FixedSizeBinary(size) => bytes(fixed(size)?, false),
            DataType::List(item) => Type::List(Offsets32, Type::of(item)?.into()),
            DataType::LargeList(item) => Type::List(Offsets64, Type::of(item)?.into()),
            DataType::FixedSizeList(item, size) => Type::List(fixed(size)?, Type::of(item)?.into()),
            DataType::Map(entries, _) => match Type::of(entries)? {
                Type::Struct { fields, .. } => {
                    Type::List(Offsets32, Type::Struct { fields, is_pair: true }.into())
                }
                _ => return Err(data_type),
            },
            DataType::Struct(all) => {
                let fields = all.iter().map(|it| Ok((it.name().clone(), Type::of(it)?)));
                Type::Struct { fields: fields.collect::<Result<_, &DataType>>()?, is_pair: false }
            }
            DataType::Dictionary(key, values) => Type::Dictionary {
                #[allow(deprecated, reason = "only this tells an IPC file's dictionaries apart")]
                id: field.dict_id().unwrap_or_default(),
                key: dtype(key).filter(|key| key.is_integer()).ok_or(data_type)?,
                values: Type::with(field, values)?.into(),
            },
            other => Type::Number(dtype(other).ok_or(other)?),
        })
    }

    /// The type of the values, if this is a dictionary.
    pub fn plain(&self) -> &Type {
        match self {
            Type::Dictionary { values, .. } => values,
            other => other,
        }
    }

    /// Visits this type and all within it.
    pub fn visit<'a>(&'a self, visit: &mut dyn FnMut(&'a Type)) {
        visit(self);
        match self {
            Type::List(_, inner) | Type::Dictionary { values: inner, .. } => inner.visit(visit),
            Type::Struct { fields, .. } => fields.iter().for_each(|(_, ty)| ty.visit(visit)),
            _ => {}
        }
    }

    #[inline]
    pub fn at<'a>(&'a self, array: Array<'a>, index: u64) -> Value<'a> {
        Value { ty: self, array, index }
    }
}
