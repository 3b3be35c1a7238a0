//! A link: messages in order, both ways, between the coordinator and one peer.
//!
//! A link starts as a unix socket, and the coordinator may add a ring each way. From then on a
//! message takes the ring, unless it has a descriptor or finds no room; those still take the socket.
//! Messages are numbered, so the receiver restores the order, and no sender ever waits for room.
//!
//! A sleeping receiver is woken by an empty frame on the socket. So one descriptor tells of messages
//! and of the peer's end alike, and it fits into `poll` and `epoll`.

mod frame;
mod receiver;
mod sender;

use std::io;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::Duration;

use nix::sys::resource::{Resource, getrlimit};
use ringfeed_shm::ring::{CONTROL_WORDS, Consumer, Corrupt, Producer};
use ringfeed_shm::{Segment, Words};

pub use receiver::Receiver;
pub use sender::{Backlog, Sender};

/// The size of the largest message.
pub const MAX_MESSAGE: usize = 64 << 20;

/// How long to wait after [`LinkError::InFlight`], whose end no event tells of.
pub const IN_FLIGHT_RETRY: Duration = Duration::from_millis(100);

#[derive(Debug, thiserror::Error)]
pub enum LinkError {
    #[error("the connection was closed")]
    Closed,
    #[error(
        "the other end speaks protocol version {0} and this end version {ours}; \
         install the same release of ringfeed on both",
        ours = crate::VERSION
    )]
    Version(u16),
    #[error("the other end does not speak ringfeed's protocol")]
    Foreign,
    #[error("a message of {0} bytes is over the limit of 64 MiB")]
    TooLarge(usize),
    #[error("a message is malformed: {0}")]
    Malformed(String),
    #[error(transparent)]
    Corrupt(#[from] Corrupt),
    #[error("{}", no_descriptors())]
    NoDescriptors,
    /// Linux counts the descriptors that a user has sent, until they are received, against the
    /// sender's limit on open files. The send may be tried again.
    #[error(
        "too many descriptors wait unread in sockets; raise the limit on open files with `ulimit -n`"
    )]
    InFlight,
    #[error(transparent)]
    Io(io::Error),
}

fn no_descriptors() -> String {
    let limit = getrlimit(Resource::RLIMIT_NOFILE).map_or(0, |(soft, _)| soft);
    format!(
        "too many open files in process {}, whose limit is {limit}; raise it with `ulimit -n`",
        std::process::id()
    )
}

impl From<io::Error> for LinkError {
    fn from(error: io::Error) -> LinkError {
        match error.kind() {
            io::ErrorKind::BrokenPipe | io::ErrorKind::ConnectionReset => LinkError::Closed,
            _ if error.raw_os_error() == Some(nix::libc::EMFILE) => LinkError::NoDescriptors,
            _ if error.raw_os_error() == Some(nix::libc::ETOOMANYREFS) => LinkError::InFlight,
            _ => LinkError::Io(error),
        }
    }
}

/// One end of a link, which sends `Out` and receives `In`.
#[derive(Debug)]
pub struct Link<Out, In> {
    pub sender: Sender<Out>,
    pub receiver: Receiver<In>,
}

impl<Out: serde::Serialize, In: serde::de::DeserializeOwned> Link<Out, In> {
    pub fn new(socket: UnixStream) -> Link<Out, In> {
        let socket = Arc::new(socket);
        Link { sender: Sender::new(Arc::clone(&socket)), receiver: Receiver::new(socket) }
    }

    /// Makes rings of `bytes` each, a power of two, and sends them with `message`. The peer must then call
    /// [`accept_rings`](Link::accept_rings) with that message's descriptor.
    pub fn offer_rings(&mut self, bytes: usize, message: &Out) -> Result<(), LinkError> {
        let fd = Segment::allocate(c"ringfeed-link", 2 * (bytes + CONTROL_WORDS * 8))?;
        let [ours, theirs] = Segment::map(&fd)?.into_halves();
        self.sender.send_with(message, Arc::new(fd))?;
        self.use_rings(ours, theirs)?;
        self.receiver.arm();
        Ok(())
    }

    /// Takes up the rings that came with the latest message.
    pub fn accept_rings(&mut self) -> Result<(), LinkError> {
        let [theirs, ours] = Segment::map(&self.receiver.descriptor()?)?.into_halves();
        self.use_rings(ours, theirs)
    }

    fn use_rings(&mut self, ours: Words, theirs: Words) -> Result<(), LinkError> {
        self.sender.ring = Some(Producer::new(ours)?);
        self.receiver.ring = Some(Consumer::new(theirs)?);
        Ok(())
    }
}
