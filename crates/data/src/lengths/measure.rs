//! Finding shapes by loading every sample, on all cores.
//!
//! The result is a record for each sample: 1 if the ops keep it, and then the extent of every axis
//! that varies, field by field. The record of a sample that is filtered out is all zeros.

use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};
use std::{iter, thread};

use ringfeed_array::Field;
use ringfeed_protocol::outline::LengthTable;
use ringfeed_protocol::spec::Recipe;
use ringfeed_source::{Index, Source};

use super::{add_field, varying};
use crate::progress::Meter;
use crate::sources::parallel;
use crate::sources::probe::Probe;
use crate::{ops, sources};

/// The most samples that a thread loads at a time, and the most that their fixed fields may take.
const GROUP: usize = 128;
const GROUP_BYTES: usize = 1 << 20;

pub fn meter(len: usize) -> Meter {
    Meter::new("measuring lengths", len as u64)
}

/// The words in a record.
pub fn width(fields: &[Field]) -> usize {
    1 + fields.iter().flat_map(varying).count()
}

fn open(recipe: &Recipe, index: &Index) -> Result<Box<dyn Source>, String> {
    let source = sources::open(recipe, index.clone());
    source.and_then(|source| ops::apply(recipe, source)).map_err(|error| error.to_string())
}

/// The records, or why a sample could not be loaded. `fields` are those after the ops.
pub fn records(
    recipe: &Recipe,
    index: &Index,
    fields: &[Field],
    len: usize,
) -> Result<Vec<u32>, String> {
    let fixed = fields.iter().filter_map(Field::fixed_bytes).fold(1, usize::saturating_add);
    let (group, width) = ((GROUP_BYTES / fixed).clamp(1, GROUP), width(fields));
    let mut records = vec![0; len * width];
    let groups = Mutex::new(records.chunks_mut(group * width).zip((0u64..).step_by(group)));
    let (has_failed, meter) = (AtomicBool::new(false), meter(len));
    let next = || groups.lock().ok()?.next().filter(|_| !has_failed.load(Ordering::Relaxed));
    let drain = || {
        let (mut source, mut probe) = (open(recipe, index)?, Probe::new(fields));
        iter::from_fn(next).try_for_each(|(records, first)| {
            let indices: Vec<_> = (first..).take(records.len() / width).collect();
            probe.load(&mut *source, &indices).map_err(|error| error.to_string())?;
            meter.add(indices.len() as u64);
            let rows = records.chunks_mut(width).enumerate();
            rows.filter(|(row, _)| probe.is_kept(*row)).try_for_each(|(row, record)| {
                write(record, fields, &probe, row)
                    .ok_or_else(|| format!("{} has too long an axis", source.name(indices[row])))
            })
        })
    };
    let work = || drain().inspect_err(|_| has_failed.store(true, Ordering::Relaxed));
    thread::scope(|scope| {
        // This thread works too, so a limit on threads only slows it down.
        let spawn = |_| thread::Builder::new().spawn_scoped(scope, work).ok();
        let others: Vec<_> =
            (1..parallel::cores().min(len.div_ceil(group))).filter_map(spawn).collect();
        others.into_iter().fold(work(), |outcome, other| {
            outcome.and(other.join().unwrap_or_else(|cause| std::panic::resume_unwind(cause)))
        })
    })?;
    Ok(records)
}

pub fn write(record: &mut [u32], fields: &[Field], probe: &Probe, row: usize) -> Option<()> {
    let extents = fields.iter().enumerate().flat_map(|(position, field)| {
        varying(field).map(move |axis| probe.extent(row, position, axis))
    });
    for (word, value) in record.iter_mut().zip([1].into_iter().chain(extents)) {
        *word = value.try_into().ok()?;
    }
    Some(())
}

pub fn table(fields: &[Field], filters: bool, records: &[u32]) -> LengthTable {
    let column = |word: usize| records.chunks(width(fields)).map(move |record| record[word]);
    let kept = filters.then(|| column(0).map(|word| word == 1).collect());
    let (mut table, mut words) = (LengthTable { kept, ..LengthTable::default() }, 1..);
    for field in fields {
        let columns = varying(field).zip(&mut words).map(|(_, word)| column(word).collect());
        add_field(&mut table, field, Some(columns.collect()));
    }
    table
}
