//! Sources of your own.
//!
//! Implement [`Source`], or [`Sequential`] for data with no index, in a program whose `main` calls
//! [`serve`] or [`serve_sequential`]:
//!
//! ```no_run
//! use ringfeed::source::{DType, Field, Rows, SampleError, Source};
//!
//! struct Squares {
//!     fields: [Field; 1],
//!     len: u64,
//! }
//!
//! impl Source for Squares {
//!     fn fields(&self) -> &[Field] {
//!         &self.fields
//!     }
//!
//!     fn len(&self) -> u64 {
//!         self.len
//!     }
//!
//!     fn get_into(&mut self, indices: &[u64], rows: &mut dyn Rows) -> Result<(), SampleError> {
//!         for (row, &index) in indices.iter().enumerate() {
//!             rows.set(row, 0, u32::try_from(index * index)?)?;
//!         }
//!         Ok(())
//!     }
//! }
//!
//! fn main() {
//!     let fields = || [Field::fixed("square", DType::U32, &[])];
//!     ringfeed::source::serve(move |len: u64| Ok(Squares { fields: fields(), len }))
//! }
//! ```
//!
//! A spec names the program, and the trainer's loader starts it:
//!
//! ```toml
//! source = { kind = "command", command = ["./squares"], workers = 4, args = 1000 }
//! ```
//!
//! The spec's `ops`, `select` and `source.sizes` need the program to be built with this crate's
//! feature `ops`.

mod checked;
pub(crate) mod crew;
mod greeting;
mod guard;
mod keys;
mod process;
mod program;
mod recipe;

pub use ringfeed_array::{DType, Element, Field};
pub use ringfeed_source::sequential::{Records, Sequential};
pub use ringfeed_source::{Rows, SampleError, Source};

pub use self::program::{serve, serve_sequential};
