//! The daemon's status, on request and on its status page.

use std::time::{Duration, Instant};

use ringfeed_protocol::cgroup::OomWatch;
use ringfeed_protocol::status::Status;
use ringfeed_shm::Page;

use crate::access::User;
use crate::core::Core;

/// The page lags by at most this much.
const INTERVAL: Duration = Duration::from_millis(250);

pub struct Reporter {
    page: Option<Page>,
    /// On the page too, so that whoever finds the daemon dead can compare.
    oom: OomWatch,
    outdated: bool,
    next_write: Instant,
}

pub fn signed(status: Status) -> Status {
    Status { pid: std::process::id(), version: env!("CARGO_PKG_VERSION").into(), ..status }
}

fn to_json(status: &impl serde::Serialize) -> String {
    serde_json::to_string(status).expect("a status has only strings for keys")
}

impl Reporter {
    pub fn new(key: u64) -> Reporter {
        let page = Page::create(key).inspect_err(|error| {
            tracing::warn!("going on without a status page, since it cannot be made: {error}");
        });
        let oom = OomWatch::of(std::process::id());
        Reporter { page: page.ok(), oom, outdated: true, next_write: Instant::now() }
    }

    pub fn report_to(&mut self, user: User, core: &Core) -> String {
        match user {
            User::Owner => self.report(core),
            User::Other(_) => to_json(&signed(core.status_for(user))),
        }
    }

    /// The status now. The page gets it too, so that it never shows an older one afterwards.
    fn report(&mut self, core: &Core) -> String {
        let mut status = signed(core.status());
        let whole = to_json(&status);
        if let Some(page) = &mut self.page {
            self.oom.refresh();
            let mut text = to_json(&(&status, &self.oom));
            while text.len() > Page::CAPACITY && !status.trainers.is_empty() {
                status.trainers.truncate(status.trainers.len() / 2);
                text = to_json(&(&status, &self.oom));
            }
            page.write(text.as_bytes());
        }
        whole
    }

    pub fn outdate(&mut self) {
        self.outdated = true;
    }

    pub fn alarm(&self) -> Option<Instant> {
        self.outdated.then_some(self.next_write)
    }

    pub fn refresh(&mut self, core: &Core, now: Instant) {
        if self.alarm().is_some_and(|alarm| alarm <= now) {
            self.report(core);
            (self.outdated, self.next_write) = (false, now + INTERVAL);
        }
    }
}
