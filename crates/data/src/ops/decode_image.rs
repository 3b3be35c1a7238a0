//! `decode_image`: an encoded image becomes uint8, height x width x channels.

use ringfeed_array::{DType, FieldKind};
use ringfeed_protocol::spec::{Entry, SpecError, Table};

use super::graph::{Fit, Graph, Layout, Work};
use super::image_run::{Form, ImageRun};
use crate::image::{DecodeOptions, MAX_PIXELS};

pub fn add(keys: &Table<'_>, graph: &mut Graph) -> Result<(), SpecError> {
    let own = ["mode", "exif", "max_pixels"];
    let file = graph.choose(keys, &own, "the bytes of an image file", |value| {
        if value.field.kind == FieldKind::Bytes { Fit::Usual } else { Fit::No }
    })?;
    let options = DecodeOptions {
        channels: keys.or("mode", 3, |mode| mode.choice(&[("RGB", 3), ("L", 1)]))?,
        exif: keys.or("exif", false, Entry::bool)?,
        max_pixels: keys.or("max_pixels", MAX_PIXELS, |n| n.int(1..=u32::MAX as usize))?,
    };
    let channels = Some(options.channels);
    let form = Form { layout: Layout::ChannelsLast, channels, dtype: DType::U8 };
    let image = form.value(&file.value, [None, None]);
    graph.add(keys, file, image, Work::Image(ImageRun::new(Some(options), form, form)))
}
