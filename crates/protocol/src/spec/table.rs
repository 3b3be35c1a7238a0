//! Reading a spec's values, with errors that name the key and suggest what was meant.

use std::ops::RangeInclusive;

use ringfeed_array::{DType, Number};
use serde_json::{Map, Value};

use super::{Key, SpecError};

/// A value of a spec, and where it stands.
#[derive(Clone, Debug)]
pub struct Entry<'a> {
    pub key: Key,
    pub value: &'a Value,
}

/// A table of a spec.
#[derive(Clone, Debug)]
pub struct Table<'a> {
    pub key: Key,
    entries: &'a Map<String, Value>,
}

/// Points from a word that is not among `valid` to the nearest that is.
pub(super) fn suggest<'a>(word: &str, valid: impl Iterator<Item = &'a str> + Clone) -> String {
    let word: String = word.to_lowercase().chars().take(64).collect();
    let likeness = |other: &str| {
        let contains = word.contains(other) || other.contains(&word);
        strsim::normalized_damerau_levenshtein(&word, other) + if contains { 0.3 } else { 0.0 }
    };
    let all = valid.clone().collect::<Vec<_>>().join(", ");
    match valid.min_by(|a, b| likeness(b).total_cmp(&likeness(a))) {
        Some(nearest) => format!("the nearest is \"{nearest}\" (valid: {all})"),
        None => "there is none to choose from".into(),
    }
}

/// A size such as `4GiB`, `500 MB` or `1048576`, in bytes.
pub fn parse_size(text: &str) -> Result<u64, String> {
    text.trim()
        .parse::<bytesize::ByteSize>()
        .map(|size| size.as_u64())
        .map_err(|_| format!("expected a size such as \"4GiB\" or \"500MB\", found \"{text}\""))
}

impl<'a> Entry<'a> {
    pub fn error(&self, message: impl std::fmt::Display) -> SpecError {
        self.key.error(message)
    }

    /// An error that says what should have stood here, and what does.
    pub fn expected(&self, what: impl std::fmt::Display) -> SpecError {
        let found = match self.value {
            Value::Array(_) => "a list".into(),
            Value::Object(_) => "a table".into(),
            other => crate::text::without_url(&other.to_string()),
        };
        self.error(format!("expected {what}, found {found}"))
    }

    pub fn bool(&self) -> Result<bool, SpecError> {
        self.value.as_bool().ok_or_else(|| self.expected("true or false"))
    }

    pub fn str(&self) -> Result<&'a str, SpecError> {
        self.value.as_str().ok_or_else(|| self.expected("a string"))
    }

    pub fn int<T>(&self, range: RangeInclusive<T>) -> Result<T, SpecError>
    where
        T: TryFrom<i128> + PartialOrd + std::fmt::Display,
    {
        let whole = self.value.as_number().and_then(|number| number.as_i128());
        whole.and_then(|n| T::try_from(n).ok()).filter(|n| range.contains(n)).ok_or_else(|| {
            self.expected(format!("an integer from {} to {}", range.start(), range.end()))
        })
    }

    /// A finite number.
    pub fn float(&self) -> Result<f64, SpecError> {
        self.value.as_f64().ok_or_else(|| self.expected("a finite number"))
    }

    /// Any number or a bool. JSON has no infinity or NaN, so they travel as strings.
    pub fn number(&self) -> Result<Number, SpecError> {
        let number = match self.value {
            Value::Bool(bit) => Some(Number::Int((*bit).into())),
            Value::Number(n) => n.as_i128().map(Number::Int).or(n.as_f64().map(Number::Float)),
            Value::String(text) => {
                text.parse().ok().filter(|n: &f64| !n.is_finite()).map(Number::Float)
            }
            _ => None,
        };
        number.ok_or_else(|| self.expected("a number"))
    }

    /// A number of bytes, or a string with a unit.
    pub fn size(&self) -> Result<u64, SpecError> {
        match self.value {
            Value::String(text) => parse_size(text).map_err(|message| self.error(message)),
            other => other.as_u64().ok_or_else(|| self.expected("a size such as \"4GiB\"")),
        }
    }

    /// The value that `choices` pairs with this string.
    pub fn choice<T: Clone>(&self, choices: &[(&str, T)]) -> Result<T, SpecError> {
        let word = self.str()?;
        let chosen = choices.iter().find(|(name, _)| *name == word);
        chosen.map(|(_, value)| value.clone()).ok_or_else(|| {
            let names = choices.iter().map(|(name, _)| *name);
            self.error(format!("unknown value \"{word}\"; {}", suggest(word, names)))
        })
    }

    pub fn dtype(&self) -> Result<DType, SpecError> {
        self.choice(&DType::ALL.iter().map(|&dtype| (dtype.name(), dtype)).collect::<Vec<_>>())
    }

    pub fn list(&self) -> Result<Vec<Entry<'a>>, SpecError> {
        let items = self.value.as_array().ok_or_else(|| self.expected("a list"))?;
        let entry = |(position, value)| Entry { key: self.key.item(position), value };
        Ok(items.iter().enumerate().map(entry).collect())
    }

    pub fn table(&self) -> Result<Table<'a>, SpecError> {
        let entries = self.value.as_object().ok_or_else(|| self.expected("a table"))?;
        Ok(Table { key: self.key.clone(), entries })
    }
}

impl<'a> Table<'a> {
    /// Refuses any key outside `valid`. Call it before [`require`](Table::require), so that a
    /// misspelt key is reported as such and not as a missing one.
    pub fn allow(&self, valid: &[&str]) -> Result<(), SpecError> {
        match self.entries.keys().find(|name| !valid.contains(&name.as_str())) {
            Some(name) => Err(self
                .key
                .child(name)
                .error(format!("unknown key; {}", suggest(name, valid.iter().copied())))),
            None => Ok(()),
        }
    }

    /// The value of `name`. Null, which is Python's `None`, counts as left out.
    pub fn get(&self, name: &str) -> Option<Entry<'a>> {
        let value = self.entries.get(name).filter(|value| !value.is_null())?;
        Some(Entry { key: self.key.child(name), value })
    }

    pub fn require(&self, name: &str) -> Result<Entry<'a>, SpecError> {
        self.get(name).ok_or_else(|| {
            let is_near = |other: &&String| {
                *other != name && strsim::damerau_levenshtein(other, name) <= 1 + name.len() / 4
            };
            match self.entries.keys().find(is_near) {
                Some(typo) => {
                    self.key.child(typo).error(format!("unknown key; the nearest is \"{name}\""))
                }
                None => self.key.child(name).error("this key is required"),
            }
        })
    }

    /// What `read` makes of `name`, or `default` where it is left out.
    pub fn or<T>(
        &self,
        name: &str,
        default: T,
        read: impl FnOnce(&Entry<'a>) -> Result<T, SpecError>,
    ) -> Result<T, SpecError> {
        self.get(name).map_or(Ok(default), |entry| read(&entry))
    }

    /// What `read` makes of `name`, unless it is left out.
    pub fn maybe<T>(
        &self,
        name: &str,
        read: impl FnOnce(&Entry<'a>) -> Result<T, SpecError>,
    ) -> Result<Option<T>, SpecError> {
        self.get(name).as_ref().map(read).transpose()
    }

    /// Every key and its value, in the order written.
    pub fn entries(&self) -> impl Iterator<Item = (&'a str, Entry<'a>)> + '_ {
        let entries = self.entries.iter();
        entries.map(|(name, value)| (name.as_str(), Entry { key: self.key.child(name), value }))
    }
}
