//! Memory that processes share: segments, rings with their wake-ups, caches, and the status page.

mod blob;
pub mod descriptor;
mod page;
pub mod ring;
mod segment;
mod shelf;

pub use blob::Blob;
pub use page::{Page, Snapshot};
pub use segment::{Segment, Words};
pub use shelf::Shelf;
