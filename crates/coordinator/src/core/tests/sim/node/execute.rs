//! Carrying out the core's commands, and reading each batch as its trainer would.

use ringfeed_plan::Digest;
use ringfeed_protocol::message::{Delivery, Place, Reply};

use super::{Bug, Chore, Node, View, lent};
use crate::core::stream::Path;
use crate::core::tests::sim::promise::Promise::{CarriesOn, SameBytes};
use crate::core::*;

impl Node {
    pub(super) fn execute(&mut self, command: Command) {
        self.trace(format_args!("< {command:?}"));
        match command {
            Command::ToWorker(id, message) => {
                let Some(worker) = self.workers.get_mut(&id) else { return };
                if let ToWorker::Load(task) = &message {
                    worker.owed.push_back(task.clone());
                }
                worker.inbox.push_back(message);
            }
            Command::ToTrainer(id, message) => {
                match &message {
                    ToTrainer::Invited(_) if self.links.contains_key(&id) => {
                        let seats = self.chance.within(1..=3) as u32;
                        self.seats.insert(id, seats);
                        self.vacancies.extend((0..seats).map(|seat| Some((id, seat))));
                        self.count("crews");
                    }
                    ToTrainer::Attached { .. } => {
                        match self.core.streams.get(&id).map(|stream| stream.path) {
                            Some(Path::Planned) => self.count("streams planned"),
                            Some(Path::ByBatch) => self.count("streams by batch"),
                            Some(Path::ByWindow) => self.count("streams by window"),
                            None => {}
                        }
                    }
                    _ => {}
                }
                self.deliver(id, message, None);
            }
            Command::Publish(id, mut ready, header) => {
                if self.has(Bug::DropsNotCounted) {
                    ready.dropped = Default::default();
                }
                let view = match (&ready.delivery, header) {
                    (&Delivery::Batch { slot, .. }, header) if self.sharers.contains_key(&id) => {
                        self.shared_view(id, slot, header)
                    }
                    (Delivery::Batch { slot, .. }, Some(header)) => self.view(id, *slot, header),
                    _ => None,
                };
                self.deliver(id, ToTrainer::Ready(ready), view);
            }
            Command::Allocate { stream, segment, len } => {
                self.memory.allocate(stream, segment, len);
                self.chores.push(Chore::Allocate(stream, segment));
            }
            Command::Free(segment) => {
                if self.sharers.contains_key(&self.memory.owner(segment)) {
                    self.memory.forget_leases(segment);
                }
                self.memory.free(segment);
            }
            Command::Cache(id, chore) => {
                if matches!(chore, CacheChore::Evict(_)) {
                    self.count("caches evicted from");
                }
                self.caches.tend(id, chore, lent(&self.workers));
            }
            Command::FreeIndex(_) => {}
            Command::Run(collation) => self.chores.push(Chore::Run(collation)),
            Command::Kill(_, why) | Command::CutOff(_, why) => {
                CarriesOn.broken(format_args!("an honest peer was cut off, because {why}"));
            }
            Command::Hung(id, _) => {
                let Some(worker) = self.workers.get_mut(&id) else { return };
                worker.is_doomed = true;
                if worker.seat.is_none() && self.has(Bug::RowsReusedBeforeExit) {
                    self.deaths += 1;
                    self.tell(Event::WorkerEnded(id, String::from("hung").into()));
                }
                self.count("workers taken for hung");
            }
        }
    }

    fn deliver(&mut self, id: StreamId, message: ToTrainer, view: Option<View>) {
        let is_early = self.has(Bug::SlotFreedWhileLeased);
        let Some(link) = self.links.get_mut(&id) else { return };
        let leased = match &message {
            ToTrainer::Ready(Ready { lease, delivery: Delivery::Batch { slot, .. }, .. })
            | ToTrainer::Answer(_, Reply::Slot { lease, slot, .. }) => {
                match self.sharers.contains_key(&id) {
                    true => self.memory.share(id, *lease, *slot),
                    false => self.memory.lease(id, *lease, *slot),
                }
                Some(*lease)
            }
            ToTrainer::Ready(ready) => Some(ready.lease),
            _ => None,
        };
        if let Some(lease) = leased.filter(|_| is_early) {
            link.up.push_front(Event::FromTrainer(id, FromTrainer::Release(lease)));
        }
        link.down.push_back((message, view));
    }

    fn shared_view(&mut self, id: StreamId, slot: Place, header: Option<Header>) -> Option<View> {
        let feed = self.memory.owner(slot.segment);
        if self.feeds.insert(id, feed).is_some_and(|before| before != feed) {
            self.count("changes of feed");
        }
        match header {
            Some(header) => {
                let view = self.view(id, slot, header);
                self.views.insert((slot.segment, slot.offset), view);
            }
            None => self.count("batches shared"),
        }
        self.views.get(&(slot.segment, slot.offset))?.clone()
    }

    /// Writes the header, and reads the batch as a trainer would.
    fn view(&mut self, id: StreamId, slot: Place, mut header: Header) -> Option<View> {
        let source = &self.setup.sources[self.links.get(&id)?.source?];
        let id = self.memory.owner(slot.segment);
        let room = slot.offset..slot.offset + header.columns[0].offset;
        let fits = header.write(self.memory.write(id, slot.segment, room));
        CarriesOn.needs(fits, format_args!("a header does not fit its room"));
        let sources = header.sources.iter().copied().chain(std::iter::repeat(0));
        let rows: Vec<_> = sources.zip(header.indices.iter().copied()).collect();
        let (bytes, mut digest) = (self.memory.read(id, slot), Digest::default());
        let columns: Vec<_> = header.columns.iter().map(|at| &bytes[at.range().unwrap()]).collect();
        // A quiet run could be wrong in the same way, so `id` is checked against the header too.
        if header.columns[0].shape.len() == 1 {
            let ids = columns[0].as_chunks().0.iter().map(|&id| u64::from_ne_bytes(id));
            let due = rows.iter().map(|&(of, at)| at + u64::from(of) * source.second.unwrap_or(0));
            let agree = ids.take(rows.len()).eq(due);
            SameBytes.needs(agree, format_args!("a slot does not hold its samples, {rows:?}"));
        }
        columns.iter().for_each(|column| digest.bytes(column));
        header.generation = 0;
        let mut written = vec![0; header.columns[0].offset];
        assert!(header.write(&mut written));
        digest.bytes(&written);
        Some(View { rows, digest: digest.0 })
    }
}
