//! What the `python` op needs of an interpreter. Only a Python trainer's workers have one.

use std::io;
use std::sync::OnceLock;

use ringfeed_array::Field;
use ringfeed_source::{SampleError, Source};

use super::value::Value;

static INTERPRETER: OnceLock<Box<dyn Interpreter>> = OnceLock::new();

/// Takes one field of what a function has returned.
pub type Take<'a> = &'a mut dyn FnMut(&str, Value<'_>) -> Result<(), SampleError>;

/// The functions of one recipe, each known by its op's position in the list.
pub trait Interpreter: Send + Sync {
    /// Why the function cannot be called, if it cannot.
    fn check(&self, position: usize) -> Result<(), String>;

    /// A digest of the function and its arguments, or why there is none.
    fn fingerprint(&self, position: usize) -> Result<String, String>;

    /// Calls a function, and returns whether it keeps the sample.
    fn call(&self, call: &Call<'_>, take: Take<'_>) -> Result<bool, SampleError>;

    /// Leaves word of the sample at hand, for the case that the process dies.
    fn working_on(&self, sample: Option<u64>);

    /// Forks in a way that leaves the interpreter usable. Returns the child's pid, or 0 in it.
    fn fork(&self) -> io::Result<i32>;
}

/// Gives this process its interpreter. It keeps the first.
pub fn install(interpreter: Box<dyn Interpreter>) {
    let _ = INTERPRETER.set(interpreter);
}

pub fn installed() -> Option<&'static dyn Interpreter> {
    INTERPRETER.get().map(|interpreter| &**interpreter)
}

/// One call of a function.
pub struct Call<'a> {
    pub position: usize,
    /// What to seed the generators with, unless the function draws nothing.
    pub seed: Option<u64>,
    /// The sample: each field with its bytes and its shape.
    pub fields: &'a [(&'a Field, &'a [u8], &'a [usize])],
    /// The field whose value the function gets, in place of a dict.
    pub input: Option<usize>,
    /// The name of the one value that it returns, in place of a dict.
    pub output: Option<&'a str>,
    pub(super) nested: &'a [String],
    pub(super) sample: u64,
    pub(super) source: &'a dyn Source,
}

impl Call<'_> {
    /// Whether a number, a string, a list or `None` under this name is a nested value too.
    pub fn is_nested(&self, name: &str) -> bool {
        self.nested.iter().any(|own| own == name)
    }

    /// What is going on, to stand after "while".
    pub fn doing(&self) -> String {
        format!("loading {} in ops[{}]", self.name(), self.position)
    }

    /// An error about what the function has returned.
    pub fn refuse(&self, why: impl std::fmt::Display) -> SampleError {
        SampleError::new(format!("ops[{}], on {}: {why}", self.position, self.name()))
    }

    fn name(&self) -> String {
        match self.source.name(self.sample) {
            name if name.starts_with("sample ") => name,
            name => format!("sample {} ({name})", self.sample),
        }
    }
}
