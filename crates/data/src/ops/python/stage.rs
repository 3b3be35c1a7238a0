//! A source whose samples pass through a Python function, one at a time.

use std::path::Path;
use std::time::{Duration, Instant};

use ringfeed_array::{Field, FieldKind};
use ringfeed_plan::Pick;
use ringfeed_protocol::spec::{Entry, SpecError};
use ringfeed_source::{Errand, Lookahead, Rows, SampleError, Source};

use super::hook::{Call, Interpreter};
use super::keys::Keys;
use super::value::Value;
use crate::ops::graph::describe;
use crate::ops::random::Occasion;
use crate::ops::store::{Part, SourceRows, Store};

/// A function and what feeds it. It is all that is needed to find the fields.
pub struct Function {
    python: &'static dyn Interpreter,
    source: Box<dyn Source>,
    /// The sample at hand, by the source's fields.
    stores: Vec<Store>,
    position: usize,
    /// The stream's, unless the function is deterministic.
    seed: Option<u64>,
    epoch: u64,
    /// From the keys `field` and `output`, as in a [`Call`].
    input: Option<usize>,
    output: Option<String>,
    /// The names of the nested fields that it returns; until those are found, of those that it gets.
    nested: Vec<String>,
    /// On a timed errand, what the source has taken.
    source_time: Option<Duration>,
}

fn nested(fields: &[Field]) -> Vec<String> {
    let nested = fields.iter().filter(|field| field.kind == FieldKind::Json);
    nested.map(|field| field.name.clone()).collect()
}

impl Function {
    pub fn new(
        python: &'static dyn Interpreter,
        keys: &Keys<'_>,
        seed: u64,
        source: Box<dyn Source>,
    ) -> Result<Function, SpecError> {
        let (table, given) = (&keys.table, source.fields());
        python.check(keys.position).map_err(|why| table.key.child("fn").error(why))?;
        let names: Vec<_> = given.iter().map(|field| field.name.as_str()).zip(0..).collect();
        let input: Option<usize> = table.maybe("field", |name| name.choice(&names))?;
        let own = input.map(|at| names[at].0);
        let output = table.maybe("output", Entry::str)?.or(own);
        let refuse = |why: &str| Err(table.key.child("output").error(why));
        match output {
            Some("") => return refuse("a field's name cannot be empty"),
            Some(name) if output != own && names.iter().any(|(other, _)| *other == name) => {
                return refuse(&format!("there is a field \"{name}\" already; use a new name"));
            }
            _ => {}
        }
        Ok(Function {
            python,
            stores: given.iter().map(|field| Store::new(field.clone(), None)).collect(),
            position: keys.position,
            seed: (!keys.is_deterministic).then_some(seed),
            epoch: 0,
            input,
            output: output.map(String::from),
            nested: nested(given),
            source_time: None,
            source,
        })
    }

    /// Loads a sample and calls the function on it. Returns whether the sample is kept.
    pub fn run(
        &mut self,
        pick: Pick,
        mut take: impl FnMut(&Call<'_>, &str, Value<'_>) -> Result<(), SampleError>,
        finish: impl FnOnce(&Call<'_>) -> Result<(), SampleError>,
    ) -> Result<bool, SampleError> {
        self.python.working_on(Some(pick.sample));
        let outcome = self.load(pick).and_then(|is_kept| {
            if !is_kept {
                return Ok(false);
            }
            let Pick { sample, occurrence } = pick;
            // An earlier function has withdrawn the word.
            self.python.working_on(Some(sample));
            let (epoch, position) = (self.epoch, self.position);
            let fields = self.stores.iter().map(|store| (store, store.get(0, 1)));
            let call = Call {
                position,
                seed: self
                    .seed
                    .map(|seed| Occasion { seed, epoch, sample, occurrence, position }.key()),
                fields: &Vec::from_iter(
                    fields.map(|(store, (bytes, shape))| (&store.field, bytes, shape)),
                ),
                input: self.input,
                output: self.output.as_deref(),
                nested: &self.nested,
                sample,
                source: &*self.source,
            };
            match self.python.call(&call, &mut |name, value| take(&call, name, value))? {
                true => finish(&call).map(|()| true),
                false => Ok(false),
            }
        });
        self.python.working_on(None);
        outcome
    }

    fn load(&mut self, pick: Pick) -> Result<bool, SampleError> {
        self.stores.iter_mut().for_each(|store| store.reset(1));
        let (part, mut skipped) = (Part { rows: None, first: 0, count: 1 }, [false]);
        let mut rows = SourceRows { stores: &mut self.stores, part, skipped: &mut skipped };
        self.source.set_occurrences(&[pick.occurrence]);
        let start = self.source_time.map(|_| Instant::now());
        self.source.get_into(&[pick.sample], &mut rows)?;
        self.source_time = self.source_time.zip(start).map(|(time, start)| time + start.elapsed());
        Ok(!skipped[0])
    }
}

pub struct Stage {
    function: Function,
    fields: Vec<Field>,
    /// The positions, before and after alike, of the fields that go past the function.
    passed: Vec<usize>,
    /// For the samples of the next call.
    occurrences: Vec<u64>,
    warnings: Vec<String>,
}

impl Stage {
    /// `returned` are the fields that the function makes.
    pub fn new(mut function: Function, returned: &[Field], warnings: &[String]) -> Stage {
        function.nested = nested(returned);
        let mut fields =
            function.output.as_ref().map_or(&[][..], |_| function.source.fields()).to_vec();
        let is_made = |field: &Field| returned.iter().any(|made| made.name == field.name);
        let passed = (0..fields.len()).filter(|&at| !is_made(&fields[at])).collect();
        for made in returned {
            match fields.iter_mut().find(|field| field.name == made.name) {
                Some(field) => field.clone_from(made),
                None => fields.push(made.clone()),
            }
        }
        Stage { function, fields, passed, occurrences: Vec::new(), warnings: warnings.into() }
    }

    fn fill(&mut self, pick: Pick, row: usize, rows: &mut dyn Rows) -> Result<(), SampleError> {
        let (fields, passed) = (&self.fields, &self.passed);
        let is_written = vec![std::cell::Cell::new(false); fields.len()];
        passed.iter().for_each(|&at| is_written[at].set(true));
        let take = |call: &Call<'_>, name: &str, value: Value<'_>| {
            let Some(at) = fields.iter().position(|field| field.name == name) else {
                return Err(
                    call.refuse(format!("\"{name}\" is a new field; {}", same_keys(fields)))
                );
            };
            is_written[at].set(true);
            let (field, dtype) = (&fields[at], fields[at].dtype);
            let shape = value.shape_in(field).ok_or_else(|| {
                let found = value.field(name).map_or("an empty list".into(), |own| describe(&own));
                call.refuse(format!(
                    "\"{name}\" is {found}, but the first samples made it {}; return the same form \
                     for every sample",
                    describe(field)
                ))
            })?;
            value.write(dtype, rows.row(row, at, &shape)?).map_err(|number| {
                call.refuse(format!(
                    "\"{name}\" holds {number}, but the first samples made it {dtype}, which would \
                     change that; return an array of one dtype for every sample"
                ))
            })
        };
        let finish = |call: &Call<'_>| match is_written.iter().position(|is| !is.get()) {
            Some(at) => Err(call.refuse(format!(
                "\"{}\" is missing; {}",
                fields[at].name,
                same_keys(fields)
            ))),
            None => Ok(()),
        };
        if !self.function.run(pick, take, finish)? {
            return rows.skip(row);
        }
        for &at in passed {
            let (bytes, shape) = self.function.stores[at].get(0, 1);
            rows.row(row, at, shape)?.copy_from_slice(bytes);
        }
        Ok(())
    }
}

fn same_keys(fields: &[Field]) -> String {
    let names: Vec<_> = fields.iter().map(|field| field.name.as_str()).collect();
    format!("return the keys of the first samples for every sample: {}", names.join(", "))
}

impl Source for Stage {
    fn fields(&self) -> &[Field] {
        &self.fields
    }

    fn len(&self) -> u64 {
        self.function.source.len()
    }

    fn get_into(&mut self, indices: &[u64], rows: &mut dyn Rows) -> Result<(), SampleError> {
        let outcome = indices.iter().enumerate().try_for_each(|(row, &sample)| {
            let occurrence = self.occurrences.get(row).copied().unwrap_or(0);
            self.fill(Pick { sample, occurrence }, row, rows)
        });
        self.occurrences.clear();
        self.function.stores.iter_mut().for_each(Store::trim);
        outcome
    }

    fn set_epoch(&mut self, epoch: u64) {
        self.function.epoch = epoch;
        self.function.source.set_epoch(epoch);
    }

    fn set_occurrences(&mut self, occurrences: &[u64]) {
        occurrences.clone_into(&mut self.occurrences);
    }

    fn set_errand(&mut self, errand: &Errand) {
        self.function.source_time = errand.is_timed.then_some(Duration::ZERO);
        self.function.source.set_errand(errand);
    }

    fn stages(&mut self, total: Duration) -> Vec<(String, Duration)> {
        let before = self.function.source_time.unwrap_or_default();
        let mut stages = self.function.source.stages(before);
        stages.push(("python".into(), total.saturating_sub(before)));
        stages
    }

    fn filters(&self) -> bool {
        true
    }

    fn name(&self, index: u64) -> String {
        self.function.source.name(index)
    }

    fn lookahead(&self) -> Lookahead {
        self.function.source.lookahead()
    }

    fn expect(&mut self, indices: &[u64]) {
        self.function.source.expect(indices);
    }

    fn request(&mut self, index: u64) {
        self.function.source.request(index);
    }

    fn origin(&self, index: u64) -> Option<&Path> {
        self.function.source.origin(index)
    }

    fn classes(&self) -> &[String] {
        self.function.source.classes()
    }

    fn warnings(&self) -> Vec<String> {
        [self.function.source.warnings(), self.warnings.clone()].concat()
    }
}
