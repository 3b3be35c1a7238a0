//! `center_crop`: the middle of an image, padded with zeros if it is too small.

use ringfeed_protocol::spec::{SpecError, Table};

use super::graph::Graph;
use super::image_keys;
use super::image_run::{Move, add_move, choose_image};
use super::random::Occasion;
use crate::image::{Border, Geometry, Padding, Size};

struct CenterCrop {
    size: Size,
    zeros: Border,
}

pub fn add(keys: &Table<'_>, graph: &mut Graph) -> Result<(), SpecError> {
    let (image, form) = choose_image(keys, graph, &["size"], false)?;
    let size = image_keys::size(&keys.require("size")?)?;
    let zeros = Border::Constant(vec![0; form.channels.unwrap_or(1) * form.dtype.size()].into());
    add_move(keys, graph, (image, form), CenterCrop { size, zeros })
}

impl Move for CenterCrop {
    fn plan(&self, geometry: &mut Geometry, _: Occasion) -> Result<(), String> {
        let (from, to) = (geometry.size(), self.size);
        let kept = Size { height: from.height.min(to.height), width: from.width.min(to.width) };
        // torchvision halves with Python's `round`, which takes a tie to the even side.
        let margin = |spare: usize| (spare as f64 / 2.0).round_ties_even() as usize;
        geometry.crop(kept.at(margin(from.height - kept.height), margin(from.width - kept.width)));
        let (rows, columns) = (to.height - kept.height, to.width - kept.width);
        let (top, left) = (rows / 2, columns / 2);
        geometry.pad(Padding { left, top, right: columns - left, bottom: rows - top }, &self.zeros)
    }

    fn extents(&self, _: [Option<usize>; 2]) -> [Option<usize>; 2] {
        [Some(self.size.height), Some(self.size.width)]
    }
}
