//! `decode_audio` and `log_mel` in a build without their cargo feature.

use ringfeed_protocol::spec::{SpecError, Table};

use super::graph::Graph;

pub fn add(keys: &Table<'_>, _: &mut Graph) -> Result<(), SpecError> {
    Err(keys.key.error("this build of ringfeed lacks the cargo feature \"audio\""))
}
