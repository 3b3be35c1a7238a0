//! Finding the rows of a CSV file, and what their cells hold.

use std::collections::HashSet;

use super::head::{self, Head};
use super::split::{QUOTES_MEND, Split};
use super::{Csv, Summary, cell};
use crate::sources::report::Tally;
use crate::sources::shards::{Fault, Input, Scan, has_ending};
use crate::sources::text::columns::MAX_COLUMNS;
use crate::sources::text::places::Places;
use crate::sources::text::survey::{Class, Seen, Survey};
use crate::sources::text::window::Window;
use crate::sources::text::{counted, is_blank, utf8};

/// What pandas and `datasets` call the index that pandas writes with no name.
const INDEX: &str = "Unnamed: 0";

/// Rows of one kind that are no samples.
#[derive(Default)]
struct Passed {
    rows: u64,
    first: Option<u64>,
}

impl Passed {
    fn add(&mut self, line: u64) {
        self.rows += 1;
        self.first.get_or_insert(line);
    }

    fn warning(&self, what: &str) -> Option<String> {
        let rows = counted(self.rows, "row");
        self.first.map(|line| format!("passed over {rows} {what}, first line {line}"))
    }
}

/// The columns to read, with no counts yet, and the places of those that have no name and so must
/// stay empty.
fn select(csv: &Csv, head: &Head) -> Result<(Survey, Vec<usize>), String> {
    let wanted: Option<HashSet<&str>> =
        csv.columns.as_ref().map(|names| names.iter().map(String::as_str).collect());
    let (mut columns, mut others, mut unnamed) = (Vec::new(), Tally::default(), Vec::new());
    let mut met = HashSet::new();
    for (position, name) in head.names.iter().enumerate() {
        let name = if position == 0 && name.is_empty() { INDEX } else { name };
        if name.is_empty() {
            unnamed.push(position);
        } else if wanted.as_ref().is_some_and(|wanted| !wanted.contains(name)) {
            others.add(name);
        } else if met.insert(name) {
            columns.push(Seen { name: name.into(), position, counts: Vec::new() });
        } else {
            let line = head.line.unwrap_or(0);
            return Err(format!(
                "the header at line {line} has {name:?} twice. Give the columns' `names`, with \
                 skip_rows = {line} if that line is no row, or leave this one out of `columns`"
            ));
        }
    }
    if columns.len() > MAX_COLUMNS {
        return Err(format!(
            "it has more than {MAX_COLUMNS} columns, which is the limit; name those to read in \
             `columns`"
        ));
    }
    if wanted.is_some_and(|wanted| wanted.len() == columns.len()) {
        unnamed.clear();
    }
    Ok((Survey { rows: 0, columns, others }, unnamed))
}

/// Whether every column of numbers has a number for its name, other than its position.
fn lacks_header(columns: &[Seen], point: u8) -> bool {
    let is_numbers =
        |seen: &&Seen| 2 * seen.rows(|it| matches!(it, Class::Grid(..))) > seen.rows(|_| true);
    let numbers = || columns.iter().filter(is_numbers).filter(|seen| seen.name != INDEX);
    let is_position =
        |seen: &Seen| seen.name.parse().is_ok_and(|it: usize| seen.position.wrapping_sub(it) <= 1);
    numbers().all(|seen| cell::scalar(seen.name.as_bytes(), point).is_some())
        && !numbers().all(is_position)
}

pub fn file(csv: &Csv, input: &mut Input<'_>) -> Result<Scan<Summary>, Fault> {
    let is_tsv = has_ending(&input.file.object.path.to_string_lossy().to_lowercase(), &[".tsv"]);
    let (mut window, mut places) = (Window::new(input, csv.limit)?, Places::default());
    window.require_text()?;
    let head = head::read(csv, &mut window, if is_tsv { b'\t' } else { b',' })?;
    let ((mut survey, unnamed), width) = (select(csv, &head)?, head.names.len());
    let (mut split, mut empty, mut headers) =
        (Split::default(), Passed::default(), Passed::default());
    while let Some(record) =
        window.record(|ahead| (split.read(ahead, head.dialect, width), split.breaks))?
    {
        let (bytes, line) = (record.bytes, record.line);
        if split.is_empty {
            if split.count > 1 {
                empty.add(line);
            }
            continue;
        }
        if let Some(flaw) = split.flaw.filter(|_| split.breaks > 0) {
            return Err(format!(
                "in the row from line {line} to line {}, {flaw}, so the rows there cannot be told \
                 apart; {QUOTES_MEND}",
                line + split.breaks
            )
            .into());
        }
        let (sound, cells) = (split.check(width), &split.cells);
        let is_header = cells
            .iter()
            .zip(&head.names)
            .all(|(cell, name)| cell.raw(bytes).trim_ascii() == name.as_bytes());
        if is_header && sound.is_ok() && width > 1 {
            headers.add(line);
            continue;
        }
        let is_utf8 = str::from_utf8(bytes).is_ok();
        places.add(record, is_utf8);
        if let Err(why) = sound {
            places.blame(line, || why);
            continue;
        }
        if let Some(position) = unnamed.iter().find(|&&at| !is_blank(cells[at].raw(bytes))) {
            return Err(format!(
                "column {} has a value at line {line}, but no name in the header at line {}. If a \
                 title stands above the header, set skip_rows = {}; otherwise name the columns to \
                 read in `columns`",
                position + 1,
                head.line.unwrap_or(0),
                line - 1
            )
            .into());
        }
        survey.rows += 1;
        for seen in &mut survey.columns {
            seen.add(cell::classify(cells[seen.position].raw(bytes), csv.point), &[], line);
        }
        if !is_utf8 {
            let mut own = survey.columns.iter().map(|seen| utf8(cells[seen.position].raw(bytes)));
            own.find_map(Result::err).into_iter().for_each(|why| places.blame(line, || why));
        }
    }
    if let Some((line, why)) = places.first_bad.as_ref().filter(|_| survey.rows == 0) {
        return Err(format!("none of its rows can be read; at line {line}, {why}").into());
    }

    let suspect = head.line.filter(|_| lacks_header(&survey.columns, csv.point)).map(|line| {
        format!(
            "line {line} is taken as the header but looks like a row; if it is one, give `names`"
        )
    });
    let warnings =
        [empty.warning("of separators alone"), headers.warning("like the header"), suspect];
    let summary = Summary { survey, dialect: head.dialect, width };
    Ok(places.finish(summary, warnings.into_iter().flatten().collect()))
}
