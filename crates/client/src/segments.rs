//! The segments of a stream's ring, as the trainer has them.

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::sync::Arc;

use ringfeed_protocol::message::{Place, SegmentId, ToTrainer};
use ringfeed_shm::Segment;

use crate::Error;
use crate::connection::Connection;

#[derive(Debug, Default)]
pub struct Segments {
    /// Whether other trainers read them too.
    pub are_shared: bool,
    all: BTreeMap<SegmentId, Had>,
}

#[derive(Debug)]
enum Had {
    Mapped(Arc<Segment>),
    /// Each batch gets a private mapping of its own, so what the trainer writes reaches neither
    /// another trainer nor a later batch.
    Shared(File),
}

impl Segments {
    /// Acts on `message` if it is about a segment, and returns it otherwise.
    pub fn heed(
        &mut self,
        message: ToTrainer,
        connection: &mut Connection,
    ) -> Result<Option<ToTrainer>, Error> {
        match message {
            ToTrainer::Segment(id) if self.are_shared => {
                self.all.insert(id, Had::Shared(connection.descriptor()?.into()));
            }
            ToTrainer::Segment(id) => {
                let mapped = Segment::map(&connection.descriptor()?);
                let segment = mapped.map_err(|error| connection.fail(&error.into()))?;
                // Every template that the trainer forks would otherwise keep it alive.
                self.all.insert(id, Had::Mapped(Arc::new(segment.owned())));
            }
            ToTrainer::Forget(id) => drop(self.all.remove(&id)),
            other => return Ok(Some(other)),
        }
        Ok(None)
    }

    /// The mapping that has a slot, and the slot's place in it.
    pub fn find(&self, slot: Place) -> io::Result<(Arc<Segment>, Place)> {
        match self.all.get(&slot.segment) {
            None => Err(io::Error::other("a slot lies in no segment of its ring")),
            Some(Had::Mapped(segment)) => Ok((Arc::clone(segment), slot)),
            Some(Had::Shared(file)) => {
                let (segment, offset) = Segment::map_private(file, slot.range())?;
                Ok((Arc::new(segment), Place { offset, ..slot }))
            }
        }
    }
}
