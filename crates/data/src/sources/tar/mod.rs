//! The `tar` source: WebDataset shards, in which the members that share a key are one sample.

mod members;
mod record;
mod scan;

use std::collections::HashMap;

use ringfeed_protocol::spec::{Entry, SpecError, Table};
use ringfeed_source::{DType, Field, Rows};
use serde::{Deserialize, Serialize};

use self::record::Record;
use super::npy::{self, Header};
use super::packed::Packed;
use super::report::Tally;
use super::shards::{At, Content, Fault, Format, Input, Scan, Shard, Shell, has_ending};
use super::{DEFAULT_MAX_FILE_SIZE, columns};
use crate::files::{File, Limit};

pub struct Tar {
    /// For each field, the extensions that may give it.
    columns: Option<Vec<Vec<String>>>,
    decodes: bool,
    limit: Limit,
}

/// What a member is read as. The extensions are those that WebDataset decodes.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Coding {
    Bytes,
    Text,
    Json,
    Integer,
    Npy,
}

/// The members of a shard that have one extension.
#[derive(Serialize, Deserialize)]
pub struct Extension {
    name: String,
    count: u64,
    /// For arrays: the first one's dtype, and the extents in which all those like it agree.
    array: Option<(DType, Vec<Option<usize>>)>,
}

#[derive(Serialize, Deserialize)]
pub struct Column {
    extensions: Vec<String>,
    coding: Coding,
}

/// Makes `known` cover `shape` too, if the array is of its dtype and rank.
fn widen(
    known: &mut Option<(DType, Vec<Option<usize>>)>,
    (dtype, shape): (DType, Vec<Option<usize>>),
) {
    match known {
        None => *known = Some((dtype, shape)),
        Some((own, extents)) if *own == dtype && extents.len() == shape.len() => {
            super::widen(extents, shape);
        }
        Some(_) => {}
    }
}

impl Tar {
    fn coding(&self, extension: &str) -> Coding {
        match extension.rsplit('.').next().filter(|_| self.decodes) {
            Some("txt" | "text" | "transcript") => Coding::Text,
            Some("cls" | "cls2" | "class" | "count" | "index" | "inx" | "id") => Coding::Integer,
            Some("json" | "jsn") => Coding::Json,
            Some("npy") => Coding::Npy,
            _ => Coding::Bytes,
        }
    }

    /// The extensions that at least half of the samples have, unless the spec names others.
    fn columns(
        &self,
        table: &Table,
        shards: &[Shard<Vec<Extension>>],
        warnings: &mut Vec<String>,
    ) -> Result<Vec<Vec<String>>, SpecError> {
        let (mut counts, mut names) = (HashMap::<&str, u64>::new(), Vec::new());
        for Extension { name, count, .. } in shards.iter().flat_map(|shard| &shard.summary) {
            *counts.entry(name).or_insert_with(|| {
                names.push(name.as_str());
                0
            }) += count;
        }
        let (samples, all) =
            (shards.iter().map(Shard::rows).sum::<u64>(), Tally::from_iter(&names));
        if samples == 0 {
            let first = &shards[0].object;
            return Err(table.key.child("path").error(format!(
                "found no sample in {first}; the members of one are named like 0001.jpg and 0001.cls"
            )));
        }
        if let Some(columns) = &self.columns {
            let is_absent = |any: &&Vec<String>| !any.iter().any(|it| counts.contains_key(&**it));
            return match columns.iter().find(is_absent) {
                Some(absent) => Err(table.key.child("columns").error(format!(
                    "no member has the extension {:?}; there are {all}",
                    absent.join(";")
                ))),
                None => Ok(columns.clone()),
            };
        }
        let (common, rare): (Vec<_>, Vec<_>) =
            names.iter().partition(|it| 2 * counts[*it] >= samples);
        let mend = "name the extensions to read in `columns`, such as [\"jpg;png\", \"cls\"]";
        if common.is_empty() {
            return Err(table.key.error(format!(
                "no extension is common to half of the samples, which have {all}; {mend}"
            )));
        }
        if !rare.is_empty() {
            let rare = Tally::from_iter(rare);
            warnings.push(format!("passed over extensions that few samples have: {rare}; {mend}"));
        }
        Ok(common.into_iter().map(|name: &str| vec![name.into()]).collect())
    }
}

impl Format for Tar {
    const NAME: &str = "tar 1";
    const KEYS: &[&str] = &["columns", "decode", "max_file_size"];
    const SHELL: Shell = Shell::Compression;

    type Summary = Vec<Extension>;
    type Schema = Vec<Column>;
    type Scratch = Vec<u8>;

    fn new(table: &Table) -> Result<Tar, SpecError> {
        let split = |any: &String| {
            any.split(';').map(|it| it.trim_start_matches('.').to_lowercase()).collect()
        };
        let columns: Option<Vec<Vec<String>>> =
            columns(table)?.map(|columns| columns.iter().map(split).collect());
        let mut names: Vec<_> = columns.iter().flatten().map(|any| &any[0]).collect();
        names.sort();
        if let Some([name, _]) = names.array_windows().find(|[a, b]| a == b) {
            return Err(table.key.child("columns").error(format!("{name:?} is in the list twice")));
        }
        let bytes = table.or("max_file_size", DEFAULT_MAX_FILE_SIZE, Entry::size)?;
        let limit = Limit { bytes, key: Some("source.max_file_size") };
        Ok(Tar { columns, decodes: table.or("decode", true, Entry::bool)?, limit })
    }

    fn is_data(name: &str) -> bool {
        has_ending(name, &[".tar", ".tgz", ".tzst"])
    }

    fn scan(&self, input: &mut Input<'_>) -> Result<Scan<Vec<Extension>>, Fault> {
        scan::shard(self, input)
    }

    fn schema(
        &self,
        table: &Table,
        shards: &[Shard<Vec<Extension>>],
        warnings: &mut Vec<String>,
    ) -> Result<(Vec<Field>, Vec<Column>), SpecError> {
        let column = |extensions: Vec<String>| {
            let (name, coding) = (extensions[0].as_str(), self.coding(&extensions[0]));
            let field = match coding {
                Coding::Bytes => Field::bytes(name),
                Coding::Text => Field::text(name),
                Coding::Json => Field::json(name),
                Coding::Integer => Field::fixed(name, DType::I64, &[]),
                Coding::Npy => {
                    let (all, mut array) = (shards.iter().flat_map(|shard| &shard.summary), None);
                    let own = all.filter(|extension| extensions.contains(&extension.name));
                    own.filter_map(|it| it.array.clone()).for_each(|it| widen(&mut array, it));
                    let (dtype, shape) = array.ok_or_else(|| {
                        table.key.error(format!(
                            "no member with the extension {name:?} is an array of numbers; leave \
                             it out of `columns`, or set decode = false"
                        ))
                    })?;
                    Field::array(name, dtype, shape)
                }
            };
            Ok((field, Column { extensions, coding }))
        };
        self.columns(table, shards, warnings)?.into_iter().map(column).collect()
    }

    fn read(
        &self,
        at: At<'_, Tar>,
        content: Content<'_>,
        scratch: &mut Vec<u8>,
        row: usize,
        rows: &mut dyn Rows,
    ) -> Result<(), Fault> {
        let record = record(at);
        for (field, Column { extensions, coding }) in at.catalog.schema.iter().enumerate() {
            if !rows.wants(field) {
                continue;
            }
            let with = |wanted: &String| {
                let mut members = record.members();
                members.find(|member| at.summary[usize::from(member.extension)].name == *wanted)
            };
            let key = record.key();
            let Some(member) = extensions.iter().find_map(with) else {
                let (key, wanted) = (super::report::text(key), extensions.join(" or ."));
                return Err(format!("the shard has no member {key}.{wanted}").into());
            };
            let read = self.limit.admit(member.size).map_err(Fault::from).and_then(|size| {
                if *coding == Coding::Bytes {
                    return Ok(content.read_at(rows.row(row, field, &[size])?, member.offset)?);
                }
                let bytes = content.get(member.offset, size, &mut *scratch)?;
                decode(bytes, *coding, &at.catalog.fields[field], (row, field), rows)
            });
            read.map_err(|fault| match fault {
                Fault::Data(why) => {
                    let extension = &at.summary[usize::from(member.extension)].name;
                    format!("in the member {}.{extension}, {why}", super::report::text(key)).into()
                }
                named => named,
            })?;
        }
        Ok(())
    }

    fn request(&self, at: At<'_, Tar>, file: &File) {
        for member in record(at).members() {
            let extension = &at.summary[usize::from(member.extension)].name;
            if at.catalog.schema.iter().any(|column| column.extensions.contains(extension)) {
                file.request(member.offset..member.offset.saturating_add(member.size));
            }
        }
    }

    fn name(&self, at: At<'_, Tar>) -> String {
        format!("sample {}", super::report::shown(record(at).key()))
    }
}

fn record<'a>(at: At<'a, Tar>) -> Record<'a> {
    Record::new(Packed::new(at.table).get(at.row as usize).unwrap_or_default())
}

fn decode(
    bytes: &[u8],
    coding: Coding,
    declared: &Field,
    (row, field): (usize, usize),
    rows: &mut dyn Rows,
) -> Result<(), Fault> {
    if coding == Coding::Npy {
        let (header, shape) = Header::of_any_rank(bytes, bytes.len() as u64)?;
        if header.dtype != declared.dtype || !declared.admits(&shape) {
            let (dtype, rank) = (declared.dtype, declared.shape.len());
            let found = format!("it has {} of shape {shape:?}", header.dtype);
            return Err(
                format!("{found}, but the first such member has {dtype} on {rank} axes").into()
            );
        }
        npy::arrange(&header, &bytes[header.start..header.end], rows.row(row, field, &shape)?);
        return Ok(());
    }
    let text = str::from_utf8(bytes).map_err(|error| {
        format!("it is not UTF-8 ({error}); decode = false gives the members' bytes")
    })?;
    let text = text.strip_prefix('\u{feff}').unwrap_or(text);
    if coding == Coding::Integer {
        let why = "it is not an integer; decode = false gives the members' bytes";
        return Ok(rows.set::<i64>(row, field, text.trim().parse().map_err(|_| why)?)?);
    }
    if coding == Coding::Json {
        super::text::json::check(text)?;
    }
    rows.row(row, field, &[text.len()])?.copy_from_slice(text.as_bytes());
    Ok(())
}
