//! Finding the rows of a JSONL file, and what their keys hold.

use ringfeed_protocol::human_size;

use super::Jsonl;
use super::keys::{Keys, MAX_BYTES};
use crate::sources::shards::{Fault, Input, Scan};
use crate::sources::text::columns::MAX_COLUMNS;
use crate::sources::text::json::{Flaw, Parser, Shape};
use crate::sources::text::places::Places;
use crate::sources::text::survey::{Class, Element, Seen, Survey};
use crate::sources::text::window::Window;
use crate::sources::text::{is_blank, utf8};

/// A file is judged after this many rows, and at its end.
const TRIAL: u64 = 1000;

const MEND: &str = "JSONL has one whole object on each line, which `jq -c` writes";

#[inline]
fn classify(parser: &mut Parser<'_>) -> Result<(Class, Shape), Flaw> {
    let class = match parser.peek() {
        b'"' => Class::Text,
        b'n' => Class::Null,
        _ => {
            let (mut least, mut most, mut has_nulls) = (Element::Float, Element::Bool, false);
            let shape = parser.grid(|scalar| {
                let Some(scalar) = scalar else {
                    has_nulls = true;
                    return true;
                };
                (least, most) = (least.min(Element::of(scalar)), most.max(Element::of(scalar)));
                least > Element::Bool || most == Element::Bool
            });
            match shape {
                Some(shape) if *shape == [0] => return Ok((Class::EmptyList, Shape::default())),
                Some(shape) => {
                    let element = if least > most { Element::Int } else { most };
                    let class = if has_nulls { Class::Holed } else { Class::Grid };
                    return Ok((class(element, shape.len() as u8), shape));
                }
                None => Class::Nested,
            }
        }
    };
    parser.value().map(|_| (class, Shape::default()))
}

/// What a file with this start is, if it is one JSON text.
fn document(lead: &[u8]) -> Option<&'static str> {
    let lead = lead.trim_ascii_start();
    let mut parser = Parser::new(lead);
    match lead {
        [b'[', ..] => Some("it is one JSON array, or its rows are arrays"),
        [b'{', ..] => {
            let first = parser.value().map_or(lead, |value| &lead[value]);
            let is_open = lead[1..].iter().find(|&&byte| byte != b' ');
            let is_spread = parser.finish().is_ok() && first.contains(&b'\n');
            (is_spread || matches!(is_open, Some(b'\n' | b'\r')))
                .then_some("it is JSON that spreads an object over several lines")
        }
        _ => None,
    }
}

/// Refuses a file that is no JSONL at all.
fn judge(places: &Places, document: Option<&str>) -> Result<(), Fault> {
    match (&places.first_bad, document) {
        (_, Some(what)) if 2 * places.bad_rows > places.rows() => {
            Err(format!("{what}; {MEND}").into())
        }
        (Some((line, why)), _) if places.bad_rows == places.rows() => {
            Err(format!("none of its first rows can be read; at line {line}, {why}").into())
        }
        _ => Ok(()),
    }
}

pub fn file(jsonl: &Jsonl, input: &mut Input<'_>) -> Result<Scan<Survey>, Fault> {
    let (mut window, mut places) = (Window::new(input, jsonl.limit)?, Places::default());
    let lead = window.ahead();
    let document = document(lead.strip_prefix("\u{feff}".as_bytes()).unwrap_or(lead));
    window.require_text().map_err(|fault| match document {
        Some(what) if window.ahead().len() > jsonl.limit => {
            format!("{fault}. But {what}; {MEND}").into()
        }
        _ => fault,
    })?;
    let mut keys = Keys::of(jsonl.columns.iter().flatten());
    let wanted = jsonl.columns.as_ref().map_or(MAX_COLUMNS, Vec::len);
    // A row's values count only if all of it is sound. Of a repeated key, the last one does.
    let (mut values, mut met) = (Vec::<Option<(Class, Shape)>>::new(), Vec::new());
    let mut columns = Vec::<Seen>::new();
    while let Some(record) = window.next_line()? {
        if is_blank(record.bytes) {
            continue;
        }
        let (text, mut is_full) = (utf8(record.bytes), false);
        places.add(record, text.is_ok());
        let read = text.and_then(|_| {
            keys.walk(record.bytes, |parser, number| {
                is_full |= number.is_none();
                let Some(number) = number.filter(|&number| number < wanted) else {
                    return parser.value().map(drop);
                };
                if number >= values.len() {
                    values.resize(number + 1, None);
                }
                if values[number].replace(classify(parser)?).is_none() {
                    met.push(number);
                }
                Ok(())
            })
        });
        if is_full && jsonl.columns.is_none() {
            return Err(format!(
                "by line {} it has more than {MAX_COLUMNS} different keys or {} of them, which is \
                 the limit; name those to read in `columns`",
                record.line,
                human_size(MAX_BYTES as u64)
            )
            .into());
        }
        columns.resize_with(values.len(), Seen::default);
        for number in met.drain(..) {
            if let Some((class, shape)) = values[number].take().filter(|_| read.is_ok()) {
                columns[number].add(class, &shape, record.line);
            }
        }
        read.unwrap_or_else(|why| places.blame(record.line, || why));
        if places.rows() == TRIAL {
            judge(&places, document)?;
        }
    }
    judge(&places, document)?;

    let mut names = keys.names.iter().map(|name| String::from_utf8_lossy(name).into_owned());
    let others = names.clone().skip(wanted).collect();
    columns.iter_mut().zip(&mut names).for_each(|(seen, name)| seen.name = name);
    columns.retain(|seen| !seen.counts.is_empty());
    let survey = Survey { rows: places.rows() - places.bad_rows, columns, others };
    Ok(places.finish(survey, Vec::new()))
}
