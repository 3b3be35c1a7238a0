//! When a daemon that no trainer uses should leave.

use std::time::{Duration, Instant};

pub struct Idle {
    limit: Option<Duration>,
    /// Set while no trainer is attached, if there is a limit.
    leaves_at: Option<Instant>,
}

impl Idle {
    pub fn new(limit: Option<Duration>) -> Idle {
        Idle { limit, leaves_at: limit.and_then(|limit| Instant::now().checked_add(limit)) }
    }

    pub fn alarm(&self) -> Option<Instant> {
        self.leaves_at
    }

    /// Whether it is time to leave. Ask after a turn's events, so that a trainer which has been
    /// welcomed is never left behind. One that has only connected tries again.
    pub fn is_over(&mut self, in_use: bool) -> bool {
        let Some(limit) = self.limit.filter(|_| !in_use) else {
            self.leaves_at = None;
            return false;
        };
        let now = Instant::now();
        self.leaves_at = self.leaves_at.or(now.checked_add(limit));
        let is_over = self.leaves_at.is_some_and(|time| time <= now);
        if is_over {
            tracing::info!("leaving, after {} s without a trainer", limit.as_secs());
        }
        is_over
    }
}
