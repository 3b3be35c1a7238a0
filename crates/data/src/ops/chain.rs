//! A source with ops: loads a few samples at a time, and runs each step over them.

use std::ops::Range;
use std::path::Path;
use std::time::{Duration, Instant};

use ringfeed_array::{Field, FieldKind};
use ringfeed_source::{Lookahead, Rows, SampleError, Source};
use smallvec::SmallVec;

use super::graph::{Graph, Step, Value, Work, lineage};
use super::named;
use super::op::{Fault, Input, Op};
use super::store::{Output, Part, SourceRows, Store};
use crate::sources::report::shown;

/// Samples are loaded together until their values take about this much, which leaves them in the
/// processor's cache from one step to the next.
const PART_BYTES: usize = 256 << 10;

/// Where shapes vary, a part is sized by the one before, and is at most this many times as long.
const GROWTH: usize = 4;

/// The longest such part, which bounds the scratch memory if long samples follow short ones.
const MAX_VARYING: usize = 256;

/// Samples, and how often each has come before in the epoch.
#[derive(Clone, Copy)]
struct Group<'a> {
    samples: &'a [u64],
    occurrences: &'a [u64],
}

impl<'a> Group<'a> {
    fn slice(self, rows: Range<usize>) -> Group<'a> {
        Group { samples: &self.samples[rows.clone()], occurrences: &self.occurrences[rows] }
    }
}

pub struct Chain {
    source: Box<dyn Source>,
    fields: Vec<Field>,
    steps: Vec<Step>,
    /// One for each value.
    stores: Vec<Store>,
    /// The fields, each with its value, that are copied out of scratch memory at the end.
    copies: Vec<(usize, usize)>,
    /// Whether a step runs on one sample at a time, because shapes vary or samples are dropped.
    one_by_one: bool,
    /// The most samples that the next part may have, going by the sizes in the last.
    next_len: usize,
    /// For each sample of the part, whether the source has left it out.
    skipped: Vec<bool>,
    seed: u64,
    epoch: u64,
    /// For the samples of the next call.
    occurrences: Vec<u64>,
    /// While profiling: the time in the source, then in each step.
    times: Option<Vec<Duration>>,
}

impl Chain {
    pub fn new(source: Box<dyn Source>, graph: Graph, seed: u64) -> Chain {
        let store = |(id, value): (usize, &Value)| {
            let field = graph.fields.iter().position(|(_, value)| *value == id);
            Store::new(value.field.clone(), field.filter(|_| graph.uses(id) == 1))
        };
        let stores: Vec<_> = graph.values.iter().enumerate().map(store).collect();
        let values = graph.fields.iter().map(|(_, id)| *id).enumerate();
        let copies = values.filter(|&(_, id)| stores[id].direct.is_none()).collect();
        let field = |(name, id): (String, usize)| Field { name, ..graph.values[id].field.clone() };
        let fields = graph.fields.into_iter().map(field).collect();
        let varies = |store: &Store| store.fixed_bytes.is_none();
        let given = &stores[..source.fields().len()];
        let one_by_one = source.filters()
            || given.iter().any(|store| varies(store) && store.direct.is_none())
            || graph.steps.iter().any(|step| varies(&stores[step.output]));
        let (steps, next_len, times) = (graph.steps, 1, None);
        let (skipped, epoch, occurrences) = Default::default();
        Chain {
            source,
            fields,
            steps,
            stores,
            copies,
            one_by_one,
            next_len,
            skipped,
            seed,
            epoch,
            occurrences,
            times,
        }
    }

    /// The most samples to load together. The source's fields that go straight into the caller's
    /// rows, if it has any, set no limit.
    fn part_len(&self, has_rows: bool) -> usize {
        let given = self.stores[..self.source.fields().len()].iter();
        let given = given.filter(|store| !has_rows || store.direct.is_none());
        let made = self.steps.iter().filter(|_| !self.one_by_one);
        let size = |store: &Store| match store.field.kind {
            // Encoded files gain nothing from company, and any of them may be huge.
            FieldKind::Bytes => PART_BYTES,
            _ => store.fixed_bytes.unwrap_or(PART_BYTES / self.next_len),
        };
        let sizes = given.chain(made.map(|step| &self.stores[step.output])).map(size);
        (PART_BYTES / sizes.fold(1, usize::saturating_add)).max(1)
    }

    /// Loads `samples` into scratch memory, and returns the name and the time of each stage.
    pub fn profile(&mut self, samples: &[u64]) -> Result<Vec<(String, Duration)>, SampleError> {
        self.times = Some(vec![Duration::ZERO; 1 + self.steps.len()]);
        self.load_all(samples, None)?;
        let names = ["source"].into_iter().chain(self.steps.iter().map(|step| step.name.as_str()));
        Ok(names.map(String::from).zip(self.times.take().unwrap_or_default()).collect())
    }

    fn load_all(
        &mut self,
        indices: &[u64],
        rows: Option<&mut dyn Rows>,
    ) -> Result<(), SampleError> {
        let mut occurrences = std::mem::take(&mut self.occurrences);
        occurrences.resize(indices.len(), 0);
        let mut part = Part { rows, first: 0, count: 0 };
        while part.first < indices.len() {
            part.count = self.part_len(part.rows.is_some()).min(indices.len() - part.first);
            let range = part.first..part.first + part.count;
            let group =
                Group { samples: &indices[range.clone()], occurrences: &occurrences[range] };
            if let Err(fault) = self.load(group, part.reborrow()) {
                return Err(self.blame(group, fault));
            }
            part.first += part.count;
        }
        occurrences.clear();
        self.occurrences = occurrences;
        Ok(())
    }

    fn load(&mut self, group: Group<'_>, mut part: Part<'_>) -> Result<(), Fault> {
        let (start, count) = (self.times.as_ref().map(|_| Instant::now()), part.count);
        let stores = &mut self.stores[..self.source.fields().len()];
        stores.iter_mut().for_each(|store| store.reset(count));
        self.skipped.clear();
        self.skipped.resize(count, false);
        let mut rows = SourceRows { stores, part: part.reborrow(), skipped: &mut self.skipped };
        self.source.set_occurrences(group.occurrences);
        self.source.get_into(group.samples, &mut rows)?;
        let largest = stores.iter().map(|store| store.used / count).max().unwrap_or(0);
        self.next_len =
            (PART_BYTES / largest.max(1)).clamp(1, MAX_VARYING.min(GROWTH * self.next_len));
        // One who measures the lengths is not told what comes, and would fetch file after file.
        for (load, field) in named::loads(&self.steps) {
            for row in (1..count).filter(|&row| !self.skipped[row]) {
                let manifest = self.source.origin(group.samples[row]);
                let path = load.locate(self.stores[field].get(row, 1).0, manifest);
                path.inspect(|path| load.expect(path));
            }
        }
        lap(&mut self.times, 0, start);

        let together = if self.one_by_one { 1 } else { count };
        for first in (0..count).step_by(together) {
            let mut some = Part { first: part.first + first, count: together, ..part.reborrow() };
            let is_kept = !self.skipped[first] && self.run(group, first, some.reborrow())?;
            if let Some(rows) = some.rows.filter(|_| !is_kept) {
                rows.skip(some.first)?;
            }
        }
        Ok(())
    }

    /// Runs the steps on `part`, whose samples start at `first` in `group`, and returns whether
    /// they pass the filters.
    fn run(&mut self, group: Group<'_>, first: usize, mut part: Part<'_>) -> Result<bool, Fault> {
        let (given, count) = (self.source.fields().len(), part.count);
        // A source's value holds all of `group`, and a step's only the samples at hand.
        let first_in = |value: usize| if value < given { first } else { 0 };
        let Group { samples, occurrences } = group.slice(first..first + count);
        for (position, step) in self.steps.iter_mut().enumerate() {
            let start = self.times.as_ref().map(|_| Instant::now());
            let op: &mut dyn Op = match &mut step.work {
                Work::Image(run) => &mut **run,
                Work::Load(load) => &mut **load,
                Work::Other(op) => &mut **op,
                Work::Filter(bounds) => {
                    if bounds.contains(&self.stores[step.input].get(first_in(step.input), 1).1[0]) {
                        continue;
                    }
                    return Ok(false);
                }
            };
            // A value is always made after the one that it is made from.
            let (earlier, later) = self.stores.split_at_mut(step.output);
            let (bytes, shape) = earlier[step.input].get(first_in(step.input), count);
            let outcome = {
                let others = step.others.iter().map(|&id| earlier[id].get(first_in(id), count).0);
                let others = &SmallVec::<[_; 2]>::from_iter(others);
                let (source, seed, epoch) = (&*self.source, self.seed, self.epoch);
                let input =
                    Input { bytes, shape, others, source, samples, occurrences, seed, epoch };
                op.run(input, Output { store: &mut later[0], part: part.reborrow() })
            };
            if let Err(fault) = outcome {
                let value = step.input;
                return Err(self.with_file(fault, value, (first, samples[0])));
            }
            lap(&mut self.times, 1 + position, start);
        }
        let Some(rows) = part.rows else { return Ok(true) };
        for &(field, value) in &self.copies {
            let (bytes, shape) = self.stores[value].get(first_in(value), count);
            let to = match self.stores[value].fixed_bytes {
                Some(size) => &mut rows.column(field)[part.first * size..][..count * size],
                None => rows.row(part.first, field, shape)?,
            };
            to.copy_from_slice(bytes);
        }
        Ok(true)
    }

    /// `fault`, with the file from which `value` was made, if `load_file` has read one. The sample is
    /// at `row` in the source's values.
    fn with_file(&self, fault: Fault, value: usize, (row, sample): (usize, u64)) -> Fault {
        let path = lineage(&self.steps, value).find_map(|step| {
            let Work::Load(load) = &step.work else { return None };
            load.locate(self.stores[step.input].get(row, 1).0, self.source.origin(sample))
        });
        match (fault, path) {
            (Fault::Data { verb, why }, Some(path)) => {
                Fault::Data { verb, why: format!("in {}, {why}", shown(path)) }
            }
            (fault, _) => fault,
        }
    }

    /// Whether the steps load files, and their names can be read ahead: from a manifest, and with no
    /// function of the user's between.
    fn foresees_files(&self) -> bool {
        named::loads(&self.steps).next().is_some()
            && !self.source.filters()
            && !self.source.is_empty()
            && self.source.origin(0).is_some()
    }

    /// The error of the first of `group` that cannot be loaded. An earlier sample than the one
    /// behind `fault` may fail in a later step, so they are tried again one by one.
    fn blame(&mut self, group: Group<'_>, fault: Fault) -> SampleError {
        let samples = group.samples;
        let alone = |row: usize| {
            let part = Part { rows: None, first: 0, count: 1 };
            self.load(group.slice(row..row + 1), part).err().map(|fault| (samples[row], fault))
        };
        let first = if samples.len() > 1 { (0..samples.len()).find_map(alone) } else { None };
        let is_repeatable = first.is_some() || samples.len() == 1;
        let (sample, fault) = first.unwrap_or((samples[0], fault));
        let say = |verb, why| format!("cannot {verb} {}: {why}", self.source.name(sample));
        let error = match fault {
            Fault::Named(error) => error,
            Fault::Data { verb, why } => SampleError::new(say(verb, why)),
            Fault::Other { verb, why } => SampleError::io(say(verb, why)),
        };
        if is_repeatable || error.is_io() { error } else { SampleError::io(error.to_string()) }
    }
}

/// While profiling, adds the time since `start` to that of `stage`.
fn lap(times: &mut Option<Vec<Duration>>, stage: usize, start: Option<Instant>) {
    if let Some((times, start)) = times.as_mut().zip(start) {
        times[stage] += start.elapsed();
    }
}

impl Source for Chain {
    fn fields(&self) -> &[Field] {
        &self.fields
    }

    fn len(&self) -> u64 {
        self.source.len()
    }

    fn get_into(&mut self, indices: &[u64], rows: &mut dyn Rows) -> Result<(), SampleError> {
        let outcome = self.load_all(indices, Some(rows));
        self.stores.iter_mut().for_each(Store::trim);
        for step in &mut self.steps {
            match &mut step.work {
                Work::Image(run) => run.trim(),
                Work::Other(op) => op.trim(),
                Work::Load(_) | Work::Filter(_) => {}
            }
        }
        outcome
    }

    fn set_epoch(&mut self, epoch: u64) {
        self.epoch = epoch;
        self.source.set_epoch(epoch);
    }

    fn set_occurrences(&mut self, occurrences: &[u64]) {
        occurrences.clone_into(&mut self.occurrences);
    }

    fn filters(&self) -> bool {
        self.source.filters() || self.steps.iter().any(|step| matches!(step.work, Work::Filter(_)))
    }

    fn name(&self, index: u64) -> String {
        self.source.name(index)
    }

    fn lookahead(&self) -> Lookahead {
        let own = self.source.lookahead();
        Lookahead { each: own.each || self.foresees_files(), ..own }
    }

    fn expect(&mut self, indices: &[u64]) {
        self.source.expect(indices);
        if self.foresees_files() {
            // A sample that cannot be read fails when its turn comes.
            let _ = named::visit(&mut *self.source, &self.steps, indices, |load, path| {
                load.expect(&path)
            });
        }
    }

    fn origin(&self, index: u64) -> Option<&Path> {
        self.source.origin(index)
    }

    fn classes(&self) -> &[String] {
        self.source.classes()
    }

    fn warnings(&self) -> Vec<String> {
        self.source.warnings()
    }
}
