//! Connections to the socket: trainers, and commands such as `status`.

use std::fmt::Display;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::time::Instant;

use ringfeed_protocol::link::{Link, LinkError};
use ringfeed_protocol::message::{Attach, Failure, FromTrainer, StreamId, ToTrainer};
use ringfeed_protocol::printable;
use ringfeed_shm::descriptor::pidfd;

use super::crews::Crew;
use super::peer::{MESSAGES_PER_TURN, Peer};
use super::placement::NODES;
use super::{Daemon, Token};
use crate::access::User;
use crate::core::Event;
use crate::limits::{Purpose, afford};

/// Of each ring of a trainer's link: several hundred batches' worth of messages.
const RING_BYTES: usize = 64 << 10;

/// The most messages in a row that neither ask for a batch nor release one.
const MAX_IDLE_MESSAGES: u32 = 1 << 16;

pub struct Trainer {
    pub peer: Peer<ToTrainer, FromTrainer>,
    pub pid: u32,
    pub user: User,
    pub since: Instant,
    /// When it was last told how far its index is.
    pub told: Instant,
    pub crew: Option<Crew>,
    /// Whether it has sent its first message, and whether that was `Attach`.
    has_spoken: bool,
    pub attached: bool,
    idle_messages: u32,
    /// A socket gives no EOF while a forked child holds it, so the process is watched too.
    _exit: Option<OwnedFd>,
}

fn turn_away(socket: UnixStream, why: &dyn Display) {
    tracing::warn!("refused a connection: {why}");
    let failure = Failure::Daemon(format!("the daemon refused the connection: {why}"));
    let mut sender = Link::<_, FromTrainer>::new(socket).sender;
    // The socket is empty, so this fails only if the peer has gone.
    let _ = sender.send(&ToTrainer::Refused(failure)).and_then(|()| sender.flush());
}

impl Daemon {
    pub(super) fn accept(&mut self) -> io::Result<()> {
        let Some(socket) = self.listener.accept(&self.epoll)? else { return Ok(()) };
        match afford(&socket, Purpose::Connection).and_then(|()| self.access.admit(&socket)) {
            Err(why) => turn_away(socket, &LinkError::from(why)),
            Ok((user, pid)) => {
                if let Err(error) = self.connect(socket, user, pid) {
                    tracing::warn!("lost a connection: {error}");
                }
            }
        }
        Ok(())
    }

    fn connect(&mut self, socket: UnixStream, user: User, pid: u32) -> io::Result<()> {
        self.make_room();
        self.connections += 1;
        let id = StreamId(self.connections);
        let trainer = Trainer {
            peer: Peer::new(socket, Token::Trainer(id), &self.epoll)?,
            pid,
            user,
            since: Instant::now(),
            told: Instant::now(),
            crew: None,
            has_spoken: false,
            attached: false,
            idle_messages: 0,
            _exit: None,
        };
        self.trainers.insert(id, trainer);
        Ok(())
    }

    fn attach(&mut self, id: StreamId, user: User, mut attach: Attach) -> Result<(), LinkError> {
        self.check_trainers(user).map_err(io::Error::other)?;
        let Some(trainer) = self.trainers.get_mut(&id) else { return Ok(()) };
        let pid = trainer.pid;
        afford(&trainer.peer.link.receiver, Purpose::Stream)?;
        match pidfd(pid as i32).map_err(LinkError::from) {
            Ok(exit) => {
                afford(&exit, Purpose::Stream)?;
                Token::TrainerExit(id).watch(&self.epoll, trainer._exit.insert(exit))?;
            }
            Err(LinkError::NoDescriptors) => return Err(LinkError::NoDescriptors),
            // A process in another pid namespace has no pid here; its socket must do.
            Err(_) => {}
        }
        trainer.peer.link.offer_rings(RING_BYTES, &ToTrainer::Welcome)?;
        trainer.attached = true;
        tracing::info!("trainer {pid} attached as rank {} of {}", attach.rank, attach.world_size);
        attach.numa_node.take_if(|id| NODES.iter().all(|node| node.id != *id));
        self.core.handle(Event::Attach { stream: id, pid, user, attach });
        Ok(())
    }

    pub(super) fn hear_trainer(&mut self, id: StreamId) {
        match self.read_trainer(id) {
            Ok(()) => self.unflushed.push(Token::Trainer(id)),
            Err(LinkError::Closed) => self.disconnect(id, "it closed its loader, or ended"),
            Err(error) => self.cut_off(id, &error),
        }
    }

    fn read_trainer(&mut self, id: StreamId) -> Result<(), LinkError> {
        let Some(trainer) = self.trainers.get_mut(&id) else { return Ok(()) };
        self.quotas.unfinished_reads += u32::from(trainer.peer.read()?);
        let user = trainer.user;
        for _ in 0..MESSAGES_PER_TURN {
            let Some(trainer) = self.trainers.get_mut(&id) else { return Ok(()) };
            let Some(message) = trainer.peer.next()? else { return Ok(()) };
            trainer.idle_messages = match message {
                FromTrainer::Release(_) | FromTrainer::Request { .. } => 0,
                _ if trainer.idle_messages < MAX_IDLE_MESSAGES => trainer.idle_messages + 1,
                _ => {
                    let why = format!("it sent {MAX_IDLE_MESSAGES} messages and took no batch");
                    return Err(io::Error::other(why).into());
                }
            };
            match (message, std::mem::replace(&mut trainer.has_spoken, true)) {
                (FromTrainer::Attach(attach), false) => self.attach(id, user, attach)?,
                (FromTrainer::Status, false) => {
                    let status = self.reporter.report_to(user, &self.core);
                    trainer.peer.send(&ToTrainer::Status(status), None);
                }
                (FromTrainer::Stop, false) if user == User::Owner => self.stopping = true,
                (FromTrainer::Stop, false) => {
                    self.cut_off(id, &"only the user that it runs as may stop it");
                }
                (message, _) => self.core.handle(Event::FromTrainer(id, message)),
            }
        }
        self.unread.push(Token::Trainer(id));
        Ok(())
    }

    /// Ends a connection that cannot go on, and tells the peer why if it will listen. A peer of
    /// another version cannot read the message, but finds this version at the start of it.
    pub(super) fn cut_off(&mut self, id: StreamId, why: &dyn Display) {
        let Some(Trainer { peer, pid, .. }) = self.trainers.get_mut(&id) else { return };
        tracing::warn!("cutting off process {pid}: {}", printable(&why.to_string()));
        let failure = Failure::Daemon(format!("the daemon ended the connection: {why}"));
        peer.send_last(&ToTrainer::Refused(failure), &self.epoll);
        self.disconnect(id, "it was cut off");
    }

    /// Ends a connection that has not attached. A trainer that was only slow may try again.
    pub(super) fn turn_out(&mut self, id: StreamId, why: &str) {
        let Some(Trainer { mut peer, pid, .. }) = self.trainers.remove(&id) else { return };
        tracing::warn!("cutting off process {pid}: {why}");
        peer.send_last(
            &ToTrainer::Interrupted(format!("ended the connection: {why}")),
            &self.epoll,
        );
    }

    pub(super) fn disconnect(&mut self, id: StreamId, why: &str) {
        if let Some(trainer) = self.trainers.remove(&id).filter(|trainer| trainer.attached) {
            tracing::info!("trainer {} left: {why}", trainer.pid);
            trainer.crew.into_iter().for_each(|crew| self.dismiss(crew));
            self.core.handle(Event::TrainerLeft(id));
        }
    }

    pub(super) fn say_goodbye(&mut self) {
        let goodbye = match self.may_return {
            true => ToTrainer::Interrupted("was stopped by a signal".into()),
            false => ToTrainer::Stopping,
        };
        for Trainer { peer, .. } in self.trainers.values_mut() {
            peer.send_last(&goodbye, &self.epoll);
        }
    }
}
