//! The loader: one rank's batches, epoch after epoch.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use ringfeed_array::Field;
use ringfeed_plan::Rank;
use ringfeed_protocol::link::LinkError;
use ringfeed_protocol::message::{Description, FromTrainer, Ready, SegmentId, ToTrainer};
use ringfeed_protocol::printable;
use ringfeed_shm::Segment;

use crate::connection::{Connection, Patience};
use crate::lease::Hold;
use crate::{Batch, Builder, Error, Spec};

/// One trainer's stream of batches. Dropping it detaches from the daemon; its batches stay valid.
#[derive(Debug)]
pub struct Loader {
    connection: Connection,
    rank: (Rank, String),
    fields: Arc<[Field]>,
    classes: Vec<String>,
    warnings: Vec<String>,
    /// In each epoch, on this rank.
    steps: u64,
    dropped: u64,
    segments: BTreeMap<SegmentId, Arc<Segment>>,
    /// The epoch that the next loop starts, and that of the loop under way.
    next_epoch: u64,
    current: Option<u64>,
    loops: u64,
    /// The epoch and the step of the next batch that the daemon will send.
    position: (u64, u64),
    seeks: u64,
    /// Batches that the daemon has sent, and how many it had when it was last told so.
    seen: u64,
    told: u64,
    stats: Stats,
}

/// What a loader's loops have met so far. Prefetched batches are not counted.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Stats {
    /// Samples in the batches that were handed out.
    pub delivered: u64,
    /// This rank's share of the samples that `last = "drop"` left out of finished epochs.
    pub dropped: u64,
    /// Samples in the batches that were lost to an error.
    pub failed: u64,
    /// Batches that were copied out of their slots, because held batches had most of the ring.
    pub copied_batches: u64,
    /// Time spent waiting for the daemon's batches.
    pub wait: Duration,
}

/// The batches of one epoch. It goes on after a batch that failed, and ends if the daemon is lost.
#[derive(Debug)]
pub struct Epoch<'a> {
    loader: &'a mut Loader,
    started: bool,
}

impl Iterator for Epoch<'_> {
    type Item = Result<Batch, Error>;

    fn next(&mut self) -> Option<Result<Batch, Error>> {
        if !std::mem::replace(&mut self.started, true) {
            self.loader.start_epoch();
        }
        while self.loader.is_in_epoch() {
            if let Some(next) = self.loader.poll(None).transpose() {
                return Some(next);
            }
        }
        None
    }
}

impl Loader {
    pub fn builder(spec: Spec) -> Builder {
        Builder::new(spec)
    }

    pub(crate) fn attach(
        mut connection: Connection,
        rank: Rank,
        rank_from: String,
        patience: &mut Patience<'_>,
    ) -> Result<Loader, Error> {
        let (description, steps, dropped) = loop {
            match connection.try_recv()? {
                Some(ToTrainer::Attached { description, steps, dropped }) => {
                    break (description, steps, dropped);
                }
                Some(other) => return Err(connection.unexpected(other)),
                None => {
                    connection.wait(Some(Patience::INTERVAL))?;
                    patience.check()?;
                }
            }
        };
        let Description { fields, classes, warnings, .. } = description;
        let warnings: Vec<_> = warnings.iter().map(|warning| printable(warning)).collect();
        warnings.iter().for_each(|warning| tracing::warn!("{warning}"));
        Ok(Loader {
            connection,
            rank: (rank, rank_from),
            fields: fields.into(),
            classes,
            warnings,
            steps,
            dropped,
            segments: BTreeMap::new(),
            next_epoch: 0,
            current: None,
            loops: 0,
            position: (0, 0),
            seeks: 0,
            seen: 0,
            told: 0,
            stats: Stats::default(),
        })
    }

    /// The batches of the next epoch. It starts at the iterator's first `next()`, and the epoch
    /// before is then over, finished or not.
    pub fn next_epoch(&mut self) -> Epoch<'_> {
        Epoch { loader: self, started: false }
    }

    /// The epoch of the loop under way, or else the one that the next loop starts.
    pub fn epoch(&self) -> u64 {
        self.current.unwrap_or(self.next_epoch)
    }

    /// Makes the next loop start `epoch` from its beginning.
    pub fn set_epoch(&mut self, epoch: u64) {
        (self.next_epoch, self.current) = (epoch, None);
        self.seek(epoch);
    }

    /// How many batches this rank gets in `epoch`.
    pub fn steps(&self, _epoch: u64) -> Option<u64> {
        Some(self.steps)
    }

    /// The names that the labels stand for, if the source has classes.
    pub fn classes(&self) -> &[String] {
        &self.classes
    }

    pub fn stats(&self) -> Stats {
        self.stats
    }

    fn seek(&mut self, epoch: u64) {
        if self.position != (epoch, 0) && self.steps > 0 {
            (self.position, self.seeks) = ((epoch, 0), self.seeks + 1);
            self.connection.outbox.send(&FromTrainer::Seek { epoch, step: 0 });
        }
    }

    fn finish_epoch(&mut self) {
        self.stats.dropped += self.dropped;
        self.current = None;
    }

    /// The next `Ready` that is still wanted, if it has come.
    fn try_ready(&mut self) -> Result<Option<(Ready, Hold)>, Error> {
        while let Some(message) = self.connection.try_recv()? {
            match message {
                ToTrainer::Segment(id) => {
                    let fd = self.connection.receiver.descriptor();
                    let mapped = fd.and_then(|fd| Ok(Segment::map(&fd)?));
                    let segment = mapped.map_err(|error| self.connection.fail(&error))?;
                    self.segments.insert(id, Arc::new(segment));
                }
                ToTrainer::Forget(id) => drop(self.segments.remove(&id)),
                ToTrainer::Ready(ready) => {
                    self.seen += 1;
                    let hold = Hold::new(ready.lease, ready.slots, &self.connection.outbox);
                    if ready.seeks == self.seeks {
                        return Ok(Some((ready, hold)));
                    }
                }
                other => return Err(self.connection.unexpected(other)),
            }
        }
        Ok(None)
    }

    fn sleep(&mut self, limit: Option<Duration>) -> Result<(), Error> {
        if std::mem::replace(&mut self.told, self.seen) != self.seen {
            self.connection.outbox.send(&FromTrainer::Waiting { seen: self.seen });
        }
        let start = Instant::now();
        let waited = self.connection.wait(limit);
        self.stats.wait += start.elapsed();
        waited
    }

    fn take(&mut self, ready: Ready, hold: Hold) -> Result<Batch, Error> {
        let Ready { lease, epoch, step, count, slots, slot, .. } = ready;
        let broken = || LinkError::Malformed(format!("step {step} is not the batch that was due"));
        if (epoch, step) != self.position {
            return Err(self.connection.fail(&broken()));
        }
        self.position = (epoch, step + 1);
        if step + 1 == self.steps {
            self.position = (epoch.wrapping_add(1), 0);
            self.finish_epoch();
        }
        let place = slot.map_err(|failure| {
            self.stats.failed += count as u64;
            Error::of(failure, self.connection.origin.as_ref())
        })?;
        let segment = self.segments.get(&place.segment).cloned();
        let batch = segment
            .and_then(|at| Batch::in_slot(at, place, hold, &self.fields, epoch, step))
            .filter(|batch| batch.generation() == lease.generation)
            .ok_or_else(|| self.connection.fail(&broken()))?;
        self.stats.delivered += batch.count() as u64;
        // A quarter of the ring, and one slot at least, is kept for loading.
        if self.connection.outbox.held() > slots * 3 / 4 {
            self.stats.copied_batches += 1;
            return Ok(batch.into_copy());
        }
        Ok(batch)
    }
}

/// For ringfeed's own Python package, whose iterators cannot borrow the loader.
#[doc(hidden)]
impl Loader {
    pub fn start_epoch(&mut self) {
        let epoch = self.next_epoch;
        self.loops += 1;
        self.seek(epoch);
        (self.current, self.next_epoch) = (Some(epoch), epoch.wrapping_add(1));
        if self.steps == 0 && self.connection.check().is_ok() {
            self.finish_epoch();
        }
    }

    /// How many loops have started.
    pub fn loop_number(&self) -> u64 {
        self.loops
    }

    /// Detaches, and unmaps what no batch holds. The stats stay.
    pub fn close(&mut self) {
        self.connection.close();
        self.segments.clear();
    }

    /// Whether the epoch that was started has batches left.
    pub fn is_in_epoch(&self) -> bool {
        self.current.is_some()
    }

    /// The epoch's next batch, if it is there. Otherwise this sleeps until it may be, but no longer
    /// than `limit`, and returns `None`.
    pub fn poll(&mut self, limit: Option<Duration>) -> Result<Option<Batch>, Error> {
        let next = self.try_ready().and_then(|next| match next {
            Some((ready, hold)) => self.take(ready, hold).map(Some),
            None if limit == Some(Duration::ZERO) => Ok(None),
            None => self.sleep(limit).map(|()| None),
        });
        if next.is_err() && self.connection.check().is_err() {
            self.current = None;
        }
        next
    }

    pub fn fields(&self) -> &[Field] {
        &self.fields
    }

    pub fn warnings(&self) -> &[String] {
        &self.warnings
    }

    /// The rank, the world size, and where they were found.
    pub fn rank(&self) -> (u32, u32, &str) {
        (self.rank.0.index(), self.rank.0.world_size(), &self.rank.1)
    }
}
