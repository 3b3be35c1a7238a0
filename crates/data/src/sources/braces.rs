//! Braces in paths, as a shell and WebDataset expand them: `{000..099}` and `{train,extra}`.

use super::report::shown;

/// The most paths that one pattern may stand for, and the most bytes that they may take.
const MAX_PATHS: u64 = 1_000_000;
const MAX_BYTES: u64 = 256 << 20;

enum Part<'a> {
    Words(Vec<&'a str>),
    Numbers { first: u64, last: u64, width: usize },
}

impl<'a> Part<'a> {
    /// `None` if the text between two braces is neither a range nor a list.
    fn parse(inside: &'a str) -> Option<Part<'a>> {
        if inside.contains(',') {
            return Some(Part::Words(inside.split(',').collect()));
        }
        let (first, last) = inside.split_once("..")?;
        let is_padded = |digits: &str| digits.len() > 1 && digits.starts_with('0');
        let width =
            if is_padded(first) || is_padded(last) { first.len().max(last.len()) } else { 0 };
        let number = |digits: &str| digits.parse().ok().filter(|_| !digits.starts_with('+'));
        Some(Part::Numbers { first: number(first)?, last: number(last)?, width: width.min(255) })
    }

    fn count(&self) -> u64 {
        match self {
            Part::Words(words) => words.len() as u64,
            Part::Numbers { first, last, .. } => first.abs_diff(*last).saturating_add(1),
        }
    }

    fn word(&self, at: u64) -> String {
        match *self {
            Part::Words(ref words) => words[at as usize].into(),
            Part::Numbers { first, last, width } => {
                format!("{:0width$}", if first <= last { first + at } else { first - at })
            }
        }
    }
}

/// What `pattern` stands for, with the last braces running fastest. Other braces are plain text.
pub fn expand(pattern: &str) -> Result<Vec<String>, String> {
    let mut parts = Vec::new();
    for piece in pattern.split_inclusive('}') {
        let braced = piece.strip_suffix('}').and_then(|piece| piece.rsplit_once('{'));
        match braced.and_then(|(before, inside)| Some((before, Part::parse(inside)?))) {
            Some((before, part)) => parts.extend([Part::Words(vec![before]), part]),
            None => parts.push(Part::Words(vec![piece])),
        }
    }
    let count = parts.iter().map(Part::count).fold(1, u64::saturating_mul);
    if count > MAX_PATHS || count * pattern.len() as u64 > MAX_BYTES {
        let limit = MAX_PATHS.min(MAX_BYTES / pattern.len() as u64);
        return Err(format!("{} stands for more than {limit} paths; use a glob", shown(pattern)));
    }
    let path = |number: u64| {
        let mut period = count;
        let word = |part: &Part| {
            period /= part.count();
            part.word(number / period % part.count())
        };
        parts.iter().map(word).collect()
    };
    Ok((0..count).map(path).collect())
}

#[test]
fn ranges_and_lists_expand_as_in_a_shell() {
    for (pattern, paths) in [
        ("s-{08..10}.tar", "s-08.tar s-09.tar s-10.tar"),
        ("{9..11}", "9 10 11"),
        ("{2..0}", "2 1 0"),
        ("{a,b}/{0..1}", "a/0 a/1 b/0 b/1"),
        ("x{,.gz}", "x x.gz"),
        ("{x}{1..}}{", "{x}{1..}}{"),
    ] {
        assert_eq!(expand(pattern).unwrap().join(" "), paths);
    }
    assert!(expand("{0..18446744073709551615}{0..9}").unwrap_err().contains("1000000 paths"));
}
