//! The values that a list of ops makes, and the field names that point at them.

use std::ops::RangeInclusive;
use std::time::Duration;

use ringfeed_array::{Field, FieldKind};
use ringfeed_protocol::spec::{Entry, SpecError, Table};

use super::cut::Cut;
use super::image_run::ImageRun;
use super::load_file::LoadFile;
use super::op::{Effect, Op, Rate};
use crate::sources::gate::Gate;

/// Where an image's channels lie.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Layout {
    ChannelsLast,
    ChannelsFirst,
}

/// A source's field or a step's result. It never changes once it is made.
#[derive(Clone, Debug)]
pub struct Value {
    pub field: Field,
    /// Known once an image op has worked on it.
    pub layout: Option<Layout>,
}

impl Value {
    pub fn describe(&self) -> String {
        describe(&self.field)
    }
}

/// For messages: `float32 of shape [?, 3]`.
pub fn describe(Field { kind, dtype, shape, .. }: &Field) -> String {
    let extent = |extent: &Option<usize>| extent.map_or("?".into(), |n| n.to_string());
    match kind {
        FieldKind::Array => {
            format!("{dtype} of shape [{}]", Vec::from_iter(shape.iter().map(extent)).join(", "))
        }
        FieldKind::Text => "text".into(),
        FieldKind::Json => "nested data".into(),
        _ => "undecoded bytes".into(),
    }
}

/// How well a field suits an op. Where `field` is left out, the only one of the best is meant.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Fit {
    No,
    Possible,
    Usual,
}

/// A field that an op is to read.
pub struct Chosen {
    id: usize,
    pub value: Value,
    /// Further values that the op reads with it.
    pub others: Vec<usize>,
}

pub enum Work {
    /// Can be fused with its like.
    Image(Box<ImageRun>),
    /// Can be told of files before they are needed.
    Load(Box<LoadFile>),
    Other(Box<dyn Op>),
    /// Makes no value, and drops the sample unless its input's first extent is within these.
    Filter(RangeInclusive<usize>),
}

pub struct Step {
    /// The names of its ops, joined by " + ".
    pub name: String,
    /// Of the first in the list of ops.
    pub position: usize,
    /// What it has taken on a timed errand.
    pub time: Duration,
    pub input: usize,
    pub others: Vec<usize>,
    pub output: usize,
    pub work: Work,
}

/// The step that makes the value `id`, the one that makes its input, and so on.
pub fn lineage(steps: &[Step], id: usize) -> impl Iterator<Item = &Step> {
    // A filter makes nothing: its output is its input.
    let maker = |id: usize| steps.iter().find(|step| step.output == id && step.input != id);
    std::iter::successors(maker(id), move |step| maker(step.input))
}

pub struct Graph {
    /// The source's fields come first, in its order.
    pub values: Vec<Value>,
    /// The fields of a sample so far, each with its value.
    pub fields: Vec<(String, usize)>,
    pub steps: Vec<Step>,
    /// For the files that ops read.
    pub gate: Gate,
    /// No work is fused across it.
    pub cut: Option<Cut>,
    /// The name and the position of the op that is being added.
    op: (String, usize),
}

impl Graph {
    pub fn new(fields: &[Field], gate: Gate) -> Graph {
        Graph {
            values: fields.iter().map(|f| Value { field: f.clone(), layout: None }).collect(),
            fields: fields.iter().map(|field| field.name.clone()).zip(0..).collect(),
            steps: Vec::new(),
            gate,
            cut: None,
            op: Default::default(),
        }
    }

    pub fn begin(&mut self, op: &str, position: usize) {
        self.op = (op.into(), position);
    }

    /// Puts the cut before the op at `position`, which is the next to be added.
    pub fn cut_here(&mut self, position: usize) {
        let mut values = Vec::from_iter(self.fields.iter().map(|(_, id)| *id));
        values.sort_unstable();
        values.dedup();
        self.cut = Some(Cut { position, values });
    }

    /// Whether the cut parts two steps that could be fused.
    pub fn is_cut_within_a_run(&self) -> bool {
        let Some(Cut { position, values }) = &self.cut else { return false };
        let images = self.steps.iter().filter(|step| matches!(step.work, Work::Image(_)));
        let mut before =
            images.clone().filter(|it| it.position < *position && values.contains(&it.output));
        before.any(|step| images.clone().any(|next| next.input == step.output))
    }

    fn step(&self, input: usize, others: Vec<usize>, output: usize, work: Work) -> Step {
        let ((name, position), time) = (self.op.clone(), Duration::ZERO);
        Step { name, position, time, input, others, output, work }
    }

    /// The place in the list of the op that is being added.
    pub fn position(&self) -> usize {
        self.op.1
    }

    /// The position in `fields` of the field that `name` names.
    pub fn find(&self, name: &Entry<'_>) -> Result<usize, SpecError> {
        let names = self.fields.iter().map(|(name, _)| name.as_str());
        name.choice(&names.zip(0..).collect::<Vec<_>>())
    }

    /// Refuses keys other than `own` and those that all ops have, and finds the field that the op
    /// is to read. `needs` says in words what `fit` accepts.
    pub fn choose(
        &self,
        keys: &Table<'_>,
        own: &[&str],
        needs: &str,
        fit: impl Fn(&Value) -> Fit,
    ) -> Result<Chosen, SpecError> {
        keys.allow(&[&["op", "field", "output"], own].concat())?;
        let (key, candidates) = match keys.get("field") {
            Some(name) => (name.key.clone(), &self.fields[self.find(&name)?..][..1]),
            None => (keys.key.clone(), &self.fields[..]),
        };
        let fit = |id: usize| fit(&self.values[id]);
        let op = &self.op.0;
        let best = candidates.iter().map(|(_, id)| fit(*id)).max().filter(|&best| best != Fit::No);
        match &candidates.iter().filter(|(_, id)| Some(fit(*id)) == best).collect::<Vec<_>>()[..] {
            [(name, id)] => {
                let mut value = self.values[*id].clone();
                value.field.name = name.clone();
                Ok(Chosen { id: *id, value, others: Vec::new() })
            }
            [] => {
                let describe = |(name, id): &(String, usize)| {
                    format!("\"{name}\" is {}", self.values[*id].describe())
                };
                let found = candidates.iter().map(describe).collect::<Vec<_>>().join(" and ");
                Err(key.error(format!("{found}, but {op} needs {needs}")))
            }
            several => {
                let names: Vec<_> = several.iter().map(|(name, _)| format!("\"{name}\"")).collect();
                let names = names.join(" or ");
                Err(key.error(format!("{op} could work on {names}; say which with the key field")))
            }
        }
    }

    /// Adds a step that makes `result` from `input`, under the name that `output` gives or else in
    /// the input's place.
    pub fn add(
        &mut self,
        keys: &Table<'_>,
        input: Chosen,
        result: Value,
        work: Work,
    ) -> Result<(), SpecError> {
        let output = self.values.len();
        self.values.push(result);
        self.steps.push(self.step(input.id, input.others.clone(), output, work));
        self.name(keys, Chosen { id: output, ..input })
    }

    /// Adds a step that drops the samples in which `input`'s first extent is out of `bounds`.
    pub fn filter(&mut self, input: &Chosen, bounds: RangeInclusive<usize>) {
        self.steps.push(self.step(input.id, Vec::new(), input.id, Work::Filter(bounds)));
    }

    /// Gives `chosen`'s value the name in `output`, or else its own.
    pub fn name(&mut self, keys: &Table<'_>, chosen: Chosen) -> Result<(), SpecError> {
        let own = chosen.value.field.name.as_str();
        let name = keys.or("output", own, Entry::str)?;
        let refuse = |why: String| Err(keys.key.child("output").error(why));
        match self.fields.iter_mut().find(|(other, _)| other == name) {
            Some((_, id)) if name == own => *id = chosen.id,
            Some(_) => {
                return refuse(format!("there is a field \"{name}\" already; use a new name"));
            }
            None if name.is_empty() => return refuse("a field's name cannot be empty".into()),
            None => self.fields.push((name.into(), chosen.id)),
        }
        Ok(())
    }

    /// The sample rate of `chosen`, if a step has made it a waveform and later ones have at most cut
    /// it or changed its values.
    #[cfg_attr(not(feature = "audio"), allow(dead_code))]
    pub fn rate(&self, chosen: &Chosen) -> Option<Rate> {
        let mut ops = lineage(&self.steps, chosen.id).map(|step| match &step.work {
            Work::Other(op) => Some(op),
            _ => None,
        });
        ops.find(|op| op.is_none_or(|op| matches!(op.effect(), Effect::Unknown)))??.rate()
    }

    /// How many steps and fields need the value `id`, and the cache if it does.
    pub fn uses(&self, id: usize) -> usize {
        let readers =
            self.steps.iter().filter(|step| step.input == id || step.others.contains(&id));
        let cached = self.cut.iter().filter(|cut| cut.values.contains(&id));
        readers.count()
            + cached.count()
            + self.fields.iter().filter(|(_, value)| *value == id).count()
    }

    /// Fuses each image step into the one that feeds it, if nothing else needs what lies between.
    pub fn finish(mut self) -> Graph {
        let uses: Vec<_> = (0..self.values.len()).map(|id| self.uses(id)).collect();
        for step in std::mem::take(&mut self.steps) {
            let feeds = |earlier: &&mut Step| earlier.output == step.input && uses[step.input] == 1;
            // Work must not move ahead of a filter, where it could fail on a sample that is dropped.
            let since_filter = self.steps.iter_mut().rev();
            let mut since_filter = since_filter.take_while(|s| !matches!(s.work, Work::Filter(_)));
            match (since_filter.find(feeds), step.work) {
                (Some(Step { work: Work::Image(run), name, output, .. }), Work::Image(next)) => {
                    run.extend(*next);
                    *name = format!("{name} + {}", step.name);
                    *output = step.output;
                }
                (_, work) => self.steps.push(Step { work, ..step }),
            }
        }
        self
    }
}
