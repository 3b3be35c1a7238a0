use ringfeed_protocol::spec::{Recipe, SpecError};
use ringfeed_source::Source;

pub fn apply(recipe: &Recipe, source: Box<dyn Source>) -> Result<Box<dyn Source>, SpecError> {
    match recipe.ops().list()?.first() {
        Some(op) => Err(op.error("unknown op")),
        None => Ok(source),
    }
}
