//! `random_hflip`: swaps left and right, with probability `p`.

use ringfeed_protocol::spec::{SpecError, Table};

use super::graph::Graph;
use super::image_keys;
use super::image_run::{Move, add_move, choose_image};
use super::random::Occasion;
use crate::image::Geometry;

struct RandomFlip {
    p: f64,
}

pub fn add(keys: &Table<'_>, graph: &mut Graph) -> Result<(), SpecError> {
    let image = choose_image(keys, graph, &["p"], false)?;
    add_move(keys, graph, image, RandomFlip { p: image_keys::probability(keys)? })
}

impl Move for RandomFlip {
    fn plan(&self, geometry: &mut Geometry, occasion: Occasion) -> Result<(), String> {
        if occasion.draws().between(0.0, 1.0) < self.p {
            geometry.mirror();
        }
        Ok(())
    }

    fn extents(&self, input: [Option<usize>; 2]) -> [Option<usize>; 2] {
        input
    }
}
