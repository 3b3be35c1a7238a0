//! The plan's random choices, for the torch drop-in.

use pyo3::prelude::*;
use ringfeed_plan::{Order, Purpose};

/// The samples at positions `start..stop` of an epoch, as a spec with this seed shuffles them.
#[pyfunction]
pub fn shuffled(len: u64, seed: u64, epoch: u64, start: u64, stop: u64) -> Vec<u64> {
    if start >= stop.min(len) {
        return Vec::new();
    }
    let picks = Order::of(len).shuffled(Some(seed)).at(epoch, start..stop.min(len));
    picks.into_iter().map(|pick| pick.sample).collect()
}

/// A seed that is unrelated to that of any other parts.
#[pyfunction]
pub fn key(parts: Vec<u64>) -> u64 {
    ringfeed_plan::key(Purpose::Op, &parts)
}
