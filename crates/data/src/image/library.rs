//! The formats that the `image` crate decodes, always whole.

use std::io::{Cursor, ErrorKind};

use image::metadata::Orientation;
use image::{ImageDecoder, ImageError, ImageFormat, ImageReader, Limits};

use super::decode::TRUNCATED;
use super::{DecodeOptions, Size, View};
use crate::buffer::Buffer;

/// Each format that is read, its name, and the cargo feature that it needs.
const FORMATS: [(ImageFormat, &str, &str); 6] = [
    (ImageFormat::Png, "PNG", "png"),
    (ImageFormat::WebP, "WebP", "webp"),
    (ImageFormat::Bmp, "BMP", "bmp"),
    (ImageFormat::Gif, "GIF", "gif"),
    (ImageFormat::Tiff, "TIFF", "tiff"),
    (ImageFormat::Pnm, "PNM", "pnm"),
];

/// Whether `file` is in a format that another build would read.
pub fn lacks_feature(file: &[u8]) -> bool {
    let guess = image::guess_format(file).ok();
    FORMATS.iter().any(|(format, ..)| Some(*format) == guess && !format.reading_enabled())
}

/// Decodes `file` into `buffer`, as 8-bit grey or RGB with or without alpha.
pub fn decode<'a>(
    file: &[u8],
    options: DecodeOptions,
    buffer: &'a mut Buffer,
) -> Result<(View<'a>, Option<Orientation>), String> {
    let guess = image::guess_format(file).ok();
    let Some(&(format, name, feature)) = FORMATS.iter().find(|known| Some(known.0) == guess) else {
        let names = FORMATS.map(|(_, name, _)| name).join(", ");
        return Err(match file {
            [] => "the file is empty".into(),
            _ => format!(
                "its content is in none of the formats JPEG, {names}; it starts with \"{}\"",
                file[..file.len().min(16)].escape_ascii()
            ),
        });
    };
    if !format.reading_enabled() {
        return Err(format!("it is a {name} file; build ringfeed with the feature \"{feature}\""));
    }
    let describe = |error| match error {
        ImageError::IoError(error) if error.kind() == ErrorKind::UnexpectedEof => TRUNCATED.into(),
        ImageError::Limits(_) => format!(
            "this {name} file needs more memory than an image within the limit of {} pixels; if it \
             is genuine, raise max_pixels on decode_image",
            options.max_pixels
        ),
        error => format!("this {name} file cannot be read: {error}"),
    };
    let (size, pixel, orientation) = read(file, format, options, buffer).map_err(describe)??;
    Ok((View::packed(buffer.all(), size, pixel), orientation))
}

/// The size, bytes per pixel and orientation of a decoded image, or why it is refused.
type Decoded = Result<(Size, usize, Option<Orientation>), String>;

fn read(
    file: &[u8],
    format: ImageFormat,
    options: DecodeOptions,
    buffer: &mut Buffer,
) -> Result<Decoded, ImageError> {
    let mut reader = ImageReader::with_format(Cursor::new(file), format);
    let mut limits = Limits::no_limits();
    // Room for the widest pixels, and for metadata.
    limits.max_alloc = Some((options.max_pixels as u64).saturating_mul(16).max(64 << 20));
    reader.limits(limits);
    let mut decoder = reader.into_decoder()?;
    let (width, height) = decoder.dimensions();
    let size = Size { height: height as usize, width: width as usize };
    if let Err(refusal) = options.admit(size) {
        return Ok(Err(refusal));
    }
    let colour = decoder.color_type();
    let [channels, bytes] = [colour.channel_count(), colour.bytes_per_pixel()].map(usize::from);
    if bytes > 2 * channels {
        return Ok(Err("its pixels are floats; save it with 8 or 16 bits a channel".into()));
    }
    // Unreadable EXIF data is no reason to lose the pixels.
    let orientation = options.exif.then(|| decoder.orientation().ok()).flatten();
    let pixels = buffer.room::<u8>(size.pixels() * bytes);
    // A decoder may leave pixels untouched that its file does not cover.
    pixels.fill(0);
    decoder.read_image(pixels)?;
    if bytes > channels {
        for at in 0..size.pixels() * channels {
            pixels[at] = (u16::from_ne_bytes([pixels[2 * at], pixels[2 * at + 1]]) >> 8) as u8;
        }
    }
    Ok(Ok((size, channels, orientation)))
}
