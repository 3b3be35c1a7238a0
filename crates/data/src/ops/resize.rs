//! `resize`: to an exact size, or by the shorter or the longer side.

use ringfeed_protocol::spec::{SpecError, Table};

use super::graph::Graph;
use super::image_keys::{self, MAX_SIDE, one_or_more};
use super::image_run::{Move, add_move, choose_image};
use super::random::Occasion;
use crate::image::{Filter, Geometry, Size};

enum Target {
    Exactly(Size),
    Shorter { side: usize, longest: Option<usize> },
    Longer(usize),
}

struct Resize {
    target: Target,
    filter: Filter,
}

pub fn add(keys: &Table<'_>, graph: &mut Graph) -> Result<(), SpecError> {
    let own = ["size", "max_size", "interpolation", "antialias"];
    let image = choose_image(keys, graph, &own, true)?;
    let longest = keys.or("max_size", None, |n| n.int(1..=MAX_SIDE).map(Some))?;
    let refuse = |why: &str| Err(keys.key.child("max_size").error(why));
    let target = match (keys.get("size"), longest) {
        (None, Some(side)) => Target::Longer(side),
        _ => {
            let entry = keys.require("size")?;
            let size = image_keys::size(&entry)?;
            match (one_or_more(&entry).len(), longest) {
                (1, Some(n)) if n <= size.height => return refuse("must be more than size"),
                (1, _) => Target::Shorter { side: size.height, longest },
                (_, Some(_)) => return refuse("cannot go with a size of [height, width]"),
                (_, None) => Target::Exactly(size),
            }
        }
    };
    add_move(keys, graph, image, Resize { target, filter: image_keys::filter(keys)? })
}

impl Target {
    fn size(&self, from: Size) -> Size {
        let (short, long) = (from.height.min(from.width), from.height.max(from.width));
        let (short, long) = match *self {
            Target::Exactly(size) => return size,
            Target::Longer(side) => (side * short / long, side),
            Target::Shorter { side, longest } => match (side * long / short, longest) {
                (long, Some(longest)) if long > longest => (longest * side / long, longest),
                (long, _) => (side, long),
            },
        };
        match from.width <= from.height {
            true => Size { height: long, width: short.max(1) },
            false => Size { height: short.max(1), width: long },
        }
    }
}

impl Move for Resize {
    fn plan(&self, geometry: &mut Geometry, _: Occasion) -> Result<(), String> {
        let resized = geometry.resize(self.target.size(geometry.size()), self.filter);
        resized.map_err(|why| format!("{why}; set max_size, or a smaller size"))
    }

    fn extents(&self, _: [Option<usize>; 2]) -> [Option<usize>; 2] {
        match self.target {
            Target::Exactly(size) => [Some(size.height), Some(size.width)],
            _ => [None, None],
        }
    }
}
