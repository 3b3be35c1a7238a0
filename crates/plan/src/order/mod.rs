//! The order of an epoch: which sample stands at each position.
//!
//! It keeps no state, so any position of any epoch is reached at once. These orders must be the
//! same in every release.

mod blocks;
#[cfg(test)]
mod blocks_tests;
mod cycle;
mod interleave;
#[cfg(test)]
mod tests;

use std::ops::Range;
use std::sync::Arc;

use self::blocks::Blocks;
pub use self::blocks::MAX_BLOCKS;
use self::cycle::Cycle;
use self::interleave::Interleave;
use crate::views::{Selection, TooMany, Words};
use crate::{Purpose, Rank, key};

/// One use of a sample.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Pick {
    /// The index in the opened source. A mix opens as its sources end to end.
    pub sample: u64,
    /// Differs between the uses of one sample in an epoch, and is 0 if there is only one.
    pub occurrence: u64,
}

/// The samples of a stream, in the order of each epoch.
#[derive(Clone, Debug)]
pub struct Order {
    /// One, unless this is a mix.
    members: Arc<[Member]>,
    is_mix: bool,
    /// `None` unless this is a mix with something to draw.
    interleave: Option<Arc<Interleave>>,
    len: u64,
    seed: Option<u64>,
    /// The rank whose part this is, so that ranks do not shuffle their parts alike.
    shard: Option<u32>,
}

/// One of an order's sources.
#[derive(Clone, Debug)]
struct Member {
    /// The index of its first sample in the opened source.
    first: u64,
    selection: Selection,
    weight: f64,
    /// Set if it is shuffled by blocks. A rank's part is then these, and the selection stays whole.
    blocks: Option<Arc<Blocks>>,
}

impl Member {
    fn len(&self) -> u64 {
        self.blocks.as_ref().map_or(self.selection.len(), |blocks| blocks.len())
    }

    fn dealt(&self, rank: Rank) -> Member {
        match &self.blocks {
            Some(blocks) => Member { blocks: Some(Arc::new(blocks.dealt(rank))), ..self.clone() },
            None => Member { selection: self.selection.clone().dealt(rank), ..self.clone() },
        }
    }
}

impl Order {
    /// All of `len` samples, in source order.
    pub fn of(len: u64) -> Order {
        Order::selected(Selection::all(len))
    }

    /// What the index views leave of one source.
    pub fn selected(selection: Selection) -> Order {
        Order::new(Arc::new([Member { first: 0, selection, weight: 1.0, blocks: None }]), false)
    }

    /// Sources with their weights, which are shares of the samples. One that is empty or has no
    /// weight is never drawn.
    ///
    /// `None` if there is no source, a weight is negative or not finite, or a sum overflows.
    pub fn mix(sources: Vec<(Selection, f64)>) -> Option<Order> {
        let (mut members, mut first, mut len, mut total) = (Vec::new(), 0u64, 0u64, 0.0);
        for (selection, weight) in sources {
            let next = first.checked_add(selection.source_len())?;
            len = len.checked_add(selection.len())?;
            total += Some(weight).filter(|&weight| weight >= 0.0)?;
            members.push(Member { first, selection, weight, blocks: None });
            first = next;
        }
        let is_valid = u32::try_from(members.len()).is_ok_and(|n| n > 0) && f64::is_finite(total);
        is_valid.then(|| Order::new(members.into(), true))
    }

    fn new(members: Arc<[Member]>, is_mix: bool) -> Order {
        let weights = members.iter().map(|m| if m.len() == 0 { 0.0 } else { m.weight });
        let interleave = is_mix.then(|| Interleave::new(weights)).flatten().map(Arc::new);
        let len = match is_mix && interleave.is_none() {
            true => 0,
            false => members.iter().map(Member::len).sum(),
        };
        Order { members, is_mix, interleave, len, seed: None, shard: None }
    }

    /// Has every pass shuffle each source's blocks, and then the samples within each `run` of them.
    /// `sizes` are those of the opened source's blocks, at most [`MAX_BLOCKS`]. Call it before
    /// [`sharded`](Order::sharded), and only for an order that will be shuffled.
    pub fn in_blocks(self, sizes: &[u64], run: u64) -> Result<Order, TooMany> {
        let ends = sizes.iter().scan(0u64, |end, &size| {
            *end = end.saturating_add(size);
            Some(*end)
        });
        let ends: Vec<_> = ends.collect();
        let cut = |member: &Member| {
            let (first, selection) = (member.first, member.selection.ascending()?);
            let later = &ends[ends.partition_point(|&end| end <= first)..];
            let inner = later.iter().take_while(|&&end| end - first < selection.source_len());
            let places = inner.map(|&end| selection.places_before(end - first));
            let blocks = Some(Arc::new(Blocks::new(places.chain([selection.len()]), run)));
            Ok(Member { selection, blocks, ..*member })
        };
        Ok(Order { members: self.members.iter().map(cut).collect::<Result<_, _>>()?, ..self })
    }

    /// With a seed, every pass over every source has an order of its own.
    pub fn shuffled(self, seed: Option<u64>) -> Order {
        Order { seed, ..self }
    }

    /// Only this rank's part: every `world_size`-th sample of each source, or as many in few
    /// blocks; the same in all epochs. A rank whose part of one source is empty draws from the
    /// others; with none, its length is 0.
    pub fn sharded(self, rank: Rank) -> Order {
        if rank.world_size() == 1 {
            return self;
        }
        let parts = Order::new(self.members.iter().map(|m| m.dealt(rank)).collect(), self.is_mix);
        Order { seed: self.seed, shard: Some(rank.index()), ..parts }
    }

    /// The samples in one pass.
    pub fn len(&self) -> u64 {
        self.len
    }

    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The samples in the opened source. Every pick is less.
    pub fn source_len(&self) -> u64 {
        self.members.last().map_or(0, |last| last.first + last.selection.source_len())
    }

    pub fn is_mix(&self) -> bool {
        self.is_mix
    }

    /// Each source's first index in the opened source, what the views leave of it, and its weight.
    pub fn sources(&self) -> impl Iterator<Item = (u64, &Selection, f64)> {
        self.members.iter().map(|member| (member.first, &member.selection, member.weight))
    }

    /// Which source of a mix holds `sample`, and its index there.
    pub fn locate(&self, sample: u64) -> (u32, u64) {
        // The first member starts at 0, so at least one is counted.
        let member = self.members.partition_point(|member| member.first <= sample) - 1;
        (member as u32, sample - self.members[member].first)
    }

    /// The samples at `positions`. Those from [`len`](Order::len) on belong to further passes. An
    /// empty order gives none.
    pub fn at(&self, epoch: u64, positions: Range<u64>) -> Vec<Pick> {
        if self.is_empty() || positions.is_empty() {
            return Vec::new();
        }
        let cycle = |member| Cycle { order: self, member, epoch };
        let Some(interleave) = &self.interleave else {
            return cycle(0).passes(positions);
        };
        // The turns run on from epoch to epoch, so that a share of less than a sample adds up.
        let start = u128::from(epoch) * u128::from(self.len);
        interleave.at(start, self.len, positions, &|member, turns| cycle(member).turns(turns))
    }

    /// The sources and their views as bytes. The seed and the rank are not among them.
    pub fn write(&self, out: &mut Vec<u8>) {
        Words::write(out, &[self.is_mix.into(), self.members.len() as u64]);
        for member in self.members.iter() {
            Words::write(out, &[member.weight.to_bits()]);
            member.selection.write(out);
        }
        self.members.iter().for_each(|member| Blocks::write(member.blocks.as_deref(), out));
    }

    /// Reads what [`write`](Order::write) wrote at `range` of `blob`, and leaves the tables there.
    pub fn read(blob: Arc<dyn AsRef<[u8]> + Send + Sync>, range: Range<usize>) -> Option<Order> {
        let mut words = Words::new(blob, range)?;
        let [is_mix, count] = words.take_array()?;
        let source = |_| {
            let [weight] = words.take_array()?;
            Some((Selection::read(&mut words)?, f64::from_bits(weight)))
        };
        let mut sources = (0..count).map(source).collect::<Option<Vec<_>>>()?;
        let mut order = match (is_mix, count) {
            (0, 1) => Order::selected(sources.pop()?.0),
            (1, _) => Order::mix(sources)?,
            _ => return None,
        };
        for member in Arc::make_mut(&mut order.members) {
            member.blocks = Blocks::read(&mut words, member.selection.len())?.map(Arc::new);
        }
        Some(order)
    }
}

/// A key for the shuffle called `name`, unrelated to those of epochs and of other names.
pub(crate) fn named_key(name: &str, parts: &[u64]) -> u64 {
    key(Purpose::Shuffle, &[crate::hash_bytes(name.as_bytes()), key(Purpose::Shuffle, parts)])
}
