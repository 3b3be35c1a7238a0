//! `keep`: only these fields go on, in this order.

use ringfeed_protocol::spec::{SpecError, Table};

use super::graph::Graph;
use super::image_keys::one_or_more;

pub fn add(keys: &Table<'_>, graph: &mut Graph) -> Result<(), SpecError> {
    keys.allow(&["op", "fields"])?;
    let names = keys.require("fields")?;
    let mut kept = Vec::new();
    for name in one_or_more(&names) {
        let field = graph.fields[graph.find(&name)?].clone();
        if kept.contains(&field) {
            return Err(name.error(format!("\"{}\" is listed twice", field.0)));
        }
        kept.push(field);
    }
    if kept.is_empty() {
        return Err(names.error("name at least one field"));
    }
    graph.fields = kept;
    Ok(())
}
