//! Epochs: the worked examples of each batching rule, and what holds for any data.

mod chunks;
mod cycling;
mod drive;
mod dynamic;
mod fixed;
mod packed;
mod properties;
mod resources;
mod resume;
