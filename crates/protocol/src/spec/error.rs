//! Errors that point at a key of a spec.

use std::fmt;

use serde::{Deserialize, Serialize};

/// The way to a value from the top of a spec, such as `ops[1].size`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Key(Vec<Step>);

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
enum Step {
    Name(String),
    Item(usize),
}

impl Key {
    pub fn of(names: &[&str]) -> Key {
        Key(names.iter().map(|&name| Step::Name(name.into())).collect())
    }

    pub fn child(&self, name: &str) -> Key {
        self.join(&Key::of(&[name]))
    }

    pub fn item(&self, position: usize) -> Key {
        self.join(&Key(vec![Step::Item(position)]))
    }

    pub(super) fn join(&self, rest: &Key) -> Key {
        Key([&self.0[..], &rest.0].concat())
    }

    pub(super) fn parent(&self) -> Option<Key> {
        self.0.split_last().map(|(_, parent)| Key(parent.to_vec()))
    }

    /// An error about the value here.
    pub fn error(&self, message: impl fmt::Display) -> SpecError {
        SpecError { key: self.clone(), message: message.to_string(), raised: None }
    }
}

impl fmt::Display for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (depth, step) in self.0.iter().enumerate() {
            match step {
                Step::Name(name) if depth == 0 => write!(f, "{name}")?,
                Step::Name(name) => write!(f, ".{name}")?,
                Step::Item(position) => write!(f, "[{position}]")?,
            }
        }
        Ok(())
    }
}

/// Something wrong with a spec, or with the data that one of its keys names.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct SpecError {
    pub key: Key,
    pub message: String,
    /// The exception in the user's code that caused it, packed.
    pub raised: Option<Vec<u8>>,
}

impl fmt::Display for SpecError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if !self.key.0.is_empty() {
            write!(f, "{}: ", self.key)?;
        }
        f.write_str(&self.message)
    }
}

impl std::error::Error for SpecError {}
