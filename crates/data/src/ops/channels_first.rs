//! `channels_first`: an image becomes channels x height x width.

use ringfeed_protocol::spec::{SpecError, Table};

use super::graph::{Graph, Layout, Work};
use super::image_run::{Form, ImageRun, choose_image};

pub fn add(keys: &Table<'_>, graph: &mut Graph) -> Result<(), SpecError> {
    let (image, from) = choose_image(keys, graph, &[], false)?;
    if from.layout == Layout::ChannelsFirst {
        return Err(keys.key.error(format!(
            "\"{}\" is {}, with its channels first already; remove this op",
            image.value.field.name,
            image.value.describe()
        )));
    }
    let to = Form { layout: Layout::ChannelsFirst, channels: from.channels.or(Some(1)), ..from };
    let result = to.value(&image.value, from.extents(&image.value.field.shape));
    graph.add(keys, image, result, Work::Image(ImageRun::new(None, from, to)))
}
