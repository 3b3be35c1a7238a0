//! `color_jitter`: random changes of brightness, contrast, saturation and hue, in a random order.

use ringfeed_protocol::spec::{Entry, SpecError, Table};

use super::graph::Graph;
use super::image_keys;
use super::random::Draws;
use super::retouch::{self, Policy};
use crate::image::{Edit, Sampling, Size};

/// A key, its edit, the value that changes nothing, and the least and the most that it may be.
type Quality = (&'static str, fn(f64) -> Edit, f64, [f64; 2]);

const FACTORS: [f64; 2] = [0.0, 1e6];
const QUALITIES: [Quality; 4] = [
    ("brightness", Edit::Brightness, 1.0, FACTORS),
    ("contrast", Edit::Contrast, 1.0, FACTORS),
    ("saturation", Edit::Saturation, 1.0, FACTORS),
    ("hue", Edit::Hue, 0.0, [-0.5, 0.5]),
];

/// The range of each quality that changes.
struct ColorJitter([Option<[f64; 2]>; 4]);

pub fn add(keys: &Table<'_>, graph: &mut Graph) -> Result<(), SpecError> {
    let image = retouch::choose(keys, graph, &QUALITIES.map(|(name, ..)| name))?;
    let mut ranges = [None; 4];
    for (range, (name, _, middle, limits)) in ranges.iter_mut().zip(QUALITIES) {
        let given = keys.or(name, [middle; 2], |entry| around(entry, middle, limits))?;
        *range = Some(given).filter(|&given| given != [middle; 2]);
    }
    retouch::add(keys, graph, image, ColorJitter(ranges), Sampling::default())
}

/// A range, or how far it reaches on each side of `middle`.
fn around(entry: &Entry<'_>, middle: f64, [least, most]: [f64; 2]) -> Result<[f64; 2], SpecError> {
    match entry.float() {
        Ok(reach) if reach >= 0.0 && middle + reach <= most => {
            Ok([(middle - reach).max(least), middle + reach])
        }
        Ok(_) => Err(entry.expected(format!("a number from 0 to {}", most - middle))),
        Err(_) => image_keys::range(entry, least..=most),
    }
}

impl Policy for ColorJitter {
    fn draw(&self, mut draws: Draws, _: Size, edits: &mut Vec<Edit>) {
        for (range, (_, edit, ..)) in self.0.iter().zip(QUALITIES) {
            if let Some([least, most]) = *range {
                edits.insert(draws.up_to(edits.len()), edit(draws.between(least, most)));
            }
        }
    }
}
