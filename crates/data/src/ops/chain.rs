//! A source with ops: loads a few samples at a time, and runs each step over them.

use std::time::{Duration, Instant};

use ringfeed_array::Field;
use ringfeed_source::{Rows, SampleError, Source};

use super::graph::{self, Graph, Value, Work};
use super::op::{Fault, Input, Op};
use super::store::{Output, Part, SourceRows, Store};

/// Samples of fixed shape are loaded together until their values take this much, which leaves them
/// in the processor's cache from one step to the next.
const PART_BYTES: usize = 256 << 10;

struct Step {
    name: String,
    input: usize,
    output: usize,
    op: Box<dyn Op>,
}

pub struct Chain {
    source: Box<dyn Source>,
    fields: Vec<Field>,
    steps: Vec<Step>,
    /// One for each value.
    stores: Vec<Store>,
    /// The fields, each with its value, that are copied out of scratch memory at the end.
    copies: Vec<(usize, usize)>,
    seed: u64,
    epoch: u64,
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
        let step = |step: graph::Step| {
            let op = match step.work {
                Work::Image(run) => run,
                Work::Other(op) => op,
            };
            Step { name: step.name, input: step.input, output: step.output, op }
        };
        let steps: Vec<_> = graph.steps.into_iter().map(step).collect();

        Chain { source, fields, steps, stores, copies, seed, epoch: 0, times: None }
    }

    /// The most samples to load together: 1 if a step reads or makes a value whose shape varies.
    /// The source's fields that go straight into the caller's rows, if it has any, set no limit.
    fn part_len(&self, has_rows: bool) -> usize {
        let given = self.stores[..self.source.fields().len()].iter();
        let given = given.filter(|store| !has_rows || store.direct.is_none());
        let made = self.steps.iter().map(|step| &self.stores[step.output]);
        let sizes = given.chain(made).map(|store| store.fixed_bytes.unwrap_or(PART_BYTES));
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
        let mut part = Part { rows, first: 0, count: 0 };
        for samples in indices.chunks(self.part_len(part.rows.is_some())) {
            (part.first, part.count) = (part.first + part.count, samples.len());
            if let Err(fault) = self.load(samples, part.reborrow()) {
                return Err(self.blame(samples, fault));
            }
        }
        Ok(())
    }

    fn load(&mut self, samples: &[u64], mut part: Part<'_>) -> Result<(), Fault> {
        let mut clock = self.times.as_mut().map(|times| (Instant::now(), times.iter_mut()));
        let mut lap = || {
            if let Some((start, times)) = &mut clock
                && let Some(time) = times.next()
            {
                let start_before = std::mem::replace(start, Instant::now());
                *time += *start - start_before;
            }
        };
        let mut rows = SourceRows { stores: &mut self.stores, part: part.reborrow() };
        self.source.get_into(samples, &mut rows)?;
        lap();
        for step in &mut self.steps {
            // A value is always made after the one that it is made from.
            let (earlier, later) = self.stores.split_at_mut(step.output);
            let (bytes, shape) = (earlier[step.input].bytes(), &earlier[step.input].shape);
            let input = Input { bytes, shape, samples, seed: self.seed, epoch: self.epoch };
            step.op.run(input, Output { store: &mut later[0], part: part.reborrow() })?;
            lap();
        }
        let Some(rows) = part.rows else { return Ok(()) };
        for &(field, value) in &self.copies {
            let store = &self.stores[value];
            let to = match store.fixed_bytes {
                Some(bytes) => &mut rows.column(field)[part.first * bytes..][..part.count * bytes],
                None => rows.row(part.first, field, &store.shape)?,
            };
            to.copy_from_slice(store.bytes());
        }
        Ok(())
    }

    /// The error of the first of `samples` that cannot be loaded. An earlier sample than the one
    /// behind `fault` may fail in a later step, so they are tried again one by one.
    fn blame(&mut self, samples: &[u64], fault: Fault) -> SampleError {
        let alone = |&sample: &u64| {
            let outcome = self.load(&[sample], Part { rows: None, first: 0, count: 1 });
            outcome.err().map(|fault| (sample, fault))
        };
        let first = if samples.len() > 1 { samples.iter().find_map(alone) } else { None };
        match first.unwrap_or((samples[0], fault)) {
            (_, Fault::Named(error)) => error,
            (sample, Fault::Data { verb, why }) => {
                SampleError::new(format!("cannot {verb} {}: {why}", self.source.name(sample)))
            }
        }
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
        self.steps.iter_mut().for_each(|step| step.op.trim());
        outcome
    }

    fn set_epoch(&mut self, epoch: u64) {
        self.epoch = epoch;
        self.source.set_epoch(epoch);
    }

    fn name(&self, index: u64) -> String {
        self.source.name(index)
    }

    fn classes(&self) -> &[String] {
        self.source.classes()
    }

    fn warnings(&self) -> Vec<String> {
        self.source.warnings()
    }
}
