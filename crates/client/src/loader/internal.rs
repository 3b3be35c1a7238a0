//! The steps of a loop, one call each, for callers that drive it themselves.

use std::sync::Arc;
use std::time::{Duration, Instant};

use ringfeed_protocol::form::Output;
use ringfeed_protocol::planning::Planning;
use ringfeed_protocol::printable;

use super::Loader;
use crate::attachment::{Approach, Attachment};
use crate::course::Point;
use crate::{Batch, Error, State};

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
