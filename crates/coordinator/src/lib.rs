//! The coordinator: plans batches, owns the slots, and shares the workers between trainers.

mod access;
mod config;
// For the fuzz targets.
#[doc(hidden)]
pub mod core;
mod daemon;
mod limits;

pub use config::{Config, MAX_WORKERS, Options, check_memory};
pub use daemon::{EXIT_NO_DESCRIPTORS, serve};
