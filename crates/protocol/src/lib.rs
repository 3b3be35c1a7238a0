//! What ringfeed's processes say to each other: specs, messages, the slot header and the status.

#![forbid(unsafe_code)]

pub mod spec;
mod text;

pub use text::printable;
