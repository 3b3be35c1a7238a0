//! Choosing the columns of `jsonl` and `csv` and their types, from the spec and all files' surveys.

use std::collections::{HashMap, HashSet};

use ringfeed_array::Number;
use ringfeed_protocol::printable;
use ringfeed_protocol::spec::{Entry, SpecError, Table};
use ringfeed_source::{DType, Field};
use serde_json::Value;

use super::column::Column;
use super::counted;
use super::survey::{Class, Element, Seen, Survey, Type};
use crate::files::Object;
use crate::sources::report::Tally;
use crate::sources::widen;

/// The most columns that a source may read.
pub const MAX_COLUMNS: usize = 4096;

/// The most warnings about columns.
const MAX_WARNINGS: usize = 20;

/// Floats among over this many times more integers get a warning.
const RARE_FLOATS: u64 = 100;

const TYPES: &[(&str, Type)] = &[
    ("bool", Type::Numbers(DType::Bool, 0)),
    ("int64", Type::Numbers(DType::I64, 0)),
    ("float64", Type::Numbers(DType::F64, 0)),
    ("text", Type::Text),
    ("json", Type::Json),
];

/// The key `columns`. The keys `types` and `fill` are checked too, before any file is scanned.
pub fn wanted(table: &Table) -> Result<Option<Vec<String>>, SpecError> {
    by_column(table, "types")?.values().try_for_each(|entry| entry.choice(TYPES).map(drop))?;
    by_column(table, "fill")?;
    match crate::sources::columns(table)? {
        Some(names) if names.len() > MAX_COLUMNS => {
            Err(table.key.child("columns").error(format!("the limit is {MAX_COLUMNS} columns")))
        }
        names => Ok(names),
    }
}

fn by_column<'a>(table: &Table<'a>, key: &str) -> Result<HashMap<&'a str, Entry<'a>>, SpecError> {
    Ok(table.maybe(key, Entry::table)?.iter().flat_map(Table::entries).collect())
}

/// What is known of all the files.
struct Chooser<'a> {
    table: &'a Table<'a>,
    files: &'a [(&'a Object, &'a Survey)],
    /// The type that holds every value: JSON in `jsonl`, and text in `csv`.
    any: Type,
    types: HashMap<&'a str, Entry<'a>>,
    fills: HashMap<&'a str, Entry<'a>>,
    rows: u64,
    warnings: Vec<String>,
}

/// The fields, and how each is read.
pub fn choose<'a>(
    table: &'a Table<'a>,
    files: &'a [(&'a Object, &'a Survey)],
    any: Type,
    warnings: &mut Vec<String>,
) -> Result<(Vec<Field>, Vec<Column>), SpecError> {
    let (types, fills) = (by_column(table, "types")?, by_column(table, "fill")?);
    let rows = files.iter().map(|(_, survey)| survey.rows).sum();
    let mut chooser = Chooser { table, files, any, types, fills, rows, warnings: Vec::new() };
    let chosen = chooser.select()?.into_iter().map(|seen| chooser.column(seen)).collect();
    let more = chooser.warnings.len().saturating_sub(MAX_WARNINGS);
    warnings.extend(chooser.warnings.iter().take(MAX_WARNINGS).map(|it| printable(it)));
    warnings.extend((more > 0).then(|| format!("{more} more warnings about columns are left out")));
    chosen
}

impl Chooser<'_> {
    /// Every column of every file, in the order met.
    fn merge(&self) -> Result<Vec<Seen>, SpecError> {
        let (mut all, mut positions) = (Vec::new(), HashMap::new());
        for (shard, (object, survey)) in self.files.iter().enumerate() {
            for seen in &survey.columns {
                let position = *positions.entry(&seen.name).or_insert_with(|| {
                    all.push(Seen { name: seen.name.clone(), ..Seen::default() });
                    all.len() - 1
                });
                all[position].merge(seen, shard);
            }
            if all.len() > MAX_COLUMNS {
                return Err(self.table.key.error(format!(
                    "the files up to {object} have more than {MAX_COLUMNS} columns, which is the \
                     limit; name those to read in `columns`"
                )));
            }
        }
        Ok(all)
    }

    fn select(&mut self) -> Result<Vec<Seen>, SpecError> {
        let mut all = self.merge()?;
        let mut names: Tally = all.iter().map(|seen| &seen.name).collect();
        let (first, survey) = self.files.iter().find(|it| it.1.rows > 0).unwrap_or(&self.files[0]);
        names.merge(survey.others.clone());
        let absent = |name: &str| format!("no row has the column {name:?}; {first} has {names}");
        let chosen = match wanted(self.table)? {
            Some(wanted) => {
                let mut all: HashMap<_, _> =
                    all.into_iter().map(|it| (it.name.clone(), it)).collect();
                let take = |name: String| match all.remove(&name) {
                    Some(seen) => Ok(seen),
                    None if self.fills.contains_key(&*name) => Ok(Seen { name, ..Seen::default() }),
                    None => Err(self.table.key.child("columns").error(absent(&name))),
                };
                wanted.into_iter().map(take).collect::<Result<_, _>>()?
            }
            None => {
                let is_rare = |seen: &mut Seen| {
                    let is_named =
                        [&self.types, &self.fills].map(|it| it.contains_key(&*seen.name));
                    self.any == Type::Json
                        && 2 * seen.rows(|_| true) < self.rows
                        && is_named == [false; 2]
                };
                let rare: Tally = all.extract_if(.., is_rare).map(|seen| seen.name).collect();
                let mend = "name those to read in `columns`, with a value in `fill`";
                if all.is_empty() {
                    let why = format!("no column is in half of the rows of {first}; {mend}");
                    return Err(self.table.key.error(why));
                }
                if rare.count() > 0 {
                    self.warnings
                        .push(format!("passed over keys that few rows have: {rare}; {mend}"));
                }
                all
            }
        };
        let known: HashSet<_> = chosen.iter().map(|seen| seen.name.as_str()).collect();
        let unknown = self.types.iter().chain(&self.fills).filter(|it| !known.contains(it.0));
        match unknown.min_by_key(|(name, _)| **name) {
            Some((_, entry)) => {
                let read: Tally = chosen.iter().map(|seen| &seen.name).collect();
                Err(entry.error(format!("no such column is read, only {read}")))
            }
            None => Ok(chosen),
        }
    }

    /// Such as "3 rows, first line 7 of a.csv".
    fn place(&self, (rows, (shard, line)): (u64, (usize, u64))) -> String {
        format!("{}, first line {line} of {}", counted(rows, "row"), self.files[shard].0)
    }

    fn infer(&mut self, seen: &Seen, fill: Option<&Entry>) -> Result<Type, SpecError> {
        let Some(mut kind) = seen.commonest() else {
            let has_lists = seen.rows(|class| class == Class::EmptyList) > 0;
            return Ok(fill.filter(|_| !has_lists).map_or(self.any, type_of_fill));
        };
        let (name, any) = (&seen.name, self.any);
        let mut warn = Vec::new();
        if kind == Type::Json && any == Type::Text {
            warn.push("is read as text, because int64 cannot hold its integers".into());
            kind = any;
        } else if kind != any
            && let Some(others) =
                seen.find(|class| class != Class::Null && !seen.agrees(class, kind))
        {
            let place = self.place(others);
            if seen.are_strays(others.0) {
                warn.push(format!("is {kind}, which cannot hold the values in {place}"));
            } else {
                warn.push(format!("is read as {any}, because it is not {kind} in {place}"));
                kind = any;
            }
        }
        if let Type::Numbers(_, rank) = kind {
            let find = |element| seen.find(|class| class == Class::Grid(element, rank));
            if let Some(marked) = find(Element::Marked).filter(|it| !seen.are_strays(it.0)) {
                return Err(self.table.key.error(format!(
                    "the column {name:?} has numbers with another decimal mark, or with marks \
                     between thousands, in {}; set `decimal` to the file's decimal mark, \",\" or \
                     \".\", or set types = {{ {name:?} = \"text\" }}",
                    self.place(marked)
                )));
            }
            if let Some(padded) = find(Element::Padded) {
                warn.push(format!("is {kind}, and loses leading zeros in {}", self.place(padded)));
            }
            let integers = find(Element::Int).map_or(0, |it| it.0);
            if let Some(floats) = find(Element::Float).filter(|it| it.0 * RARE_FLOATS <= integers) {
                warn.push(format!("is {kind} only because of {}", self.place(floats)));
            }
        }
        let say = |what: String| format!("the column {name:?} {what}; source.types sets its type");
        self.warnings.extend(warn.into_iter().map(say));
        Ok(kind)
    }

    fn column(&mut self, seen: Seen) -> Result<(Field, Column), SpecError> {
        let (name, fill) = (seen.name.clone(), self.fills.get(&*seen.name).cloned());
        let seen = &seen.settled(fill.as_ref().is_some_and(|entry| entry.number().is_ok()));
        let forced = self.types.get(&*name).map(|entry| entry.choice(TYPES)).transpose()?;
        let kind = match (forced, seen.commonest()) {
            (Some(Type::Numbers(dtype, _)), Some(Type::Numbers(_, rank))) => {
                Type::Numbers(dtype, rank)
            }
            (Some(kind), _) => kind,
            (None, _) => self.infer(seen, fill.as_ref())?,
        };
        let mut field = match kind {
            Type::Text => Field::text(&name),
            Type::Json => Field::json(&name),
            Type::Numbers(dtype, _) => Field::array(&name, dtype, extents(seen, kind)),
        };
        let is_all_null = seen.rows(|class| class != Class::Null) == 0;
        let keeps_nulls = kind == self.any
            && fill.is_none()
            && (kind == Type::Text || forced.is_some() || is_all_null);
        let nulls = seen.find(|class| class == Class::Null).filter(|_| !keeps_nulls);
        let lacking = self.rows.saturating_sub(seen.rows(|_| true)) + nulls.map_or(0, |it| it.0);
        if fill.is_none() && lacking > 0 {
            self.warnings.push(format!(
                "the column {name:?} has no value in {}; source.fill gives a value to stand in",
                counted(lacking, "row")
            ));
        }
        let is_forced = forced.is_some();
        let mut column = Column { name, kind, is_forced, fill: None, item: None, keeps_nulls };
        if let Some(entry) = fill {
            let wanted = format!("{kind}, which is the column's type unless `types` sets another");
            column.set_fill(&entry, &mut field).ok_or_else(|| entry.expected(wanted))?;
        }
        Ok((field, column))
    }
}

/// The extents in which the column's lists agree.
fn extents(seen: &Seen, kind: Type) -> Vec<Option<usize>> {
    let Type::Numbers(dtype, rank) = kind else { return Vec::new() };
    let mut own = seen.counts.iter().filter(|count| {
        matches!(count.class, Class::Grid(element, axes)
            if axes == rank && (element == Element::Bool) == (dtype == DType::Bool))
    });
    let mut shape = own.next().map_or(vec![None; rank.into()], |count| count.shape.clone());
    own.for_each(|count| widen(&mut shape, count.shape.iter().copied()));
    if seen.rows(|class| class == Class::EmptyList) > 0 {
        widen(&mut shape, [Some(0)]);
    }
    shape
}

fn type_of_fill(entry: &Entry) -> Type {
    match (entry.value, entry.number()) {
        (Value::Bool(_), _) => Type::Numbers(DType::Bool, 0),
        (_, Ok(Number::Int(_))) => Type::Numbers(DType::I64, 0),
        (_, Ok(Number::Float(_))) => Type::Numbers(DType::F64, 0),
        (Value::String(_), _) => Type::Text,
        _ => Type::Json,
    }
}
