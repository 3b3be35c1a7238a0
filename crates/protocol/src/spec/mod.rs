//! Stream specs and the files that hold them.
//!
//! A spec is JSON whatever it was written in. The coordinator reads the keys that shape the plan;
//! `source` and `ops` stay opaque until a worker reads them.

mod batch;
mod bounds;
mod error;
mod fields;
mod file;
mod recipe;
mod stream;
mod table;

pub use bounds::{MAX_SPEC_BYTES, check_depth, check_size};
pub use error::{Key, SpecError};
pub use fields::{LayoutKeys, implied_key};
pub use file::{JobFile, Origin};
pub use recipe::{Crew, LengthsWanted, Recipe};
pub use stream::{MAX_PREFETCH, StreamSpec};
pub use table::{Entry, Table, parse_size};
