//! The views that balance classes.

use std::cmp::Reverse;
use std::collections::HashMap;

use super::{MAX_LISTED, Part, Selection, TooMany, rounded};
use crate::Permutation;
use crate::order::named_key;

/// `count` of a class's members, drawn without replacement.
fn draw(members: &[u64], count: u64, seed: u64) -> impl Iterator<Item = u64> {
    let key = named_key("class", &[seed, members[0]]);
    let drawn = Permutation::new(members.len() as u64, key).at(0..count);
    drawn.into_iter().map(|member| members[member as usize])
}

impl Selection {
    /// The places of each class's members, with the classes in the order that they first appear.
    fn classes(&self, labels: &[u64]) -> Vec<Vec<u64>> {
        assert_eq!(labels.len() as u64, self.len(), "each sample needs one label");
        let (mut numbers, mut classes) = (HashMap::new(), Vec::new());
        for (label, place) in labels.iter().zip(0..) {
            let class = *numbers.entry(label).or_insert_with(|| {
                classes.push(Vec::new());
                classes.len() - 1
            });
            classes[class].push(place);
        }
        classes
    }

    /// A split of the same sizes as [`split`](Selection::split), in which the first part has the
    /// first members of each class: its share rounded down, or up for the largest remainders.
    pub fn stratified(&self, labels: &[u64], fraction: f64, part: Part) -> Selection {
        let (classes, total) = (self.classes(labels), rounded(self.len(), fraction));
        let exact = |class: usize| classes[class].len() as u128 * u128::from(total);
        let len = u128::from(self.len());
        let mut quotas: Vec<_> = (0..classes.len()).map(|at| (exact(at) / len) as usize).collect();
        let mut by_remainder: Vec<_> = (0..classes.len()).collect();
        by_remainder.sort_by_key(|&class| Reverse(exact(class) % len));
        let missing = total as usize - quotas.iter().sum::<usize>();
        by_remainder[..missing].iter().for_each(|&class| quotas[class] += 1);

        let mut keep = vec![part == Part::Validation; labels.len()];
        for (members, quota) in classes.iter().zip(quotas) {
            members[..quota].iter().for_each(|&at| keep[at as usize] = part == Part::Training);
        }
        self.filter(keep)
    }

    /// Every sample, and then what fills each class up to the largest: whole copies, and a draw
    /// without replacement.
    pub fn oversample(&self, labels: &[u64], seed: u64) -> Result<Selection, TooMany> {
        let classes = self.classes(labels);
        let largest = classes.iter().map(Vec::len).max().unwrap_or(0) as u64;
        let total = largest.saturating_mul(classes.len() as u64);
        if total > MAX_LISTED {
            return Err(TooMany(total));
        }
        let mut places = Vec::with_capacity(total as usize);
        places.extend(0..self.len());
        for members in &classes {
            let size = members.len() as u64;
            (1..largest / size).for_each(|_| places.extend(members));
            places.extend(draw(members, largest % size, seed));
        }
        Ok(self.listed(places))
    }

    /// As many of each class as the smallest has, drawn without replacement and kept in order.
    pub fn undersample(&self, labels: &[u64], seed: u64) -> Selection {
        let classes = self.classes(labels);
        let smallest = classes.iter().map(Vec::len).min().unwrap_or(0) as u64;
        let mut places: Vec<_> = classes.iter().flat_map(|all| draw(all, smallest, seed)).collect();
        places.sort_unstable();
        self.listed(places)
    }
}
