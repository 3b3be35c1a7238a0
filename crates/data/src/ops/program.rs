//! A graph's steps with a place for each value, and running them over a few samples.

use std::ops::Range;
use std::time::Instant;

use ringfeed_array::Field;
use ringfeed_source::Source;
use smallvec::SmallVec;

use super::cut::Cut;
use super::graph::{Graph, Step, Value, Work, lineage};
use super::op::{Fault, Input, Op};
use super::store::{Output, Part, Store};
use crate::sources::report::shown;

/// Samples, and how often each has come before in the epoch.
#[derive(Clone, Copy)]
pub struct Group<'a> {
    pub samples: &'a [u64],
    pub occurrences: &'a [u64],
}

impl<'a> Group<'a> {
    pub fn slice(self, rows: Range<usize>) -> Group<'a> {
        Group { samples: &self.samples[rows.clone()], occurrences: &self.occurrences[rows] }
    }
}

/// What steps need to know besides their samples.
#[derive(Clone, Copy)]
pub struct Setting<'a> {
    pub source: &'a dyn Source,
    pub seed: u64,
    pub epoch: u64,
    pub is_timed: bool,
}

pub struct Program {
    pub fields: Vec<Field>,
    pub steps: Vec<Step>,
    /// One for each value.
    pub stores: Vec<Store>,
    /// The fields, each with its value, that are copied out of scratch memory at the end.
    copies: Vec<(usize, usize)>,
    /// Whether a step runs on one sample at a time, because shapes vary or samples are dropped.
    pub one_by_one: bool,
    pub cut: Option<Cut>,
}

impl Program {
    pub fn new(graph: Graph, source: &dyn Source) -> Program {
        let store = |(id, value): (usize, &Value)| {
            let field = graph.fields.iter().position(|(_, value)| *value == id);
            Store::new(value.field.clone(), field.filter(|_| graph.uses(id) == 1))
        };
        let mut stores: Vec<_> = graph.values.iter().enumerate().map(store).collect();
        for step in graph.steps.iter().rev() {
            let is_spare = graph.uses(step.input) == 1 && stores[step.input].fixed_bytes.is_some();
            if is_spare && matches!(&step.work, Work::Other(op) if op.works_in_place()) {
                stores[step.input].direct = stores[step.output].direct;
            }
        }
        let values = graph.fields.iter().map(|(_, id)| *id).enumerate();
        let copies = values.filter(|&(_, id)| stores[id].direct.is_none()).collect();
        let field = |(name, id): (String, usize)| Field { name, ..graph.values[id].field.clone() };
        let fields = graph.fields.into_iter().map(field).collect();
        let varies = |store: &Store| store.fixed_bytes.is_none();
        let given = &stores[..source.fields().len()];
        let one_by_one = source.filters()
            || given.iter().any(|store| varies(store) && store.direct.is_none())
            || graph.steps.iter().any(|step| varies(&stores[step.output]));
        Program { fields, steps: graph.steps, stores, copies, one_by_one, cut: graph.cut }
    }

    /// How many steps come before the cut.
    pub fn steps_before_cut(&self) -> usize {
        let cut = self.cut.as_ref().map_or(0, |cut| cut.position);
        self.steps.partition_point(|step| step.position < cut)
    }

    /// Runs `steps` on `part`, whose samples start at `first` in `group`, and returns whether they
    /// pass the filters.
    pub fn run(
        &mut self,
        steps: Range<usize>,
        Setting { source, seed, epoch, is_timed }: Setting<'_>,
        (group, first): (Group<'_>, usize),
        mut part: Part<'_>,
    ) -> Result<bool, Fault> {
        let (given, count) = (source.fields().len(), part.count);
        // A source's value holds all of `group`, and a step's only the samples at hand.
        let first_in = |value: usize| if value < given { first } else { 0 };
        let Group { samples, occurrences } = group.slice(first..first + count);
        for step in &mut self.steps[steps] {
            let start = is_timed.then(Instant::now);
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
            let (bytes, shape) = match &earlier[step.input] {
                own if own.direct.is_some() && part.rows.is_some() => {
                    (&[][..], &own.fixed_shape[..])
                }
                own => own.get(first_in(step.input), count),
            };
            let outcome = {
                let others = step.others.iter().map(|&id| earlier[id].get(first_in(id), count).0);
                let others = &SmallVec::<[_; 2]>::from_iter(others);
                let input =
                    Input { bytes, shape, others, source, samples, occurrences, seed, epoch };
                op.run(input, Output { store: &mut later[0], part: part.reborrow() })
            };
            if let Err(fault) = outcome {
                let value = step.input;
                return Err(self.with_file(fault, source, value, (first, samples[0])));
            }
            step.time += start.map(|start| start.elapsed()).unwrap_or_default();
        }
        Ok(true)
    }

    /// Writes the fields that no step has written into the rows. The source has `given` values.
    pub fn copy_out(&self, given: usize, first: usize, part: Part<'_>) -> Result<(), Fault> {
        let (Some(rows), count) = (part.rows, part.count) else { return Ok(()) };
        for &(field, value) in &self.copies {
            let (bytes, shape) =
                self.stores[value].get(if value < given { first } else { 0 }, count);
            let to = match self.stores[value].fixed_bytes {
                Some(size) => &mut rows.column(field)[part.first * size..][..count * size],
                None => rows.row(part.first, field, shape)?,
            };
            to.copy_from_slice(bytes);
        }
        Ok(())
    }

    /// `fault`, with the file from which `value` was made, if `load_file` has read one. The sample is
    /// at `row` in the source's values.
    fn with_file(
        &self,
        fault: Fault,
        source: &dyn Source,
        value: usize,
        (row, sample): (usize, u64),
    ) -> Fault {
        // The values before a cache's cut have not been made.
        if self.stores.iter().any(|store| store.lent.is_some()) {
            return fault;
        }
        let path = lineage(&self.steps, value).find_map(|step| {
            let Work::Load(load) = &step.work else { return None };
            load.locate(self.stores[step.input].get(row, 1).0, source.origin(sample))
        });
        match (fault, path) {
            (Fault::Data { verb, why }, Some(path)) => {
                Fault::Data { verb, why: format!("in {}, {why}", shown(path)) }
            }
            (fault, _) => fault,
        }
    }

    pub fn trim(&mut self) {
        self.stores.iter_mut().for_each(Store::trim);
        for step in &mut self.steps {
            match &mut step.work {
                Work::Image(run) => run.trim(),
                Work::Other(op) => op.trim(),
                Work::Load(_) | Work::Filter(_) => {}
            }
        }
    }
}
