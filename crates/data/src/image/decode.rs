//! Opens an encoded image, whatever its format, as grey or RGB pixels.

use std::panic::{AssertUnwindSafe, catch_unwind};

use image::metadata::Orientation;

use super::jpeg::{JpegDecoder, is_jpeg};
use super::orient::Upright;
use super::pixels::convert_row;
use super::{EntryStore, Rect, Size, Strips, View, library};
use crate::buffer::Buffer;
use crate::simd::Simd;

pub(super) const TRUNCATED: &str = "the file ends inside the image data";

#[derive(Clone, Copy, Debug)]
pub struct DecodeOptions {
    /// 1 for grey, 3 for RGB.
    pub channels: usize,
    pub exif: bool,
    pub max_pixels: usize,
}

impl DecodeOptions {
    /// Checks the size that a header claims, before any memory is spent on it.
    pub(super) fn admit(&self, size: Size) -> Result<(), String> {
        match size.pixels() {
            0 => Err(format!("the image is {size} pixels")),
            pixels if pixels > self.max_pixels => Err(format!(
                "the image claims {size} pixels, over the limit of {}; if it is genuine, raise \
                 max_pixels on decode_image",
                self.max_pixels
            )),
            _ => Ok(()),
        }
    }
}

#[derive(Default)]
pub struct Decoder {
    simd: Simd,
    jpeg: JpegDecoder,
    /// An image in any other format.
    whole: Buffer,
    converted: Buffer,
    turned: Buffer,
}

impl Decoder {
    /// Checks `file`, and lends its pixels to `then`. An error says what is wrong with the file.
    pub fn open<T>(
        &mut self,
        file: &[u8],
        options: DecodeOptions,
        store: &mut dyn EntryStore,
        then: impl FnOnce(&mut dyn Strips) -> T,
    ) -> Result<T, String> {
        catch_unwind(AssertUnwindSafe(|| self.lend(file, options, store, then))).unwrap_or_else(
            |_| {
                // Tables may be half built.
                *self = Decoder::default();
                Err("its decoder panicked, most likely on damaged data; save the image again"
                    .into())
            },
        )
    }

    fn lend<T>(
        &mut self,
        file: &[u8],
        options: DecodeOptions,
        store: &mut dyn EntryStore,
        then: impl FnOnce(&mut dyn Strips) -> T,
    ) -> Result<T, String> {
        let (mut jpeg, mut other);
        let (stored, orientation): (&mut dyn Strips, _) = if is_jpeg(file) {
            jpeg = self.jpeg.open(file, options, store)?;
            let exif = jpeg.exif().filter(|_| options.exif);
            (&mut jpeg, exif.and_then(Orientation::from_exif_chunk))
        } else {
            other = library::decode(file, options, &mut self.whole)?;
            (&mut other.0, other.1)
        };
        let mut image = Converted {
            simd: self.simd,
            stored,
            channels: options.channels,
            strip: &mut self.converted,
        };
        Ok(match orientation {
            None | Some(Orientation::NoTransforms) => then(&mut image),
            Some(how) => then(&mut Upright::new(&mut image, how, &mut self.turned)),
        })
    }

    pub fn trim(&mut self) {
        self.jpeg.trim();
        [&mut self.whole, &mut self.converted, &mut self.turned].into_iter().for_each(Buffer::trim);
    }
}

/// `stored`, with another number of channels.
struct Converted<'a> {
    simd: Simd,
    stored: &'a mut dyn Strips,
    channels: usize,
    strip: &'a mut Buffer,
}

impl Strips for Converted<'_> {
    fn size(&self) -> Size {
        self.stored.size()
    }

    fn pixel(&self) -> usize {
        self.channels
    }

    fn reduce(&mut self, by: usize) -> Option<Size> {
        self.stored.reduce(by)
    }

    fn read(&mut self, rect: Rect, sink: &mut dyn FnMut(usize, View<'_>)) {
        const ROWS: usize = 16;
        if self.stored.pixel() == self.channels {
            return self.stored.read(rect, sink);
        }
        let stride = rect.width * self.channels;
        self.strip.room::<u8>(stride * ROWS.min(rect.height));
        self.stored.read(rect, &mut |top, strip| {
            for first in (0..strip.size.height).step_by(ROWS) {
                let size = Size { height: ROWS.min(strip.size.height - first), ..strip.size };
                let rows = self.strip.room(stride * size.height).chunks_exact_mut(stride);
                for (y, row) in rows.enumerate() {
                    convert_row(self.simd, strip.row(first + y), strip.pixel, self.channels, row);
                }
                sink(top + first, View::packed(self.strip.all(), size, self.channels));
            }
        });
    }
}
