//! What a trainer has been sent and how long it has waited, for the status.

use std::time::Duration;

use ringfeed_protocol::message::{Delivery, Reply, ToTrainer};
use ringfeed_protocol::status;

use super::{Command, Core};

#[derive(Default)]
pub struct Meter {
    attached: Duration,
    /// The messages that a trainer counts as seen.
    items: u64,
    batches: u64,
    samples: u64,
    waited: Duration,
    waiting_since: Option<Duration>,
}

impl Meter {
    pub fn new(now: Duration) -> Meter {
        Meter { attached: now, ..Meter::default() }
    }

    /// The trainer is about to sleep, having seen this many items.
    pub fn ran_out(&mut self, seen: u64, now: Duration) {
        if seen == self.items {
            self.waiting_since.get_or_insert(now);
        }
    }

    fn sent(&mut self, batch: Option<u64>, now: Duration) {
        self.items += 1;
        self.batches += u64::from(batch.is_some());
        self.samples += batch.unwrap_or(0);
        self.waited += self.waiting_since.take().map_or(Duration::ZERO, |since| now - since);
    }

    pub fn report(&self, status: &mut status::Trainer, now: Duration) {
        let waiting = self.waiting_since.map_or(Duration::ZERO, |since| now - since);
        (status.batches_sent, status.samples_sent) = (self.batches, self.samples);
        status.attached_seconds = (now - self.attached).as_secs_f64();
        status.wait_seconds = (self.waited + waiting).as_secs_f64();
    }
}

impl Core {
    /// Tells it the daemon's age. Only the status depends on it.
    pub fn set_time(&mut self, now: Duration) {
        self.now = self.now.max(now);
    }

    /// Counts the commands that are about to be carried out.
    pub(super) fn meter(&mut self) {
        for command in &self.commands {
            let (id, batch) = match command {
                Command::Publish(id, ready, _) => match ready.delivery {
                    Delivery::Batch { samples, .. } => (id, Some(samples)),
                    _ => (id, None),
                },
                Command::ToTrainer(id, ToTrainer::Answer(_, Reply::Slot { .. })) => (id, Some(0)),
                Command::ToTrainer(id, ToTrainer::Answer(..) | ToTrainer::Evacuate) => (id, None),
                _ => continue,
            };
            self.trainers.entry(*id).and_modify(|trainer| trainer.meter.sent(batch, self.now));
        }
    }
}
