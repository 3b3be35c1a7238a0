//! Workers with the user's own code. Their sponsor starts and reaps them as it does for a trainer,
//! and a thread here answers it in the daemon's place.

use std::collections::HashMap;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Mutex, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use crossbeam::channel::{self, RecvTimeoutError};
use ringfeed::internal::{Invitation, Patience, hire_command};
use ringfeed_protocol::link::{Link, LinkError, Receiver, Sender};
use ringfeed_protocol::message::{Failure, FromSponsor, ToSponsor};
use ringfeed_protocol::spec::{self, Origin, Recipe};
use ringfeed_shm::descriptor;

use super::hand::{Hand, TICK};
use super::trouble;
use crate::support::{Program, Result, Workers};

/// How long a `command` may take to start: a loader's default.
const TIMEOUT: Duration = Duration::from_secs(60);

type Orders = Arc<Mutex<Sender<ToSponsor>>>;

pub struct Crew {
    orders: Orders,
    /// The workers that have been started and not taken.
    hands: Option<channel::Receiver<Hand>>,
    clerk: Option<JoinHandle<()>>,
    workers: Option<Workers>,
}

/// The place of one worker.
pub struct Seat {
    number: u32,
    orders: Orders,
    ending: channel::Receiver<String>,
}

fn order(orders: &Orders, message: &ToSponsor, fd: Option<OwnedFd>) -> Option<()> {
    let mut sender = orders.lock().unwrap_or_else(PoisonError::into_inner);
    let sent = match fd {
        Some(fd) => sender.send_with(message, Arc::new(fd)),
        None => sender.send(message),
    };
    sent.and_then(|()| sender.flush_all()).ok()
}

impl Seat {
    /// How its worker ended, if it does within `limit`.
    pub fn ending(&self, limit: Duration) -> Option<String> {
        self.ending.recv_timeout(limit).ok()
    }

    pub fn kill(&self) {
        order(&self.orders, &ToSponsor::Hung(self.number), None);
    }
}

impl Crew {
    pub fn hire(
        program: &Program,
        kind: spec::Crew,
        recipe: &Recipe,
        origin: &Origin,
    ) -> std::result::Result<Crew, String> {
        let hire = || -> Result<Crew> {
            let (ours, theirs) = UnixStream::pair()?;
            let invitation = Invitation { link: theirs.into(), crew: kind, recipe: recipe.clone() };
            if kind == spec::Crew::Command {
                let (mut crew, patience) = (Crew::answer(ours), &mut Patience::endless());
                crew.workers = Some(hire_command(invitation, Some(origin), TIMEOUT, patience)?);
                return Ok(crew);
            }
            // Python's sponsor is forked, and with a copy of our end it would never see this process
            // die. So that end is in flight meanwhile, where no fork can copy it.
            let (there, back) = UnixStream::pair()?;
            descriptor::send(there.as_fd(), b".", Some(ours.as_fd()))?;
            drop(ours);
            let workers = program.hire_python(invitation)?;
            let ours = descriptor::receive(back.as_fd(), &mut [0])?.1.ok_or(LinkError::Closed)?;
            let mut crew = Crew::answer(ours.into());
            crew.workers = Some(workers);
            Ok(crew)
        };
        hire().map_err(|error| error.to_string())
    }

    fn answer(socket: UnixStream) -> Crew {
        let Link { sender, receiver } = Link::new(socket);
        let (orders, (hired, hands)) = (Arc::new(Mutex::new(sender)), channel::unbounded());
        let own = Arc::clone(&orders);
        let clerk = thread::spawn(move || _ = keep_seats(receiver, &own, &hired));
        Crew { orders, hands: Some(hands), clerk: Some(clerk), workers: None }
    }

    /// Waits for a worker, as long as it `is_wanted`.
    pub fn next(&self, is_wanted: &dyn Fn() -> bool) -> std::result::Result<Hand, Failure> {
        while let Some(hands) = self.hands.as_ref().filter(|_| is_wanted()) {
            match hands.recv_timeout(TICK / 10) {
                Ok(hand) => return Ok(hand),
                Err(RecvTimeoutError::Timeout) => {}
                Err(RecvTimeoutError::Disconnected) => break,
            }
        }
        Err(trouble("no more of the stream's own are being started"))
    }
}

/// Returns when either end has closed the link.
fn keep_seats(
    mut sponsor: Receiver<FromSponsor>,
    orders: &Orders,
    hired: &channel::Sender<Hand>,
) -> Option<()> {
    let mut endings = HashMap::new();
    loop {
        match sponsor.try_recv().ok()? {
            None => sponsor.wait(None, None).ok()?,
            Some(FromSponsor::Hire(number)) => {
                let ((ours, theirs), (ended, ending)) =
                    (UnixStream::pair().ok()?, channel::bounded(1));
                endings.insert(number, ended);
                order(orders, &ToSponsor::Hired, Some(theirs.into()))?;
                let seat = Seat { number, orders: Arc::clone(orders), ending };
                hired.send(Hand::hired(ours, seat)).ok()?;
            }
            Some(FromSponsor::Ended(number, ending)) => {
                // Nobody listens for a worker that has been let go.
                let _ = endings.remove(&number).map(|ended| ended.send(ending.how));
            }
        }
    }
}

impl Drop for Crew {
    fn drop(&mut self) {
        self.orders.lock().unwrap_or_else(PoisonError::into_inner).close();
        let _ = self.clerk.take().map(JoinHandle::join);
        // In this order: the sponsor waits for workers, which leave when their sockets close.
        self.hands = None;
        self.workers = None;
    }
}
