//! What ringfeed's processes say to each other: specs, messages, the slot header and the status.

#![forbid(unsafe_code)]

pub mod cgroup;
mod codec;
pub mod form;
pub mod header;
pub mod link;
pub mod message;
pub mod numa;
pub mod outline;
pub mod planning;
pub mod progress;
pub mod socket;
pub mod spec;
pub mod state;
pub mod status;
mod text;

pub use text::{human_size, printable};

/// Goes up with every change to a message or to the slot header. Both ends must have the same.
pub const VERSION: u16 = 3;
