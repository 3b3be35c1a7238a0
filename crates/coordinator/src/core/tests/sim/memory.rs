//! The segments, byte for byte, and the slots in them that trainers have.

use std::collections::BTreeMap;
use std::ops::Range;

use ringfeed_array::scatter;
use ringfeed_protocol::message::{Lease, Place, SegmentId, SlotId, StreamId};

use super::promise::Promise::{Budget, CarriesOn, HeldBatch};
use crate::core::Fill;

pub struct Memory {
    budget: usize,
    /// What a byte is until it is written. It differs from a quiet run's.
    junk: u8,
    segments: BTreeMap<SegmentId, (StreamId, Vec<u8>)>,
    leases: BTreeMap<(StreamId, SlotId), Place>,
}

impl Memory {
    pub fn new(budget: usize, junk: u8) -> Memory {
        Memory { budget, junk, segments: BTreeMap::new(), leases: BTreeMap::new() }
    }

    pub fn used(&self) -> usize {
        self.segments.values().map(|(_, bytes)| bytes.len()).sum()
    }

    pub fn check_budget(&self, cached: usize) {
        let (used, budget) = (self.used() + cached, self.budget);
        Budget.needs(used <= budget, format_args!("{used} bytes of {budget} are in use"));
    }

    pub fn owner(&self, segment: SegmentId) -> StreamId {
        self.segments.get(&segment).unwrap_or_else(|| CarriesOn.broken("a segment is gone")).0
    }

    pub fn allocate(&mut self, stream: StreamId, segment: SegmentId, len: usize) {
        self.segments.insert(segment, (stream, vec![self.junk; len]));
    }

    /// The batches of a shared ring outlive it in their trainers' mappings.
    pub fn forget_leases(&mut self, segment: SegmentId) {
        self.leases.retain(|_, slot| slot.segment != segment);
    }

    /// A trainer gets a slot that others may have too.
    pub fn share(&mut self, stream: StreamId, lease: Lease, slot: Place) {
        self.leases.insert((stream, lease.slot), slot);
    }

    pub fn free(&mut self, segment: SegmentId) {
        let is_leased = self.leases.values().any(|slot| slot.segment == segment);
        HeldBatch.needs(!is_leased, format_args!("{segment:?} was freed with a batch in it"));
        let was_there = self.segments.remove(&segment).is_some();
        CarriesOn.needs(was_there, format_args!("{segment:?} was freed twice"));
    }

    pub fn lease(&mut self, stream: StreamId, lease: Lease, slot: Place) {
        self.write(stream, slot.segment, slot.range());
        let was_free = self.leases.insert((stream, lease.slot), slot).is_none();
        HeldBatch.needs(was_free, format_args!("{lease:?} is of a slot that is still held"));
    }

    pub fn release(&mut self, stream: StreamId, lease: Lease) {
        self.leases.remove(&(stream, lease.slot));
    }

    pub fn release_all(&mut self, stream: StreamId) {
        self.leases.retain(|(holder, _), _| *holder != stream);
    }

    pub fn read(&mut self, stream: StreamId, place: Place) -> &[u8] {
        self.bytes(stream, place.segment, place.range())
    }

    pub fn write(
        &mut self,
        stream: StreamId,
        segment: SegmentId,
        range: Range<usize>,
    ) -> &mut [u8] {
        for slot in self.leases.values().filter(|slot| slot.segment == segment) {
            let is_apart = slot.offset.max(range.start) >= slot.range().end.min(range.end);
            HeldBatch.needs(is_apart, format_args!("a write to {range:?} is in the held {slot:?}"));
        }
        self.bytes(stream, segment, range)
    }

    /// What a write that is half done leaves.
    pub fn spoil(&mut self, stream: StreamId, segment: SegmentId, range: Range<usize>) {
        let junk = !self.junk;
        self.write(stream, segment, range).fill(junk);
    }

    fn bytes(&mut self, stream: StreamId, segment: SegmentId, range: Range<usize>) -> &mut [u8] {
        let own = self.segments.get_mut(&segment).filter(|(owner, _)| *owner == stream);
        own.and_then(|(_, bytes)| bytes.get_mut(range.clone())).unwrap_or_else(|| {
            CarriesOn.broken(format_args!("{stream:?} has no {range:?} in {segment:?}"))
        })
    }

    /// What a helper thread does.
    pub fn collate(&mut self, stream: StreamId, fill: &Fill) {
        let size = fill.dtype.size();
        let mut out = self.read(stream, fill.target).to_vec();
        fill.background.iter().for_each(|background| ringfeed_array::fill(&mut out, background));
        for run in &fill.runs {
            let mut sample = self.read(stream, run.from).to_vec();
            if fill.from != fill.dtype {
                let values = sample.chunks(fill.from.size()).map(|bytes| fill.from.integer(bytes));
                sample = values.flat_map(i64::to_ne_bytes).collect();
            }
            let out = &mut out[run.at * size..];
            match &run.shape {
                Some(shape) => scatter(out, &fill.strides, &sample, shape, size),
                None => out[..sample.len()].copy_from_slice(&sample),
            }
        }
        for ramp in &fill.ramps {
            for (at, count) in ramp.elements.clone().zip(0..) {
                let value = (ramp.first + ramp.step * count).to_le_bytes();
                out[at * size..][..size].copy_from_slice(&value[..size]);
            }
        }
        self.write(stream, fill.target.segment, fill.target.range()).copy_from_slice(&out);
    }
}
