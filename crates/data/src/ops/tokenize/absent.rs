//! `tokenize` in a build without its cargo feature.

use std::convert::Infallible;

use ringfeed_protocol::spec::{Recipe, SpecError, Table};

use super::graph::Graph;

const ABSENT: &str = "this build lacks the cargo feature \"tokenize\"";

pub fn add(keys: &Table<'_>, _: &mut Graph) -> Result<(), SpecError> {
    Err(keys.key.error(ABSENT))
}

pub struct Detokenizer(Infallible);

pub fn detokenizer(recipe: &Recipe) -> Result<Option<Detokenizer>, SpecError> {
    let ops = recipe.ops().list()?;
    ops.iter().find(|op| op.value["op"] == "tokenize").map_or(Ok(None), |op| Err(op.error(ABSENT)))
}

impl Detokenizer {
    pub fn field(&self) -> &str {
        match self.0 {}
    }

    pub fn decode(&self, _ids: &[u32]) -> String {
        match self.0 {}
    }
}
