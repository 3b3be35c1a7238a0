//! Checking one stream. Where a part of its spec is refused, the check goes on without that part, so
//! that the fault hides none in the data.

use std::os::fd::OwnedFd;
use std::path::Path;
use std::sync::Arc;

use ringfeed_coordinator::{Census, Forecaster, Means};
use ringfeed_protocol::human_size;
use ringfeed_protocol::message::Failure;
use ringfeed_protocol::outline::Outline;
use ringfeed_protocol::spec::{Crew, JobFile, Key, Origin, SpecError, StreamSpec};
use ringfeed_shm::Blob;
use serde_json::{Value, json};

use super::read::{self, Selected};
use super::report::{Bad, Report};
use crate::support::{NO_PYTHON, Program, with_bar};
use crate::team::{Team, trouble};

/// The keys that decide what loading a sample does.
const LOADING: [&str; 5] = ["source", "ops", "select", "seed", "hang_seconds"];

struct Check<'a> {
    program: &'a Program,
    folder: &'a Path,
    origin: Origin,
    means: Means,
    /// Set while one source of a `concat` or a `mix` stands in for the whole.
    member: Option<Key>,
    report: Report,
}

pub fn check(file: &JobFile, name: &str, means: Means, program: &Program) -> Report {
    let mut report = Report::default();
    let Ok((_, spec, origin)) = file.stream(Some(name)).map_err(|why| report.fault(why)) else {
        return report;
    };
    let mut check = Check { program, folder: file.folder(), origin, means, member: None, report };
    let mut ops = spec["ops"].as_array().into_iter().flatten();
    match ops.position(|op| op["op"] == "python").filter(|_| program.python.is_none()) {
        Some(at) => {
            if let Err(error) = StreamSpec::parse(spec, check.folder.into()) {
                check.refused(&Failure::Spec(error));
            }
            check.report.unchecked(format!("ops[{at}] and later, and the batches: {NO_PYTHON}"));
            check.as_far_as_possible(before_op(loading(spec), at), false);
        }
        None => check.as_far_as_possible(spec.clone(), true),
    }
    check.report
}

/// `spec` with batches that need nothing of the samples.
fn loading(spec: &Value) -> Value {
    let mut reduced = json!({ "batch": { "size": 1, "lengths": "on_load" } });
    for (key, value) in LOADING.iter().filter_map(|&key| Some((key, spec.get(key)?))) {
        reduced[key] = value.clone();
    }
    reduced
}

fn before_op(mut spec: Value, position: usize) -> Value {
    spec["ops"] = spec["ops"].as_array().into_iter().flatten().take(position).cloned().collect();
    spec
}

/// The stream key that `failure` is about, and the position in it if it is a list.
fn blamed(failure: &Failure) -> (String, Option<usize>) {
    let Failure::Spec(SpecError { key, .. }) = failure else { return Default::default() };
    let key = key.to_string();
    // A source's `sizes` matter only to the batches.
    if key.ends_with(".sizes") {
        return Default::default();
    }
    let mut steps = key.split(['.', '[', ']']);
    (steps.next().unwrap_or_default().into(), steps.next().and_then(|step| step.parse().ok()))
}

impl Check<'_> {
    /// `is_whole` if `spec` is the job's own, so that its batches are worth planning.
    fn as_far_as_possible(&mut self, mut spec: Value, mut is_whole: bool) {
        while let Err(failure) = self.attempt(&spec, is_whole) {
            self.refused(&failure);
            let mut rest = loading(&spec);
            match blamed(&failure) {
                (key, _) if key == "source" => return self.each_member(&rest),
                (key, Some(at)) if key == "ops" => {
                    self.report.unchecked(format!("ops[{at}] and later"));
                    rest = before_op(rest, at);
                }
                (key, _) if LOADING.contains(&&*key) => {
                    self.report.unchecked(key.clone());
                    rest.as_object_mut().map(|keys| keys.shift_remove(&key));
                }
                _ if rest == spec && rest.get("ops").is_some_and(|ops| *ops != json!([])) => {
                    self.report.unchecked("ops".into());
                    rest = before_op(rest, 0);
                }
                _ => {}
            }
            if rest == spec || rest.get("source").is_none() {
                return self.report.unchecked("the samples".into());
            }
            if std::mem::take(&mut is_whole) {
                self.report.unchecked("the batches".into());
            }
            spec = rest;
        }
    }

    /// A source that is refused must not hide the others that it is joined with.
    fn each_member(&mut self, spec: &Value) {
        let outer = self.member.clone();
        let key = outer.clone().unwrap_or(Key::of(&["source"]));
        let Some(members) = spec["source"]["sources"].as_array() else {
            return self.report.unchecked(format!("the samples of {key}"));
        };
        self.report.unchecked(format!("{key} as a whole, and the batches"));
        for (at, member) in members.iter().enumerate() {
            let mut alone = spec.clone();
            (alone["source"], alone["select"]) = (member.clone(), json!([]));
            self.member = Some(key.child("sources").item(at));
            self.as_far_as_possible(alone, false);
        }
        self.member = outer;
    }

    fn refused(&mut self, failure: &Failure) {
        let Failure::Spec(error) = failure else { return self.report.fault(failure.to_string()) };
        let member = self.member.as_ref().filter(|_| blamed(failure).0 == "source");
        // An error about several files has a line for each.
        for line in error.message.lines() {
            let key = member.unwrap_or(&error.key);
            if self.report.is_news(line) {
                self.report.fault(self.origin.locate(&key.error(line)));
            }
        }
    }

    /// Builds the index, and reports the files that it leaves out.
    fn index(&mut self, team: &Team<'_>) -> Result<Arc<OwnedFd>, Failure> {
        let index = team.index();
        team.bad_files().into_iter().for_each(|why| self.report.fault(why));
        index
    }

    /// An error is one that kept the samples from being read.
    fn attempt(&mut self, written: &Value, is_whole: bool) -> Result<(), Failure> {
        let parse =
            |spec: &Value| StreamSpec::parse(spec, self.folder.into()).map_err(Failure::Spec);
        let spec = parse(written)?;
        let (program, origin) = (self.program, self.origin.clone());
        let hire = |recipe| Team::new(program, recipe, &origin).map_err(Failure::Daemon);
        let source = parse(&loading(&json!({ "source": written["source"] })))?;
        if spec.recipe.crew() == Some(Crew::Python) {
            // Only built-in workers tell which files they pass over.
            self.index(&hire(&source.recipe)?)?;
        }
        let team = hire(&spec.recipe)?;
        let index = self.index(&team)?;
        let blob = Blob::map(&index).map_err(trouble)?;
        let index_bytes = blob.as_ref().len() as u64;
        let outline =
            Outline::read(Arc::new(blob)).ok_or_else(|| trouble("its index is malformed"))?;
        let (_, mut description) = team.open(&index, &|| true)?;
        if description.len != outline.order.source_len() {
            return Err(trouble("its source has another length than its index"));
        }
        let selected = Selected::of(&outline.order);
        let forecaster =
            is_whole.then(|| Forecaster::new(&spec, &mut description, outline, self.means));
        let forecaster = forecaster.transpose().unwrap_or_else(|failure| {
            self.refused(&failure);
            self.report.unchecked("the batches".into());
            None
        });

        let mut census = Census::new(&description);
        let job = read::Job {
            team: &team,
            index: &index,
            description: &description,
            hang_limit: spec.hang_limit,
        };
        let (mut bad, outcome) = with_bar("reading", || job.read(&selected, &mut census));
        if let Err(failure) = &outcome {
            self.refused(failure);
            self.report.unchecked("some of the samples, and the batches".into());
        }

        let report = &mut self.report;
        if self.member.is_none() {
            report.fact(
                "samples",
                match (selected.len(), description.len) {
                    (all, len) if all == len => len.to_string(),
                    (some, len) => format!("{some}, selected from {len}"),
                },
            );
            report.fields(&description.fields, &census);
            report.classes(&description.classes);
            report.fact("index", human_size(index_bytes));
        }
        if let Some(forecaster) = forecaster.filter(|_| outcome.is_ok()) {
            if forecaster.plans_on_load() && !spec.shard_by_rank {
                let why = "only loading tells which batch a sample joins, so a loader has no \
                           length, and every rank loads every sample";
                description.warnings.push(why.into());
            }
            let forecast = with_bar("planning", || forecaster.run(&census));
            report.forecast(&forecast, spec.rules.steps_per_epoch, self.means.memory);
            bad.extend(forecast.refused.into_iter().map(|(at, why)| (at, Bad { key: None, why })));
        }
        description.warnings.into_iter().for_each(|warning| report.fact("warning", warning));

        let nameless = bad.iter().filter(|(_, bad)| bad.key.is_none());
        let nameless = Vec::from_iter(nameless.map(|(&sample, _)| sample));
        // If no worker can name them, their numbers must do.
        if let Some(Ok((names, _))) = (!nameless.is_empty()).then(|| team.names(&index, &nameless))
        {
            let keys = bad.values_mut().map(|bad| &mut bad.key).filter(|key| key.is_none());
            keys.zip(names).for_each(|(key, name)| *key = Some(name));
        }
        report.bad_samples(&bad);
        Ok(())
    }
}
