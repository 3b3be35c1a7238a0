//! The loader: one rank's batches, epoch after epoch.

mod internal;
mod receive;

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Instant;

use ringfeed_plan::Mark;
use ringfeed_protocol::message::Progress;
use ringfeed_protocol::planning::{Count, Planning};
use ringfeed_protocol::{printable, state};

use crate::attachment::{Approach, Attachment};
use crate::builder::no_python;
use crate::course::{Course, Point, start_of};
use crate::patience::Patience;
use crate::request::Losses;
use crate::{Batch, Builder, Error, Spec, State, Stats};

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
}
