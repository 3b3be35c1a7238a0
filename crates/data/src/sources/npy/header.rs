//! Reading and checking the header of a `.npy` file.

use std::io::Read;

use ringfeed_array::{DType, Field, index::byte_size};
use ringfeed_protocol::printable;
use serde::{Deserialize, Serialize};

use super::literal::{self, Literal};

/// The most text that a header may have. A plain array's is under 1 KiB before padding.
const MAX_TEXT: usize = 1 << 20;

/// Other formats that turn up under this name, by their first bytes.
const IMPOSTORS: &[(&[u8], &str)] = &[
    (b"PK", "it is a zip archive such as an .npz; use kind = \"npz\" for that"),
    (b"version ", "it is a Git LFS pointer; run `git lfs pull` to fetch the data"),
    (b"\x1f\x8b", "it is compressed with gzip; unpack it first"),
    (b"\x80", "it is a pickle; write the array with numpy.save"),
];

/// What a file holds, and how.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Header {
    pub dtype: DType,
    pub rows: u64,
    pub row_shape: Vec<usize>,
    pub row_bytes: usize,
    /// Whether the bytes of each element are in the opposite order to this machine's.
    pub swapped: bool,
    /// Whether the first axis varies fastest, so that a row's elements lie apart.
    pub fortran: bool,
    /// Where the elements start in the file.
    pub start: usize,
    /// Where they end, which is within the file.
    pub end: usize,
}

impl Header {
    /// What a file of `size` bytes would have, that holds nothing but little-endian elements.
    pub fn raw(dtype: DType, size: usize) -> Header {
        let (row_bytes, row_shape) = (dtype.size(), Vec::new());
        let swapped = cfg!(target_endian = "big") && row_bytes > 1;
        let rows = (size / row_bytes) as u64;
        Header { dtype, rows, row_shape, row_bytes, swapped, fortran: false, start: 0, end: size }
    }

    /// Reads the header of a file of `size` bytes. An error speaks of the file as "it".
    pub fn read(file: impl Read, size: u64) -> Result<Header, String> {
        let (header, shape) = Header::of_any_rank(file, size)?;
        if shape.is_empty() {
            return Err(
                "it holds one number with no axes, and so no rows; reshape it to (1,)".into()
            );
        }
        Ok(header)
    }

    /// The same, with the whole shape. An array with no axes counts as one row.
    pub fn of_any_rank(file: impl Read, size: u64) -> Result<(Header, Vec<usize>), String> {
        let (text, start) = read_text(file)?;
        let header = literal::parse(&text)?;
        let invalid = |key| format!("its header has no valid '{key}'");
        let (dtype, swapped) = match header.get("descr") {
            Some(Literal::Text(descr)) => parse_dtype(descr)?,
            Some(Literal::Sequence(_)) => {
                return Err("it holds a structured array; save each column as an .npy of its own \
                            and name them in `fields`"
                    .into());
            }
            _ => return Err(invalid("descr")),
        };
        let Some(&Literal::Bool(fortran)) = header.get("fortran_order") else {
            return Err(invalid("fortran_order"));
        };
        let shape =
            header.get("shape").and_then(Literal::extents).ok_or_else(|| invalid("shape"))?;
        let (&rows, row_shape) = shape.split_first().unwrap_or((&1, &[]));
        if row_shape.len() > Field::MAX_RANK {
            let limit = Field::MAX_RANK + 1;
            return Err(format!(
                "it has {} axes and the limit is {limit}; reshape it",
                shape.len()
            ));
        }
        let too_large = || format!("its header claims the shape {shape:?}, which no file can hold");
        let row_bytes = byte_size(row_shape, dtype).map_err(|_| too_large())?;
        let end = row_bytes.checked_mul(rows).and_then(|bytes| bytes.checked_add(start));
        let end = end.ok_or_else(too_large)?;
        if end as u64 > size {
            return Err(format!(
                "it is cut short: {dtype} of shape {shape:?} needs {end} bytes and the file has \
                 {size}; copy or write it again"
            ));
        }
        // With at most one long axis, both orders lay the elements out alike.
        let fortran = fortran && shape.iter().filter(|&&extent| extent > 1).count() > 1;
        let (rows, row_shape) = (rows as u64, row_shape.to_vec());
        Ok((Header { dtype, rows, row_shape, row_bytes, swapped, fortran, start, end }, shape))
    }
}

/// The header's text, and the offset at which it ends.
fn read_text(mut file: impl Read) -> Result<(Vec<u8>, usize), String> {
    let mut up_to = |count: usize| {
        let mut bytes = Vec::with_capacity(count);
        let read = file.by_ref().take(count as u64).read_to_end(&mut bytes);
        read.map(|_| bytes).map_err(|error| error.to_string())
    };
    let lead = up_to(8)?;
    let width = match lead.strip_prefix(b"\x93NUMPY") {
        Some([1, 0]) => 2,
        Some([2 | 3, 0]) => 4,
        Some([major, minor]) => {
            return Err(format!("it has format version {major}.{minor}; 1.0 to 3.0 are supported"));
        }
        _ if lead.is_empty() => return Err("it is empty".into()),
        _ => {
            let impostor = IMPOSTORS.iter().find(|(magic, _)| lead.starts_with(magic));
            let unknown = "it does not start as an .npy file does; write it with numpy.save";
            return Err(impostor.map_or(unknown, |(_, what)| what).into());
        }
    };
    let mut exactly = |count| {
        let bytes = Some(up_to(count)?).filter(|bytes| bytes.len() == count);
        bytes.ok_or(String::from("it is cut short inside its header; copy or write it again"))
    };
    let length = exactly(width)?.iter().rfold(0, |length, &byte| length << 8 | usize::from(byte));
    if length > MAX_TEXT {
        return Err(format!("its header claims {length} bytes and the limit is {MAX_TEXT}"));
    }
    Ok((exactly(length)?, lead.len() + width + length))
}

/// The dtype that a string such as `<f4` stands for, and whether its bytes need swapping.
fn parse_dtype(descr: &[u8]) -> Result<(DType, bool), String> {
    let (order, code) = match descr {
        [order @ (b'<' | b'>' | b'|' | b'='), code @ ..] => (*order, code),
        code => (b'=', code),
    };
    let refuse = |what: &str, mend: &str| {
        let descr = printable(&String::from_utf8_lossy(&descr[..descr.len().min(32)]));
        Err(format!("it holds {what} (dtype '{descr}'); {mend}"))
    };
    let dtype = match code {
        b"b1" | b"?" => DType::Bool,
        b"u1" => DType::U8,
        b"u2" => DType::U16,
        b"u4" => DType::U32,
        b"u8" => DType::U64,
        b"i1" => DType::I8,
        b"i2" => DType::I16,
        b"i4" => DType::I32,
        b"i8" => DType::I64,
        b"f2" => DType::F16,
        b"f4" => DType::F32,
        b"f8" => DType::F64,
        [b'O', ..] => {
            return refuse("an object array, which is a pickle", "save numbers of one shape");
        }
        [b'S' | b'U' | b'a', ..] => return refuse("strings", "save them as integer codes"),
        [b'c', ..] => return refuse("complex numbers", "save the two parts as floats"),
        [b'M' | b'm', ..] => return refuse("datetime or timedelta values", "save them as int64"),
        [b'V', ..] => return refuse("raw void records", "save them as integers or floats"),
        _ => return refuse("an unsupported type", "save bools, integers or floats up to 64 bits"),
    };
    let foreign = if cfg!(target_endian = "little") { b'>' } else { b'<' };
    Ok((dtype, order == foreign && dtype.size() > 1))
}
