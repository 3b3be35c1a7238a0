//! Which samples go in which batch, on which rank.
//!
//! The plan is a pure function of the spec and the epoch, so ranks agree without talking.

#![forbid(unsafe_code)]

mod chunks;
mod epoch;
mod form;
mod group;
mod item;
mod key;
mod mark;
mod order;
mod rank;
mod rules;
mod shuffle;
mod stand_in;
mod views;

pub use chunks::{BatchRule, Chunks, ChunksError, MAX_ROWS, Strategy};
pub use epoch::{Epoch, Windows, unsighted_items, unsighted_steps};
pub use group::{Group, GroupFull};
pub use item::{Candidate, Chunk, Content, Dropped, Fate, Item, Segment};
pub use key::{Digest, Purpose, hash_bytes, key};
pub use mark::Mark;
pub use order::{MAX_BLOCKS, Order, Pick};
pub use rank::{Rank, RankError};
pub use rules::{Batching, Dynamic, Last, MAX_WINDOW, Outliers, Overlong, Packing, Rules};
pub use shuffle::Permutation;
pub use stand_in::{MAX_STAND_IN, to_millionths};
pub use views::{MAX_LISTED, Part, Selection, TooMany};
