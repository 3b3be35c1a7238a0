//! Lines that fit a width, and numbers for people.

use ringfeed_protocol::printable;
use unicode_width::{UnicodeWidthChar, UnicodeWidthStr};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Tone {
    Plain,
    Heading,
    Faint,
    Good,
    Bad,
}

/// Everything shown is one of these, so no name can drive the terminal.
pub struct Line {
    pub tone: Tone,
    pub text: String,
}

impl Line {
    pub fn new(tone: Tone, text: impl AsRef<str>) -> Line {
        Line { tone, text: printable(text.as_ref().trim_end()) }
    }
}

/// As much of the start of `text` as fits in `width` columns.
pub fn clip(text: &str, width: usize) -> &str {
    let mut used = 0;
    let beyond = text.char_indices().find(|(_, character)| {
        used += character.width().unwrap_or(0);
        used > width
    });
    beyond.map_or(text, |(at, _)| &text[..at])
}

/// A name in at most `width` columns. It loses its middle, since paths differ at their ends.
pub fn shorten(name: &str, width: usize) -> String {
    let name = printable(name);
    if name.width() <= width {
        return name;
    }
    let (head, backwards) = (clip(&name, width / 3), String::from_iter(name.chars().rev()));
    let tail = clip(&backwards, width.saturating_sub(head.width() + 2));
    format!("{head}..{}", String::from_iter(tail.chars().rev()))
}

/// `text` after `label`, broken between words. Later lines are indented, where there is room.
pub fn paragraph(tone: Tone, label: &str, text: &str, width: usize) -> Vec<Line> {
    let indent = " ".repeat(if width >= 4 * label.len() { label.len() } else { 1 });
    let (mut lines, mut line) = (Vec::new(), label.to_owned());
    for word in printable(text).split(' ') {
        if line.width() + word.width() > width && !line.trim().is_empty() {
            lines.push(Line::new(tone, std::mem::replace(&mut line, indent.clone())));
        }
        line.extend([word, " "]);
    }
    lines.push(Line::new(tone, line));
    lines
}

/// Rows of cells, each column as wide as its widest. The last `left` columns are aligned left.
pub fn align(rows: &[Vec<String>], left: usize) -> Vec<String> {
    let columns = rows.first().map_or(0, Vec::len);
    let widest = |column: usize| rows.iter().map(|row| row[column].width()).max().unwrap_or(0);
    let widths = Vec::from_iter((0..columns).map(widest));
    let cell = |(column, cell): (usize, &String)| {
        let gap = " ".repeat(widths[column] - cell.width());
        if column + left < columns { format!("{gap}{cell}") } else { format!("{cell}{gap}") }
    };
    rows.iter().map(|row| Vec::from_iter(row.iter().enumerate().map(cell)).join("  ")).collect()
}

pub fn percent(share: f64) -> String {
    format!("{:.0}%", 100.0 * share)
}

pub fn rate(rate: f64) -> String {
    match rate {
        1e6.. => format!("{:.2}M", rate / 1e6),
        1e4.. => format!("{:.1}k", rate / 1e3),
        0.05..10.0 => format!("{rate:.1}"),
        _ => format!("{rate:.0}"),
    }
}

pub fn time(seconds: f64) -> String {
    match seconds {
        172_800.0.. => format!("{:.0} days", seconds / 86_400.0),
        7200.0.. => format!("{:.0} h", seconds / 3600.0),
        120.0.. => format!("{:.0} min", seconds / 60.0),
        1.0.. => format!("{seconds:.1} s"),
        1e-3.. => format!("{:.1} ms", seconds * 1e3),
        1e-4.. => format!("{:.0} us", seconds * 1e6),
        _ => format!("{:.2} us", seconds * 1e6),
    }
}
