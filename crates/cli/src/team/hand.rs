//! One worker, asked one thing at a time.

use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::ExitStatusExt;
use std::process::{Child, Command};
use std::sync::Arc;
use std::time::{Duration, Instant};

use nix::sys::signal::Signal;
use ringfeed_protocol::link::{Link, LinkError};
use ringfeed_protocol::message::{FromWorker, ToWorker};

use super::crew::Seat;

/// How often a wait looks up.
pub const TICK: Duration = Duration::from_millis(100);

/// How a worker ended. It reads on after "the worker".
pub struct Death(pub String);

impl Death {
    pub fn out_of_turn() -> Death {
        Death("spoke out of turn".into())
    }
}

/// Dropping it ends the worker.
pub struct Hand {
    link: Link<ToWorker, FromWorker>,
    process: Process,
}

enum Process {
    Child(Child),
    /// Its sponsor reaps it.
    Hired(Seat),
}

impl Hand {
    pub fn start(mut command: Command) -> io::Result<Hand> {
        let (ours, theirs) = UnixStream::pair()?;
        let child = command.stdin(OwnedFd::from(theirs)).spawn()?;
        Ok(Hand { link: Link::new(ours), process: Process::Child(child) })
    }

    pub(super) fn hired(socket: UnixStream, seat: Seat) -> Hand {
        Hand { link: Link::new(socket), process: Process::Hired(seat) }
    }

    /// If it cannot be sent, the next [`hear`](Hand::hear) says why.
    pub fn tell(&mut self, message: &ToWorker, fd: Option<&Arc<OwnedFd>>) {
        let sender = &mut self.link.sender;
        let sent = match fd {
            Some(fd) => sender.send_with(message, Arc::clone(fd)),
            None => sender.send(message),
        };
        if sent.and_then(|()| sender.flush_all()).is_err() {
            sender.close();
        }
    }

    /// Its next answer. It is killed if that takes longer than `limit`.
    pub fn hear(&mut self, limit: Option<Duration>) -> Result<FromWorker, Death> {
        let mut waited = Duration::ZERO;
        loop {
            match self.link.receiver.try_recv().map_err(|error| self.end(&error))? {
                Some(FromWorker::Hello(_) | FromWorker::Alive) => continue,
                Some(message) => return Ok(message),
                None => {}
            }
            // The socket does not close while a child of the worker has it.
            if let Process::Hired(seat) = &self.process
                && let Some(how) = seat.ending(Duration::ZERO)
            {
                return Err(Death(how));
            }
            if let Some(limit) = limit.filter(|&limit| waited > limit) {
                self.kill();
                let seconds = limit.as_secs_f64();
                return Err(Death(format!("hung for {seconds} s (hang_seconds) and was killed")));
            }
            let start = Instant::now();
            self.link.receiver.wait(Some(TICK), None).map_err(|error| self.end(&error))?;
            // Time in which this process was suspended is not the worker's.
            waited += start.elapsed().min(TICK);
        }
    }

    /// The one that came with the latest answer.
    pub fn descriptor(&mut self) -> Result<OwnedFd, Death> {
        self.link.receiver.descriptor().map_err(|error| self.end(&error))
    }

    fn kill(&mut self) {
        match &mut self.process {
            // It fails only if the process has been reaped already.
            Process::Child(child) => drop(child.kill()),
            Process::Hired(seat) => seat.kill(),
        }
    }

    fn end(&mut self, error: &LinkError) -> Death {
        let how = match (&mut self.process, error) {
            (Process::Child(child), LinkError::Closed) => {
                child.wait().ok().map(|status| match status.signal().map(Signal::try_from) {
                    Some(Ok(signal)) => format!("was killed by {signal}"),
                    _ => format!("ended with {status}"),
                })
            }
            (Process::Hired(seat), LinkError::Closed) => seat.ending(50 * TICK),
            _ => None,
        };
        Death(how.unwrap_or_else(|| {
            self.kill();
            format!("was lost: {error}")
        }))
    }
}

impl Drop for Hand {
    fn drop(&mut self) {
        // A worker of the user's own then leaves by itself.
        self.link.sender.close();
        if let Process::Child(child) = &mut self.process {
            let _ = (child.kill(), child.wait());
        }
    }
}
