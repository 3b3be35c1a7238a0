//! The status.

use ringfeed_protocol::status::{self, Status};

use super::{Core, User};

impl Core {
    /// Everything in the status but what only the process itself knows.
    pub fn status(&self) -> Status {
        self.status_for(User::Owner)
    }

    /// The same, as `user` may see it: other users see only their own trainers.
    pub(crate) fn status_for(&self, user: User) -> Status {
        let seen = self.trainers.iter().filter(|(_, t)| user == User::Owner || t.user == user);
        let trainers = seen.map(|(id, trainer)| {
            let mut status = trainer.status(*id);
            trainer.meter.report(&mut status, self.now);
            let feed = self.streams.get(&self.companies.feed_of(*id));
            feed.inspect(|stream| stream.report_batches(&mut status));
            self.streams.get(id).inspect(|stream| stream.report_costs(&mut status));
            self.companies.report(*id, &mut status);
            self.relays.get(id).inspect(|relay| relay.report(&mut status));
            status.workers = self.pools.crews.get(id).map(|crew| crew.status()).unwrap_or_default();
            status
        });
        Status {
            workers: self.pools.shared.status(),
            memory: status::Memory {
                budget_bytes: self.budget.total() as u64,
                used_bytes: self.budget.used() as u64,
            },
            samples_loaded: self.samples_loaded,
            trainers: trainers.collect(),
            caches: self.caches.status(user),
            uptime_seconds: self.now.as_secs_f64(),
            ..Status::default()
        }
    }
}
