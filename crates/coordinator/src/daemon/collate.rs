//! Carrying out a collation's fills, on a helper thread.

use std::collections::BTreeMap;

use ringfeed_array::scatter;
use ringfeed_protocol::message::SegmentId;

use super::helpers::Shared;
use crate::core::{Fill, Ramp};

/// `None` if a place lies outside its segment.
pub fn write(fill: &Fill, segments: &BTreeMap<SegmentId, Shared>) -> Option<()> {
    let target = &segments.get(&fill.target.segment)?.memory;
    // SAFETY: the core gives the target to this collation alone, and publishes the slot only afterwards.
    let out = unsafe { target.bytes_mut(fill.target.range()) }?;
    let size = fill.dtype.size();
    if let Some(background) = &fill.background {
        ringfeed_array::fill(out, background);
    }
    let mut widened = Vec::new();
    for run in &fill.runs {
        // SAFETY: the worker has answered, so it has finished with the run, and the core keeps the
        // run from other tasks until this collation is done. A sample ring never holds a target.
        let mut sample =
            unsafe { segments.get(&run.from.segment)?.memory.bytes(run.from.range()) }?;
        if fill.from != fill.dtype {
            let values =
                sample.chunks_exact(fill.from.size()).map(|bytes| fill.from.integer(bytes));
            widened.clear();
            widened.extend(values.flat_map(i64::to_ne_bytes));
            sample = &widened;
        }
        let out = out.get_mut(run.at * size..)?;
        match &run.shape {
            Some(shape) => scatter(out, &fill.strides, sample, shape, size),
            None => out.get_mut(..sample.len())?.copy_from_slice(sample),
        }
    }
    for Ramp { elements, first, step } in &fill.ramps {
        let out = out.get_mut(elements.start * size..elements.end * size)?;
        let values = (0..).map(|at| first + step * at);
        match size {
            4 => out
                .as_chunks_mut()
                .0
                .iter_mut()
                .zip(values)
                .for_each(|(out, n)| *out = (n as i32).to_ne_bytes()),
            _ => out
                .as_chunks_mut()
                .0
                .iter_mut()
                .zip(values)
                .for_each(|(out, n)| *out = n.to_ne_bytes()),
        }
    }
    Some(())
}
