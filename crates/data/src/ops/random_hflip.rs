//! `random_hflip`: swaps left and right, with probability `p`.

use ringfeed_protocol::spec::{SpecError, Table};

use super::graph::Graph;
use super::image_run::{Move, add_move, choose_image};
use super::random::Occasion;
use crate::image::Geometry;

struct RandomFlip {
    p: f64,
}

pub fn add(keys: &Table<'_>, graph: &mut Graph) -> Result<(), SpecError> {
    let image = choose_image(keys, graph, &["p"], false)?;
    let p = keys.or("p", 0.5, |entry| {
        let p = entry.float().ok().filter(|p| (0.0..=1.0).contains(p));
        p.ok_or_else(|| entry.expected("a probability from 0 to 1"))
    })?;
    add_move(keys, graph, image, RandomFlip { p })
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
