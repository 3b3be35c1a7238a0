//! From a trainer's spec to a stream. Only workers open data, so one is asked to index the source,
//! and then one is asked what the samples look like.

use std::collections::BTreeSet;

use ringfeed_plan::Rank;
use ringfeed_protocol::message::{
    Attach, Description, Failure, IndexId, SpecText, StreamId, ToTrainer, ToWorker,
};
use ringfeed_protocol::outline::Outline;
use ringfeed_protocol::spec::{Key, Origin, Recipe, SpecError, StreamSpec};
use ringfeed_protocol::status;

use super::stream::{MAX_DEATHS, Stream};
use super::{Command, Core, WorkerId};

const MAX_JOB_NAME: usize = 256;

pub struct Trainer {
    pid: u32,
    rank: Rank,
    job: String,
    spec: StreamSpec,
    /// The same as JSON.
    text: String,
    /// Set if the spec is from the daemon's config, where the trainer cannot find its lines.
    origin: Option<Origin>,
    index: IndexId,
}

impl Trainer {
    pub fn status(&self) -> status::Trainer {
        status::Trainer {
            pid: self.pid,
            rank: self.rank.index(),
            world_size: self.rank.world_size(),
            job: self.job.clone(),
            path: "opening".into(),
            ..status::Trainer::default()
        }
    }
}

/// One look at a source. The ranks of a job share it, so that they agree on the samples even while
/// files are being added. A rank that attaches again gets a new one, and sees the data as it is now.
pub struct Reading {
    job: String,
    recipe: Recipe,
    world_size: u32,
    ranks: BTreeSet<u32>,
    users: BTreeSet<StreamId>,
    /// Set once the source has been indexed.
    outline: Option<Outline>,
}

impl Reading {
    fn is_of(&self, job: &str, rank: Rank, recipe: &Recipe) -> bool {
        self.job == job && self.world_size == rank.world_size() && self.recipe == *recipe
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Topic {
    Index(IndexId),
    Describe(StreamId),
}

pub struct Question {
    pub topic: Topic,
    /// Workers that died while they had it.
    deaths: u8,
}

fn spec_failure(message: impl std::fmt::Display) -> Failure {
    Failure::Spec(Key::default().error(message))
}

fn locate(origin: Option<&Origin>, error: SpecError) -> Failure {
    origin.map_or(Failure::Spec(error.clone()), |origin| spec_failure(origin.locate(&error)))
}

impl Core {
    pub(super) fn attach(&mut self, id: StreamId, pid: u32, attach: Attach) {
        let Attach { spec, rank, world_size, job } = attach;
        let checked = Rank::new(rank, world_size).map_err(spec_failure).and_then(|rank| {
            if job.len() > MAX_JOB_NAME {
                return Err(spec_failure(format!("job may have at most {MAX_JOB_NAME} bytes")));
            }
            Ok((rank, self.parse(spec)?))
        });
        match checked {
            Ok((rank, (spec, text, origin))) => {
                let index = self.join_reading(id, &job, rank, &spec.recipe);
                self.trainers.insert(id, Trainer { pid, rank, job, spec, text, origin, index });
            }
            Err(failure) => self.commands.push(Command::ToTrainer(id, ToTrainer::Refused(failure))),
        }
    }

    fn parse(&self, spec: SpecText) -> Result<(StreamSpec, String, Option<Origin>), Failure> {
        match spec {
            SpecText::Json { text, base } => {
                let value = serde_json::from_str(&text).map_err(spec_failure)?;
                Ok((StreamSpec::parse(&value, base.into()).map_err(Failure::Spec)?, text, None))
            }
            SpecText::Named(name) => {
                let config = self.config.as_ref().ok_or_else(|| {
                    spec_failure(format!("no stream \"{name}\": the daemon has no --config file"))
                })?;
                let (_, value, origin) = config.stream(Some(&name)).map_err(spec_failure)?;
                let spec = StreamSpec::parse(value, config.folder().into());
                Ok((
                    spec.map_err(|error| locate(Some(&origin), error))?,
                    value.to_string(),
                    Some(origin),
                ))
            }
        }
    }

    fn join_reading(&mut self, id: StreamId, job: &str, rank: Rank, recipe: &Recipe) -> IndexId {
        // Only the newest can be joined: an older one is from before some rank attached again.
        let mut alike =
            self.readings.iter().filter(|(_, reading)| reading.is_of(job, rank, recipe));
        let shared =
            alike.next_back().filter(|(_, reading)| !reading.ranks.contains(&rank.index()));
        let index = shared.map_or(IndexId(self.readings_started), |(&index, _)| index);
        let reading = self.readings.entry(index).or_insert_with(|| {
            self.readings_started += 1;
            self.pool.unasked.push_back(Question { topic: Topic::Index(index), deaths: 0 });
            Reading {
                job: job.into(),
                recipe: recipe.clone(),
                world_size: rank.world_size(),
                ranks: BTreeSet::new(),
                users: BTreeSet::new(),
                outline: None,
            }
        });
        reading.ranks.insert(rank.index());
        reading.users.insert(id);
        if reading.outline.is_some() {
            self.pool.unasked.push_back(Question { topic: Topic::Describe(id), deaths: 0 });
        }
        index
    }

    pub(super) fn ask_workers(&mut self) {
        self.pool.unasked.retain(|question| match question.topic {
            Topic::Index(index) => self.readings.contains_key(&index),
            Topic::Describe(id) => self.trainers.contains_key(&id),
        });
        while let Some((worker, topic)) = self.pool.ask() {
            let message = match topic {
                Topic::Index(index) => {
                    ToWorker::Index(index, Box::new(self.readings[&index].recipe.clone()))
                }
                Topic::Describe(id) => {
                    self.open_on(worker, id);
                    ToWorker::Describe(id)
                }
            };
            self.commands.push(Command::ToWorker(worker, message));
        }
    }

    /// Has the worker open the stream's source, unless it has.
    pub(super) fn open_on(&mut self, worker: WorkerId, id: StreamId) {
        if self.pool.open(worker, id)
            && let Some(trainer) = self.trainers.get(&id)
        {
            let open = ToWorker::Open(id, trainer.index, Box::new(trainer.spec.recipe.clone()));
            self.commands.push(Command::ToWorker(worker, open));
        }
    }

    pub(super) fn ask_again(&mut self, question: Question, how: &str) {
        let deaths = question.deaths + 1;
        if deaths < MAX_DEATHS {
            return self.pool.unasked.push_back(Question { deaths, ..question });
        }
        let why = format!("{deaths} workers died while opening the source; the last {how}");
        self.give_up(question.topic, &Failure::Daemon(why));
    }

    fn give_up(&mut self, topic: Topic, failure: &Failure) {
        let waiting = match topic {
            Topic::Index(index) => self.readings.get(&index).map(|reading| reading.users.clone()),
            Topic::Describe(id) => Some(BTreeSet::from([id])),
        };
        for id in waiting.into_iter().flatten() {
            let Some(trainer) = self.trainers.get(&id) else { continue };
            let failure = match failure.clone() {
                Failure::Spec(error) => locate(trainer.origin.as_ref(), error),
                other => other,
            };
            self.commands.push(Command::ToTrainer(id, ToTrainer::Refused(failure)));
            self.forget(id);
        }
    }

    pub(super) fn indexed(
        &mut self,
        worker: WorkerId,
        index: IndexId,
        result: Result<Outline, Failure>,
    ) -> Result<(), &'static str> {
        self.pool.answered(worker, Topic::Index(index))?;
        match (self.readings.get_mut(&index), result) {
            (Some(reading), Ok(outline)) => {
                reading.outline = Some(outline);
                let describe = |&id| Question { topic: Topic::Describe(id), deaths: 0 };
                self.pool.unasked.extend(reading.users.iter().map(describe));
            }
            (None, Ok(_)) => self.commands.push(Command::FreeIndex(index)),
            (_, Err(failure)) => self.give_up(Topic::Index(index), &failure),
        }
        Ok(())
    }

    pub(super) fn described(
        &mut self,
        worker: WorkerId,
        id: StreamId,
        result: Result<Description, Failure>,
    ) -> Result<(), &'static str> {
        self.pool.answered(worker, Topic::Describe(id))?;
        let Some(Trainer { spec, text, rank, job, index, .. }) = self.trainers.get(&id) else {
            return Ok(());
        };
        let outline = self.readings.get(index).and_then(|reading| reading.outline.clone());
        let outline = outline.ok_or("it described a source that has no index")?;
        let others = self.readings.values().filter(|reading| {
            reading.is_of(job, *rank, &spec.recipe)
                && reading.ranks.iter().any(|&other| other != rank.index())
        });
        let mut lens = others.filter_map(|reading| Some(reading.outline.as_ref()?.order.len()));
        let other_len = lens.find(|&len| len != outline.order.len());
        let opened = result.and_then(|mut description| {
            description.warnings.extend(other_len.map(|len| {
                format!(
                    "the data has changed: this loader has {} samples, and one of another rank has \
                     {len}; ranks that train together must all make new loaders",
                    outline.order.len()
                )
            }));
            Ok((
                Stream::new(id, spec, *rank, &mut description, outline, &self.budget)?,
                description,
            ))
        });
        match opened {
            Ok((stream, description)) => {
                let attached =
                    ToTrainer::Attached { description, index: *index, spec: text.clone() };
                self.commands.push(Command::ToTrainer(id, attached));
                self.streams.insert(id, stream);
                self.budget.streams += 1;
                self.touched.insert(id);
            }
            Err(failure) => self.give_up(Topic::Describe(id), &failure),
        }
        Ok(())
    }

    /// Drops the last traces of a trainer that has no stream, or none any more.
    pub(super) fn forget(&mut self, id: StreamId) {
        let Some(Trainer { index, .. }) = self.trainers.remove(&id) else { return };
        let close = |worker| Command::ToWorker(worker, ToWorker::Close(id));
        self.commands.extend(self.pool.close(id).map(close));
        if let Some(reading) = self.readings.get_mut(&index) {
            reading.users.remove(&id);
            if reading.users.is_empty() {
                self.readings.remove(&index);
                self.commands.push(Command::FreeIndex(index));
            }
        }
    }
}
