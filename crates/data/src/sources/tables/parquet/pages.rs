//! The pages of a column chunk. The library allocates whatever a page claims, and a failed
//! allocation ends the process, so each claim is weighed before the library sees it.

use std::io::Read;
use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};

use bytes::Bytes;
use parquet::basic::{CompressionCodec, Encoding};
use parquet::column::page::{Page, PageMetadata, PageReader};
use parquet::errors::{ParquetError, Result as ParquetResult};
use parquet::file::metadata::ColumnChunkMetaData;
use parquet::file::serialized_reader::SerializedPageReader;
use parquet::schema::types::ColumnDescPtr;

use super::super::bytes_at;
use super::thrift::{I32, Thrift};
use super::{cause, weight};
use crate::files::File;
use crate::files::wrapping::Expansion;
use crate::sources::shards::Fault;

/// A header is looked for in so many bytes, in turn. Statistics can make it long.
const HEADER_SIZES: [u64; 3] = [512, 32 << 10, 16 << 20];

/// What the pages of one row group may weigh together.
pub struct Budget {
    expansion: Expansion,
    packed: u64,
    spent: AtomicU64,
    /// Why a page was not given to the library.
    refusal: OnceLock<String>,
}

impl Budget {
    pub fn new(expansion: Expansion, packed: u64) -> Budget {
        Budget { expansion, packed, spent: AtomicU64::new(0), refusal: OnceLock::new() }
    }

    pub fn refusal(&self) -> Option<String> {
        self.refusal.get().cloned()
    }

    fn spend(&self, bytes: u64) -> Result<(), String> {
        let before = self.spent.fetch_add(bytes, Ordering::Relaxed);
        self.expansion.admit(self.packed, before.saturating_add(bytes))
    }
}

pub struct Pages {
    pub file: Arc<File>,
    /// The pages that are still to come.
    pub rest: Range<u64>,
    pub codec: CompressionCodec,
    pub column: ColumnDescPtr,
    pub budget: Arc<Budget>,
}

struct Header {
    len: u64,
    unpacked: u64,
    packed: u64,
    checksum: Option<u32>,
}

impl Header {
    fn parse(bytes: &[u8]) -> Option<Header> {
        let (mut thrift, mut numbers) = (Thrift(bytes), [None; 3]);
        thrift.fields(&mut |thrift, id, kind| match id {
            2..=4 => {
                let number = thrift.signed().filter(|_| kind == I32)?;
                numbers[id as usize - 2] = Some(number as u32);
                Some(())
            }
            _ => thrift.skip(kind),
        })?;
        let ([unpacked, packed, checksum], len) = (numbers, (bytes.len() - thrift.0.len()) as u64);
        Some(Header { len, unpacked: unpacked?.into(), packed: packed?.into(), checksum })
    }
}

fn damaged(error: impl ToString) -> String {
    format!("a page is damaged ({})", cause(error))
}

impl Pages {
    fn header(&self) -> Result<Header, Fault> {
        let left = self.rest.end - self.rest.start;
        for size in HEADER_SIZES {
            let header = Header::parse(&bytes_at(&self.file, self.rest.start, size.min(left))?);
            if let Some(header) = header.filter(|header| header.len + header.packed <= left) {
                return Ok(header);
            }
        }
        Err(damaged("its header cannot be read").into())
    }

    /// `None` for a page that holds no data.
    fn page(&mut self) -> Result<Option<Page>, Fault> {
        let Header { len, unpacked, packed, checksum } = self.header()?;
        self.budget.expansion.admit(packed, unpacked)?;
        self.budget.spend(unpacked.max(packed))?;
        let bytes = Bytes::from(bytes_at(&self.file, self.rest.start, len + packed)?);
        self.rest.start += len + packed;
        if let Some(checksum) = checksum {
            let mut found = flate2::Crc::new();
            found.update(&bytes[len as usize..]);
            if found.sum() != checksum {
                return Err(damaged("its checksum is wrong").into());
            }
        }

        // The library would read these two to their end, whatever size the page claims.
        let is_stream = matches!(self.codec, CompressionCodec::GZIP | CompressionCodec::BROTLI);
        let chunk = ColumnChunkMetaData::builder(Arc::clone(&self.column))
            .set_compression_codec(if is_stream {
                CompressionCodec::UNCOMPRESSED
            } else {
                self.codec
            })
            .set_total_compressed_size(bytes.len() as i64)
            .build();
        let page = chunk.and_then(|chunk| {
            SerializedPageReader::new(Arc::new(bytes), &chunk, 0, None)?.get_next_page()
        });
        let has_data = |page: &Page| page.is_dictionary_page() || page.num_values() > 0;
        let Some(mut page) = page.map_err(damaged)?.filter(has_data) else { return Ok(None) };
        if is_stream {
            self.inflate(&mut page, unpacked)?;
        }
        self.budget.spend(weight(&self.column, page.num_values().into(), 0))?;
        self.budget.spend(self.prefixes(&page).ok_or_else(|| damaged("its lengths are wrong"))?)?;
        Ok(Some(page))
    }

    fn inflate(&self, page: &mut Page, size: u64) -> Result<(), String> {
        let (buffer, plain) = match page {
            Page::DataPageV2 { is_compressed: false, .. } => return Ok(()),
            Page::DataPageV2 { buf, def_levels_byte_len, rep_levels_byte_len, .. } => {
                (buf, *def_levels_byte_len as usize + *rep_levels_byte_len as usize)
            }
            Page::DataPage { buf, .. } | Page::DictionaryPage { buf, .. } => (buf, 0),
        };
        let wrong = || damaged("it has not the size that it claims");
        let (levels, packed) = buffer.split_at_checked(plain).ok_or_else(wrong)?;
        let content: Box<dyn Read + '_> = match self.codec {
            _ if packed.is_empty() => Box::new(packed),
            CompressionCodec::GZIP => Box::new(flate2::bufread::MultiGzDecoder::new(packed)),
            _ => Box::new(brotli::Decompressor::new(packed, 32 << 10)),
        };
        let mut out = Vec::with_capacity(size as usize + 1);
        levels.chain(content).take(size + 1).read_to_end(&mut out).map_err(damaged)?;
        if out.len() as u64 != size {
            return Err(wrong());
        }
        *buffer = out.into();
        Ok(())
    }

    /// The bytes that a page's strings take from those before them. `None` if it claims more
    /// lengths than it has values.
    fn prefixes(&self, page: &Page) -> Option<u64> {
        let has_prefixes = match page.encoding() {
            Encoding::DELTA_BYTE_ARRAY => true,
            Encoding::DELTA_LENGTH_BYTE_ARRAY => false,
            _ => return Some(0),
        };
        let (mut data, most) = (Thrift(page.buffer()), page.num_values().into());
        if let &Page::DataPageV2 { def_levels_byte_len: def, rep_levels_byte_len: rep, .. } = page {
            data.take(u64::from(def) + u64::from(rep))?;
        } else {
            for level in [self.column.max_rep_level(), self.column.max_def_level()] {
                if level > 0 {
                    let len = u32::from_le_bytes(data.take(4)?.try_into().ok()?);
                    data.take(len.into())?;
                }
            }
        }
        let prefixes = if has_prefixes { sum_of_deltas(&mut data, most)? } else { 0 };
        let [_, _, count] = [data.unsigned()?, data.unsigned()?, data.unsigned()?];
        (count <= most).then_some(prefixes)
    }
}

/// The sum of at `most` lengths in the encoding `DELTA_BINARY_PACKED`, whose integers are Thrift's.
fn sum_of_deltas(data: &mut Thrift<'_>, most: u64) -> Option<u64> {
    let [block, parts, count] = [data.unsigned()?, data.unsigned()?, data.unsigned()?];
    let each =
        block.checked_div(parts).filter(|&each| each > 0 && each % 8 == 0 && count <= most)?;
    let mut value = data.signed()? as u32;
    let (mut sum, mut left) = (u64::from(value), count.saturating_sub(1));
    while left > 0 {
        let least = data.signed()? as u32;
        for &width in data.take(parts)? {
            if left == 0 {
                break;
            }
            let width = Some(u64::from(width)).filter(|&width| width <= 32)?;
            let bits = data.take((each / 8).checked_mul(width)?)?;
            for first in (0..each.min(left)).map(|at| at * width) {
                let bytes = bits[first as usize / 8..].iter().take(5);
                let word = bytes.rev().fold(0, |word, &byte| word << 8 | u64::from(byte));
                let delta = (word >> (first % 8)) & ((1 << width) - 1);
                value = value.wrapping_add(least).wrapping_add(delta as u32);
                sum += u64::from(value);
            }
            left -= each.min(left);
        }
    }
    Some(sum)
}

impl Iterator for Pages {
    type Item = ParquetResult<Page>;

    fn next(&mut self) -> Option<Self::Item> {
        self.get_next_page().transpose()
    }
}

impl PageReader for Pages {
    fn get_next_page(&mut self) -> ParquetResult<Option<Page>> {
        while !self.rest.is_empty() {
            let page = self.page().map_err(|why| {
                let why = format!("in the column {:?}, {why}", self.column.path().string());
                ParquetError::General(self.budget.refusal.get_or_init(|| why).clone())
            })?;
            if page.is_some() {
                return Ok(page);
            }
        }
        Ok(None)
    }

    fn at_record_boundary(&mut self) -> ParquetResult<bool> {
        Ok(self.rest.is_empty())
    }

    fn peek_next_page(&mut self) -> ParquetResult<Option<PageMetadata>> {
        unreachable!("no row is skipped")
    }

    fn skip_next_page(&mut self) -> ParquetResult<()> {
        unreachable!("no row is skipped")
    }
}
