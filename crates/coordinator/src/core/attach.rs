//! From a trainer's spec to a stream. Only workers open data, so one is asked to index the source,
//! and then one is asked what the samples look like.

use ringfeed_plan::Rank;
use ringfeed_protocol::message::{
    Attach, Description, Failure, IndexId, SpecText, StreamId, ToTrainer, ToWorker,
};
use ringfeed_protocol::spec::{
    Key, MAX_SPEC_BYTES, Origin, Recipe, SpecError, StreamSpec, check_depth, check_size,
};
use ringfeed_protocol::status;

use super::caches::Wish;
use super::meter::Meter;
use super::pool::Pool;
use super::questions::Topic;
use super::readings::JobName;
use super::share::{Kin, Member};
use super::stream::{Relay, Stream};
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
    pub wanted: Option<Wanted>,
    /// Whether it would show how far its index is.
    pub watches: bool,
    pub meter: Meter,
    pub numa_node: Option<u32>,
}

/// The stream that a trainer asked for.
pub struct Wanted {
    pub spec: StreamSpec,
    /// The same as JSON.
    text: String,
    label: String,
    /// Set if the spec is from the daemon's config, where the trainer cannot find its lines.
    pub origin: Option<Origin>,
    pub index: IndexId,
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

pub fn locate(origin: Option<&Origin>, error: SpecError) -> Failure {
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
        job: JobName<'_>,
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

    pub(super) fn described(
        &mut self,
        worker: WorkerId,
        id: StreamId,
        result: Result<Description, Failure>,
    ) -> Result<(), &'static str> {
        // A guest that has outlasted its crew could name anybody's stream.
        let Some(pool) = self.pools.with(worker) else { return Ok(()) };
        pool.answered(worker, Topic::Describe(id))?;
        let Some(Trainer { wanted: Some(wanted), pid, user, rank, job, .. }) =
            self.trainers.get(&id)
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
                    self.companies.add(id, kin, Member::new(*user, *pid, spec.is_waited_for));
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
        self.leave_reading(id, index);
    }
}
