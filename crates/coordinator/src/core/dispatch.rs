//! Giving the streams' tasks to workers, and taking their answers.

use ringfeed_protocol::message::{CacheNews, Done, StreamId, ToWorker};

use super::stream::Next;
use super::{Command, Core, WorkerId};

impl Core {
    /// The worker that would get a stream's next task. That is one on its trainer's NUMA node, unless
    /// those cannot keep up.
    fn worker_for(&self, id: StreamId) -> Option<WorkerId> {
        if let Some(crew) = self.pools.crews.get(&id) {
            return crew.free_worker(None);
        }
        let pool = &self.pools.shared;
        let node = self.trainers.get(&id).and_then(|trainer| trainer.numa_node);
        pool.free_worker(node).or_else(|| {
            let is_short = !pool.has_node(node?) || self.streams.get(&id)?.is_behind();
            pool.free_worker(None).filter(|_| is_short)
        })
    }

    /// Offers a task to the stream that has had the least of the workers' time. Returns false when
    /// no worker is free or no stream is hungry.
    pub(super) fn dispatch(&mut self) -> bool {
        let offers = self.hungry.iter().filter_map(|&id| Some((id, self.worker_for(id)?)));
        let used = |(id, _): &(StreamId, _)| self.streams.get(id).map(|stream| stream.used_nanos);
        let Some((id, worker)) = offers.min_by_key(used) else { return false };
        let clock = self.clock;
        let next = self.lend(id, |stream, context| {
            // Time spent idle is no credit, or a stream that wakes would shut the others out.
            stream.used_nanos = stream.used_nanos.max(clock);
            (stream.used_nanos, context.workers, stream.next_task(context))
        });
        match next {
            Some((used, workers, Next::Task(mut task, mut ticket))) => {
                if !self.pools.crews.contains_key(&id) {
                    self.clock = used;
                }
                (task.cache, ticket.pass) =
                    self.caches.lend(id, workers, &mut self.budget, &mut self.commands).unzip();
                self.open_on(worker, id);
                self.pools.of(id).assign(worker, ticket);
                self.commands.push(Command::ToWorker(worker, ToWorker::Load(task)));
            }
            Some((.., Next::Changed)) => drop(self.touched.insert(id)),
            Some((.., Next::Nothing)) | None => drop(self.hungry.remove(&id)),
        }
        true
    }

    pub(super) fn done(&mut self, worker: WorkerId, done: Done) -> Result<(), &'static str> {
        let ticket = self.pools.with(worker).and_then(|pool| pool.oldest_task(worker));
        let ticket = ticket.ok_or("it answered a task that it has not")?;
        let (id, nanos) = (ticket.stream, done.nanos);
        // A bad answer leaves the task with the worker, whose memory it is until the worker ends.
        let loaded =
            self.with_stream(id, |stream, _| stream.done(ticket, done)).unwrap_or(Ok(0))?;
        self.count(worker, loaded, nanos);
        Ok(())
    }

    pub(super) fn cached(&mut self, worker: WorkerId, news: CacheNews) -> Result<(), &'static str> {
        let ticket = self.pools.with(worker).and_then(|pool| pool.oldest_task(worker));
        self.caches.told(ticket.ok_or("it told of a task that it has not")?.stream, news);
        Ok(())
    }

    /// The stream may have ended since, and a guest could name anybody's.
    pub(super) fn timed(&mut self, worker: WorkerId, id: StreamId, times: Vec<(String, u64)>) {
        if self.pools.guests.get(&worker).is_none_or(|own| *own == id) {
            self.lend(id, |stream, _| stream.timed(times));
        }
    }

    pub(super) fn count(&mut self, worker: WorkerId, samples: usize, nanos: u64) {
        self.samples_loaded += samples as u64;
        self.pools.with(worker).into_iter().for_each(|pool| pool.finish(worker, samples, nanos));
    }
}
