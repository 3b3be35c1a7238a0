//! What a group of samples costs: the elements of its merged key field, padding included.
//!
//! Sums and products saturate, so a shape that overflows is simply over every budget.

use ringfeed_array::Shape;

use crate::Rules;
use crate::rules::padded;

#[inline]
pub fn elements(shape: &[usize]) -> u64 {
    shape.iter().fold(1, |product, &extent| product.saturating_mul(extent as u64))
}

/// The extent of the first axis. A number counts as one element.
#[inline]
pub fn length(shape: &[usize]) -> usize {
    shape.first().copied().unwrap_or(1)
}

/// The merged shape of a growing group.
pub struct Merged<'a> {
    concat: Option<usize>,
    pad_to: &'a [usize],
    samples: u64,
    /// The first axis is apart from the others, because most keys have no other.
    length: usize,
    others: Shape,
}

impl<'a> Merged<'a> {
    pub fn new(rules: &'a Rules) -> Merged<'a> {
        // A stand-in is the extent on whichever axis is concatenated.
        let concat = rules.concat.map(|axis| if rules.stand_in { 0 } else { axis });
        Merged { concat, pad_to: &rules.pad_to, samples: 0, length: 0, others: Shape::new() }
    }

    #[inline]
    pub fn clear(&mut self) {
        (self.samples, self.length) = (0, 0);
        self.others.clear();
    }

    /// Adds a sample, and returns the group's cost.
    #[inline(always)]
    pub fn add(&mut self, shape: &[usize]) -> u64 {
        let concat = self.concat;
        let merge = |axis: usize, so_far: usize, extent: usize| {
            if concat == Some(axis) { so_far.saturating_add(extent) } else { so_far.max(extent) }
        };
        self.samples += 1;
        self.length = merge(0, self.length, length(shape));
        let mut cost = padded(self.pad_to, self.length).unwrap_or(self.length) as u64;
        if let [_, others @ ..] = shape
            && !others.is_empty()
        {
            self.others.resize(others.len(), 0);
            for (axis, (so_far, &extent)) in self.others.iter_mut().zip(others).enumerate() {
                *so_far = merge(axis + 1, *so_far, extent);
            }
            cost = cost.saturating_mul(elements(&self.others));
        }
        if concat.is_some() { cost } else { cost.saturating_mul(self.samples) }
    }
}
