//! Decoding images and changing their pixels. Nothing here knows of specs or fields.
//!
//! Ops describe their work as a [`Geometry`]. A [`Renderer`] then asks the image for just the
//! pixels that the result needs, in strips, and writes the result where it is told.

mod decode;
mod edit;
mod geometry;
mod jpeg;
mod library;
mod orient;
mod pixels;
mod render;
mod resample;
#[cfg(test)]
mod tests;
mod view;

pub use decode::{DecodeOptions, Decoder};
pub use edit::{Edit, Editor, Sampling};
pub use geometry::{Border, Geometry, Padding};
pub use jpeg::EntryStore;
pub use library::lacks_feature;
pub use pixels::split_channels;
pub use render::Renderer;
pub use resample::{Filter, Interpolation};
pub use view::{Rect, Size, Strips, View};

/// The most pixels that an op may make, and by default that a file may hold. Pillow stops here too.
pub const MAX_PIXELS: usize = 178_956_970;
