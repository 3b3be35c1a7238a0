//! Builds indexes on threads of their own: listing a large folder takes minutes, and other streams'
//! tasks must not wait for it.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::panic;
use std::sync::Arc;

use crossbeam::channel::{self, Receiver};
use nix::sys::eventfd::{EfdFlags, EventFd};
use ringfeed_protocol::link::{LinkError, Sender};
use ringfeed_protocol::message::{Failure, FromWorker, IndexId};
use ringfeed_protocol::spec::{Recipe, SpecError};
use ringfeed_shm::Blob;

type Built = (IndexId, Result<OwnedFd, Failure>);

/// Readable when an index is finished.
pub struct Indexer {
    bell: Arc<EventFd>,
    finish: channel::Sender<Built>,
    finished: Receiver<Built>,
    /// Whether to do without the threads.
    pub is_inline: bool,
}

impl Indexer {
    pub fn new() -> io::Result<Indexer> {
        // As a semaphore, it is rung once and read once for each index.
        let bell = Arc::new(EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_SEMAPHORE)?);
        let (finish, finished) = channel::unbounded();
        Ok(Indexer { bell, finish, finished, is_inline: false })
    }

    pub fn start(
        &self,
        id: IndexId,
        recipe: Recipe,
        build: fn(&Recipe) -> Result<Vec<u8>, SpecError>,
    ) {
        let (bell, finish) = (Arc::clone(&self.bell), self.finish.clone());
        let job = move || {
            let sealed = match panic::catch_unwind(|| build(&recipe)) {
                Ok(Ok(index)) => Blob::seal(&index)
                    .map_err(|error| Failure::Daemon(format!("cannot share the index: {error}"))),
                Ok(Err(error)) => Err(Failure::Spec(error)),
                Err(_) => Err(Failure::Daemon("indexing crashed; see the daemon's log".into())),
            };
            // glibc would keep this thread's heap, which is as large as the index, for good.
            #[cfg(target_env = "gnu")]
            // SAFETY: the call only returns pages that hold no allocation.
            unsafe {
                nix::libc::malloc_trim(0)
            };
            if finish.send((id, sealed)).is_ok() {
                bell.write(1).expect("the count of indexes cannot overflow");
            }
        };
        if self.is_inline { job() } else { drop(std::thread::spawn(job)) }
    }

    /// Sends the coordinator every index that is finished.
    pub fn answer(&self, sender: &mut Sender<FromWorker>) -> Result<(), LinkError> {
        for (id, sealed) in self.finished.try_iter() {
            self.bell.read().map_err(io::Error::from)?;
            match sealed {
                Ok(fd) => sender.send_with(&FromWorker::Indexed(id, Ok(())), Arc::new(fd))?,
                Err(failure) => sender.send(&FromWorker::Indexed(id, Err(failure)))?,
            }
            sender.flush_all()?;
        }
        Ok(())
    }
}

impl AsFd for Indexer {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.bell.as_fd()
    }
}
