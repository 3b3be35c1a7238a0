//! What the log says of a worker: whose it is, and how much it had under way.

use std::fmt;

use ringfeed_protocol::message::{FromWorker, ToWorker};

#[derive(Default)]
pub struct Tally {
    /// 0 for a trainer's worker that has not spoken yet.
    pid: u32,
    /// The process of the trainer that brought it.
    trainer: Option<u32>,
    /// A worker's successor has the same.
    pub seat: u32,
    unfinished: usize,
    has_loaded: bool,
}

impl Tally {
    pub fn own(pid: u32, seat: u32) -> Tally {
        Tally { pid, seat, ..Tally::default() }
    }

    pub fn guest(trainer: u32, seat: u32) -> Tally {
        Tally { trainer: Some(trainer), seat, ..Tally::default() }
    }

    pub fn sent(&mut self, message: &ToWorker) {
        match message {
            ToWorker::Load(_) | ToWorker::Request { .. } => self.unfinished += 1,
            // A request that is denied room is not answered.
            ToWorker::Room { room: None, .. } => {
                self.unfinished = self.unfinished.saturating_sub(1)
            }
            _ => {}
        }
    }

    pub fn heard(&mut self, message: &FromWorker) {
        match message {
            FromWorker::Hello(pid) if self.pid == 0 => self.pid = *pid,
            FromWorker::Done(_) | FromWorker::Answered { .. } => {
                self.unfinished = self.unfinished.saturating_sub(1);
                if !std::mem::replace(&mut self.has_loaded, true) {
                    tracing::debug!("a worker has finished its first task ({self})");
                }
            }
            _ => {}
        }
    }
}

/// The soak tool reads this.
impl fmt::Display for Tally {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Tally { pid, trainer, seat, unfinished, .. } = self;
        let trainer = trainer.map(|pid| format!("trainer {pid}, ")).unwrap_or_default();
        write!(f, "pid {pid}, {trainer}seat {seat}, unfinished tasks {unfinished}")
    }
}
