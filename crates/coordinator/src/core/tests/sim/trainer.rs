//! One rank of a job. It follows the protocol as the real loader does, and checks what it gets.

use std::collections::BTreeMap;

use ringfeed_protocol::message::{
    Delivery, Failure, FromTrainer, Lease, Progress, Ready, StreamId, ToTrainer,
};

use super::job::{EPOCHS, Entry, Job, Position};
use super::node::{Node, ROOMY, View};
use super::promise::Promise::{CarriesOn, SameBytes};
use super::quiet::{Quiet, point};
use super::source::Flaw;
use super::worker::IO_ERROR;
use crate::core::stream::MAX_DEATHS;

pub struct Trainer {
    pub job: usize,
    rank: u32,
    connection: Option<Connection>,
    /// The items that it has had since its job took its world size, less those that it went back on.
    pub history: Vec<Entry>,
    quiet: BTreeMap<u64, Quiet>,
    /// How many batches it likes to hold.
    hoard: usize,
    /// Errors of bad luck since its latest item.
    pub setbacks: u32,
}

struct Connection {
    id: StreamId,
    is_attached: bool,
    seeks: u64,
    seen: u64,
    told: u64,
    held: Vec<Lease>,
}

/// Whether the schedule gave the daemon a cause for this error.
pub fn is_for_memory(failure: &Failure, id: StreamId, node: &mut Node) -> bool {
    let text = failure.to_string();
    let is_over_budget = text.contains("the daemon's budget") && node.setup.budget < ROOMY;
    if is_over_budget {
        node.count("budget errors");
    }
    is_over_budget
        || (text.contains("out of memory") && node.refused_memory.contains(&node.company(id)))
}

impl Trainer {
    pub fn new(job: usize, rank: u32, node: &mut Node) -> Trainer {
        let (connection, history, quiet, setbacks) = Default::default();
        let hoard = node.chance.pick(&[0, 1, 1, 3, 1000]);
        Trainer { job, rank, connection, history, quiet, hoard, setbacks }
    }

    pub fn position(&self, job: &Job) -> Position {
        self.history.last().map_or(job.origin, |entry| entry.next)
    }

    pub fn has_finished(&self, job: &Job) -> bool {
        self.position(job).0 >= EPOCHS
    }

    /// Its next step attaches again.
    pub fn leave(&mut self, node: &mut Node) {
        self.connection.take().into_iter().for_each(|connection| node.hang_up(connection.id));
    }

    pub fn lose_daemon(&mut self) {
        self.connection = None;
    }

    /// Goes back a few items, as to a checkpoint.
    pub fn rewind(&mut self, job: &Job, node: &mut Node) {
        self.history.truncate(self.history.len().saturating_sub(node.chance.within(0..=4)));
        self.seek(job, node);
    }

    fn seek(&mut self, job: &Job, node: &mut Node) {
        let (epoch, from) = self.position(job);
        if let Some(connection) = self.connection.as_mut().filter(|own| own.is_attached) {
            connection.seeks += 1;
            node.count("seeks");
            node.send(connection.id, FromTrainer::Seek { epoch, from });
        }
    }

    /// Releases batches, in any order, until it has `most`.
    fn release(&mut self, most: usize, node: &mut Node) {
        let Some(Connection { id, held, .. }) = &mut self.connection else { return };
        while held.len() > most {
            let lease = held.swap_remove(node.chance.within(0..=held.len() - 1));
            node.send(*id, FromTrainer::Release(lease));
        }
    }

    /// Returns false if it waits, or has finished.
    pub fn step(&mut self, job: &Job, node: &mut Node) -> bool {
        if self.has_finished(job) {
            return false;
        }
        let Some(connection) = &mut self.connection else {
            let id = node.connect(job.attach(self.rank), Some(job.source));
            if job.shares() {
                node.sharers.insert(id, job.source);
            }
            let (is_attached, seeks, seen, told, held) = Default::default();
            self.connection = Some(Connection { id, is_attached, seeks, seen, told, held });
            return true;
        };
        let id = connection.id;
        match node.receive(id) {
            None if connection.told == connection.seen => return false,
            None => {
                connection.told = connection.seen;
                node.send(id, FromTrainer::Waiting { seen: connection.seen });
            }
            Some((ToTrainer::Invited(_), _)) => {}
            Some((ToTrainer::Attached { .. }, _)) => {
                connection.is_attached = true;
                if self.position(job) != Position::default() {
                    self.seek(job, node);
                }
            }
            Some((ToTrainer::Refused(why), _)) => {
                let is_unlucky = why.to_string().contains("died while opening")
                    && node.deaths >= MAX_DEATHS.into();
                let has_cause = is_unlucky || is_for_memory(&why, id, node);
                CarriesOn.needs(has_cause, format_args!("a trainer was refused: {why}"));
                self.setbacks += 1;
                self.leave(node);
            }
            Some((ToTrainer::Ready(ready), view)) => {
                connection.seen += 1;
                let is_wanted = ready.seeks == connection.seeks;
                if is_wanted && view.is_some() {
                    connection.held.push(ready.lease);
                    if connection.held.len() > ready.slots {
                        node.count("batches held beyond the ring");
                    }
                } else {
                    node.send(id, FromTrainer::Release(ready.lease));
                }
                self.release(self.hoard, node);
                if is_wanted {
                    self.take(id, ready, view, job, node);
                }
            }
            Some((other, _)) => CarriesOn.broken(format_args!("a trainer got {other:?}")),
        }
        true
    }

    fn take(&mut self, id: StreamId, ready: Ready, view: Option<View>, job: &Job, node: &mut Node) {
        let ((epoch, at), sources) = (self.position(job), node.setup.sources.clone());
        let (source, here, after) = (&sources[job.source], point(at), point(ready.after));
        let quiet = self.quiet.entry(epoch).or_insert_with(|| {
            let from = if epoch == job.origin.0 { job.origin.1 } else { Progress::default() };
            Quiet::run(&node.setup, job.attach_quietly(self.rank, source), job.source, epoch, from)
        });
        let place = format_args!("{id:?}, in epoch {epoch} at {here:?},");
        SameBytes.needs(ready.epoch == epoch, format_args!("{place} got epoch {}", ready.epoch));
        let (mut counted, mut raised) = (ready.dropped.total() + ready.skips.failed, None);
        let mut is_unlucky = false;
        match &ready.delivery {
            Delivery::Nothing => {}
            Delivery::Batch { samples, .. } => {
                counted += samples;
                node.count("batches checked");
            }
            Delivery::Failed { failure, samples, key } => {
                let sample = (0..source.len()).find(|&at| Some(source.name(at)) == *key);
                let (text, flaw) =
                    (failure.to_string(), sample.map(|at| source.flaws[at as usize]));
                let deaths =
                    sample.and_then(|sample| node.deaths_on.get(&(node.company(id), sample)));
                let has_killed = text.contains("workers died") && deaths >= Some(&MAX_DEATHS);
                let is_in_data = match flaw {
                    _ if text == IO_ERROR => false,
                    None => quiet.errors.contains(&text),
                    Some(Flaw::Bad) => !has_killed && !job.skips(),
                    Some(Flaw::Kills | Flaw::Hangs) => has_killed,
                    Some(Flaw::None | Flaw::Filtered) => false,
                };
                is_unlucky = !is_in_data
                    && (has_killed || text == IO_ERROR || is_for_memory(failure, id, node));
                SameBytes.needs(is_in_data || is_unlucky, format_args!("{place} was told: {text}"));
                node.count(if is_unlucky { "errors of bad luck" } else { "errors in the data" });
                match key.clone().filter(|_| after == here && *samples == 1) {
                    None => counted += samples,
                    key => raised = key,
                }
            }
        }
        // It may do without a batch. An error in a window changes the batches after it, so there it
        // tries again, as a job that is restarted would.
        if is_unlucky && (after == here || ready.ends_epoch || node.chance.one_in(2)) {
            self.setbacks += 1;
            self.release(0, node);
            return self.seek(job, node);
        }
        let due = quiet.batches.get(&here).filter(|_| after != here || view.is_some());
        SameBytes.needs(
            is_unlucky || view.as_ref() == due,
            format_args!("{place} got {view:?} and not {due:?}"),
        );
        let is_early = ready.ends_epoch && quiet.batches.range(after..).next().is_some();
        SameBytes.needs(!is_early, format_args!("{place} lost the rest of the epoch"));
        (0..ready.skips.failed).for_each(|_| node.count("samples skipped"));
        let next =
            if ready.ends_epoch { (epoch + 1, Progress::default()) } else { (epoch, ready.after) };
        let rows = view.map(|view| view.rows).unwrap_or_default();
        node.trace(format_args!("{place} counts {counted} and {raised:?}, with {rows:?}"));
        self.history.push(Entry { epoch, next, rows, counted, raised });
        self.setbacks *= u32::from(after == here);
    }
}
