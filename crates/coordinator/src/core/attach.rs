//! From a trainer's spec to a stream. Only workers open data, so one is asked to index the source,
//! and then one is asked what the samples look like.

use std::collections::BTreeSet;

use ringfeed_plan::Rank;
use ringfeed_protocol::message::{
    Attach, Description, Ending, Failure, IndexId, SpecText, StreamId, ToTrainer, ToWorker,
};
use ringfeed_protocol::outline::Outline;
use ringfeed_protocol::progress::Headway;
use ringfeed_protocol::spec::{
    Key, MAX_SPEC_BYTES, Origin, Recipe, SpecError, StreamSpec, check_depth, check_size,
};
use ringfeed_protocol::status;

use super::caches::Wish;
use super::meter::Meter;
use super::pool::Pool;
use super::share::Kin;
use super::stream::{MAX_DEATHS, Relay, Stream};
use super::{Command, Core, WorkerId};
use crate::access::User;

const MAX_JOB_NAME: usize = 256;

/// A spec is parsed on the event loop, and then takes many times its size.
const OTHERS_SPEC_BYTES: usize = 1 << 20;

const NOT_SHARED: &str = "nothing is shared: give every python op a version, which says that other \
                          jobs' functions do the same, and args that can be pickled";

pub struct Trainer {
    pid: u32,
    pub user: User,
    rank: Rank,
    job: String,
    /// `None` for a relay.
    wanted: Option<Wanted>,
    /// Whether it would show how far its index is.
    pub watches: bool,
    pub meter: Meter,
    pub numa_node: Option<u32>,
}

/// The stream that a trainer asked for.
struct Wanted {
    spec: StreamSpec,
    /// The same as JSON.
    text: String,
    label: String,
    /// Set if the spec is from the daemon's config, where the trainer cannot find its lines.
    origin: Option<Origin>,
    index: IndexId,
}

impl Trainer {
    pub fn label(&self) -> &str {
        self.wanted.as_ref().map_or("DataLoader", |wanted| &wanted.label)
    }

    pub fn status(&self, StreamId(id): StreamId) -> status::Trainer {
        status::Trainer {
            id,
            feed: id,
            numa_node: self.numa_node,
            stream: self.label().into(),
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
/// What a trainer's own workers read is never shared, since the recipe does not tell their code.
pub struct Reading {
    /// Job names are each user's own.
    job: (User, String),
    recipe: Recipe,
    world_size: u32,
    ranks: BTreeSet<u32>,
    users: BTreeSet<StreamId>,
    /// Set once the source has been indexed.
    outline: Option<Outline>,
}

type Job<'a> = (User, &'a str);

impl Reading {
    fn is_of(&self, job: Job<'_>, rank: Rank, recipe: &Recipe) -> bool {
        recipe.crew().is_none()
            && (self.job.0, self.job.1.as_str()) == job
            && self.world_size == rank.world_size()
            && self.recipe == *recipe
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

/// What the status calls a stream.
fn label(name: Option<&str>, recipe: &Recipe) -> String {
    let source = recipe.source().value;
    let paths = [&source["path"], &source["path"][0], &source["values"]];
    let fields = source["fields"].as_object().into_iter().flat_map(|fields| fields.values());
    let path = paths.into_iter().chain(fields).find_map(|path| path.as_str());
    // A URL may have a password before its host, and a signature in its query.
    let path = path.map(|path| path.split_once("://").map_or(path, |(scheme, _)| scheme));
    let words = Vec::from_iter(source["kind"].as_str().into_iter().chain(path)).join(" ");
    name.unwrap_or(&words).chars().take(MAX_JOB_NAME).collect()
}

fn spec_failure(message: impl std::fmt::Display) -> Failure {
    Failure::Spec(Key::default().error(message))
}

fn locate(origin: Option<&Origin>, error: SpecError) -> Failure {
    let message = origin.map(|origin| origin.locate(&error));
    Failure::Spec(match message {
        Some(message) => SpecError { key: Key::default(), message, ..error },
        None => error,
    })
}

impl Core {
    pub(super) fn attach(&mut self, id: StreamId, pid: u32, user: User, attach: Attach) {
        let Attach { spec, rank, world_size, job, numa_node } = attach;
        let checked = Rank::new(rank, world_size).map_err(spec_failure).and_then(|rank| {
            if job.len() > MAX_JOB_NAME {
                return Err(spec_failure(format!("job may have at most {MAX_JOB_NAME} bytes")));
            }
            Ok((rank, self.open(id, (user, &job), rank, spec)?))
        });
        match checked {
            Ok((rank, wanted)) => {
                let (watches, meter) = (false, Meter::new(self.now));
                let trainer = Trainer { pid, user, rank, job, wanted, watches, meter, numa_node };
                self.trainers.insert(id, trainer);
            }
            Err(failure) => self.commands.push(Command::ToTrainer(id, ToTrainer::Refused(failure))),
        }
    }

    /// Sets about opening a stream.
    fn open(
        &mut self,
        id: StreamId,
        job: Job<'_>,
        rank: Rank,
        spec: SpecText,
    ) -> Result<Option<Wanted>, Failure> {
        let (spec, text, origin, name) = match spec {
            SpecText::Json { text, base } => {
                let most = if job.0 == User::Owner { MAX_SPEC_BYTES } else { OTHERS_SPEC_BYTES };
                check_size(&text, most).map_err(Failure::Spec)?;
                let value = serde_json::from_str(&text).map_err(spec_failure)?;
                check_depth(&value).map_err(Failure::Spec)?;
                let mut spec = StreamSpec::parse(&value, base.into()).map_err(Failure::Spec)?;
                self.confine(job.0, &mut spec.recipe)?;
                (spec, text, None, None)
            }
            SpecText::Named(name) => {
                let config = self.config.as_ref().ok_or_else(|| {
                    spec_failure(format!("no stream \"{name}\": the daemon has no --config file"))
                })?;
                let (_, value, origin) = config.stream(Some(&name)).map_err(spec_failure)?;
                let spec = StreamSpec::parse(value, config.folder().into());
                let spec = spec.map_err(|error| locate(Some(&origin), error))?;
                (spec, value.to_string(), Some(origin), Some(name))
            }
            SpecText::Relay { depth, hang_limit } => {
                self.relays.insert(id, Relay::new(id, rank, depth, hang_limit));
                self.budget.streams += 1;
                self.invite(id, None);
                return Ok(None);
            }
        };
        if spec.recipe.crew().is_some() {
            self.invite(id, Some(Box::new(spec.recipe.clone())));
        }
        let index = self.join_reading(id, job, rank, &spec.recipe);
        let label = label(name.as_deref(), &spec.recipe);
        Ok(Some(Wanted { spec, text, label, origin, index }))
    }

    /// Keeps the daemon's workers from reading just anything for another user. A trainer's own
    /// workers can read only what its user can.
    fn confine(&self, user: User, recipe: &mut Recipe) -> Result<(), Failure> {
        if user == User::Owner || recipe.crew().is_some() {
            return Ok(());
        }
        if self.roots.is_empty() {
            return Err(Failure::Spec(Key::of(&["source"]).error(
                "the daemon is another user's and has no `roots` in its [daemon] table, so it reads \
                 no files for this one; ask for one of its named streams, or run your own daemon",
            )));
        }
        recipe.confine(&self.roots);
        Ok(())
    }

    fn invite(&mut self, id: StreamId, recipe: Option<Box<Recipe>>) {
        self.pools.crews.insert(id, Pool::default());
        self.commands.push(Command::ToTrainer(id, ToTrainer::Invited(recipe)));
    }

    fn join_reading(&mut self, id: StreamId, job: Job<'_>, rank: Rank, recipe: &Recipe) -> IndexId {
        // Only the newest can be joined: an older one is from before some rank attached again.
        let mut alike =
            self.readings.iter().filter(|(_, reading)| reading.is_of(job, rank, recipe));
        let shared =
            alike.next_back().filter(|(_, reading)| !reading.ranks.contains(&rank.index()));
        let index = shared.map_or(IndexId(self.readings_started), |(&index, _)| index);
        let reading = self.readings.entry(index).or_insert_with(|| {
            self.readings_started += 1;
            self.pools.of(id).unasked.push_back(Question { topic: Topic::Index(index), deaths: 0 });
            Reading {
                job: (job.0, job.1.into()),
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
            self.pools.of(id).unasked.push_back(Question { topic: Topic::Describe(id), deaths: 0 });
        }
        index
    }

    pub(super) fn ask_workers(&mut self) {
        let mut asked = Vec::new();
        for pool in self.pools.all() {
            pool.unasked.retain(|question| match question.topic {
                Topic::Index(index) => self.readings.contains_key(&index),
                Topic::Describe(id) => self.trainers.contains_key(&id),
            });
            asked.extend(std::iter::from_fn(|| pool.ask()));
        }
        for (worker, topic) in asked {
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
        if self.pools.of(id).open(worker, id)
            && let Some(Trainer { wanted: Some(wanted), .. }) = self.trainers.get(&id)
        {
            let open = ToWorker::Open(id, wanted.index, Box::new(wanted.spec.recipe.clone()));
            self.commands.push(Command::ToWorker(worker, open));
        }
    }

    pub(super) fn ask_again(&mut self, worker: WorkerId, question: Question, end: &Ending) {
        let deaths = question.deaths + 1;
        if deaths < MAX_DEATHS {
            let again = Question { deaths, ..question };
            return self.pools.with(worker).map_or((), |pool| pool.unasked.push_back(again));
        }
        let at = end.at.map(|sample| format!(" on sample {sample}")).unwrap_or_default();
        let why = format!("{deaths} workers died while opening the source; the last {end}{at}");
        self.give_up(question.topic, &Failure::Daemon(why));
    }

    fn give_up(&mut self, topic: Topic, failure: &Failure) {
        let waiting = match topic {
            Topic::Index(index) => self.readings.get(&index).map(|reading| reading.users.clone()),
            Topic::Describe(id) => Some(BTreeSet::from([id])),
        };
        for id in waiting.into_iter().flatten() {
            let Some(Trainer { wanted: Some(wanted), .. }) = self.trainers.get(&id) else {
                continue;
            };
            let failure = match failure.clone() {
                Failure::Spec(error) => locate(wanted.origin.as_ref(), error),
                other => other,
            };
            self.commands.push(Command::ToTrainer(id, ToTrainer::Refused(failure)));
            self.forget(id);
        }
    }

    /// Whether it is for `worker` to say what `index` holds.
    pub fn has_asked(&mut self, worker: WorkerId, index: IndexId) -> bool {
        self.pools.with(worker).is_some_and(|pool| pool.has_asked(worker, Topic::Index(index)))
    }

    /// Passes on how far an index is. Ranks share a terminal, so of a job's that wait and watch, only
    /// the first to have come is told, even where each has an index of its own.
    pub(super) fn indexing(
        &mut self,
        worker: WorkerId,
        index: IndexId,
        headway: Headway,
    ) -> Result<(), &'static str> {
        if !self.has_asked(worker, index) {
            return Err("it told of an index that it was not asked for");
        }
        let Some(reading) = self.readings.get(&index) else { return Ok(()) };
        let first =
            self.trainers.iter().filter(|(_, trainer)| trainer.watches).find(|(_, trainer)| {
                let own =
                    trainer.wanted.as_ref().and_then(|wanted| self.readings.get(&wanted.index));
                // Trainers that are alone share a job's name by having one parent, and nothing else.
                own.is_some_and(|own| {
                    let is_of_job =
                        own.job == reading.job && own.world_size.min(reading.world_size) > 1;
                    own.outline.is_none() && (is_of_job || std::ptr::eq(own, reading))
                })
            });
        if let Some((&id, _)) = first.filter(|(id, _)| reading.users.contains(id)) {
            self.commands.push(Command::ToTrainer(id, ToTrainer::Indexing(headway.brief())));
        }
        Ok(())
    }

    pub(super) fn indexed(
        &mut self,
        worker: WorkerId,
        index: IndexId,
        result: Result<Outline, Failure>,
    ) -> Result<(), &'static str> {
        let Some(pool) = self.pools.with(worker) else { return Ok(()) };
        pool.answered(worker, Topic::Index(index))?;
        match (self.readings.get_mut(&index), result) {
            (Some(reading), Ok(outline)) => {
                reading.outline = Some(outline);
                let describe = |&id| Question { topic: Topic::Describe(id), deaths: 0 };
                pool.unasked.extend(reading.users.iter().map(describe));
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
        // A guest that has outlasted its crew could name anybody's stream.
        let Some(pool) = self.pools.with(worker) else { return Ok(()) };
        pool.answered(worker, Topic::Describe(id))?;
        let Some(Trainer { wanted: Some(wanted), user, rank, job, .. }) = self.trainers.get(&id)
        else {
            return Ok(());
        };
        let Wanted { spec, text, index, label, .. } = wanted;
        let outline = self.readings.get(index).and_then(|reading| reading.outline.clone());
        let outline = outline.ok_or("it described a source that has no index")?;
        let others = self.readings.values().filter(|reading| {
            reading.is_of((*user, job), *rank, &spec.recipe)
                && reading.ranks.iter().any(|&other| other != rank.index())
        });
        let mut lens = others.filter_map(|reading| Some(reading.outline.as_ref()?.order.len()));
        let other_len = lens.find(|&len| len != outline.order.len());
        let digests = outline.digests;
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
            Ok((stream, mut description)) => {
                if spec.recipe.is_shared() {
                    let kin = Kin::of(spec, *rank, digests, *user);
                    description.warnings.extend(kin.is_none().then(|| NOT_SHARED.into()));
                    self.companies.add(id, kin, *user, spec.is_waited_for);
                }
                if spec.recipe.cache_bytes() > 0 {
                    let wish = Wish {
                        stamp: digests.stamps.cache,
                        writer: spec.recipe.crew().map_or(User::Owner, |_| *user),
                        samples: description.len,
                        bytes: spec.recipe.cache_bytes(),
                        user: *user,
                        label: label.clone(),
                    };
                    description.warnings.extend(self.caches.add(id, wish, &self.budget));
                }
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
        self.pools.crews.remove(&id);
        self.caches.remove(id, &mut self.budget, &mut self.commands);
        let Some(Wanted { index, .. }) = self.trainers.remove(&id).and_then(|gone| gone.wanted)
        else {
            return;
        };
        let close = |worker| Command::ToWorker(worker, ToWorker::Close(id));
        self.commands.extend(self.pools.shared.close(id).map(close));
        if let Some(reading) = self.readings.get_mut(&index) {
            reading.users.remove(&id);
            if reading.users.is_empty() {
                self.readings.remove(&index);
                self.commands.push(Command::FreeIndex(index));
            }
        }
    }
}
