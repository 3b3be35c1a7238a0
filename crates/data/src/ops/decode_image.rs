//! `decode_image`: an encoded image becomes uint8, height x width x channels.

use ringfeed_array::{DType, FieldKind};
use ringfeed_protocol::spec::{Entry, SpecError, Table};

use super::graph::{Fit, Graph, Layout, Work};
use super::image_keys::MAX_SIDE;
use super::image_run::{Decoding, Form, ImageRun};
use crate::files::entry_points::Index;
use crate::image::{DecodeOptions, Decoder, MAX_PIXELS};

pub fn add(keys: &Table<'_>, graph: &mut Graph) -> Result<(), SpecError> {
    let own = ["mode", "exif", "max_pixels", "draft"];
    let file = graph.choose(keys, &own, "the bytes of an image file", |value| {
        if value.field.kind == FieldKind::Bytes { Fit::Usual } else { Fit::No }
    })?;
    let options = DecodeOptions {
        channels: keys.or("mode", 3, |mode| mode.choice(&[("RGB", 3), ("L", 1)]))?,
        exif: keys.or("exif", false, Entry::bool)?,
        max_pixels: keys.or("max_pixels", MAX_PIXELS, |n| n.int(1..=u32::MAX as usize))?,
        draft: keys.or("draft", usize::MAX, |side| side.int(1..=MAX_SIDE))?,
    };
    let channels = Some(options.channels);
    let form = Form { layout: Layout::ChannelsLast, channels, dtype: DType::U8 };
    let image = form.value(&file.value, [None, None]);
    let index = Index::new(format!("{:?} {}", file.value.field.name, graph.gate.scope()));
    let index = index.map_err(|why| keys.key.error(why))?;
    let decoding = Decoding { options, decoder: Decoder::default(), index };
    graph.add(keys, file, image, Work::Image(ImageRun::new(Some(decoding), form, form)))
}
