//! Whose turn it is, among the sources of a mix.
//!
//! Two sources share the first n turns by rounding n times the share of one, which is as even as
//! integers allow. More are joined two at a time, lightest first as in a Huffman code. The weights
//! then grow at least as Fibonacci numbers on the way to the root, and each rounding counts for less
//! than the one below it, so no source is ever two turns from its share.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::ops::Range;

use super::Pick;

/// What the weights add up to, nearly. It is finer than an `f64`, and leaves room for products.
const SCALE: f64 = (1u64 << 56) as f64;

/// A tree of sources. The last node is the root.
#[derive(Debug)]
pub struct Interleave(Vec<Node>);

#[derive(Debug)]
struct Node {
    /// Not 0.
    weight: u128,
    kind: Kind,
}

#[derive(Debug)]
enum Kind {
    Source(usize),
    Pair(usize, usize),
}

/// The turns of one node, seen from an epoch.
pub struct Turns {
    /// How many it had in earlier epochs.
    pub before: u128,
    /// How many it has in the epoch's first pass.
    pub due: u64,
    /// Those to draw, counted from the epoch's start.
    pub wanted: Range<u64>,
}

impl Interleave {
    /// `None` if no weight is above 0.
    pub fn new(weights: impl Iterator<Item = f64> + Clone) -> Option<Interleave> {
        let total: f64 = weights.clone().sum();
        let leaf = |(source, weight): (usize, f64)| Node {
            weight: ((weight / total * SCALE) as u128).max(1),
            kind: Kind::Source(source),
        };
        let mut nodes: Vec<_> = weights.enumerate().filter(|&(_, w)| w > 0.0).map(leaf).collect();
        let mut roots: BinaryHeap<_> =
            nodes.iter().enumerate().map(|(at, node)| Reverse((node.weight, at))).collect();
        loop {
            let Reverse((light, first)) = roots.pop()?;
            let Some(Reverse((heavy, second))) = roots.pop() else {
                return Some(Interleave(nodes));
            };
            roots.push(Reverse((light + heavy, nodes.len())));
            let kind = Kind::Pair(first.min(second), first.max(second));
            nodes.push(Node { weight: light + heavy, kind });
        }
    }

    /// The samples at `positions` of an epoch that starts at turn `start`, and whose first pass has
    /// `len` turns. `draw` gives a source's samples for its wanted turns.
    pub fn at(
        &self,
        start: u128,
        len: u64,
        positions: Range<u64>,
        draw: &dyn Fn(usize, Turns) -> Vec<Pick>,
    ) -> Vec<Pick> {
        self.node_at(self.0.len() - 1, Turns { before: start, due: len, wanted: positions }, draw)
    }

    fn node_at(
        &self,
        node: usize,
        turns: Turns,
        draw: &dyn Fn(usize, Turns) -> Vec<Pick>,
    ) -> Vec<Pick> {
        let (left, right) = match self.0[node].kind {
            _ if turns.wanted.is_empty() => return Vec::new(),
            Kind::Source(source) => return draw(source, turns),
            Kind::Pair(left, right) => (left, right),
        };
        let (share, whole) = (self.0[left].weight, self.0[node].weight);
        let Turns { before, due, wanted } = turns;
        // The pattern repeats every `whole` turns. Taking those out keeps the products in range.
        let phase = before % whole * share + whole / 2;
        let left_before = before / whole * share + phase / whole;
        let credit = |turn: u64| phase % whole + u128::from(turn) * share;
        let lefts = |turn: u64| (credit(turn) / whole) as u64;
        let rights = |turn: u64| turn - lefts(turn);
        let side = |node, before, count: &dyn Fn(u64) -> u64| {
            let wanted = count(wanted.start)..count(wanted.end);
            self.node_at(node, Turns { before, due: count(due), wanted }, draw).into_iter()
        };
        let mut left = side(left, left_before, &lefts);
        let mut right = side(right, before - left_before, &rights);

        let mut credit = credit(wanted.start) % whole;
        let mut picks = Vec::with_capacity(left.len() + right.len());
        picks.extend(wanted.filter_map(|_| {
            credit += share;
            if credit < whole {
                return right.next();
            }
            credit -= whole;
            left.next()
        }));
        picks
    }
}
