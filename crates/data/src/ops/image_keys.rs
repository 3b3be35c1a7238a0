//! Keys that several image ops share, read as torchvision reads its arguments.

use std::ops::RangeInclusive;

use ringfeed_array::Scalar;
use ringfeed_protocol::spec::{Entry, SpecError, Table};

use super::image_run::Form;
use crate::image::{Filter, Interpolation, MAX_PIXELS, Size};

/// The longest side that an op may be asked for.
pub const MAX_SIDE: usize = 65_535;

/// The items of a list, or else the one value.
pub fn one_or_more<'a>(entry: &Entry<'a>) -> Vec<Entry<'a>> {
    entry.list().unwrap_or_else(|_| vec![entry.clone()])
}

/// `n` or `[n]` for a square, or `[height, width]`.
pub fn size(entry: &Entry<'_>) -> Result<Size, SpecError> {
    let side = |side: &Entry<'_>| side.int(1..=MAX_SIDE);
    let size = match &one_or_more(entry)[..] {
        [both] => Size { height: side(both)?, width: side(both)? },
        [height, width] => Size { height: side(height)?, width: side(width)? },
        _ => return Err(entry.error("expected one integer, or [height, width]")),
    };
    if size.pixels() > MAX_PIXELS {
        return Err(entry.error(format!("{size} is over the limit of {MAX_PIXELS} pixels")));
    }
    Ok(size)
}

/// The keys `interpolation` and `antialias`.
pub fn filter(keys: &Table<'_>) -> Result<Filter, SpecError> {
    let named = |name: &Entry<'_>| name.choice(&Interpolation::NAMES);
    Ok(Filter {
        interpolation: keys.or("interpolation", Interpolation::Bilinear, named)?,
        antialias: keys.or("antialias", true, Entry::bool)?,
    })
}

/// The key `p`.
pub fn probability(keys: &Table<'_>) -> Result<f64, SpecError> {
    keys.or("p", 0.5, |entry| {
        let p = entry.float().ok().filter(|p| (0.0..=1.0).contains(p));
        p.ok_or_else(|| entry.expected("a probability from 0 to 1"))
    })
}

/// `[least, most]`.
pub fn range(entry: &Entry<'_>, limits: RangeInclusive<f64>) -> Result<[f64; 2], SpecError> {
    match one_or_more(entry).iter().map(Entry::float).collect::<Result<Vec<_>, _>>()?[..] {
        [least, most] if least <= most && limits.contains(&least) && limits.contains(&most) => {
            Ok([least, most])
        }
        _ => Err(entry.error(format!(
            "expected [least, most]: two numbers from {} to {}, the smaller first",
            limits.start(),
            limits.end()
        ))),
    }
}

/// The bytes of one pixel, from one number or one for each channel.
pub fn pixel(entry: &Entry<'_>, form: Form) -> Result<Vec<u8>, SpecError> {
    let (channels, dtype, values) = (form.channels.unwrap_or(1), form.dtype, one_or_more(entry));
    if values.len() != 1 && values.len() != channels {
        return Err(
            entry.error(format!("expected one number, or one for each of {channels} channels"))
        );
    }
    let mut pixel = Vec::new();
    for value in values.iter().cycle().take(channels) {
        let number = value.number()?;
        let scalar = Scalar::new(dtype, number)
            .ok_or_else(|| value.error(format!("{number} does not fit the image's {dtype}")))?;
        pixel.extend(scalar.bytes());
    }
    Ok(pixel)
}
