//! `random_resized_crop`: a part of random area and shape, resized to a fixed size.

use ringfeed_protocol::spec::{Entry, SpecError, Table};

use super::graph::Graph;
use super::image_keys;
use super::image_run::{Move, add_move, choose_image};
use super::random::{Draws, Occasion};
use crate::image::{Filter, Geometry, Rect, Size};

/// How many shapes are drawn before the middle is taken instead. It shapes the distribution, so it
/// is torchvision's number.
const TRIES: usize = 10;

struct RandomResizedCrop {
    size: Size,
    /// The least and the most of the image's area.
    scale: [f64; 2],
    /// The least and the most of width over height.
    ratio: [f64; 2],
    filter: Filter,
}

pub fn add(keys: &Table<'_>, graph: &mut Graph) -> Result<(), SpecError> {
    let own = ["size", "scale", "ratio", "interpolation", "antialias"];
    let image = choose_image(keys, graph, &own, true)?;
    let op = RandomResizedCrop {
        size: image_keys::size(&keys.require("size")?)?,
        scale: keys.or("scale", [0.08, 1.0], |entry| bounds(entry, true))?,
        ratio: keys.or("ratio", [3.0 / 4.0, 4.0 / 3.0], |entry| bounds(entry, false))?,
        filter: image_keys::filter(keys)?,
    };
    add_move(keys, graph, image, op)
}

fn bounds(entry: &Entry<'_>, from_zero: bool) -> Result<[f64; 2], SpecError> {
    match entry.list()?.iter().map(Entry::float).collect::<Result<Vec<_>, _>>()?[..] {
        [least, most]
            if least <= most && most > 0.0 && (least > 0.0 || from_zero && least == 0.0) =>
        {
            Ok([least, most])
        }
        _ => Err(entry.error("expected [least, most]: two positive numbers, the smaller first")),
    }
}

impl RandomResizedCrop {
    fn choose(&self, from: Size, mut draws: Draws) -> Rect {
        let whole = |side: f64| side.round_ties_even() as usize;
        let [narrowest, widest] = self.ratio;
        for _ in 0..TRIES {
            let [width, height] = draws.sides(from.pixels(), self.scale, self.ratio);
            if (1..=from.height).contains(&height) && (1..=from.width).contains(&width) {
                let top = draws.up_to(from.height - height);
                return Rect { top, left: draws.up_to(from.width - width), height, width };
            }
        }
        let (height, width) = (from.height as f64, from.width as f64);
        let size = match width / height {
            ratio if ratio < narrowest => Size { height: whole(width / narrowest).max(1), ..from },
            ratio if ratio > widest => Size { width: whole(height * widest).max(1), ..from },
            _ => from,
        };
        size.at((from.height - size.height) / 2, (from.width - size.width) / 2)
    }
}

impl Move for RandomResizedCrop {
    fn plan(&self, geometry: &mut Geometry, occasion: Occasion) -> Result<(), String> {
        // Checked on the whole image, so that a failure does not depend on the crop.
        geometry.check_resize(self.size).map_err(|why| format!("{why}; choose a smaller size"))?;
        geometry.crop(self.choose(geometry.size(), occasion.draws()));
        geometry.resize(self.size, self.filter)
    }

    fn extents(&self, _: [Option<usize>; 2]) -> [Option<usize>; 2] {
        [Some(self.size.height), Some(self.size.width)]
    }
}
