//! Stream specs and the files that hold them.
//!
//! A spec is JSON whatever it was written in. The coordinator reads the keys that shape the plan;
//! `source` and `ops` stay opaque until a worker reads them.

mod error;
mod file;
mod stream;
mod table;

pub use error::{Key, SpecError};
pub use file::{JobFile, Origin};
pub use stream::{LengthsWanted, MAX_PREFETCH, Recipe, StreamSpec};
pub use table::{Entry, Table, parse_size};
