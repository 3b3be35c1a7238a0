//! How the workers' time on a stream divides between its source and its ops.
//!
//! Reading the clock costs as much as a small sample, so only some tasks are timed. Each stands for
//! the time since the one before.

use ringfeed_protocol::status::Stage;

/// The workers' time from one timed task to the next.
const EVERY_NANOS: u64 = 20_000_000;

const MAX_STAGES: usize = 64;
const MAX_NAME: usize = 256;

#[derive(Default)]
pub struct Stages {
    all: Vec<Stage>,
    /// The stream's time when a task was last timed, and how much of it has been divided.
    timed: Option<u64>,
    divided: u64,
}

impl Stages {
    /// Whether to time the next task, when the stream has had `nanos`.
    pub fn is_due(&mut self, nanos: u64) -> bool {
        self.timed.take_if(|timed| nanos - *timed >= EVERY_NANOS);
        let is_due = self.timed.is_none();
        self.timed.get_or_insert(nanos);
        is_due
    }

    pub fn told(&mut self, times: Vec<(String, u64)>, nanos: u64) {
        let total: f64 = times.iter().map(|(_, time)| *time as f64).sum();
        let seconds = (nanos - std::mem::replace(&mut self.divided, nanos)) as f64 / 1e9;
        for (name, time) in times.into_iter().take(MAX_STAGES) {
            let name: String = name.chars().take(MAX_NAME).collect();
            let seconds = seconds * time as f64 / total.max(1.0);
            let has_room = self.all.len() < MAX_STAGES;
            match self.all.iter_mut().find(|stage| stage.name == name) {
                Some(stage) => stage.seconds += seconds,
                None => self.all.extend(has_room.then_some(Stage { name, seconds })),
            }
        }
    }

    pub fn status(&self) -> Vec<Stage> {
        self.all.clone()
    }
}
