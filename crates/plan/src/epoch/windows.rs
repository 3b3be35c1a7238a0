//! The ranges of positions that an epoch is fed.

use std::ops::Range;

use super::unsighted::Schedule;
use crate::{Batching, MAX_WINDOW, Rank, Rules};

/// An epoch's windows, in order. They are endless where only feeding can tell how many
/// `steps_per_epoch` takes.
#[derive(Clone, Debug)]
pub struct Windows(Kind);

#[derive(Clone, Debug)]
enum Kind {
    /// Every position. No window spans two passes, or sorting would batch a sample with itself.
    All { next: u64, size: u64, len: u64, endless: bool },
    /// One rank's positions in each step.
    Own { step: u64, schedule: Schedule },
}

impl Windows {
    pub(super) fn all(rules: &Rules, len: u64, rank: Rank, next: u64) -> Windows {
        let size = match rules.batching {
            Batching::Fixed { .. } => rules.per_step(rank),
            Batching::Dynamic(dynamic) => dynamic.window.into(),
            Batching::Packed(packing) => packing.window.into(),
        };
        let endless = rules.steps_per_epoch.is_some();
        Windows(Kind::All { next, size: size.min(MAX_WINDOW.into()), len, endless })
    }

    pub(super) fn own(schedule: Schedule) -> Windows {
        Windows(Kind::Own { step: schedule.from.step, schedule })
    }
}

impl Iterator for Windows {
    type Item = Range<u64>;

    fn next(&mut self) -> Option<Range<u64>> {
        match &mut self.0 {
            Kind::All { next, size, len, endless } => {
                let (start, in_pass) = (*next, next.checked_rem(*len)?);
                if start >= *len && !*endless {
                    return None;
                }
                *next = start.checked_add((*size).min(*len - in_pass))?;
                Some(start..*next)
            }
            Kind::Own { step, schedule } => {
                let positions = schedule.positions(*step).filter(|range| !range.is_empty())?;
                *step += 1;
                Some(positions)
            }
        }
    }
}
