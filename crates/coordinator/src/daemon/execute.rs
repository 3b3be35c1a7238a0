//! Carrying out the core's commands.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Instant;

use ringfeed_protocol::header::Header;
use ringfeed_protocol::link::LinkError;
use ringfeed_protocol::message::{
    Delivery, Place, Ready, Reply, SegmentId, StreamId, ToTrainer, ToWorker,
};
use ringfeed_protocol::printable;
use ringfeed_protocol::progress::REPORT_EVERY;
use ringfeed_shm::Shelf;

use super::crews::Crew;
use super::helpers::{Chore, Finished};
use super::{Daemon, Token};
use crate::core::{CacheChore, Command, Event, WorkerId};
use crate::limits::{Purpose, afford};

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
                Finished::Collated { stream, batch, nanos } => {
                    Event::JobDone { stream, batch, nanos }
                }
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
                let (is_shared, numa_node) = self.core.ring_of(stream);
                self.helpers.give(Chore::Allocate { stream, segment, len, is_shared, numa_node });
            }
            Command::Free(id) => {
                self.unshare_with_workers(id);
                let trainers = self.trainers.values_mut();
                self.unflushed
                    .extend(trainers.filter_map(|t| t.peer.unshare(id, ToTrainer::Forget)));
                if let Some(shared) = self.segments.remove(&id) {
                    self.helpers.give(Chore::Free(shared));
                }
            }
            Command::FreeIndex(id) => drop(self.indexes.remove(&id)),
            Command::Cache(id, chore) => self.tend_cache(id, chore),
            Command::Run(collation) => {
                let mut segments = BTreeMap::new();
                for fill in &collation.fills {
                    for place in fill.runs.iter().map(|run| &run.from).chain([&fill.target]) {
                        let id = place.segment;
                        segments.entry(id).or_insert_with(|| self.segments[&id].clone());
                    }
                }
                self.helpers.give(Chore::Run(collation, segments));
            }
            Command::Kill(id, why) => self.end_worker(id, &why),
            Command::Hung(id, limit) => self.end_hung(id, limit),
            Command::CutOff(id, why) => self.cut_off(id, &why),
        }
    }

    fn unshare_with_workers(&mut self, id: SegmentId) {
        let workers = self.workers.peers();
        self.unflushed.extend(workers.filter_map(|peer| peer.unshare(id, ToWorker::Forget)));
    }

    fn tend_cache(&mut self, id: SegmentId, chore: CacheChore) {
        let caches = &mut self.workers.caches;
        match chore {
            CacheChore::Make(len) => {
                match Shelf::make(len).and_then(|fd| afford(&fd, Purpose::Stream).map(|()| fd)) {
                    Ok(fd) => drop(caches.insert(id, Arc::new(fd))),
                    Err(error) => {
                        tracing::warn!("going on without a cache: {}", LinkError::from(error))
                    }
                }
            }
            CacheChore::Evict(range) => {
                caches.get(&id).inspect(|&fd| self.helpers.give(Chore::Evict(fd.clone(), range)));
            }
            CacheChore::Free => {
                caches.remove(&id).into_iter().for_each(|fd| self.helpers.give(Chore::Close(fd)));
                self.unshare_with_workers(id);
            }
        }
    }

    fn write_header(&self, slot: &Place, header: &Header) {
        let room = header.columns.first().map_or(slot.len, |first| first.offset);
        // SAFETY: the header's room is in no task and no collation, and the trainer has not been told yet.
        let room = unsafe {
            self.segments[&slot.segment].memory.bytes_mut(slot.offset..slot.offset + room)
        };
        assert!(room.is_some_and(|room| header.write(room)), "the core leaves room for the header");
    }

    fn tell_worker(&mut self, id: WorkerId, message: &ToWorker) {
        let cache = match message {
            ToWorker::Load(task) => task.cache.as_ref().map(|span| span.segment),
            _ => None,
        };
        let cache = cache.and_then(|cache| Some((cache, self.workers.caches.get(&cache)?.clone())));
        let Some(peer) = self.workers.peer(id) else { return };
        cache.iter().for_each(|(cache, fd)| peer.share(*cache, || Some(fd), ToWorker::Cache));
        let (mut fd, segments) = (None, &self.segments);
        let mut share = |id| peer.share(id, || Some(&segments.get(&id)?.fd), ToWorker::Segment);
        match message {
            ToWorker::Load(task) => share(task.segment),
            ToWorker::Request { room: Some(room), .. }
            | ToWorker::Room { room: Some(room), .. } => share(room.segment),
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
        let ring = |slot: &Place| Some(&self.segments.get(&slot.segment)?.for_trainers);
        let warn = |what: &str| tracing::warn!("trainer {pid}: {}", printable(what));
        match message {
            ToTrainer::Ready(Ready { epoch, skips, delivery, .. }) => {
                for (_, why) in &skips.named {
                    warn(&format!("epoch {epoch}: skipped a sample: {why}"));
                }
                match delivery {
                    Delivery::Batch { slot, .. } => {
                        trainer.peer.share(slot.segment, || ring(slot), ToTrainer::Segment);
                    }
                    Delivery::Failed { failure, .. } => warn(&format!("epoch {epoch}: {failure}")),
                    Delivery::Nothing => {}
                }
            }
            ToTrainer::Answer(_, Reply::Slot { slot, .. }) => {
                trainer.peer.share(slot.segment, || ring(slot), ToTrainer::Segment);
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
