//! The node's workers: starting them, hearing them, and reaping those that end.

use ringfeed_protocol::message::{Done, Outcome, Target};

use super::{Bug, Node};
use crate::core::tests::sim::worker::{Health, Worker};
use crate::core::*;

impl Node {
    pub fn hear_worker(&mut self) -> bool {
        // The daemon closes the link of a worker of its own when it orders it killed.
        let is_heard = |w: &Worker| !w.outbox.is_empty() && (w.seat.is_some() || !w.is_doomed);
        let busy = self.workers.iter().filter(|(_, worker)| is_heard(worker));
        self.chance.among(busy.map(|(&id, _)| id)).map(|id| self.hear(id)).is_some()
    }

    fn hear(&mut self, id: WorkerId) {
        let worker = self.workers.get_mut(&id).unwrap();
        let event = worker.outbox.pop_front().unwrap();
        if let Event::FromWorker(_, FromWorker::Done(_)) = event {
            worker.owed.pop_front();
        }
        if let Event::FromWorker(_, FromWorker::Cached(news)) = event {
            self.caches.filled(news.segment, news.end);
        }
        self.tell(event);
    }

    pub fn work(&mut self, id: WorkerId) -> bool {
        let worker = self.workers.get_mut(&id).unwrap();
        let has_worked = worker.step(&self.setup.sources, &mut self.memory);
        if has_worked && worker.is_doomed && worker.is_writing {
            self.count("writes after the order to kill");
        }
        has_worked
    }

    pub fn start_worker(&mut self) -> bool {
        let Some(at) = self.chance.among(0..self.vacancies.len()) else { return false };
        self.ids += 1;
        let (worker, seat) = (WorkerId(self.ids), self.vacancies.swap_remove(at));
        self.workers.insert(worker, Worker::new(worker, seat, self.chance.pick(&[1, 1, 2, 12])));
        self.tell(match seat {
            Some((stream, seat)) => Event::Hired { stream, seat, worker },
            None => Event::WorkerStarted { worker, pid: 0 },
        });
        true
    }

    /// A worker that has died, or was to be killed, is gone and the core is told.
    pub fn reap(&mut self) -> bool {
        let ending = self.workers.iter().filter(|(_, w)| w.is_doomed || w.health == Health::Dead);
        let Some((&id, worker)) = self.chance.among(ending) else { return false };
        let is_heard = worker.seat.is_some() || !worker.is_doomed;
        let is_reported = self.has(Bug::RowsReusedBeforeExit) && !is_heard;
        while is_heard && !self.workers[&id].outbox.is_empty() {
            self.hear(id);
        }
        let worker = self.workers.remove(&id).unwrap();
        self.vacancies.push(worker.seat);
        self.count("workers replaced");
        let oldest = worker.owed.front();
        if self.has(Bug::LostTaskTakenForDone)
            && oldest.is_some_and(|task| matches!(task.target, Target::Slot { .. }))
            && worker.health == Health::Dead
        {
            let outcome = Outcome::Loaded { shapes: Vec::new(), skipped: Vec::new() };
            self.tell(Event::FromWorker(id, FromWorker::Done(Done { nanos: 1, outcome })));
        }
        self.deaths += 1;
        for (task, &sample) in oldest.iter().flat_map(|t| t.samples.iter().map(move |s| (t, s))) {
            let deaths = self.deaths_on.entry((self.company(task.stream), sample)).or_default();
            *deaths = deaths.saturating_add(1);
        }
        if !is_reported && !self.has(Bug::DeathNotReported) {
            self.tell(Event::WorkerEnded(id, String::from("was killed").into()));
        }
        true
    }
}
