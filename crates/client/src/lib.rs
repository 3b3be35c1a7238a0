//! Batches from a ringfeed daemon, mapped without a copy.
//!
//! ```no_run
//! # fn main() -> Result<(), ringfeed::Error> {
//! let spec = ringfeed::Spec::from_file("job.toml", "train")?;
//! let mut loader = ringfeed::Loader::builder(spec).rank(0, 2).connect()?;
//! for batch in loader.next_epoch() {
//!     let batch = batch?;
//!     let images = batch.array::<u8>("image")?;
//!     println!("step {}: {:?}", batch.step(), images.shape());
//! }
//! # Ok(())
//! # }
//! ```

mod attachment;
mod bar;
mod batch;
mod builder;
mod connection;
mod course;
mod error;
mod gpu;
mod launcher;
mod lease;
mod loader;
mod patience;
mod postmortem;
mod relay;
mod request;
mod seat;
mod segments;
pub mod source;
mod spec;
mod sponsor;
mod start;
mod state;
mod stats;

pub use batch::Batch;
pub use builder::Builder;
pub use error::Error;
pub use loader::{Epoch, Loader};
pub use ringfeed_array::{DType, Element};
pub use spec::Spec;
pub use state::State;
pub use stats::{DroppedBy, Stats};
pub use {half, ndarray};

/// For ringfeed's own Python package and command. It may change in any release.
#[doc(hidden)]
pub mod internal {
    pub use ringfeed_array::{FieldKind, Merge, real_elements};
    pub use ringfeed_protocol::form::Output;
    pub use ringfeed_protocol::link::LinkError;
    pub use ringfeed_protocol::message::Ending;

    pub use crate::attachment::Approach;
    pub use crate::bar::Bar;
    pub use crate::batch::RawColumn;
    pub use crate::patience::Patience;
    pub use crate::relay::{Answer, Parcel, Relay};
    pub use crate::seat::{Room, Seat};
    pub use crate::source::crew::hire as hire_command;
    pub use crate::sponsor::{Invitation, Sponsor};
    pub use crate::start::set_program;
}
