//! The loader: one rank's batches, epoch after epoch.

use std::fmt::Debug;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use ringfeed_plan::Rank;
use ringfeed_protocol::form::{self, Output};
use ringfeed_protocol::link::LinkError;
use ringfeed_protocol::message::{Delivery, Description, FromTrainer, Ready, ToTrainer};
use ringfeed_protocol::outline::Outline;
use ringfeed_protocol::planning::{Count, Planning};
use ringfeed_protocol::printable;
use ringfeed_protocol::spec::{Crew, StreamSpec};
use ringfeed_shm::Blob;

use crate::connection::{Connection, Patience};
use crate::lease::Hold;
use crate::segments::Segments;
use crate::sponsor::Invitation;
use crate::{Batch, Builder, Error, Spec, Stats};

/// One trainer's stream of batches. Dropping it detaches from the daemon; its batches stay valid.
#[derive(Debug)]
pub struct Loader {
    connection: Connection,
    /// The workers that it brought. They are dropped after the connection, which tells them to end.
    crew: Option<Box<dyn Debug + Send + Sync>>,
    rank: (Rank, String),
    outputs: Arc<[Output]>,
    classes: Vec<String>,
    warnings: Vec<String>,
    planning: Planning,
    /// The latest epoch that was counted, which can take long.
    counted: Mutex<Option<(u64, Count)>>,
    segments: Segments,
    /// The epoch that the next loop starts, and that of the loop under way.
    next_epoch: u64,
    current: Option<u64>,
    /// The same, until its iterator has said that it is over.
    looping: Option<u64>,
    /// Goes up whenever a loop starts or is cut short.
    loops: u64,
    /// The epoch of the next item that the daemon will send, and whether that is its first.
    position: (u64, bool),
    seeks: u64,
    /// Batches that the daemon has sent, and how many it had when it was last told so.
    seen: u64,
    told: u64,
    /// The next item, if `peek` has read it.
    ahead: Option<(Ready, Arc<Hold>)>,
    stats: Stats,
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
        self.loader.end_loop();
        None
    }
}

/// The form of the batches and their plan, worked out as the daemon has.
fn understand(
    spec: &str,
    description: &Description,
    index: Blob,
    rank: Rank,
) -> Option<(Vec<Output>, Planning)> {
    let spec = StreamSpec::parse(&serde_json::from_str(spec).ok()?, "/".into()).ok()?;
    let keys = spec.layout_keys(&description.fields).ok()?;
    let outputs = form::outputs(&spec, &description.fields, &keys);
    let outline = Outline::read(Arc::new(index))?;
    Some((outputs, Planning::new(&spec, description, keys.key, outline, rank)))
}

impl Loader {
    pub fn builder(spec: Spec) -> Builder {
        Builder::new(spec)
    }

    pub(crate) fn attach(
        mut connection: Connection,
        rank: Rank,
        rank_from: String,
        timeout: Duration,
        patience: &mut Patience<'_>,
        hire_python: &mut dyn FnMut(Invitation) -> Result<(), Error>,
    ) -> Result<Loader, Error> {
        let mut crew = None;
        let (description, spec) = loop {
            match connection.recv(patience)? {
                ToTrainer::Attached { description, spec, .. } => break (description, spec),
                ToTrainer::Invited(Some(recipe)) if let Some(kind) = recipe.crew() => {
                    let link = connection.descriptor()?;
                    let invitation = Invitation { link, crew: kind, recipe: *recipe };
                    match kind {
                        Crew::Python => hire_python(invitation)?,
                        Crew::Command => {
                            let origin = connection.origin.as_ref();
                            crew =
                                Some(crate::source::hire(invitation, origin, timeout, patience)?);
                        }
                    }
                }
                other => return Err(connection.unexpected(other)),
            }
        };
        let index = Blob::map(&connection.descriptor()?).map_err(LinkError::from);
        let understood = index.and_then(|index| {
            let why = || LinkError::Malformed("the daemon's spec or index cannot be read".into());
            understand(&spec, &description, index, rank).ok_or_else(why)
        });
        let (outputs, planning) = understood.map_err(|error| connection.fail(&error))?;
        let Description { classes, warnings, .. } = description;
        let warnings: Vec<_> = warnings.iter().map(|warning| printable(warning)).collect();
        warnings.iter().for_each(|warning| tracing::warn!("{warning}"));
        Ok(Loader {
            connection,
            crew,
            rank: (rank, rank_from),
            outputs: outputs.into(),
            classes,
            warnings,
            planning,
            counted: Mutex::new(None),
            segments: Segments::default(),
            next_epoch: 0,
            current: None,
            looping: None,
            loops: 0,
            position: (0, true),
            seeks: 0,
            seen: 0,
            told: 0,
            ahead: None,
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
        self.looping.unwrap_or(self.next_epoch)
    }

    /// Makes the next loop start `epoch` from its beginning.
    pub fn set_epoch(&mut self, epoch: u64) {
        self.loops += u64::from(self.current.is_some());
        (self.next_epoch, self.current, self.looping) = (epoch, None, None);
        self.seek(epoch);
    }

    /// How many steps this rank takes in `epoch`, or `None` if only loading can tell. Where batches
    /// depend on lengths, this plans the whole epoch.
    pub fn steps(&self, epoch: u64) -> Option<u64> {
        self.count(epoch).steps
    }

    /// The same for batches, of which `batch.sizes` makes several in a step.
    pub fn batches(&self, epoch: u64) -> Option<u64> {
        self.count(epoch).chunks
    }

    fn count(&self, epoch: u64) -> Count {
        let mut counted = self.counted.lock().unwrap_or_else(PoisonError::into_inner);
        counted.take_if(|(other, _)| *other != epoch);
        counted.get_or_insert_with(|| (epoch, self.planning.count(epoch))).1
    }

    /// The names that the labels stand for, if the source has classes.
    pub fn classes(&self) -> &[String] {
        &self.classes
    }

    pub fn stats(&self) -> Stats {
        self.stats
    }

    fn seek(&mut self, epoch: u64) {
        if self.position != (epoch, true) {
            (self.position, self.seeks) = ((epoch, true), self.seeks + 1);
            self.connection.outbox.send(&FromTrainer::Seek { epoch });
        }
    }

    /// The next `Ready` that is still wanted, if it has come.
    fn try_ready(&mut self) -> Result<Option<(Ready, Arc<Hold>)>, Error> {
        if let Some(ahead) = self.ahead.take().filter(|(ready, _)| ready.seeks == self.seeks) {
            return self.connection.check().map(|()| Some(ahead));
        }
        while let Some(message) = self.connection.try_recv()? {
            match self.segments.heed(message, &mut self.connection)? {
                None => {}
                Some(ToTrainer::Ready(ready)) => {
                    self.seen += 1;
                    let hold = Hold::new(ready.lease, ready.slots, &self.connection.outbox);
                    if ready.seeks == self.seeks {
                        return Ok(Some((ready, Arc::new(hold))));
                    }
                }
                Some(other) => return Err(self.connection.unexpected(other)),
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

    fn take(&mut self, ready: Ready, hold: Arc<Hold>) -> Result<Option<Batch>, Error> {
        let Ready { lease, epoch, ends_epoch, dropped, slots, delivery, .. } = ready;
        let broken = || LinkError::Malformed("a batch is not the one that was due".into());
        if epoch != self.position.0 {
            return Err(self.connection.fail(&broken()));
        }
        self.position = (epoch.wrapping_add(ends_epoch.into()), ends_epoch);
        self.current.take_if(|_| ends_epoch);
        self.stats.count_dropped(dropped);
        let place = match delivery {
            Delivery::Nothing => return Ok(None),
            Delivery::Failed { failure, samples } => {
                self.stats.failed += samples;
                return Err(Error::of(failure, self.connection.origin.as_ref()));
            }
            Delivery::Batch { slot, samples, elements, padding } => {
                self.stats.delivered += samples;
                self.stats.elements += elements;
                self.stats.padding += padding;
                slot
            }
        };
        let segment = self.segments.get(place.segment);
        let batch = segment
            .and_then(|at| Batch::in_slot(at, place, hold, &self.outputs, epoch))
            .filter(|batch| batch.header().generation == lease.generation)
            .ok_or_else(|| self.connection.fail(&broken()))?;
        if self.is_crowded(slots) {
            self.stats.copied_batches += 1;
            return Ok(Some(batch.into_copy()));
        }
        Ok(Some(batch))
    }

    /// A quarter of the ring, and one slot at least, is kept for loading.
    fn is_crowded(&self, slots: usize) -> bool {
        self.connection.outbox.held() > slots * 3 / 4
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
        self.looping = self.current;
    }

    pub fn end_loop(&mut self) {
        self.looping = None;
    }

    /// Tells the latest loop from those before it.
    pub fn loop_number(&self) -> u64 {
        self.loops
    }

    /// Detaches, and unmaps what no batch holds. The stats stay.
    pub fn close(&mut self) {
        self.connection.close();
        self.ahead = None;
        (self.segments, self.crew) = Default::default();
    }

    /// Whether the epoch that was started has batches left.
    pub fn is_in_epoch(&self) -> bool {
        self.current.is_some()
    }

    /// The epoch's next batch, if it is there. Otherwise this sleeps until it may be, but no longer
    /// than `limit`, and returns `None`.
    pub fn poll(&mut self, limit: Option<Duration>) -> Result<Option<Batch>, Error> {
        let next = self.try_ready().and_then(|next| match next {
            Some((ready, hold)) => self.take(ready, hold),
            None if limit == Some(Duration::ZERO) => Ok(None),
            None => self.sleep(limit).map(|()| None),
        });
        if next.is_err() && self.connection.check().is_err() {
            self.current = None;
        }
        next
    }

    /// The batch that `poll` will return next, if it is there and can stay in its slot. Nothing is
    /// counted, and an error is left for `poll`: a failed connection repeats it.
    pub fn peek(&mut self) -> Option<Batch> {
        let epoch = self.current?;
        self.ahead = self.try_ready().ok()?;
        let (ready, hold) = self.ahead.as_ref()?;
        let Delivery::Batch { slot, .. } = ready.delivery else { return None };
        let segment = self.segments.get(slot.segment)?;
        Batch::in_slot(segment, slot, Arc::clone(hold), &self.outputs, epoch)
            .filter(|_| !self.is_crowded(ready.slots))
    }

    pub fn outputs(&self) -> &[Output] {
        &self.outputs
    }

    pub fn warnings(&self) -> &[String] {
        &self.warnings
    }

    /// The rank, the world size, and where they were found.
    pub fn rank(&self) -> (u32, u32, &str) {
        (self.rank.0.index(), self.rank.0.world_size(), &self.rank.1)
    }
}
