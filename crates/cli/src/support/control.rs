//! Asking a daemon for its status, and asking it to stop.

use std::time::{Duration, Instant};

use ringfeed_protocol::cgroup::OomWatch;
use ringfeed_protocol::link::{Link, LinkError};
use ringfeed_protocol::message::{FromTrainer, ToTrainer};
use ringfeed_protocol::socket::{SocketPath, nobody_listens};
use ringfeed_protocol::status::{State, Status};
use ringfeed_shm::Page;

use super::Result;

const STATUS_WAIT: Duration = Duration::from_secs(1);
const STOP_WAIT: Duration = Duration::from_secs(10);

struct Request {
    link: Link<FromTrainer, ToTrainer>,
    deadline: Instant,
}

impl Request {
    fn send(socket: &SocketPath, message: &FromTrainer, limit: Duration) -> Result<Request> {
        let mut link =
            Link::new(socket.connect().map_err(|error| match nobody_listens(&error) {
                true => format!("no daemon is listening on {socket}"),
                false => format!("cannot connect to {socket}: {error}"),
            })?);
        link.sender.send(message)?;
        // If the daemon has hung up, its last words say why.
        let _ = link.sender.flush();
        Ok(Request { link, deadline: Instant::now() + limit })
    }

    /// `None` when the time is up.
    fn answer(&mut self) -> std::result::Result<Option<ToTrainer>, LinkError> {
        loop {
            let answer = self.link.receiver.try_recv()?;
            match self.deadline.checked_duration_since(Instant::now()) {
                Some(left) if answer.is_none() => self.link.receiver.wait(Some(left), None)?,
                _ => return Ok(answer),
            }
        }
    }
}

fn trouble(socket: &SocketPath, error: &LinkError) -> String {
    format!("cannot talk to the daemon at {socket}: {error}")
}

/// The daemon's answer, or else its status page; for a dead one, with the cause if that is known.
pub fn status(socket: &SocketPath) -> Result<(Status, Option<&'static str>)> {
    let silence = match Request::send(socket, &FromTrainer::Status, STATUS_WAIT) {
        Ok(mut request) => match request.answer() {
            Ok(Some(ToTrainer::Status(json))) => return Ok((serde_json::from_str(&json)?, None)),
            Ok(Some(ToTrainer::Refused(why))) => return Err(why.into()),
            Ok(_) | Err(LinkError::Closed) => {
                format!("the daemon at {socket} does not answer").into()
            }
            Err(error) => return Err(trouble(socket, &error).into()),
        },
        Err(error) => error,
    };
    let page = Page::read(socket.page_key()).ok_or(silence)?;
    let (status, mut oom): (Status, OomWatch) = serde_json::from_slice(&page.text)?;
    Ok(match page.writer_lives {
        true => (Status { state: State::Unresponsive, ..status }, None),
        false => (Status { state: State::Dead, ..status }, oom.blame()),
    })
}

/// Returns when the daemon's workers, socket and page are gone.
pub fn stop(socket: &SocketPath) -> Result {
    let mut request = Request::send(socket, &FromTrainer::Stop, STOP_WAIT)?;
    loop {
        match request.answer() {
            Ok(Some(ToTrainer::Refused(why))) => return Err(why.into()),
            Ok(Some(_)) => {}
            Ok(None) => {
                return Err(format!("the daemon at {socket} has not stopped in 10 s").into());
            }
            Err(LinkError::Closed) => return Ok(()),
            Err(error) => return Err(trouble(socket, &error).into()),
        }
    }
}
