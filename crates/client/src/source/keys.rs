//! The keys of a source of the kind `command`.

use std::num::NonZero;
use std::path::PathBuf;

use ringfeed_protocol::message::MAX_SEATS;
use ringfeed_protocol::spec::{Key, Recipe, SpecError};
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

/// Every rank starts its own, so one for each core would be too many.
const DEFAULT_WORKERS: usize = 4;

pub struct Keys {
    /// The program as the spec has it, and then its arguments.
    pub words: Vec<String>,
    pub workers: u32,
    /// Where the program runs.
    pub folder: PathBuf,
}

impl Keys {
    pub fn parse(recipe: &Recipe) -> Result<Keys, SpecError> {
        let table = recipe.source().table()?;
        table.allow(&["kind", "command", "workers", "args", "sizes"])?;
        let command = table.require("command")?;
        let example = "a program and its arguments, such as [\"./my-worker\"]";
        let words = command.list().map_err(|_| command.expected(example))?;
        if words.is_empty() {
            return Err(command.error(format!("the list is empty; give {example}")));
        }
        let words = words.iter().map(|word| word.str().map(String::from));
        let cores = std::thread::available_parallelism().map_or(1, NonZero::get);
        let workers = cores.min(DEFAULT_WORKERS) as u32;
        if let Some(op) = recipe.ops().list()?.iter().find(|op| op.value["op"] == "python") {
            return Err(op.error(
                "the op \"python\" cannot follow a source of the kind \"command\"; do this step \
                 in that program, or in the trainer",
            ));
        }
        Ok(Keys {
            words: words.collect::<Result<_, _>>()?,
            workers: table.or("workers", workers, |count| count.int(1..=MAX_SEATS))?,
            folder: recipe.base().into(),
        })
    }

    /// As in a shell, a name with no slash is looked for in `PATH`.
    pub fn program(&self) -> PathBuf {
        let name = &self.words[0];
        if name.contains('/') { self.folder.join(name).components().collect() } else { name.into() }
    }

    /// An error about the program.
    pub fn error(&self, message: impl std::fmt::Display) -> SpecError {
        Key::of(&["source", "command"]).error(format!("{} {message}", self.program().display()))
    }
}

/// The value of `args`. Left out, it is nothing or an empty table, whichever `A` takes.
pub fn args<A: DeserializeOwned>(recipe: &Recipe) -> Result<A, SpecError> {
    let parsed = match &recipe.source().value["args"] {
        Value::Null => A::deserialize(Value::Null).or_else(|_| A::deserialize(Map::new())),
        given => A::deserialize(given),
    };
    parsed.map_err(|error| Key::of(&["source", "args"]).error(error))
}
