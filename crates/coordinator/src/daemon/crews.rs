//! The workers that trainers bring. Their sponsor starts and reaps them; the daemon only gives each
//! a link.

use std::collections::BTreeMap;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::Instant;

use nix::sys::epoll::Epoll;
use nix::sys::socket::{setsockopt, sockopt::SndBuf};
use ringfeed_protocol::cgroup::OomWatch;
use ringfeed_protocol::link::LinkError;
use ringfeed_protocol::message::{Ending, FromSponsor, MAX_SEATS, StreamId, ToSponsor, ToTrainer};
use ringfeed_protocol::printable;

use super::peer::{MESSAGES_PER_TURN, Peer};
use super::tally::Tally;
use super::trainers::Trainer;
use super::workers::{Workers, suspect};
use super::{Daemon, Token};
use crate::core::{Event, WorkerId};
use crate::limits::{Purpose, afford};

const MAX_ENDING: usize = 256;
const MAX_STACK_LINES: usize = 100;

pub struct Crew {
    pub sponsor: Peer<ToSponsor, FromSponsor>,
    seats: BTreeMap<u32, WorkerId>,
    /// Of the trainer's cgroup, from the first hire on.
    oom: Option<OomWatch>,
}

impl Crew {
    /// A crew with no worker yet, and the socket for its sponsor.
    pub fn new(id: StreamId, epoll: &Epoll) -> io::Result<(Crew, Arc<OwnedFd>)> {
        let (ours, theirs) = UnixStream::pair()?;
        afford(&theirs, Purpose::Stream)?;
        // The least that Linux allows, so that few workers' sockets can wait in it unread.
        setsockopt(&ours, SndBuf, &0)?;
        let sponsor = Peer::new(ours, Token::Sponsor(id), epoll)?;
        Ok((Crew { sponsor, seats: BTreeMap::new(), oom: None }, Arc::new(theirs.into())))
    }

    /// [`Peer::unfinished`], of the sponsor and of the workers.
    pub fn unfinished(&self, workers: &Workers) -> impl Iterator<Item = (Instant, usize)> {
        self.seats
            .values()
            .filter_map(|&id| workers.unfinished(id))
            .chain(self.sponsor.unfinished())
    }
}

impl Daemon {
    pub(super) fn hear_sponsor(&mut self, id: StreamId) {
        match self.read_sponsor(id) {
            Ok(()) => self.unflushed.push(Token::Sponsor(id)),
            Err(LinkError::Closed) => {
                // A trainer that leaves takes its sponsor along, and that is no fault.
                self.hear_trainer(id);
                let why = "lost the process that runs the trainer's workers";
                if let Some(trainer) = self.trainers.get_mut(&id) {
                    trainer.peer.send_last(&ToTrainer::Interrupted(why.into()), &self.epoll);
                }
                self.disconnect(id, &format!("the daemon {why}"));
            }
            Err(error) => self.cut_off(id, &error),
        }
    }

    fn crew(&mut self, id: StreamId) -> Option<&mut Crew> {
        self.trainers.get_mut(&id)?.crew.as_mut()
    }

    /// Asks the sponsor to kill a worker.
    pub(super) fn report_hung(&mut self, id: StreamId, worker: WorkerId) {
        if let Some(Crew { sponsor, seats, .. }) = self.crew(id)
            && let Some((&seat, _)) = seats.iter().find(|(_, seated)| **seated == worker)
        {
            sponsor.send(&ToSponsor::Hung(seat), None);
            self.unflushed.push(Token::Sponsor(id));
        }
    }

    fn read_sponsor(&mut self, id: StreamId) -> Result<(), LinkError> {
        let Some(Trainer { pid, crew: Some(crew), .. }) = self.trainers.get_mut(&id) else {
            return Ok(());
        };
        let pid = *pid;
        crew.oom.get_or_insert_with(|| OomWatch::of(pid));
        self.quotas.unfinished_reads += u32::from(crew.sponsor.read()?);
        for _ in 0..MESSAGES_PER_TURN {
            let Some(crew) = self.crew(id) else { return Ok(()) };
            match crew.sponsor.next()? {
                None => return Ok(()),
                Some(FromSponsor::Hire(seat))
                    if seat < MAX_SEATS && !crew.seats.contains_key(&seat) =>
                {
                    let (worker, socket) =
                        self.workers.admit(id, Tally::guest(pid, seat), &self.epoll)?;
                    self.core.handle(Event::Hired { stream: id, seat, worker });
                    if let Some(Trainer { crew: Some(crew), .. }) = self.trainers.get_mut(&id) {
                        crew.seats.insert(seat, worker);
                        crew.sponsor.send(&ToSponsor::Hired, Some(&socket));
                        // One that hires without reading is found out before it has many sockets.
                        crew.sponsor.flush(&self.epoll)?;
                    }
                }
                Some(FromSponsor::Ended(seat, mut end)) if end.how.len() <= MAX_ENDING => {
                    let Some(worker) = crew.seats.remove(&seat) else { continue };
                    crew.oom.iter_mut().for_each(|oom| suspect(oom, &mut end.how));
                    let stack = std::mem::take(&mut end.stack);
                    let (how, tally) = self.bury(worker, end);
                    tracing::warn!("a trainer's own worker {} ({tally})", printable(&how));
                    for line in stack.lines().take(MAX_STACK_LINES) {
                        let line: String = line.chars().take(MAX_ENDING).collect();
                        tracing::warn!("    {}", printable(&line));
                    }
                }
                Some(_) => return Err(LinkError::Malformed("it is out of place".into())),
            }
        }
        self.unread.push(Token::Sponsor(id));
        Ok(())
    }

    /// Ends the crew of a trainer that has left. Its workers may still be running, but they can
    /// write only to that trainer's segments, which no other stream will get.
    pub(super) fn dismiss(&mut self, crew: Crew) {
        for worker in crew.seats.into_values() {
            self.workers.remove(worker);
            self.core.handle(Event::WorkerEnded(worker, Ending::from("was dismissed".to_owned())));
        }
    }
}
