//! Which samples go in which batch, on which rank.
//!
//! The plan is a pure function of the spec and the epoch, so ranks agree without talking.

#![forbid(unsafe_code)]

mod fixed;
mod group;
mod key;
mod order;
mod shuffle;
mod views;

pub use fixed::{BatchPlan, FixedPlan, Last, Rank, RankError};
pub use group::{Group, GroupFull};
pub use key::{Purpose, hash_bytes, key};
pub use order::{Order, Pick};
pub use shuffle::Permutation;
pub use views::{MAX_LISTED, Part, Selection, TooMany};
