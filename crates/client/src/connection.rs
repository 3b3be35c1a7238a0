//! A trainer's connection to the daemon.

use std::sync::Arc;
use std::time::{Duration, Instant};

use ringfeed_protocol::link::{Link, LinkError, Receiver};
use ringfeed_protocol::message::{Attach, FromTrainer, ToTrainer};
use ringfeed_protocol::socket::{SocketPath, nobody_listens};
use ringfeed_protocol::spec::Origin;

use crate::Error;
use crate::lease::Outbox;

const RETRY: Duration = Duration::from_millis(10);

/// With no socket named, nobody has promised a daemon; this is only for one that is just starting.
const UNNAMED_WAIT: Duration = Duration::from_secs(2);

/// Decides whether a wait goes on, so that Python can run its signal handlers.
pub struct Patience<'a>(Option<&'a mut dyn FnMut() -> bool>);

impl<'a> Patience<'a> {
    /// How often it is asked at the least. A signal that interrupts a wait has it asked at once.
    pub const INTERVAL: Duration = Duration::from_millis(100);

    pub fn endless() -> Patience<'a> {
        Patience(None)
    }

    pub fn asking(go_on: &'a mut dyn FnMut() -> bool) -> Patience<'a> {
        Patience(Some(go_on))
    }

    pub(crate) fn check(&mut self) -> Result<(), Error> {
        match self.0.as_mut().is_none_or(|go_on| go_on()) {
            true => Ok(()),
            false => Err(Error::Daemon("the wait for the daemon was interrupted".into())),
        }
    }
}

#[derive(Debug)]
pub struct Connection {
    socket: SocketPath,
    pub receiver: Receiver<ToTrainer>,
    pub outbox: Arc<Outbox>,
    pub origin: Option<Origin>,
    /// Why the connection is over, once it is.
    ended: Option<Error>,
}

fn explain(socket: &SocketPath, error: &LinkError) -> Error {
    Error::Daemon(match error {
        LinkError::Closed => format!("the daemon at {socket} has died; see its log"),
        other => format!("cannot talk to the daemon at {socket}: {other}"),
    })
}

impl Connection {
    /// Connects, asks for a stream, and waits for the daemon's first sign of life.
    pub fn open(
        socket: SocketPath,
        attach: Attach,
        timeout: Duration,
        patience: &mut Patience<'_>,
    ) -> Result<Connection, Error> {
        let start = Instant::now();
        let to_appear = if socket.named { timeout } else { timeout.min(UNNAMED_WAIT) };
        let stream = loop {
            let error = match socket.connect() {
                Ok(stream) => break stream,
                Err(error) => error,
            };
            let may_pass = nobody_listens(&error) || error.kind() == std::io::ErrorKind::WouldBlock;
            if may_pass && start.elapsed() < to_appear {
                std::thread::sleep(RETRY);
                patience.check()?;
            } else if nobody_listens(&error) {
                let advice = "start one with `ringfeed serve`";
                return Err(Error::Daemon(format!("no daemon is listening on {socket}; {advice}")));
            } else {
                return Err(Error::Daemon(format!("cannot connect to {socket}: {error}")));
            }
        };
        let mut link = Link::new(stream);
        let fault = |error| explain(&socket, &error);
        link.sender.send(&FromTrainer::Attach(attach)).map_err(fault)?;
        // A live daemon gets a moment to answer, even with a timeout of zero.
        let to_answer = timeout.max(start.elapsed() + Duration::from_secs(1));
        loop {
            // If the daemon has hung up, its last words say why.
            let is_sent = link.sender.flush().unwrap_or(true);
            match link.receiver.try_recv().map_err(fault)? {
                Some(ToTrainer::Welcome) => break link.accept_rings().map_err(fault)?,
                Some(other) => return Err(unexpected(&socket, other, None)),
                None if start.elapsed() > to_answer => {
                    let waited = start.elapsed().as_secs_f64();
                    let why = format!("the daemon at {socket} did not answer within {waited:.1} s");
                    return Err(Error::Daemon(why));
                }
                None => {
                    let limit = if is_sent { Patience::INTERVAL } else { Duration::from_millis(1) };
                    link.receiver.wait(Some(limit), None).map_err(fault)?;
                    patience.check()?;
                }
            }
        }
        let outbox = Arc::new(Outbox::new(link.sender));
        Ok(Connection { socket, receiver: link.receiver, outbox, origin: None, ended: None })
    }

    pub fn try_recv(&mut self) -> Result<Option<ToTrainer>, Error> {
        self.check()?;
        self.receiver.try_recv().map_err(|error| self.fail(&error))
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

    pub fn close(&mut self) {
        self.end(Error::Daemon("the loader is closed".into()));
        // Segments that were sent and never received are kept alive by the socket's queue.
        while self.outbox.is_in_own_process()
            && self.receiver.read_socket().and_then(|()| self.receiver.try_recv()).is_ok()
        {}
    }

    pub fn fail(&mut self, error: &LinkError) -> Error {
        self.end(explain(&self.socket, error))
    }

    /// Ends the connection over a message that is not the one that was due.
    pub fn unexpected(&mut self, message: ToTrainer) -> Error {
        self.end(unexpected(&self.socket, message, self.origin.as_ref()))
    }
}

fn unexpected(socket: &SocketPath, message: ToTrainer, origin: Option<&Origin>) -> Error {
    match message {
        ToTrainer::Refused(failure) => Error::of(failure, origin),
        ToTrainer::Stopping => Error::Daemon(format!("the daemon at {socket} was stopped")),
        _ => explain(socket, &LinkError::Malformed("it is out of place".into())),
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        self.close();
    }
}
