//! A loader's stream in one daemon.

use std::fmt::Debug;
use std::sync::Arc;
use std::time::Duration;

use ringfeed_plan::Rank;
use ringfeed_protocol::form::{self, Output};
use ringfeed_protocol::link::LinkError;
use ringfeed_protocol::message::{Description, FromTrainer, Progress, Ready, ToTrainer};
use ringfeed_protocol::outline::Outline;
use ringfeed_protocol::planning::Planning;
use ringfeed_protocol::printable;
use ringfeed_protocol::spec::{Crew, StreamSpec};
use ringfeed_protocol::state::Identity;
use ringfeed_shm::Blob;

use crate::Error;
use crate::bar::Bar;
use crate::connection::Connection;
use crate::lease::Hold;
use crate::patience::Patience;
use crate::request::Request;
use crate::segments::Segments;
use crate::source::crew::hire as hire_command;
use crate::sponsor::Invitation;

/// Starts the workers for a spec that has a `python` op, or gives them to another daemon.
pub type HirePython<'a> = &'a mut dyn FnMut(Invitation) -> Result<(), Error>;

/// The form of the batches and their plan, worked out as the daemon has.
#[derive(Debug)]
pub struct Stream {
    pub outputs: Arc<[Output]>,
    pub planning: Planning,
    pub index: Arc<Blob>,
    pub identity: Arc<Identity>,
    /// A digest of the very files that it reads.
    pub files: u64,
    pub max_skips: u64,
    is_shared: bool,
    pub classes: Vec<String>,
    pub warnings: Vec<String>,
}

impl Stream {
    fn understand(text: &str, description: Description, index: Blob, rank: Rank) -> Option<Stream> {
        let written = serde_json::from_str(text).ok()?;
        let spec = StreamSpec::parse(&written, "/".into()).ok()?;
        let keys = spec.layout_keys(&description.fields).ok()?;
        let index = Arc::new(index);
        let outline = Outline::read(index.clone())?;
        Some(Stream {
            index,
            outputs: form::outputs(&spec, &description.fields, &keys).into(),
            identity: Arc::new(Identity::new(
                &written,
                &outline,
                spec.shard_by_rank.then_some(rank),
            )),
            files: outline.digests.files,
            planning: Planning::new(&spec, &description, keys.key, outline, rank),
            max_skips: spec.max_skips.unwrap_or(u64::MAX),
            is_shared: spec.recipe.is_shared(),
            classes: description.classes,
            warnings: description.warnings.iter().map(|warning| printable(warning)).collect(),
        })
    }
}

#[derive(Debug)]
pub struct Attachment {
    pub connection: Connection,
    /// The workers that it brought. They are dropped after the connection, which tells them to end.
    crew: Option<Box<dyn Debug + Send + Sync>>,
    pub stream: Stream,
    pub segments: Segments,
    seeks: u64,
    /// Items that the daemon has sent, and how many it had when it was last told so.
    seen: u64,
    told: u64,
    /// The next item, if it was read and put back.
    pub ahead: Option<(Ready, Arc<Hold>)>,
}

/// All that attaching takes. It borrows no loader, so Python need not lock one while it waits.
#[derive(Clone, Debug)]
pub struct Approach {
    pub(crate) request: Request,
    pub(crate) rank: Rank,
    /// Why the attachment before this one ended.
    pub(crate) lost: Option<Error>,
}

impl Approach {
    pub fn cause(&self) -> Option<&Error> {
        self.lost.as_ref()
    }

    pub fn attach(
        &self,
        patience: &mut Patience<'_>,
        hire: HirePython<'_>,
    ) -> Result<Attachment, Error> {
        let take = |connection: &mut Connection, patience: &mut Patience<'_>| {
            let (mut crew, mut bar) = (None, Bar::start());
            if Bar::can_be_seen() {
                connection.outbox.send(&FromTrainer::Watch);
            }
            let (description, spec) = loop {
                match connection.recv(patience)? {
                    ToTrainer::Attached { description, spec, .. } => break (description, spec),
                    ToTrainer::Indexing(headway) => bar.show(headway),
                    ToTrainer::Invited(Some(recipe)) if let Some(kind) = recipe.crew() => {
                        let link = connection.descriptor()?;
                        let invitation = Invitation { link, crew: kind, recipe: *recipe };
                        let Request { origin, timeout, .. } = &self.request;
                        match kind {
                            Crew::Python => hire(invitation)?,
                            Crew::Command => {
                                let hired =
                                    hire_command(invitation, origin.as_ref(), *timeout, patience);
                                crew = Some(hired?);
                            }
                        }
                    }
                    other => return Err(connection.unexpected(other)),
                }
            };
            let index = Blob::map(&connection.descriptor()?).map_err(LinkError::from);
            let stream = index.and_then(|index| {
                let why =
                    || LinkError::Malformed("the daemon's spec or index cannot be read".into());
                Stream::understand(&spec, description, index, self.rank).ok_or_else(why)
            });
            Ok((crew, stream.map_err(|error| connection.fail(&error))?))
        };
        let (connection, (crew, stream)) = self.request.make(self.lost.clone(), patience, take)?;
        let (mut segments, seeks, seen, told, ahead): (Segments, _, _, _, _) = Default::default();
        segments.are_shared = stream.is_shared;
        Ok(Attachment { connection, crew, stream, segments, seeks, seen, told, ahead })
    }
}

impl Attachment {
    pub(crate) fn seek(&mut self, epoch: u64, from: Progress) {
        (self.seeks, self.ahead) = (self.seeks + 1, None);
        self.connection.outbox.send(&FromTrainer::Seek { epoch, from });
    }

    /// The next item that is still wanted, if it has come.
    pub(crate) fn try_ready(&mut self) -> Result<Option<(Ready, Arc<Hold>)>, Error> {
        if let Some(ahead) = self.ahead.take() {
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

    pub(crate) fn sleep(&mut self, limit: Option<Duration>) -> Result<(), Error> {
        if std::mem::replace(&mut self.told, self.seen) != self.seen {
            self.connection.outbox.send(&FromTrainer::Waiting { seen: self.seen });
        }
        self.connection.wait(limit)
    }

    /// A quarter of a ring of `slots`, and one slot at least, is kept for loading.
    pub(crate) fn is_crowded(&self, slots: usize) -> bool {
        self.connection.outbox.held() > slots * 3 / 4
    }

    /// Ends its workers, and unmaps what no batch holds.
    pub(crate) fn let_go(&mut self) {
        (self.ahead, self.segments, self.crew) = Default::default();
    }
}
