//! What workers are asked before a stream can start, and what happens if none answers.

use std::collections::BTreeSet;

use ringfeed_protocol::message::{Ending, Failure, IndexId, StreamId, ToTrainer, ToWorker};

use super::attach::{Trainer, locate};
use super::stream::MAX_DEATHS;
use super::{Command, Core, WorkerId};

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

impl Question {
    pub fn new(topic: Topic) -> Question {
        Question { topic, deaths: 0 }
    }
}

impl Core {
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

    pub(super) fn give_up(&mut self, topic: Topic, failure: &Failure) {
        let waiting = match topic {
            Topic::Index(index) => self.readings.get(&index).map(|reading| reading.streams.clone()),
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
}
