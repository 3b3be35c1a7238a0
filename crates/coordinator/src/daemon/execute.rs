//! Carrying out the core's commands.

use std::collections::BTreeMap;
use std::time::Instant;

use ringfeed_protocol::header::Header;
use ringfeed_protocol::link::LinkError;
use ringfeed_protocol::message::{Delivery, Place, Ready, Reply, StreamId, ToTrainer, ToWorker};
use ringfeed_protocol::printable;
use ringfeed_protocol::progress::REPORT_EVERY;

use super::crews::Crew;
use super::helpers::{Chore, Finished};
use super::{Daemon, Token};
use crate::core::{Command, Event, WorkerId};

impl Daemon {
    /// Advances the core until it is at rest. Each peer is woken once, however much it was sent.
    pub(super) fn act(&mut self) {
        let mut commands = Vec::new();
        loop {
            commands.extend(self.core.advance());
            if commands.is_empty() && self.unflushed.is_empty() {
                return;
            }
            commands.drain(..).for_each(|command| self.execute(command));
            let mut peers = std::mem::take(&mut self.unflushed);
            peers.sort_unstable();
            peers.dedup();
            peers.into_iter().for_each(|peer| self.flush(peer));
        }
    }

    /// A closed link is left to its reader, which first takes the messages that are still in it.
    fn flush(&mut self, token: Token) {
        let flushed = match token {
            Token::Worker(id) => self.workers.peer(id).map(|peer| peer.flush(&self.epoll)),
            Token::Trainer(id) => self.trainers.get_mut(&id).map(|t| t.peer.flush(&self.epoll)),
            Token::Sponsor(id) => {
                let crew = self.trainers.get_mut(&id).and_then(|trainer| trainer.crew.as_mut());
                crew.map(|crew| crew.sponsor.flush(&self.epoll))
            }
            _ => None,
        };
        match (token, flushed) {
            (_, Some(Err(LinkError::Closed))) => {}
            (Token::Worker(id), Some(Err(error))) => self.end_worker(id, &error),
            (Token::Trainer(id) | Token::Sponsor(id), Some(Err(error))) => self.cut_off(id, &error),
            _ => {}
        }
    }

    pub(super) fn collect(&mut self) {
        for finished in self.helpers.finished() {
            self.core.handle(match finished {
                Finished::Allocated { stream, segment, result } => {
                    let kept = result.map(|shared| drop(self.segments.insert(segment, shared)));
                    Event::Allocated { stream, segment, result: kept.map_err(|e| e.to_string()) }
                }
                Finished::Job { stream, batch, nanos } => Event::JobDone { stream, batch, nanos },
            });
        }
    }

    fn execute(&mut self, command: Command) {
        match command {
            Command::ToWorker(id, message) => self.tell_worker(id, &message),
            Command::ToTrainer(id, message) => self.tell_trainer(id, &message),
            Command::Publish(id, ready, header) => {
                if let (Delivery::Batch { slot, .. }, Some(header)) = (&ready.delivery, header) {
                    self.write_header(slot, &header);
                }
                self.tell_trainer(id, &ToTrainer::Ready(ready));
            }
            Command::Allocate { stream, segment, len } => {
                self.helpers.give(Chore::Allocate { stream, segment, len });
            }
            Command::Free(id) => {
                let workers = self.workers.peers();
                self.unflushed
                    .extend(workers.filter_map(|peer| peer.unshare(id, ToWorker::Forget)));
                let trainers = self.trainers.values_mut();
                self.unflushed
                    .extend(trainers.filter_map(|t| t.peer.unshare(id, ToTrainer::Forget)));
                if let Some(shared) = self.segments.remove(&id) {
                    self.helpers.give(Chore::Free(shared));
                }
            }
            Command::FreeIndex(id) => drop(self.indexes.remove(&id)),
            Command::Run(job) => {
                let mut segments = BTreeMap::new();
                for fill in &job.fills {
                    for place in fill.runs.iter().map(|run| &run.from).chain([&fill.target]) {
                        let id = place.segment;
                        segments.entry(id).or_insert_with(|| self.segments[&id].clone());
                    }
                }
                self.helpers.give(Chore::Run(job, segments));
            }
            Command::Kill(id, why) => self.end_worker(id, &why),
            Command::Hung(id, limit) => self.end_hung(id, limit),
            Command::CutOff(id, why) => self.cut_off(id, &why),
        }
    }

    fn write_header(&self, slot: &Place, header: &Header) {
        let room = header.columns.first().map_or(slot.len, |first| first.offset);
        // SAFETY: the header's room is in no task and no job, and the trainer has not been told yet.
        let room = unsafe {
            self.segments[&slot.segment].memory.bytes_mut(slot.offset..slot.offset + room)
        };
        assert!(room.is_some_and(|room| header.write(room)), "the core leaves room for the header");
    }

    fn tell_worker(&mut self, id: WorkerId, message: &ToWorker) {
        let Some(peer) = self.workers.peer(id) else { return };
        let mut fd = None;
        match message {
            ToWorker::Load(task) => peer.share(task.segment, &self.segments, ToWorker::Segment),
            ToWorker::Request { room: Some(room), .. }
            | ToWorker::Room { room: Some(room), .. } => {
                peer.share(room.segment, &self.segments, ToWorker::Segment);
            }
            ToWorker::Open(_, index, _) => fd = self.indexes.get(index),
            _ => {}
        }
        peer.send(message, fd);
        self.workers.tally(id).into_iter().for_each(|tally| tally.sent(message));
        self.unflushed.push(Token::Worker(id));
    }

    fn tell_trainer(&mut self, id: StreamId, message: &ToTrainer) {
        let Some(trainer) = self.trainers.get_mut(&id) else { return };
        let (pid, mut fd) = (trainer.pid, None);
        let warn = |what: &str| tracing::warn!("trainer {pid}: {}", printable(what));
        match message {
            ToTrainer::Ready(Ready { epoch, skips, delivery, .. }) => {
                for (_, why) in &skips.named {
                    warn(&format!("epoch {epoch}: skipped a sample: {why}"));
                }
                match delivery {
                    Delivery::Batch { slot, .. } => {
                        trainer.peer.share(slot.segment, &self.segments, ToTrainer::Segment);
                    }
                    Delivery::Failed { failure, .. } => warn(&format!("epoch {epoch}: {failure}")),
                    Delivery::Nothing => {}
                }
            }
            ToTrainer::Answer(_, Reply::Slot { slot, .. }) => {
                trainer.peer.share(slot.segment, &self.segments, ToTrainer::Segment);
            }
            ToTrainer::Invited(_) => match Crew::new(id, &self.epoll) {
                Ok((crew, link)) => (trainer.crew, fd) = (Some(crew), Some(link)),
                Err(error) => return self.cut_off(id, &LinkError::from(error)),
            },
            ToTrainer::Attached { description, index, .. } => {
                fd = self.indexes.get(index).cloned();
                description.warnings.iter().for_each(|warning| warn(warning));
            }
            ToTrainer::Indexing(_) => {
                // Nothing piles up for a trainer that is stopped, or whose worker never stops talking.
                let is_behind = trainer.peer.link.sender.backlog().messages > 0;
                if is_behind || trainer.told.elapsed() < REPORT_EVERY / 2 {
                    return;
                }
                trainer.told = Instant::now();
            }
            ToTrainer::Refused(why) => warn(&format!("refused: {why}")),
            _ => {}
        }
        trainer.peer.send(message, fd.as_ref());
        self.unflushed.push(Token::Trainer(id));
    }
}
