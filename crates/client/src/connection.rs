//! A trainer's connection to the daemon.

use std::io::ErrorKind;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::{Duration, Instant};

use ringfeed_protocol::link::{Link, LinkError, Receiver};
use ringfeed_protocol::message::{Attach, FromTrainer, ToTrainer};
use ringfeed_protocol::printable;
use ringfeed_protocol::socket::{SocketPath, nobody_listens};
use ringfeed_protocol::spec::Origin;

use crate::Error;
use crate::lease::Outbox;
use crate::patience::Patience;
use crate::postmortem::Postmortem;
use crate::start::start;

pub const RETRY: Duration = Duration::from_millis(10);

/// A daemon that has to be started gets this long, even with a timeout of zero.
const TIME_TO_START: Duration = Duration::from_secs(2);

#[derive(Debug)]
pub struct Connection {
    socket: SocketPath,
    postmortem: Postmortem,
    pub receiver: Receiver<ToTrainer>,
    pub outbox: Arc<Outbox>,
    pub origin: Option<Origin>,
    /// Why the connection is over, once it is.
    ended: Option<Error>,
    /// Whether another daemon, or another connection, may mend that.
    is_lost: bool,
}

/// Where to read what became of the daemon.
fn see_log(socket: &SocketPath) -> String {
    match socket.named {
        true => "see its log".into(),
        false => {
            let log = printable(&socket.log().to_string_lossy());
            format!("see its log, which is {log} if a loader started it")
        }
    }
}

fn died(socket: &SocketPath, cause: &str) -> Error {
    Error::Daemon(format!("the daemon at {socket} has died{cause}; {}", see_log(socket)))
}

fn explain(socket: &SocketPath, error: &LinkError) -> Error {
    match error {
        LinkError::Closed => died(socket, ""),
        other => Error::Daemon(format!("cannot talk to the daemon at {socket}: {other}")),
    }
}

/// How one try to attach went wrong.
pub enum Miss {
    /// The daemon ended before it had taken the trainer on, as an idle one may at any moment.
    Left(Error),
    Failed(Error),
}

impl From<Error> for Miss {
    fn from(error: Error) -> Miss {
        Miss::Failed(error)
    }
}

/// The time that has gone into attaching, and how much may.
#[derive(Clone, Copy)]
struct Clock {
    start: Instant,
    limit: Duration,
}

impl Clock {
    fn is_up(self) -> bool {
        self.start.elapsed() >= self.limit
    }
}

/// Connects as soon as something listens. On the default socket, it sees to it that something does.
fn reach(
    socket: &SocketPath,
    clock: Clock,
    patience: &mut Patience<'_>,
) -> Result<UnixStream, Error> {
    let absent = || {
        Error::Daemon(match socket.named {
            true => format!("no daemon is listening on {socket}; start one with `ringfeed serve`"),
            false => {
                let (limit, advice) = (clock.limit.as_secs_f64(), see_log(socket));
                format!("no daemon has started on {socket} within {limit:.1} s; {advice}")
            }
        })
    };
    loop {
        match socket.connect() {
            Ok(stream) => return Ok(stream),
            Err(error) if nobody_listens(&error) && clock.is_up() => return Err(absent()),
            Err(error) if nobody_listens(&error) && !socket.named => {
                start(socket, &mut || {
                    if clock.is_up() { Err(absent()) } else { patience.check() }
                })?;
            }
            Err(error) if nobody_listens(&error) => {}
            Err(error) if error.kind() == ErrorKind::WouldBlock && !clock.is_up() => {}
            Err(error) => {
                return Err(Error::Daemon(format!("cannot connect to {socket}: {error}")));
            }
        }
        std::thread::sleep(RETRY);
        patience.check()?;
    }
}

/// Sends the request, and waits for the daemon's first sign of life.
fn greet(
    socket: &SocketPath,
    link: &mut Link<FromTrainer, ToTrainer>,
    request: &FromTrainer,
    clock: Clock,
    patience: &mut Patience<'_>,
) -> Result<(), Miss> {
    let fault = |error| match error {
        LinkError::Closed => Miss::Left(explain(socket, &error)),
        _ => Miss::Failed(explain(socket, &error)),
    };
    link.sender.send(request).map_err(fault)?;
    // A live daemon gets a moment to answer, even with a timeout of zero.
    let limit = clock.limit.max(clock.start.elapsed() + Duration::from_secs(1));
    loop {
        // If the daemon has hung up, its last words say why.
        let is_sent = link.sender.flush().unwrap_or(true);
        match link.receiver.try_recv().map_err(fault)? {
            Some(ToTrainer::Welcome) => return link.accept_rings().map_err(fault),
            Some(last @ (ToTrainer::Stopping | ToTrainer::Interrupted(_))) => {
                return Err(Miss::Left(unexpected(socket, last, None)));
            }
            Some(other) => return Err(unexpected(socket, other, None).into()),
            None if clock.start.elapsed() > limit => {
                let waited = clock.start.elapsed().as_secs_f64();
                let why = format!("the daemon at {socket} did not answer within {waited:.1} s");
                return Err(Error::Daemon(why).into());
            }
            None => {
                let nap = if is_sent { Patience::INTERVAL } else { Duration::from_millis(1) };
                link.receiver.wait(Some(nap), None).map_err(fault)?;
                patience.check()?;
            }
        }
    }
}

impl Connection {
    /// Connects and asks for a stream. With no socket named, it starts a daemon if need be.
    pub fn open(
        socket: SocketPath,
        attach: Attach,
        timeout: Duration,
        patience: &mut Patience<'_>,
    ) -> Result<Connection, Miss> {
        let limit = if socket.named { timeout } else { timeout.max(TIME_TO_START) };
        let clock = Clock { start: Instant::now(), limit };
        let request = FromTrainer::Attach(attach);
        let (link, postmortem) = loop {
            let stream = reach(&socket, clock, patience)?;
            let (postmortem, mut link) = (Postmortem::prepare(&stream), Link::new(stream));
            match greet(&socket, &mut link, &request, clock, patience) {
                Ok(()) => break (link, postmortem),
                Err(Miss::Left(_)) if !socket.named && !clock.is_up() => std::thread::sleep(RETRY),
                Err(miss) => return Err(miss),
            }
            patience.check()?;
        };
        let outbox = Arc::new(Outbox::new(link.sender));
        Ok(Connection {
            socket,
            postmortem,
            receiver: link.receiver,
            outbox,
            origin: None,
            ended: None,
            is_lost: false,
        })
    }

    pub fn try_recv(&mut self) -> Result<Option<ToTrainer>, Error> {
        self.check()?;
        self.receiver.try_recv().map_err(|error| self.fail(&error))
    }

    /// Waits for the next message.
    pub fn recv(&mut self, patience: &mut Patience<'_>) -> Result<ToTrainer, Error> {
        loop {
            if let Some(message) = self.try_recv()? {
                return Ok(message);
            }
            self.wait(Some(Patience::INTERVAL))?;
            patience.check()?;
        }
    }

    /// The descriptor that came with the latest message.
    pub fn descriptor(&mut self) -> Result<std::os::fd::OwnedFd, Error> {
        self.receiver.descriptor().map_err(|error| self.fail(&error))
    }

    /// Sleeps until `try_recv` may have a message.
    pub fn wait(&mut self, limit: Option<Duration>) -> Result<(), Error> {
        self.receiver.wait(limit, None).map_err(|error| self.fail(&error))
    }

    pub fn check(&self) -> Result<(), Error> {
        if !self.outbox.is_in_own_process() {
            let why = "a loader cannot be used in a forked child; make one there instead";
            return Err(Error::Daemon(why.into()));
        }
        self.ended.clone().map_or(Ok(()), Err)
    }

    /// Ends the connection. Every later call gets the same error.
    pub fn end(&mut self, error: Error) -> Error {
        self.outbox.close();
        self.ended.get_or_insert(error).clone()
    }

    /// Why it ended, if attaching again may help.
    pub fn loss(&self) -> Option<&Error> {
        self.ended.as_ref().filter(|_| self.is_lost && self.outbox.is_in_own_process())
    }

    /// Says why attaching again did not help.
    pub fn give_up(&mut self, error: Error) {
        (self.ended, self.is_lost) = (Some(error), false);
    }

    pub fn close(&mut self) {
        self.ended.take_if(|_| std::mem::take(&mut self.is_lost));
        self.end(Error::Daemon("the loader is closed".into()));
        // Segments that were sent and never received are kept alive by the socket's queue.
        while self.outbox.is_in_own_process()
            && self.receiver.read_socket().and_then(|()| self.receiver.try_recv()).is_ok()
        {}
    }

    pub fn fail(&mut self, error: &LinkError) -> Error {
        self.is_lost |= self.ended.is_none() && matches!(error, LinkError::Closed);
        self.end(match error {
            LinkError::Closed => died(&self.socket, &self.postmortem.cause()),
            other => explain(&self.socket, other),
        })
    }

    /// Ends the connection over a message that is not the one that was due.
    pub fn unexpected(&mut self, message: ToTrainer) -> Error {
        self.is_lost |= self.ended.is_none() && matches!(message, ToTrainer::Interrupted(_));
        self.end(unexpected(&self.socket, message, self.origin.as_ref()))
    }
}

fn unexpected(socket: &SocketPath, message: ToTrainer, origin: Option<&Origin>) -> Error {
    match message {
        ToTrainer::Refused(failure) => Error::of(failure, origin),
        ToTrainer::Stopping => Error::Daemon(format!("the daemon at {socket} was stopped")),
        ToTrainer::Interrupted(why) => {
            Error::Daemon(format!("the daemon at {socket} {}", printable(&why)))
        }
        _ => explain(socket, &LinkError::Malformed("it is out of place".into())),
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        self.close();
    }
}
