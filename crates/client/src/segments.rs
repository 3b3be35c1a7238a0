//! The segments of a stream's ring, as the trainer has them mapped.

use std::collections::BTreeMap;
use std::sync::Arc;

use ringfeed_protocol::message::{SegmentId, ToTrainer};
use ringfeed_shm::Segment;

use crate::Error;
use crate::connection::Connection;

#[derive(Debug, Default)]
pub struct Segments(BTreeMap<SegmentId, Arc<Segment>>);

impl Segments {
    /// Acts on `message` if it is about a segment, and returns it otherwise.
    pub fn heed(
        &mut self,
        message: ToTrainer,
        connection: &mut Connection,
    ) -> Result<Option<ToTrainer>, Error> {
        match message {
            ToTrainer::Segment(id) => {
                let mapped = Segment::map(&connection.descriptor()?);
                let segment = mapped.map_err(|error| connection.fail(&error.into()))?;
                // Every template that the trainer forks would otherwise keep it alive.
                self.0.insert(id, Arc::new(segment.owned()));
            }
            ToTrainer::Forget(id) => drop(self.0.remove(&id)),
            other => return Ok(Some(other)),
        }
        Ok(None)
    }

    pub fn get(&self, id: SegmentId) -> Option<Arc<Segment>> {
        self.0.get(&id).cloned()
    }
}
