//! Reading a file's footer.

use parquet::file::metadata::{
    ParquetMetaData, ParquetMetaDataOptions, ParquetMetaDataReader, ParquetStatisticsPolicy,
};

use super::super::bytes_at;
use super::thrift::{I32, LIST, STRUCT, Thrift};
use crate::files::File;
use crate::sources::shards::Fault;

const MAX_FOOTER: u64 = 256 << 20;

/// The library recurses over the schema. A list takes two levels.
const MAX_DEPTH: usize = 64;

/// The footer, and its bytes up to the end of the schema.
pub fn read(file: &File) -> Result<(ParquetMetaData, Vec<u8>), Fault> {
    let size = file.object.size;
    let (lead, tail) =
        (bytes_at(file, 0, size.min(6))?, bytes_at(file, size.saturating_sub(8), size.min(8))?);
    let len = match tail[..] {
        [a, b, c, d, b'P', b'A', b'R', b'1'] => u64::from(u32::from_le_bytes([a, b, c, d])),
        [] => return Err("it is empty".into()),
        [.., b'P', b'A', b'R', b'E'] => return Err("it is encrypted; write it without".into()),
        _ if lead.starts_with(b"PAR1") => {
            return Err("it is cut short, or is still being written: it has no footer".into());
        }
        _ if lead == b"ARROW1" || lead.starts_with(&[0xff; 4]) => {
            return Err("it is Arrow; set kind = \"arrow\"".into());
        }
        _ => return Err("it is no Parquet file".into()),
    };
    if len > MAX_FOOTER.min(size - 8) {
        let why = format!("it claims a footer of {len} bytes and has {size} in all");
        return Err(format!("{why}; the limit is {MAX_FOOTER}").into());
    }
    let mut bytes = bytes_at(file, size - 8 - len, len)?;
    let (schema_end, depth) = survey(&bytes).ok_or("its footer is damaged")?;
    if depth > MAX_DEPTH {
        return Err(
            format!("its schema is nested {depth} deep and the limit is {MAX_DEPTH}").into()
        );
    }
    let options = ParquetMetaDataOptions::new()
        .with_column_stats_policy(ParquetStatisticsPolicy::SkipAll)
        .with_encoding_stats_policy(ParquetStatisticsPolicy::SkipAll)
        .with_size_stats_policy(ParquetStatisticsPolicy::SkipAll);
    let metadata = ParquetMetaDataReader::decode_metadata_with_options(&bytes, Some(&options))
        .map_err(|error| format!("its footer is damaged ({})", super::cause(error)))?;
    bytes.truncate(schema_end);
    bytes.push(0);
    Ok((metadata, bytes))
}

/// Where the schema ends and how deep it is, if every list of the footer is as long as it claims.
fn survey(footer: &[u8]) -> Option<(usize, usize)> {
    let (mut end, mut depth) = (None, 0);
    Thrift(footer).fields(&mut |thrift, id, kind| {
        if id != 2 {
            return thrift.skip(kind);
        }
        let (count, _) = thrift.list().filter(|&(_, item)| (kind, item) == (LIST, STRUCT))?;
        // For each open group, the number of children that are still to come.
        let mut open: Vec<i64> = Vec::new();
        for _ in 0..count {
            let mut children = 0;
            thrift.fields(&mut |thrift, id, kind| match id {
                5 => thrift.signed().filter(|_| kind == I32).map(|count| children = count),
                _ => thrift.skip(kind),
            })?;
            while open.pop_if(|left| *left == 0).is_some() {}
            open.last_mut().into_iter().for_each(|left| *left -= 1);
            depth = depth.max(open.len());
            open.extend((children > 0).then_some(children));
        }
        end.get_or_insert(footer.len() - thrift.0.len());
        Some(())
    })?;
    Some((end?, depth))
}
