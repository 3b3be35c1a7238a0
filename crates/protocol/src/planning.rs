//! A stream's plan, put together from its spec and from what a worker found in its data. The
//! coordinator runs it to make batches, and a trainer to count them.

use std::ops::Range;

use ringfeed_array::{Field, Shape};
use ringfeed_plan::{
    Batching, Candidate, Content, Epoch, Fate, Mark, Order, Pick, Rank, Rules, unsighted_items,
    unsighted_steps,
};

use crate::message::Description;
use crate::outline::{Lengths, Outline};
use crate::spec::StreamSpec;

/// What the plan must see of each sample, and where it learns that.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sight {
    /// Nothing: batches are counted off.
    Blind,
    /// Its shape, or whether it is kept, or else its stand-in; known beforehand.
    Beforehand,
    /// The same, known only once it has been loaded.
    OnLoad,
}

#[derive(Clone, Debug)]
pub struct Planning {
    pub rules: Rules,
    pub order: Order,
    pub lengths: Option<Lengths>,
    pub sight: Sight,
    /// Under `shard = "rank"`, each rank plans as if it were alone.
    pub rank: Rank,
    /// Whether the ops may drop a sample that the plan has put in a batch. A plan from stand-ins
    /// never sees what they drop, so it is the same whether or not that is known beforehand.
    pub thins_batches: bool,
    /// The key field's position and declaration.
    key: Option<(usize, Field)>,
}

/// How much there is in one epoch on one rank.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Count {
    pub steps: Option<u64>,
    pub chunks: Option<u64>,
}

impl Planning {
    pub fn new(
        spec: &StreamSpec,
        description: &Description,
        key: Option<usize>,
        outline: Outline,
        rank: Rank,
    ) -> Planning {
        let Outline { order, lengths, .. } = outline;
        let (rules, order) = (spec.rules.clone(), order.shuffled(spec.rules.shuffle));
        let (order, rank) =
            if spec.shard_by_rank { (order.sharded(rank), Rank::ALONE) } else { (order, rank) };
        let key = key.map(|at| (at, description.fields[at].clone()));
        let table = lengths.as_ref();
        let knows = |(at, field): &(usize, Field)| {
            field.is_fixed() || table.is_some_and(|table| table.knows(*at))
        };
        let is_counted = matches!(rules.batching, Batching::Fixed { .. });
        let sight = if is_counted && key.is_none() && !description.filters {
            Sight::Blind
        } else if rules.stand_in
            || key.iter().all(knows)
                && (!description.filters || table.is_some_and(Lengths::filters))
        {
            Sight::Beforehand
        } else {
            Sight::OnLoad
        };
        let thins_batches = rules.stand_in && description.filters;
        Planning { rules, order, lengths, sight, rank, thins_batches, key }
    }

    pub fn epoch<T: Clone>(&self, epoch: u64, from: Mark) -> Epoch<T> {
        let is_sighted = self.sight != Sight::Blind;
        Epoch::resume(&self.rules, self.order.len(), epoch, self.rank, is_sighted, from)
    }

    /// A window as far as it is known without loading.
    pub fn window(&self, epoch: u64, positions: Range<u64>) -> Vec<Candidate<Pick>> {
        let picks = self.order.at(epoch, positions);
        let table = self.lengths.as_ref().filter(|_| self.sight != Sight::Blind);
        if self.rules.stand_in {
            // A sample that has none fails in its batch.
            let candidate = |tag: Pick| {
                let length = table.and_then(|table| table.stand_in(tag.sample)).unwrap_or(0);
                let shape = Shape::from_buf_and_len([length as usize, 0, 0, 0], 1);
                Candidate { tag, shape, fate: Fate::Kept }
            };
            return picks.into_iter().map(candidate).collect();
        }
        let (mut fixed, mut extents, mut rank) = (Shape::new(), Vec::new(), 0);
        if let Some((at, field)) = &self.key {
            match (field.fixed_shape(), table) {
                (None, Some(table)) => {
                    let samples: Vec<u64> = picks.iter().map(|pick| pick.sample).collect();
                    table.extents(*at, &samples, &mut extents);
                    rank = field.shape.len();
                }
                (shape, _) => fixed = shape.unwrap_or_default(),
            }
        }
        let filter = table.filter(|table| table.filters());
        let candidate = |(at, tag): (usize, Pick)| {
            let own = extents.get(at * rank..(at + 1) * rank).filter(|_| rank > 0);
            let is_kept = filter.is_none_or(|table| table.keeps(tag.sample));
            let fate = if is_kept { Fate::Kept } else { Fate::Filtered };
            let shape = match own.unwrap_or(&fixed) {
                // The usual cases, without a call to copy them.
                [] => Shape::new(),
                &[length] => Shape::from_buf_and_len([length, 0, 0, 0], 1),
                other => Shape::from_slice(other),
            };
            Candidate { tag, shape, fate }
        };
        picks.into_iter().enumerate().map(candidate).collect()
    }

    /// Counts the whole of an epoch that was resumed `from` a mark, perhaps at another world size.
    /// Unless the plan is blind, this takes time in proportion to the epoch.
    pub fn count(&self, epoch: u64, from: Mark) -> Count {
        match self.sight {
            Sight::Blind => {
                let (rules, len, rank) = (&self.rules, self.order.len(), self.rank);
                Count {
                    steps: Some(unsighted_steps(rules, len, rank, from)),
                    chunks: Some(unsighted_items(rules, len, rank, from)),
                }
            }
            Sight::OnLoad => {
                let steps = self.rules.steps_per_epoch;
                Count { steps, chunks: steps.filter(|_| self.rules.chunks.is_none()) }
            }
            Sight::Beforehand => {
                let (mut plan, mut steps, mut chunks) =
                    (self.epoch(epoch, from), from.step, from.step);
                let mut windows = plan.windows();
                loop {
                    let Some(item) = plan.pop() else {
                        let Some(positions) = windows.next() else { break };
                        plan.feed(self.window(epoch, positions));
                        continue;
                    };
                    if let Content::Chunk(chunk) = item.content {
                        (steps, chunks) = (steps + u64::from(chunk.last_chunk), chunks + 1);
                    }
                    if item.ends_epoch {
                        break;
                    }
                }
                // A mark does not tell how many chunks came before it.
                let is_cut = self.rules.chunks.is_some() && from.step > 0;
                let whole = is_cut.then(|| self.count(epoch, Mark::default()).chunks).flatten();
                Count { steps: Some(steps), chunks: whole.or(Some(chunks)) }
            }
        }
    }
}
