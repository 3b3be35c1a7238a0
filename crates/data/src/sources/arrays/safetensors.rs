//! `.safetensors`: the length of a JSON header, that header, and then little-endian elements.

use std::sync::Arc;

use ringfeed_array::index::byte_size;
use ringfeed_source::{DType, Field};
use safetensors::Dtype;
use safetensors::tensor::{Metadata, TensorInfo};

use super::{Container, Found, Listing};
use crate::files::File;
use crate::sources::npy::Header;
use crate::sources::shards::Fault;

/// The format's own limit.
const MAX_HEADER: u64 = 100_000_000;

const LENGTH: usize = size_of::<u64>();

pub struct Safetensors;

impl Container for Safetensors {
    const NAME: &str = "safetensors 1";
    const ENDING: &str = ".safetensors";

    fn list(file: &Arc<File>) -> Result<Listing, Fault> {
        let mut length = [0; LENGTH];
        file.read_at(&mut length, 0)?;
        let (length, size) = (u64::from_le_bytes(length), file.object.size);
        if length > MAX_HEADER.min(size) {
            return Err(format!(
                "it is no safetensors file, or is cut short: it claims a header of {length} bytes"
            )
            .into());
        }
        let mut text = vec![0; length as usize];
        file.read_at(&mut text, LENGTH as u64)?;
        let metadata: Metadata = serde_json::from_slice(&text)
            .map_err(|error| format!("its header is not that of a safetensors file ({error})"))?;
        let start = LENGTH + text.len();
        let needed = start.saturating_add(metadata.data_len());
        if needed as u64 != size {
            let why = format!("its header describes {needed} bytes and the file has {size}");
            return Err(format!("{why}; copy or write it again").into());
        }
        // The writer sorts the tensors by dtype, so their order in the file means nothing.
        let mut tensors = Vec::from_iter(metadata.tensors());
        tensors.sort_by(|a, b| a.0.cmp(&b.0));
        Ok(tensors.into_iter().map(|(name, tensor)| (name, found(tensor, start))).collect())
    }
}

fn found(tensor: &TensorInfo, data: usize) -> Result<Found, String> {
    let dtype = match tensor.dtype {
        Dtype::BOOL => DType::Bool,
        Dtype::U8 => DType::U8,
        Dtype::U16 => DType::U16,
        Dtype::U32 => DType::U32,
        Dtype::U64 => DType::U64,
        Dtype::I8 => DType::I8,
        Dtype::I16 => DType::I16,
        Dtype::I32 => DType::I32,
        Dtype::I64 => DType::I64,
        Dtype::F16 => DType::F16,
        Dtype::BF16 => DType::BF16,
        Dtype::F32 => DType::F32,
        Dtype::F64 => DType::F64,
        other => return Err(format!("the dtype {other} is not supported; save it as another")),
    };
    let (&rows, row_shape) =
        tensor.shape.split_first().ok_or("there is no axis, and so no rows; give it one")?;
    let row_bytes = byte_size(row_shape, dtype).ok().filter(|_| row_shape.len() <= Field::MAX_RANK);
    let header = Header {
        rows: rows as u64,
        row_shape: row_shape.into(),
        row_bytes: row_bytes.ok_or("the rows have too many axes or elements; reshape it")?,
        start: data + tensor.data_offsets.0,
        end: data + tensor.data_offsets.1,
        ..Header::raw(dtype, 0)
    };
    Ok(Found { header, packed: None })
}
