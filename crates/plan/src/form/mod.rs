//! Forming a window's samples into the units that are dealt to ranks.
//!
//! A unit is a sample, a dynamic batch or a packed row. The list of units is the same at any world
//! size.

mod cost;
mod dynamic;
mod packed;
mod sort;
mod turns;

use std::vec;

use self::dynamic::Grouper;
use self::packed::Packer;
use crate::{Batching, Candidate, Dropped, Fate, Rules};

/// A sample, or a piece of one, in a unit.
#[derive(Debug)]
pub(crate) struct Member<T> {
    pub tag: T,
    /// Of the key, without padding.
    pub elements: u64,
    /// Where it starts in the sample, and its extent, on the key's first axis.
    pub from: usize,
    pub length: usize,
}

impl<T> Member<T> {
    fn whole(Candidate { tag, shape, .. }: Candidate<T>) -> Member<T> {
        Member { tag, elements: cost::elements(&shape), from: 0, length: cost::length(&shape) }
    }
}

/// A sample that ends the epoch. `why` reads on after "sample 7 ".
#[derive(Debug)]
pub(crate) struct Refusal<T> {
    pub tag: Option<T>,
    pub why: String,
}

/// The epoch's samples that are not delivered, over all ranks.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Ledger {
    pub dropped: Dropped,
    pub failed: u64,
}

impl Ledger {
    /// Whether a sample goes on to be batched. If not, it is entered here.
    fn admits(&mut self, fate: Fate) -> bool {
        match fate {
            Fate::Kept => return true,
            Fate::Filtered => self.dropped.filtered += 1,
            Fate::Failed => self.failed += 1,
        }
        false
    }

    fn refuse<T>(&mut self, tag: T, why: String) -> Refusal<T> {
        self.failed += 1;
        Refusal { tag: Some(tag), why }
    }
}

/// What a former must know of a window, besides its samples.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Occasion {
    /// The key that shuffles the window's units.
    pub shuffle: Option<u64>,
    /// Whether the window is the last of a pass over the source.
    pub ends_pass: bool,
}

#[derive(Debug)]
pub(crate) enum Former<T> {
    /// Samples are looked at only as they are dealt, so those past the last step have no effect.
    Fixed(vec::IntoIter<Candidate<T>>),
    Dynamic(Grouper<T>),
    Packed(Packer<T>),
}

impl<T: Clone> Former<T> {
    /// Its first window starts `offset` positions into a pass over the source.
    pub fn new(batching: Batching, offset: u64) -> Former<T> {
        match batching {
            Batching::Fixed { .. } => Former::Fixed(Vec::new().into_iter()),
            Batching::Dynamic(dynamic) => Former::Dynamic(Grouper::new(dynamic, offset)),
            Batching::Packed(packing) => Former::Packed(Packer::new(packing)),
        }
    }

    /// Whether the next window's units will depend on the windows before it.
    pub fn carries(&self) -> bool {
        matches!(self, Former::Dynamic(grouper) if grouper.carries())
    }

    /// Where units are samples: how many of the window's it has not looked at.
    pub fn unseen(&self) -> Option<u64> {
        if let Former::Fixed(samples) = self { Some(samples.len() as u64) } else { None }
    }

    /// Takes the next window, once the units of the one before have all been drawn.
    pub fn feed(
        &mut self,
        window: Vec<Candidate<T>>,
        occasion: Occasion,
        rules: &Rules,
        ledger: &mut Ledger,
    ) -> Result<(), Refusal<T>> {
        match self {
            Former::Fixed(samples) => *samples = window.into_iter(),
            Former::Dynamic(grouper) => grouper.feed(window, occasion, rules, ledger)?,
            Former::Packed(packer) => packer.feed(window, occasion, ledger)?,
        }
        Ok(())
    }

    /// Appends the members of the window's next unit to `out`, or says that there is none.
    pub fn draw(
        &mut self,
        out: &mut Vec<Member<T>>,
        rules: &Rules,
        ledger: &mut Ledger,
    ) -> Result<bool, Refusal<T>> {
        match self {
            Former::Fixed(samples) => {
                let Some(sample) = samples.find(|sample| ledger.admits(sample.fate)) else {
                    return Ok(false);
                };
                if let Some(why) = beyond_pad_to(rules, &sample.shape) {
                    return Err(ledger.refuse(sample.tag, why));
                }
                out.push(Member::whole(sample));
                Ok(true)
            }
            Former::Dynamic(grouper) => Ok(grouper.draw(out)),
            Former::Packed(packer) => Ok(packer.draw(out)),
        }
    }
}

/// Why a sample of `shape` is refused, if no allowed length holds it.
#[inline]
fn beyond_pad_to(rules: &Rules, shape: &[usize]) -> Option<String> {
    let (&longest, length) = (rules.pad_to.last()?, cost::length(shape));
    (length > longest).then(|| {
        format!(
            "has length {length}, more than the largest of batch.pad_to ({longest}); \
             add a larger length, or a truncate or filter op"
        )
    })
}
