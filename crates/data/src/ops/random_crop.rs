//! `random_crop`: a part of fixed size from anywhere in an image, which may be padded first.

use ringfeed_protocol::spec::{Entry, SpecError, Table};

use super::graph::Graph;
use super::image_keys::{self, MAX_SIDE, one_or_more};
use super::image_run::{Move, add_move, choose_image};
use super::random::Occasion;
use crate::image::{Border, Geometry, Padding, Size};

struct RandomCrop {
    size: Size,
    padding: Padding,
    pad_if_needed: bool,
    border: Border,
}

pub fn add(keys: &Table<'_>, graph: &mut Graph) -> Result<(), SpecError> {
    let own = ["size", "padding", "pad_if_needed", "fill", "padding_mode"];
    let (image, form) = choose_image(keys, graph, &own, false)?;
    let fill = keys.or("fill", vec![0; form.pixel()], |fill| image_keys::pixel(fill, form))?;
    let constant = Border::Constant(fill.into());
    let modes = [
        ("constant", constant.clone()),
        ("edge", Border::Edge),
        ("reflect", Border::Reflect),
        ("symmetric", Border::Symmetric),
    ];
    let op = RandomCrop {
        size: image_keys::size(&keys.require("size")?)?,
        padding: keys.or("padding", Padding::default(), padding)?,
        pad_if_needed: keys.or("pad_if_needed", false, Entry::bool)?,
        border: keys.or("padding_mode", constant, |mode| mode.choice(&modes))?,
    };
    add_move(keys, graph, (image, form), op)
}

fn padding(entry: &Entry<'_>) -> Result<Padding, SpecError> {
    let sides = one_or_more(entry).into_iter().map(|side| side.int(0..=MAX_SIDE));
    match sides.collect::<Result<Vec<_>, _>>()?[..] {
        [all] => Ok(Padding { left: all, top: all, right: all, bottom: all }),
        [left, top] => Ok(Padding { left, top, right: left, bottom: top }),
        [left, top, right, bottom] => Ok(Padding { left, top, right, bottom }),
        _ => Err(entry
            .error("expected one integer, [sideways, up and down] or [left, top, right, bottom]")),
    }
}

impl Move for RandomCrop {
    fn plan(&self, geometry: &mut Geometry, occasion: Occasion) -> Result<(), String> {
        let (from, to, mut padding) = (geometry.size(), self.size, self.padding);
        let rows = to.height.saturating_sub(from.height + padding.top + padding.bottom);
        let columns = to.width.saturating_sub(from.width + padding.left + padding.right);
        if rows + columns > 0 && !self.pad_if_needed {
            return Err(format!(
                "an image of {from} is too small for a crop of {to}; resize it first, or set \
                 pad_if_needed = true"
            ));
        }
        // As in torchvision, both sides get all that is lacking, so the image may land anywhere.
        (padding.top, padding.bottom) = (padding.top + rows, padding.bottom + rows);
        (padding.left, padding.right) = (padding.left + columns, padding.right + columns);
        geometry.pad(padding, &self.border).map_err(|why| format!("{why}; pad it less"))?;
        let (from, mut draws) = (geometry.size(), occasion.draws());
        let top = draws.up_to(from.height - to.height);
        geometry.crop(to.at(top, draws.up_to(from.width - to.width)));
        Ok(())
    }

    fn extents(&self, _: [Option<usize>; 2]) -> [Option<usize>; 2] {
        [Some(self.size.height), Some(self.size.width)]
    }
}
