//! `decode_image`: an encoded image becomes uint8, height x width x channels.

use ringfeed_array::{DType, FieldKind};
use ringfeed_protocol::spec::{Entry, SpecError, Table};
use serde_json::Value;

use super::graph::{Fit, Graph, Layout, Work};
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
    };
    let channels = Some(options.channels);
    let form = Form { layout: Layout::ChannelsLast, channels, dtype: DType::U8 };
    let image = form.value(&file.value, [None, None]);
    let index = Index::new(format!("{:?} {}", file.value.field.name, graph.gate.scope()));
    let index = index.map_err(|why| keys.key.error(why))?;
    let drafts_for = keys.or("draft", false, Entry::bool)?.then_some(graph.position() + 1);
    let decoding = Decoding { options, drafts_for, decoder: Decoder::default(), index };
    graph.add(keys, file, image, Work::Image(ImageRun::new(Some(decoding), form, form)))
}

/// Whether `op` is this one, and is to decode only as many pixels as the next op needs.
pub fn is_draft(op: &Value) -> bool {
    op["op"] == "decode_image" && op["draft"] == true
}

/// Refuses a draft unless a resize takes its place at once. Only then are the two fused whatever a
/// cache keeps.
pub fn check_draft(op: &Entry<'_>, next: Option<&Entry<'_>>) -> Result<(), SpecError> {
    let resizes = |Entry { value, .. }: &Entry<'_>| {
        (value["op"] == "resize" || value["op"] == "random_resized_crop")
            && value["output"].is_null()
    };
    if is_draft(op.value) && !next.is_some_and(resizes) {
        let why = "the next op must be resize or random_resized_crop, with no output";
        return Err(op.key.child("draft").error(why));
    }
    Ok(())
}
