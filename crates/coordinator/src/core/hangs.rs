//! Noticing a worker that has work and does not answer.
//!
//! Time is counted in ticks and not read from a clock, so that a daemon which was itself suspended
//! blames nobody for it.

use std::time::Duration;

use super::{Command, Core, WorkerId};

pub const TICK: Duration = Duration::from_millis(100);

impl Core {
    /// Each worker that owes an answer, and how long it may take.
    fn debtors(&self) -> impl Iterator<Item = (WorkerId, Duration)> {
        let pools = self.pools.crews.values().chain([&self.pools.shared]);
        let loading = pools
            .flat_map(|pool| pool.loading())
            .filter_map(|(worker, stream)| Some((worker, self.streams.get(&stream)?.hang_limit)));
        let answering = self
            .relays
            .values()
            .flat_map(|relay| relay.answering().map(|worker| (worker, relay.hang_limit)));
        loading.chain(answering)
    }

    /// Whether a tick could make a difference.
    pub(crate) fn needs_ticks(&self) -> bool {
        self.debtors().next().is_some() || self.companies_need_ticks()
    }

    pub(super) fn tick(&mut self) {
        self.tick_companies();
        for (worker, limit) in self.debtors().collect::<Vec<_>>() {
            // The first tick may have come just after the task.
            let ticks = self.pools.with(worker).and_then(|pool| pool.tick(worker));
            if ticks.is_some_and(|ticks| TICK * (ticks - 1) >= limit) {
                self.pools.with(worker).into_iter().for_each(|pool| pool.condemn(worker));
                self.commands.push(Command::Hung(worker, limit));
            }
        }
    }
}
