//! The indexes of sources, and which trainers share each.

use std::collections::BTreeSet;

use ringfeed_plan::Rank;
use ringfeed_protocol::message::{Failure, IndexId, StreamId, ToTrainer};
use ringfeed_protocol::outline::Outline;
use ringfeed_protocol::progress::Headway;
use ringfeed_protocol::spec::Recipe;

use super::questions::{Question, Topic};
use super::{Command, Core, WorkerId};
use crate::access::User;

/// One look at a source. The ranks of a job share it, so that they agree on the samples even while
/// files are being added. A rank that attaches again gets a new one, and sees the data as it is now.
/// What a trainer's own workers read is never shared, since the recipe does not tell their code.
pub struct Reading {
    /// Job names are each user's own.
    job: (User, String),
    pub recipe: Recipe,
    world_size: u32,
    pub ranks: BTreeSet<u32>,
    pub streams: BTreeSet<StreamId>,
    /// Set once the source has been indexed.
    pub outline: Option<Outline>,
}

pub type JobName<'a> = (User, &'a str);

impl Reading {
    pub fn is_of(&self, job: JobName<'_>, rank: Rank, recipe: &Recipe) -> bool {
        recipe.crew().is_none()
            && (self.job.0, self.job.1.as_str()) == job
            && self.world_size == rank.world_size()
            && self.recipe == *recipe
    }
}

impl Core {
    pub(super) fn join_reading(
        &mut self,
        id: StreamId,
        job: JobName<'_>,
        rank: Rank,
        recipe: &Recipe,
    ) -> IndexId {
        // Only the newest can be joined: an older one is from before some rank attached again.
        let mut alike =
            self.readings.iter().filter(|(_, reading)| reading.is_of(job, rank, recipe));
        let shared =
            alike.next_back().filter(|(_, reading)| !reading.ranks.contains(&rank.index()));
        let index = shared.map_or(IndexId(self.readings_started), |(&index, _)| index);
        let reading = self.readings.entry(index).or_insert_with(|| {
            self.readings_started += 1;
            self.pools.of(id).unasked.push_back(Question::new(Topic::Index(index)));
            Reading {
                job: (job.0, job.1.into()),
                recipe: recipe.clone(),
                world_size: rank.world_size(),
                ranks: BTreeSet::new(),
                streams: BTreeSet::new(),
                outline: None,
            }
        });
        reading.ranks.insert(rank.index());
        reading.streams.insert(id);
        if reading.outline.is_some() {
            self.pools.of(id).unasked.push_back(Question::new(Topic::Describe(id)));
        }
        index
    }

    pub(super) fn leave_reading(&mut self, id: StreamId, index: IndexId) {
        if let Some(reading) = self.readings.get_mut(&index) {
            reading.streams.remove(&id);
            if reading.streams.is_empty() {
                self.readings.remove(&index);
                self.commands.push(Command::FreeIndex(index));
            }
        }
    }

    /// Whether it is for `worker` to say what `index` holds.
    pub(crate) fn has_asked(&mut self, worker: WorkerId, index: IndexId) -> bool {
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
        if let Some((&id, _)) = first.filter(|(id, _)| reading.streams.contains(id)) {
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
                let describe = |&id| Question::new(Topic::Describe(id));
                pool.unasked.extend(reading.streams.iter().map(describe));
            }
            (None, Ok(_)) => self.commands.push(Command::FreeIndex(index)),
            (_, Err(failure)) => self.give_up(Topic::Index(index), &failure),
        }
        Ok(())
    }
}
