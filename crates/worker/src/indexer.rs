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
use ringfeed_protocol::progress::watch;
use ringfeed_protocol::spec::{Recipe, SpecError};
use ringfeed_shm::Blob;

/// A message for the coordinator, with its descriptor.
type News = (FromWorker, Option<OwnedFd>);

type Build = fn(&Recipe) -> Result<Vec<u8>, SpecError>;

/// Readable when there is news of an index.
pub struct Indexer {
    bell: Arc<EventFd>,
    post: channel::Sender<News>,
    posted: Receiver<News>,
    /// Whether to build them on the calling thread.
    pub is_inline: bool,
}

fn tell(sender: &mut Sender<FromWorker>, (message, fd): News) -> Result<(), LinkError> {
    match fd {
        Some(fd) => sender.send_with(&message, Arc::new(fd))?,
        None => sender.send(&message)?,
    }
    sender.flush_all()
}

/// Gives `report` the progress, and returns the end.
fn index(id: IndexId, recipe: &Recipe, build: Build, mut report: impl FnMut(News) + Send) -> News {
    let report = |headway| report((FromWorker::Indexing(id, headway), None));
    let sealed = match watch("indexing", report, || panic::catch_unwind(|| build(recipe))) {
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
    match sealed {
        Ok(fd) => (FromWorker::Indexed(id, Ok(())), Some(fd)),
        Err(failure) => (FromWorker::Indexed(id, Err(failure)), None),
    }
}

impl Indexer {
    pub fn new() -> io::Result<Indexer> {
        // As a semaphore, it is rung once and read once for each piece of news.
        let bell = Arc::new(EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_SEMAPHORE)?);
        let (post, posted) = channel::unbounded();
        Ok(Indexer { bell, post, posted, is_inline: false })
    }

    pub fn start(
        &self,
        id: IndexId,
        recipe: Recipe,
        build: Build,
        sender: &mut Sender<FromWorker>,
    ) -> Result<(), LinkError> {
        if self.is_inline {
            // If the link has ended, the last message finds that out too.
            let end = index(id, &recipe, build, |news| drop(tell(sender, news)));
            return tell(sender, end);
        }
        let (bell, post) = (Arc::clone(&self.bell), self.post.clone());
        std::thread::spawn(move || {
            let post = |news| {
                if post.send(news).is_ok() {
                    bell.write(1).expect("the count of news cannot overflow");
                }
            };
            post(index(id, &recipe, build, post));
        });
        Ok(())
    }

    /// Sends the coordinator all the news.
    pub fn answer(&self, sender: &mut Sender<FromWorker>) -> Result<(), LinkError> {
        self.posted.try_iter().try_for_each(|news| {
            self.bell.read().map_err(io::Error::from)?;
            tell(sender, news)
        })
    }
}

impl AsFd for Indexer {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.bell.as_fd()
    }
}
