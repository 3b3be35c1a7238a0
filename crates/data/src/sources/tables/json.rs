//! Nested values as the JSON text that Python reads back as pyarrow's `to_pylist` gives them.

use std::io::Write;

use half::f16;
use ringfeed_source::DType;

use super::cells::{Cells, damaged};
use super::types::{Type, Value};
use crate::files::Limit;
use crate::sources::shards::Fault;

/// What one large value made the buffers grow past this is given back.
const KEPT: usize = 1 << 20;

#[derive(Default)]
pub struct Buffers {
    out: Vec<u8>,
    string: Vec<u8>,
}

pub fn text(bytes: &[u8]) -> Result<&str, Fault> {
    str::from_utf8(bytes).map_err(|error| format!("the text is not UTF-8 ({error})").into())
}

impl Buffers {
    pub fn write(&mut self, cells: &mut Cells, limit: Limit, value: Value) -> Result<&[u8], Fault> {
        for buffer in [&mut self.out, &mut self.string] {
            buffer.clear();
            buffer.shrink_to(KEPT);
        }
        self.value(cells, limit, value)?;
        self.admit(limit, 0).map(|()| &self.out[..])
    }

    /// Whether `more` bytes may be added.
    fn admit(&self, limit: Limit, more: u64) -> Result<(), Fault> {
        let admitted = limit.admit(more.saturating_add(self.out.len() as u64));
        admitted.map(drop).map_err(|why| format!("as JSON, up to some point, {why}").into())
    }

    fn value(&mut self, cells: &mut Cells, limit: Limit, value: Value) -> Result<(), Fault> {
        self.admit(limit, 0)?;
        let Some(value @ Value { ty, array, index }) = cells.resolve(value)? else {
            return Ok(self.out.write_all(b"null")?);
        };
        match ty {
            Type::Number(DType::Bool) => {
                write!(self.out, "{}", cells.bit(array.buffer(1), index)?)?
            }
            &Type::Number(dtype) => {
                self.number(dtype, cells.element(array.buffer(1), index, dtype.size())?)?;
            }
            Type::Bytes { .. } => {
                let span = cells.string(value)?;
                self.admit(limit, span.len)?;
                self.string.resize(span.len as usize, 0);
                cells.read(span, &mut self.string)?;
                quote(&mut self.out, text(&self.string)?);
            }
            Type::List(layout, item) => {
                let (range, items) = (cells.range(*layout, array, index)?, array.child(0));
                if range.end > items.len() {
                    return Err(damaged());
                }
                self.admit(limit, range.end - range.start)?;
                self.out.push(b'[');
                for index in range.clone() {
                    self.out.extend((index > range.start).then_some(b','));
                    self.value(cells, limit, item.at(items, index))?;
                }
                self.out.push(b']');
            }
            Type::Struct { fields, is_pair } => {
                self.out.push(if *is_pair { b'[' } else { b'{' });
                for (at, (name, ty)) in fields.iter().enumerate() {
                    self.out.extend((at > 0).then_some(b','));
                    if !is_pair {
                        quote(&mut self.out, name);
                        self.out.push(b':');
                    }
                    self.value(cells, limit, ty.at(array.child(at), index))?;
                }
                self.out.push(if *is_pair { b']' } else { b'}' });
            }
            Type::Null | Type::Dictionary { .. } => unreachable!("it has been resolved"),
        }
        Ok(())
    }

    fn number(&mut self, dtype: DType, bytes: [u8; 8]) -> std::io::Result<()> {
        let bits = u64::from_le_bytes(bytes);
        let real = match dtype {
            DType::F16 => f16::from_bits(bits as u16).into(),
            DType::F32 => f32::from_bits(bits as u32).into(),
            DType::F64 => f64::from_bits(bits),
            DType::U64 => return write!(self.out, "{bits}"),
            _ => return write!(self.out, "{}", dtype.integer(&bytes[..dtype.size()])),
        };
        match real {
            f64::INFINITY => self.out.write_all(b"Infinity"),
            f64::NEG_INFINITY => self.out.write_all(b"-Infinity"),
            // This form has a point or an exponent, reads back exactly, and spells NaN as Python does.
            _ => write!(self.out, "{real:?}"),
        }
    }
}

fn quote(out: &mut Vec<u8>, text: &str) {
    serde_json::to_writer(out, text).expect("a string can be written to memory");
}
