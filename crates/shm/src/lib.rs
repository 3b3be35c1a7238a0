//! Memory that processes share: segments, rings with their wake-ups, and the status page.

mod blob;
pub mod descriptor;
mod page;
pub mod ring;
mod segment;

pub use blob::Blob;
pub use page::{Page, Snapshot};
pub use segment::{Segment, Words};
