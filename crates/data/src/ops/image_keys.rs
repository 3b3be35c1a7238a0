//! Keys that several image ops share, read as torchvision reads its arguments.

use ringfeed_protocol::spec::{Entry, SpecError, Table};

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
