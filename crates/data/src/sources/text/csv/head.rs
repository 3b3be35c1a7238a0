//! The top of a file: the lines to skip, the delimiter and the header.

use super::Csv;
use super::split::{Cell, Dialect, Split};
use crate::sources::shards::Fault;
use crate::sources::text::window::{Window, line_end};
use crate::sources::text::{counted, utf8};

const DELIMITERS: [u8; 4] = *b",\t;|";

/// The records from which a file's delimiter and width are told.
const TRIAL: usize = 100;

/// The most columns in a file, read or not.
const MAX_WIDTH: usize = 1 << 16;

pub struct Head {
    pub dialect: Dialect,
    pub names: Vec<String>,
    /// The header's, if there is one.
    pub line: Option<u64>,
}

/// How the first records look with one delimiter.
struct Trial {
    delimiter: u8,
    /// The line and the width of each, which is 0 where quotes are out of place.
    records: Vec<(u64, usize)>,
    /// The header's width and the commonest.
    own: usize,
    usual: usize,
}

impl Trial {
    fn new(window: &Window<'_>, dialect: Dialect, names: Option<usize>) -> Trial {
        let (mut rest, mut line) = (window.ahead(), window.line);
        let (mut split, mut records) = (Split::default(), Vec::new());
        while !rest.is_empty() && records.len() < TRIAL {
            let len = split.read(rest, dialect, 0);
            let is_cut = len == rest.len() && !window.is_last && !records.is_empty();
            if !split.is_empty && !is_cut {
                records.push((line, if split.flaw.is_some() { 0 } else { split.count }));
            }
            let end = if rest[len..].starts_with(b"\r\n") { 2 } else { 1 };
            (rest, line) = (rest.get(len + end..).unwrap_or_default(), line + split.breaks + 1);
        }
        let own = names.or(records.first().map(|it| it.1)).unwrap_or(0);
        let mut trial = Trial { delimiter: dialect.delimiter, records, own, usual: own };
        let widths = trial.records.iter().map(|it| it.1).filter(|&width| width > 0);
        let rank = |&width: &usize| (trial.count(width), width == own && own > 1, width);
        trial.usual = widths.max_by_key(rank).unwrap_or(own);
        trial
    }

    fn count(&self, width: usize) -> usize {
        self.records.iter().filter(|it| it.1 == width).count()
    }

    /// How well the delimiter suits, unless it splits neither the header nor half of the rows.
    fn merit(&self) -> Option<(bool, usize, usize)> {
        let support = if self.usual > 1 { self.count(self.usual) } else { 0 };
        let splits_header = self.own > 1 && self.count(self.own) > 0;
        (splits_header || support > 1 && 2 * support >= self.records.len()).then_some((
            splits_header && self.own == self.usual,
            support,
            self.usual,
        ))
    }

    /// Refuses a header that most rows disagree with.
    fn check(&self, has_names: bool) -> Result<(), Fault> {
        let [first, usual] =
            [self.own, self.usual].map(|width| self.records.iter().find(|it| it.1 == width));
        let Some((line, _)) = usual.filter(|_| self.own != self.usual && self.own > 0) else {
            return Ok(());
        };
        let (own, delimiter) = (self.own as u64, char::from(self.delimiter).to_string());
        let rows = format!(
            "with the delimiter {delimiter:?}, most rows have {}, from line {line} on",
            counted(self.usual as u64, "cell")
        );
        let mend = "if the delimiter is another, set `delimiter`";
        match first {
            _ if has_names => Err(format!("{rows}, but `names` has {own}; {mend}").into()),
            Some((header, _)) if self.count(self.usual) > 1 => Err(format!(
                "{rows}, but line {header} has {own}. If a title stands above the header, set \
                 skip_rows = {}; {mend}; if the header is wrong, skip it and give `names`",
                line - 1
            )
            .into()),
            _ => Ok(()),
        }
    }
}

/// The delimiter that Excel's first line `sep=;` names.
fn declared(line: &[u8]) -> Option<u8> {
    match line.strip_prefix(b"\"").map_or(Some(line), |inner| inner.strip_suffix(b"\""))? {
        [b's' | b'S', b'e' | b'E', b'p' | b'P', b'=', byte] if super::may_delimit(*byte) => {
            Some(*byte)
        }
        _ => None,
    }
}

fn dialect(csv: &Csv, window: &mut Window<'_>, usual: u8) -> Result<Dialect, Fault> {
    let ahead = window.ahead();
    let declared = declared(&ahead[..line_end(ahead).unwrap_or(ahead.len())]);
    if declared.is_some() {
        window.next_line()?;
        window.seek()?;
    }
    let with = |delimiter| Dialect { delimiter, has_quotes: csv.has_quotes };
    let names = csv.names.as_ref().map(Vec::len);
    let trial = |delimiter| Trial::new(window, with(delimiter), names);
    let chosen = match csv.delimiter.or(declared).or((names == Some(1)).then_some(usual)) {
        Some(delimiter) => trial(delimiter),
        None => {
            let mut trials: Vec<_> =
                DELIMITERS.map(trial).into_iter().filter(|it| it.merit().is_some()).collect();
            trials.sort_by_cached_key(Trial::merit);
            if let [.., a, b] = &trials[..]
                && a.merit() == b.merit()
            {
                let [a, b] = [a, b].map(|trial| char::from(trial.delimiter).to_string());
                return Err(
                    format!("both {a:?} and {b:?} may be its delimiter; set `delimiter`").into()
                );
            }
            trials.pop().unwrap_or_else(|| trial(usual))
        }
    };
    chosen.check(names.is_some()).map(|()| with(chosen.delimiter))
}

/// Reads up to the first row. `usual` is the delimiter of a file with one column.
pub fn read(csv: &Csv, window: &mut Window<'_>, usual: u8) -> Result<Head, Fault> {
    while window.seek()? && window.line <= csv.skip_rows {
        window.next_line()?;
    }
    let dialect = dialect(csv, window, usual)?;
    if let Some(names) = &csv.names {
        return Ok(Head { dialect, names: names.clone(), line: None });
    }
    let mut split = Split::default();
    loop {
        let measure = |ahead: &[u8]| (split.read(ahead, dialect, MAX_WIDTH), split.breaks);
        let Some(record) = window.record(measure)? else {
            return Ok(Head { dialect, names: Vec::new(), line: None });
        };
        if split.is_empty {
            continue;
        }
        let (line, mut scratch) = (record.line, Vec::new());
        let blame = |why| format!("in the header at line {line}, {why}");
        if split.count > MAX_WIDTH {
            return Err(blame(format!(
                "there are more than {MAX_WIDTH} columns, which is the limit"
            ))
            .into());
        }
        split.check(split.count).and(utf8(record.bytes)).map_err(blame)?;
        let name = |cell: &Cell| {
            String::from_utf8_lossy(cell.text(record.bytes, &mut scratch).trim_ascii()).into()
        };
        return Ok(Head {
            dialect,
            names: split.cells.iter().map(name).collect(),
            line: Some(line),
        });
    }
}
