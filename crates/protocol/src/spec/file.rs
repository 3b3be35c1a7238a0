//! Job files: TOML with a `[daemon]` table and any number of `[streams.NAME]` tables.

use std::collections::HashMap;
use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde_json::Value;
use toml::de::{DeTable, DeValue};

use super::table::suggest;
use super::{Entry, Key, SpecError, Table, check_depth};
use crate::printable;
use crate::text::without_url;

/// Far more than any job needs, so that a data file given by mistake is refused at once.
const MAX_FILE_BYTES: u64 = 8 << 20;

/// Where a spec was written, so that an error can give the line.
#[derive(Clone, Debug)]
pub struct Origin {
    path: PathBuf,
    lines: Arc<HashMap<Key, usize>>,
    /// The spec's own key in the file.
    prefix: Key,
}

impl Origin {
    /// `error` with its file and line in front. A key that is missing takes its table's line.
    pub fn locate(&self, error: &SpecError) -> String {
        let line = std::iter::successors(Some(self.prefix.join(&error.key)), Key::parent)
            .find_map(|key| self.lines.get(&key));
        at(&self.path, line.copied(), error)
    }
}

fn at(path: &Path, line: Option<usize>, message: impl std::fmt::Display) -> String {
    let line = line.map(|line| format!(":{line}")).unwrap_or_default();
    printable(&format!("{}{line}: {message}", path.display()))
}

/// A job file that is valid TOML and has no unknown table. Errors are ready to show.
#[derive(Debug)]
pub struct JobFile {
    root: Value,
    origin: Origin,
    folder: PathBuf,
}

impl JobFile {
    pub fn read(path: &Path) -> Result<JobFile, String> {
        let unreadable = |error| at(path, None, format!("cannot read the file: {error}"));
        let mut bytes = Vec::new();
        File::open(path)
            .and_then(|file| file.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes))
            .map_err(unreadable)?;
        if bytes.len() as u64 > MAX_FILE_BYTES {
            return Err(at(path, None, "a job file may have at most 8 MiB"));
        }
        let (text, _, malformed) = encoding_rs::UTF_8.decode(&bytes);
        let mut reader = Reader {
            line_ends: text.match_indices('\n').map(|(offset, _)| offset).collect(),
            lines: HashMap::new(),
        };
        if let Some(offset) =
            text.find(['\u{fffd}', '\0']).filter(|_| malformed || text.contains('\0'))
        {
            let line = Some(reader.line(offset));
            return Err(at(path, line, "the text is not UTF-8; save the file as UTF-8"));
        }
        let document = DeTable::parse(&text).map_err(|error| {
            let line = error.span().map(|span| reader.line(span.start));
            let quoted = line.and_then(|line| text.lines().nth(line - 1)).unwrap_or_default();
            let quoted: String = without_url(quoted.trim_ascii()).chars().take(100).collect();
            // Word processors and web pages put these in, and they look like what is meant.
            let lookalike = quoted.chars().find(|c| "\u{a0}\u{200b}\u{202f}‘’“”–".contains(*c));
            let hint = lookalike.map(|c| format!(", which has the character U+{:04X}", c as u32));
            let (why, hint) = (error.message(), hint.unwrap_or_default());
            at(path, line, format!("not valid TOML: {why}, in `{quoted}`{hint}"))
        })?;
        let root = reader.table(document.get_ref(), &Key::default());
        let origin =
            Origin { path: path.into(), lines: Arc::new(reader.lines), prefix: Key::default() };
        let mut folder = std::path::absolute(path).map_err(unreadable)?;
        folder.pop();
        let file = JobFile { root: root.map_err(|error| origin.locate(&error))?, origin, folder };
        file.with_root(|root| root.allow(&["daemon", "streams"]))?;
        Ok(file)
    }

    /// Runs `read` on the whole file, and gives its error a line.
    pub fn with_root<'a, T>(
        &'a self,
        read: impl FnOnce(Table<'a>) -> Result<T, SpecError>,
    ) -> Result<T, String> {
        let root = Entry { key: Key::default(), value: &self.root };
        root.table().and_then(read).map_err(|error| self.origin.locate(&error))
    }

    /// The absolute folder at which the file's relative paths start.
    pub fn folder(&self) -> &Path {
        &self.folder
    }

    pub fn stream_names(&self) -> Result<Vec<&str>, String> {
        self.with_root(|root| {
            root.or("streams", Vec::new(), |all| Ok(all.table()?.entries().map(|e| e.0).collect()))
        })
    }

    /// The stream called `name`, or the only one.
    pub fn stream(&self, name: Option<&str>) -> Result<(&str, &Value, Origin), String> {
        let (name, entry) = self.with_root(|root| {
            let no_stream = || root.key.error("there is no [streams.NAME] table");
            let streams = root.get("streams").ok_or_else(no_stream)?.table()?;
            let all: Vec<_> = streams.entries().collect();
            let names = all.iter().map(|(name, _)| *name);
            match (name, &all[..]) {
                (_, []) => Err(no_stream()),
                (None, [only]) => Ok(only.clone()),
                (None, _) => {
                    let names = names.collect::<Vec<_>>().join(", ");
                    Err(streams.key.error(format!("name one of the streams: {names}")))
                }
                (Some(name), _) => {
                    all.iter().find(|(other, _)| *other == name).cloned().ok_or_else(|| {
                        let nearest = suggest(name, names);
                        streams.key.child(name).error(format!("no such stream; {nearest}"))
                    })
                }
            }
        })?;
        let origin = Origin { prefix: entry.key, ..self.origin.clone() };
        check_depth(entry.value).map_err(|error| origin.locate(&error))?;
        Ok((name, entry.value, origin))
    }
}

/// Turns TOML into JSON, noting each key's line. The TOML parser bounds the nesting.
struct Reader {
    line_ends: Vec<usize>,
    lines: HashMap<Key, usize>,
}

impl Reader {
    fn line(&self, offset: usize) -> usize {
        self.line_ends.partition_point(|&end| end < offset) + 1
    }

    fn table(&mut self, table: &DeTable<'_>, key: &Key) -> Result<Value, SpecError> {
        let entries = table.iter().map(|(name, value)| {
            let value =
                self.value(value.get_ref(), key.child(name.get_ref()), name.span().start)?;
            Ok((name.get_ref().to_string(), value))
        });
        entries.collect::<Result<_, _>>().map(Value::Object)
    }

    fn value(&mut self, value: &DeValue<'_>, key: Key, offset: usize) -> Result<Value, SpecError> {
        self.lines.insert(key.clone(), self.line(offset));
        match value {
            DeValue::String(text) => Ok(text.as_ref().into()),
            DeValue::Boolean(bit) => Ok((*bit).into()),
            DeValue::Integer(number) => i128::from_str_radix(number.as_str(), number.radix())
                .ok()
                .and_then(serde_json::Number::from_i128)
                .map(Value::Number)
                .ok_or_else(|| key.error("the integer does not fit in 64 bits")),
            DeValue::Float(number) => Ok(match number.as_str().parse::<f64>() {
                Ok(finite) if finite.is_finite() => finite.into(),
                _ => number.as_str().into(),
            }),
            DeValue::Datetime(_) => Err(key.error("no key takes a date; put it in quotes")),
            DeValue::Array(items) => {
                let items = items.iter().enumerate();
                items
                    .map(|(n, item)| self.value(item.get_ref(), key.item(n), item.span().start))
                    .collect()
            }
            DeValue::Table(table) => self.table(table, &key),
        }
    }
}
