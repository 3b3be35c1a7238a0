//! The coordinator: plans batches, owns the slots, and shares the workers between trainers.

mod access;
mod config;
// For the fuzz targets.
#[doc(hidden)]
pub mod core;
mod daemon;
mod limits;

pub use self::core::{Census, Forecast, Forecaster};
pub use config::{MAX_WORKERS, Means, Options, check_memory, parse_address};
pub use daemon::{EXIT_NO_DESCRIPTORS, MANAGER_VARIABLES, serve};
