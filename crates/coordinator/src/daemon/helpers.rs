//! Threads for what is too slow for the event loop: making and freeing segments, and collating.

use std::collections::BTreeMap;
use std::io;
use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::time::Instant;

use crossbeam::channel::{Receiver, Sender, unbounded};
use nix::sys::eventfd::EventFd;
use ringfeed_protocol::link::LinkError;
use ringfeed_protocol::message::{SegmentId, StreamId};
use ringfeed_shm::{Segment, Shelf};

use super::bell::bell;
use super::placement::on_node;
use crate::core::Collation;
use crate::limits::{Purpose, afford};

/// A segment as the coordinator has it: mapped, and ready to be sent.
#[derive(Clone)]
pub struct Shared {
    pub fd: Arc<OwnedFd>,
    /// What trainers get. If they share the ring, it is read-only.
    pub for_trainers: Arc<OwnedFd>,
    pub memory: Arc<Segment>,
}

pub enum Chore {
    Allocate {
        stream: StreamId,
        segment: SegmentId,
        len: usize,
        is_shared: bool,
        numa_node: Option<u32>,
    },
    Free(Shared),
    Evict(Arc<OwnedFd>, Range<usize>),
    /// Closing the last descriptor of a large cache takes long.
    Close(Arc<OwnedFd>),
    /// A collation, and the segments that it names.
    Run(Collation, BTreeMap<SegmentId, Shared>),
}

pub enum Finished {
    Allocated { stream: StreamId, segment: SegmentId, result: Result<Shared, LinkError> },
    Collated { stream: StreamId, batch: u64, nanos: u64 },
}

/// Readable when a chore is finished.
pub struct Helpers {
    chores: Sender<Chore>,
    finished: Receiver<Finished>,
    bell: Arc<EventFd>,
}

impl Helpers {
    pub fn start(threads: usize) -> io::Result<Helpers> {
        let bell = bell()?;
        let ((chores, waiting), (finish, finished)) = (unbounded(), unbounded());
        for _ in 0..threads {
            let (waiting, finish, bell) = (waiting.clone(), finish.clone(), Arc::clone(&bell));
            std::thread::Builder::new().name("ringfeed-helper".into()).spawn(move || {
                for result in waiting.iter().filter_map(work) {
                    // These fail only once the daemon has stopped.
                    let _ = (finish.send(result), bell.write(1));
                }
            })?;
        }
        Ok(Helpers { chores, finished, bell })
    }

    pub fn give(&self, chore: Chore) {
        self.chores.send(chore).expect("the helper threads live as long as their channel");
    }

    pub fn finished(&self) -> Vec<Finished> {
        // Silence the bell first: a result that comes after this rings it again.
        let _ = self.bell.read();
        self.finished.try_iter().collect()
    }
}

impl AsFd for Helpers {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.bell.as_fd()
    }
}

fn work(chore: Chore) -> Option<Finished> {
    match chore {
        Chore::Allocate { stream, segment, len, is_shared, numa_node } => {
            let result =
                on_node(numa_node, || Segment::allocate(c"ringfeed-ring", len)).and_then(|fd| {
                    let fd = Arc::new(fd);
                    let for_trainers =
                        if is_shared { Segment::read_only(&fd)?.into() } else { fd.clone() };
                    afford(&fd, Purpose::Stream)
                        .and_then(|()| afford(&for_trainers, Purpose::Stream))?;
                    Ok(Shared { memory: Arc::new(Segment::map(&fd)?), fd, for_trainers })
                });
            let result = result.map_err(LinkError::from);
            Some(Finished::Allocated { stream, segment, result })
        }
        Chore::Free(shared) => {
            drop(shared);
            None
        }
        Chore::Evict(cache, range) => {
            if let Err(error) = Shelf::evict(cache, range) {
                tracing::warn!("cannot free part of a cache: {error}");
            }
            None
        }
        Chore::Close(cache) => {
            drop(cache);
            None
        }
        Chore::Run(Collation { stream, batch, fills }, segments) => {
            let start = Instant::now();
            for one in &fills {
                // Without its answer the batch would never be published, and a trainer would hang.
                if super::collate::write(one, &segments).is_none() {
                    tracing::error!("a collation lies outside its segments: {:?}", one.target);
                    std::process::abort();
                }
            }
            Some(Finished::Collated { stream, batch, nanos: start.elapsed().as_nanos() as u64 })
        }
    }
}
