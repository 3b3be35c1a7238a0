//! `copy`: a second name for a field.

use ringfeed_protocol::spec::{SpecError, Table};

use super::graph::{Fit, Graph};

pub fn add(keys: &Table<'_>, graph: &mut Graph) -> Result<(), SpecError> {
    let field = graph.choose(keys, &[], "a field", |_| Fit::Usual)?;
    let output = keys.require("output")?;
    if output.str()? == field.value.field.name {
        return Err(output.error("this is the field's own name; give the copy a new one"));
    }
    graph.name(keys, field)
}
