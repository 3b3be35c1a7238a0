//! The loader: one rank's batches, epoch after epoch.

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use ringfeed_plan::Mark;
use ringfeed_protocol::form::Output;
use ringfeed_protocol::link::LinkError;
use ringfeed_protocol::message::{Delivery, Progress, Ready, Skips};
use ringfeed_protocol::planning::{Count, Planning};
use ringfeed_protocol::{printable, state};

use crate::attachment::{Approach, Attachment};
use crate::builder::no_python;
use crate::connection::Patience;
use crate::course::{Course, Point, start_of};
use crate::lease::Hold;
use crate::request::Losses;
use crate::{Batch, Builder, Error, Spec, State, Stats};

/// The most keys of bad samples that a loader remembers.
const MAX_FAILED_KEYS: usize = 10_000;

/// One trainer's stream of batches. Dropping it detaches from the daemon; its batches stay valid.
#[derive(Debug)]
pub struct Loader {
    attachment: Attachment,
    approach: Approach,
    losses: Losses,
    rank_from: String,
    /// The latest epoch that was counted, which can take long.
    counted: Mutex<Option<(Point, Count)>>,
    course: Course,
    /// Of the next item that the daemon will send, and whether none has come since it got there.
    position: (u64, Progress),
    is_fresh: bool,
    /// In the loop under way.
    skips: u64,
    failed_keys: BTreeSet<String>,
    /// Warnings that Python has yet to log. Rust trainers get them through `tracing`.
    news: Option<Vec<String>>,
    stats: Stats,
}

/// The batches of one epoch. It goes on after a batch that failed, and ends if the daemon is lost
/// for good.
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
            let next = match self.loader.approach() {
                None => self.loader.poll(None),
                Some(approach) => {
                    let start = Instant::now();
                    let found = approach.attach(&mut Patience::endless(), &mut no_python);
                    self.loader.go_on(found, start.elapsed()).map(|()| None)
                }
            };
            if let Some(next) = next.transpose() {
                return Some(next);
            }
        }
        self.loader.end_loop();
        None
    }
}

fn not_due() -> LinkError {
    LinkError::Malformed("a batch is not the one that was due".into())
}

impl Loader {
    pub fn builder(spec: Spec) -> Builder {
        Builder::new(spec)
    }

    pub(crate) fn new(attachment: Attachment, approach: Approach, rank_from: String) -> Loader {
        attachment.stream.warnings.iter().for_each(|warning| tracing::warn!("{warning}"));
        Loader {
            attachment,
            approach,
            losses: Losses::default(),
            rank_from,
            counted: Mutex::new(None),
            course: Course::default(),
            position: Default::default(),
            is_fresh: true,
            skips: 0,
            failed_keys: BTreeSet::new(),
            news: None,
            stats: Stats::default(),
        }
    }

    /// The batches of the next epoch. It starts at the iterator's first `next()`, and the epoch
    /// before is then over, finished or not.
    pub fn next_epoch(&mut self) -> Epoch<'_> {
        Epoch { loader: self, started: false }
    }

    /// The epoch of the loop under way, or else the one that the next loop starts.
    pub fn epoch(&self) -> u64 {
        self.course.epoch()
    }

    /// Makes the next loop start `epoch` from its beginning, unless a position in it was just loaded.
    pub fn set_epoch(&mut self, epoch: u64) {
        self.go_to(if self.course.next.0 == epoch { self.course.next } else { start_of(epoch) });
    }

    /// The position after the latest batch. Within a loop, take it from [`Batch::state`].
    pub fn state_dict(&self) -> State {
        self.state_at(self.course.saved(false))
    }

    /// Makes the next loop go on from `state`, at any world size. With `strict`, a state from
    /// another spec or other data is refused.
    pub fn load_state_dict(&mut self, State(state): &State, strict: bool) -> Result<(), Error> {
        let difference = state.identity.difference(&self.attachment.stream.identity);
        match difference.map(|how| printable(&format!("the state is from {how}"))) {
            Some(why) if strict => {
                return Err(Error::Spec(format!("{why}; strict=False takes its position anyway")));
            }
            warning => warning.into_iter().for_each(|warning| self.warn(warning)),
        }
        let Planning { rules, order, .. } = &self.attachment.stream.planning;
        if strict && rules.steps_per_epoch.is_none() && state.mark.offset > order.len() {
            return Err(Error::Spec("the state is damaged: it is past the last sample".into()));
        }
        self.go_to((
            state.epoch,
            Mark { check: state.mark.check.filter(|_| strict), ..state.mark },
        ));
        Ok(())
    }

    /// How many steps this rank takes in `epoch`, or `None` if only loading can tell. Where batches
    /// depend on lengths, this plans the whole epoch. The steps before a loaded state count too.
    pub fn steps(&self, epoch: u64) -> Option<u64> {
        self.count(epoch).steps
    }

    /// The same for batches, of which `batch.sizes` makes several in a step.
    pub fn batches(&self, epoch: u64) -> Option<u64> {
        self.count(epoch).chunks
    }

    fn count(&self, epoch: u64) -> Count {
        let (from, planning) = (self.course.mark_in(epoch), &self.attachment.stream.planning);
        let mut counted = self.counted.lock().unwrap_or_else(PoisonError::into_inner);
        counted.take_if(|(other, _)| *other != (epoch, from));
        counted.get_or_insert_with(|| ((epoch, from), planning.count(epoch, from))).1
    }

    /// The names that the labels stand for, if the source has classes.
    pub fn classes(&self) -> &[String] {
        &self.attachment.stream.classes
    }

    pub fn stats(&self) -> Stats {
        self.stats
    }

    /// The bad samples that the loops have met, such as their files: up to 10,000, sorted.
    pub fn failed_keys(&self) -> impl Iterator<Item = &str> {
        self.failed_keys.iter().map(String::as_str)
    }

    fn state_at(&self, (epoch, mark): Point) -> State {
        State(state::State { epoch, mark, identity: Arc::clone(&self.attachment.stream.identity) })
    }

    fn seek(&mut self, (epoch, mark): Point) {
        let position = (epoch, Progress { mark, chunks: 0 });
        if !self.is_fresh || self.position != position {
            (self.position, self.is_fresh) = (position, true);
            self.attachment.seek(position.0, position.1);
        }
    }

    fn warn(&mut self, warning: String) {
        tracing::warn!("{warning}");
        self.news.iter_mut().for_each(|news| news.push(warning.clone()));
    }

    fn note_key(&mut self, key: String) {
        if self.failed_keys.len() < MAX_FAILED_KEYS {
            self.failed_keys.insert(key);
        }
    }

    /// An error says that they are more than the epoch may have.
    fn count_skips(&mut self, Skips { count, failed, named }: Skips) -> Result<(), Error> {
        let most = self.attachment.stream.max_skips;
        (self.skips, self.stats.failed) = (self.skips + count, self.stats.failed + failed);
        let mut last = String::new();
        for (key, why) in named {
            last = printable(&why);
            self.warn(format!("skipped a sample: {last}"));
            self.note_key(key);
        }
        if self.skips <= most {
            return Ok(());
        }
        Err(Error::Sample(format!(
            "{} samples have failed in this epoch, and max_errors is {most}; the last: {last}",
            self.skips
        )))
    }

    /// The batch that `ready` tells of, in its slot.
    fn view(&self, ready: &Ready, hold: Arc<Hold>) -> Result<Batch, LinkError> {
        let Delivery::Batch { slot, .. } = ready.delivery else { return Err(not_due()) };
        let (Attachment { segments, stream, .. }, (epoch, after)) =
            (&self.attachment, ready.next());
        let ((segment, slot), state) = (segments.find(slot)?, self.state_at((epoch, after.mark)));
        Batch::in_slot(segment, slot, hold, &stream.outputs, ready.epoch, state)
            .filter(|batch| batch.header().generation == ready.lease.generation)
            .ok_or_else(not_due)
    }

    fn take(&mut self, mut ready: Ready, hold: Arc<Hold>) -> Result<Option<Batch>, Error> {
        if ready.epoch != self.position.0 || !ready.after.mark.is_in_range() {
            return Err(self.attachment.connection.fail(&not_due()));
        }
        self.is_fresh = false;
        self.losses.clear();
        if ready.skips.count > 0
            && let Err(error) = self.count_skips(std::mem::take(&mut ready.skips))
        {
            // Its good samples come next, for a loop that goes on.
            self.attachment.ahead = Some((ready, hold));
            return Err(error);
        }
        (self.position, self.is_fresh) = (ready.next(), ready.ends_epoch);
        self.course.current.take_if(|_| ready.ends_epoch);
        self.stats.count_dropped(ready.dropped);
        match ready.delivery {
            Delivery::Nothing => return Ok(None),
            Delivery::Failed { failure, samples, key } => {
                self.stats.failed += samples;
                key.into_iter().for_each(|key| self.note_key(key));
                return Err(Error::of(failure, self.approach.request.origin.as_ref()));
            }
            Delivery::Batch { samples, elements, padding, .. } => {
                self.stats.delivered += samples;
                self.stats.elements += elements;
                self.stats.padding += padding;
            }
        }
        let batch =
            self.view(&ready, hold).map_err(|error| self.attachment.connection.fail(&error))?;
        self.course.reach((self.position.0, self.position.1.mark));
        if self.attachment.is_crowded(ready.slots) {
            self.stats.copied_batches += 1;
            return Ok(Some(batch.into_copy()));
        }
        Ok(Some(batch))
    }
}

/// For ringfeed's own Python package, whose iterators cannot borrow the loader, and for `peek`.
#[doc(hidden)]
impl Loader {
    /// Makes the next loop start there.
    pub fn go_to(&mut self, point: Point) {
        self.course.go_to(point);
        self.seek(point);
    }

    pub fn planning(&self) -> &Planning {
        &self.attachment.stream.planning
    }

    pub fn index(&self) -> &[u8] {
        (*self.attachment.stream.index).as_ref()
    }

    pub fn start_epoch(&mut self) {
        let connection = &self.attachment.connection;
        let can_go = connection.check().is_ok() || connection.loss().is_some();
        self.skips = 0;
        self.course.start_loop(can_go).into_iter().for_each(|point| self.seek(point));
    }

    /// The state before the latest batch, for a caller that reads one ahead.
    pub fn state_behind(&self) -> State {
        self.state_at(self.course.saved(true))
    }

    pub fn end_loop(&mut self) {
        self.course.end_loop(self.position.0 == self.course.next.0);
    }

    /// Tells the latest loop from those before it.
    pub fn loop_number(&self) -> u64 {
        self.course.loops
    }

    /// Detaches, and unmaps what no batch holds. The stats and the state stay.
    pub fn close(&mut self) {
        self.attachment.connection.close();
        self.attachment.let_go();
    }

    /// Whether the epoch that was started has batches left.
    pub fn is_in_epoch(&self) -> bool {
        self.course.current.is_some()
    }

    /// The epoch's next batch, if it is there. Otherwise this sleeps until it may be, but no longer
    /// than `limit`, and returns `None`. It also does if there is an [`approach`](Loader::approach).
    pub fn poll(&mut self, limit: Option<Duration>) -> Result<Option<Batch>, Error> {
        let next = self.attachment.try_ready().and_then(|next| match next {
            Some((ready, hold)) => self.take(ready, hold),
            None if limit == Some(Duration::ZERO) => Ok(None),
            None => {
                let start = Instant::now();
                let slept = self.attachment.sleep(limit);
                self.stats.wait += start.elapsed();
                slept.map(|()| None)
            }
        });
        if next.is_err() && self.attachment.connection.check().is_err() {
            if self.attachment.connection.loss().is_some() {
                self.attachment.let_go();
                return Ok(None);
            }
            self.course.current = None;
        }
        next
    }

    /// If the daemon was lost: the way to the next one. Pass what comes of it to `go_on`.
    pub fn approach(&self) -> Option<Approach> {
        let lost = self.attachment.connection.loss()?.clone();
        Some(Approach { lost: Some(lost), ..self.approach.clone() })
    }

    /// Goes on with the item that was due, if the new daemon has the same stream.
    pub fn go_on(
        &mut self,
        found: Result<Attachment, Error>,
        waited: Duration,
    ) -> Result<(), Error> {
        let Some(cause) = self.attachment.connection.loss().cloned() else { return Ok(()) };
        self.stats.wait += waited;
        let found = found.and_then(|found| {
            let (before, now) = (&self.attachment.stream, &found.stream);
            let changed =
                || "other data: a file of the source has been changed or replaced since".into();
            if let Some(how) = before
                .identity
                .difference(&now.identity)
                .or((before.files != now.files).then(changed))
            {
                let why = format!("{cause}; and the batches so far were from {how}");
                return Err(Error::Spec(printable(&why)));
            }
            self.losses.add(self.approach.request.timeout).then_some(found).ok_or(cause.clone())
        });
        self.attachment = found.inspect_err(|error| {
            self.attachment.connection.give_up(error.clone());
            self.course.current = None;
        })?;
        self.attachment.seek(self.position.0, self.position.1);
        self.warn(format!("{cause}; attached again, at step {}", self.position.1.mark.step));
        Ok(())
    }

    /// The batch that `poll` will return next, if it is there and can stay in its slot. Nothing is
    /// counted, and an error is left for `poll`: a failed connection repeats it.
    pub fn peek(&mut self) -> Option<Batch> {
        self.course.current?;
        self.attachment.ahead = self.attachment.try_ready().ok()?;
        let (ready, hold) = self.attachment.ahead.as_ref()?;
        let is_next = self.skips + ready.skips.count <= self.attachment.stream.max_skips;
        self.view(ready, Arc::clone(hold))
            .ok()
            .filter(|_| is_next && !self.attachment.is_crowded(ready.slots))
    }

    pub fn outputs(&self) -> &[Output] {
        &self.attachment.stream.outputs
    }

    /// What the user has not been told yet.
    pub fn warnings(&mut self) -> Vec<String> {
        self.news.replace(Vec::new()).unwrap_or_else(|| self.attachment.stream.warnings.clone())
    }

    /// The rank, the world size, and where they were found.
    pub fn rank(&self) -> (u32, u32, &str) {
        (self.approach.rank.index(), self.approach.rank.world_size(), &self.rank_from)
    }
}
