use ringfeed_protocol::spec::{Recipe, SpecError};
use ringfeed_source::{Index, Source};

pub fn index(recipe: &Recipe) -> Result<Vec<u8>, SpecError> {
    Err(recipe.source().error("unknown source"))
}

pub fn open(recipe: &Recipe, _index: Index) -> Result<Box<dyn Source>, SpecError> {
    Err(recipe.source().error("unknown source"))
}
