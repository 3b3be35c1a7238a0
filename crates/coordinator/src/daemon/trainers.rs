//! Connections to the socket: trainers, and commands such as `status`.

use std::fmt::Display;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;

use ringfeed_protocol::link::{Link, LinkError};
use ringfeed_protocol::message::{Failure, FromTrainer, StreamId, ToTrainer};
use ringfeed_protocol::printable;
use ringfeed_shm::descriptor::pidfd;

use super::crews::Crew;
use super::peer::{MESSAGES_PER_TURN, Peer};
use super::{Daemon, Token};
use crate::access::User;
use crate::core::Event;

/// Of each ring of a trainer's link: several hundred batches' worth of messages.
const RING_BYTES: usize = 64 << 10;

pub struct Trainer {
    pub peer: Peer<ToTrainer, FromTrainer>,
    pub pid: u32,
    user: User,
    pub crew: Option<Crew>,
    /// Whether it has sent its first message, and whether that was `Attach`.
    has_spoken: bool,
    pub attached: bool,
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
        match self.access.admit(&socket) {
            Err(why) => turn_away(socket, &why),
            Ok((user, pid)) => {
                if let Err(error) = self.connect(socket, user, pid) {
                    tracing::warn!("lost a connection: {error}");
                }
            }
        }
        Ok(())
    }

    fn connect(&mut self, socket: UnixStream, user: User, pid: u32) -> io::Result<()> {
        self.connections += 1;
        let id = StreamId(self.connections);
        // A process in another pid namespace has no pid here; its socket must do.
        let exit = pidfd(pid as i32).ok();
        exit.iter().try_for_each(|exit| Token::TrainerExit(id).watch(&self.epoll, exit))?;
        let trainer = Trainer {
            pid,
            user,
            peer: Peer::new(socket, Token::Trainer(id), &self.epoll)?,
            crew: None,
            has_spoken: false,
            attached: false,
            _exit: exit,
        };
        self.trainers.insert(id, trainer);
        Ok(())
    }

    pub(super) fn hear_trainer(&mut self, id: StreamId) {
        match self.read_trainer(id) {
            Ok(()) => self.unflushed.push(Token::Trainer(id)),
            Err(LinkError::Closed) => self.disconnect(id, "it closed its loader"),
            Err(error) => self.cut_off(id, &error),
        }
    }

    fn read_trainer(&mut self, id: StreamId) -> Result<(), LinkError> {
        let Some(trainer) = self.trainers.get_mut(&id) else { return Ok(()) };
        trainer.peer.link.receiver.read_socket()?;
        for _ in 0..MESSAGES_PER_TURN {
            let Some(message) = trainer.peer.next()? else { return Ok(()) };
            match (message, std::mem::replace(&mut trainer.has_spoken, true)) {
                (FromTrainer::Attach(attach), false) => {
                    trainer.peer.link.offer_rings(RING_BYTES, &ToTrainer::Welcome)?;
                    trainer.attached = true;
                    let (pid, rank, world_size) = (trainer.pid, attach.rank, attach.world_size);
                    tracing::info!("trainer {pid} attached as rank {rank} of {world_size}");
                    self.core.handle(Event::Attach { stream: id, pid, user: trainer.user, attach });
                }
                (FromTrainer::Status, false) => {
                    let status = self.reporter.report_to(trainer.user, &self.core);
                    trainer.peer.send(&ToTrainer::Status(status), None);
                }
                (FromTrainer::Stop, false) if trainer.user == User::Owner => self.stopping = true,
                (FromTrainer::Stop, false) => {
                    self.cut_off(id, &"only the user that it runs as may stop it");
                    return Ok(());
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
        peer.send(&ToTrainer::Refused(failure), None);
        let _ = peer.flush(&self.epoll);
        self.disconnect(id, "it was cut off");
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
            peer.send(&goodbye, None);
            // A trainer that does not get this sees the connection close.
            let _ = peer.flush(&self.epoll);
        }
    }
}
