//! From an item that the daemon has sent to a batch or an error, and what is counted on the way.

use std::sync::Arc;

use ringfeed_protocol::link::LinkError;
use ringfeed_protocol::message::{Delivery, Ready, Skips};
use ringfeed_protocol::printable;

use super::Loader;
use crate::attachment::Attachment;
use crate::lease::Hold;
use crate::{Batch, Error};

/// The most keys of bad samples that a loader remembers.
const MAX_FAILED_KEYS: usize = 10_000;

fn not_due() -> LinkError {
    LinkError::Malformed("a batch is not the one that was due".into())
}

impl Loader {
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
    pub(super) fn view(&self, ready: &Ready, hold: Arc<Hold>) -> Result<Batch, LinkError> {
        let Delivery::Batch { slot, .. } = ready.delivery else { return Err(not_due()) };
        let (Attachment { segments, stream, .. }, (epoch, after)) =
            (&self.attachment, ready.next());
        let ((segment, slot), state) = (segments.find(slot)?, self.state_at((epoch, after.mark)));
        Batch::in_slot(segment, slot, hold, &stream.outputs, ready.epoch, state)
            .filter(|batch| batch.header().generation == ready.lease.generation)
            .ok_or_else(not_due)
    }

    pub(super) fn take(
        &mut self,
        mut ready: Ready,
        hold: Arc<Hold>,
    ) -> Result<Option<Batch>, Error> {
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
