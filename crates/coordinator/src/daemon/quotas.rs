//! The limits on what connections may take from the daemon, and cutting off those that exceed them.

use std::time::{Duration, Instant};

use ringfeed_protocol::link::{IN_FLIGHT_RETRY, LinkError, MAX_MESSAGE};
use ringfeed_protocol::message::StreamId;

use super::{Daemon, Token, peer};
use crate::access::User;

/// Attached trainers in all, and those of any one user but the daemon's own.
const MAX_TRAINERS: usize = 1024;
const MAX_OTHERS_TRAINERS: usize = 256;

/// Connections that have not attached. A new one pushes out the oldest.
const MAX_UNATTACHED: usize = 256;

/// How long such a connection may last. A large spec earns more time as it arrives.
const TIME_TO_ATTACH: Duration = Duration::from_secs(5);
const BYTES_PER_SECOND: u32 = 1 << 20;

/// Of messages that have not all arrived, over all connections.
const MAX_UNFINISHED_BYTES: usize = 2 * MAX_MESSAGE;

/// How often that sum is checked: after this many reads, of at most 16 KiB each.
const READS_PER_CHECK: u32 = 64;

#[derive(Default)]
pub struct Quotas {
    /// No unattached connection runs out of time before this.
    next_expiry: Option<Instant>,
    /// When to flush again what was held up by descriptors in flight.
    next_retry: Option<Instant>,
    /// Whether that has been logged, since the latest retry that went through.
    has_warned: bool,
    /// Reads that ended in the middle of a message, since the last check.
    pub unfinished_reads: u32,
}

impl Quotas {
    pub fn alarm(&self) -> Option<Instant> {
        self.next_expiry.into_iter().chain(self.next_retry).min()
    }
}

impl Daemon {
    /// Why `user` can have no further trainer, if that is so.
    pub(super) fn check_trainers(&self, user: User) -> Result<(), String> {
        let attached = self.trainers.values().filter(|trainer| trainer.attached);
        if attached.clone().count() >= MAX_TRAINERS {
            return Err(format!("it has {MAX_TRAINERS} loaders, which is its limit"));
        }
        let own = attached.filter(|trainer| trainer.user == user).count();
        if user != User::Owner && own >= MAX_OTHERS_TRAINERS {
            return Err(format!("this user has {own} loaders, which is the limit for one"));
        }
        Ok(())
    }

    /// Makes room for a connection that has just been accepted.
    pub(super) fn make_room(&mut self) {
        self.quotas.next_expiry.get_or_insert_with(|| Instant::now() + TIME_TO_ATTACH);
        let mut unattached = self.trainers.iter().filter(|(_, trainer)| !trainer.attached);
        if let Some((&oldest, _)) = unattached.next()
            && unattached.count() + 1 >= MAX_UNATTACHED
        {
            let why = format!("{MAX_UNATTACHED} newer connections are waiting to attach");
            self.turn_out(oldest, &why);
        }
    }

    /// Call it after a turn's events, and before acting on them.
    pub(super) fn enforce_quotas(&mut self) {
        if self.quotas.unfinished_reads >= READS_PER_CHECK {
            self.quotas.unfinished_reads = 0;
            while self.shed_unfinished() {}
        }
        if self.quotas.next_expiry.take_if(|due| *due <= Instant::now()).is_some() {
            self.expire(Instant::now());
        }
    }

    /// Cuts off whoever is slowest over a message, if all such messages take too much memory.
    /// Trainers that have attached go last. Returns whether it did.
    fn shed_unfinished(&mut self) -> bool {
        let mut all = Vec::new();
        for (&id, trainer) in &self.trainers {
            let crew = trainer.crew.iter().flat_map(|crew| crew.unfinished(&self.workers));
            let own = trainer.peer.unfinished().into_iter().chain(crew);
            all.extend(own.map(|(since, bytes)| (trainer.attached, since, bytes, id)));
        }
        let total: usize = all.iter().map(|(_, _, bytes, _)| bytes).sum();
        let slowest = all.into_iter().min().filter(|_| total > MAX_UNFINISHED_BYTES);
        let why = "unfinished messages take more than the limit of 128 MiB, and its is the oldest";
        slowest.map(|(.., id)| self.cut_off(id, &why)).is_some()
    }

    fn expire(&mut self, now: Instant) {
        let unattached = self.trainers.iter().filter(|(_, trainer)| !trainer.attached);
        for id in unattached.map(|(&id, _)| id).collect::<Vec<StreamId>>() {
            // It may be the daemon that was suspended.
            self.hear_trainer(id);
            let Some(trainer) = self.trainers.get(&id).filter(|t| !t.attached) else { continue };
            let bytes = trainer.peer.link.receiver.unfinished() as u64;
            let due =
                trainer.since + TIME_TO_ATTACH + Duration::from_secs(bytes) / BYTES_PER_SECOND;
            if due <= now {
                self.turn_out(id, &format!("it did not attach within {TIME_TO_ATTACH:?}"));
            } else {
                self.quotas.next_expiry = self.quotas.next_expiry.into_iter().chain([due]).min();
            }
        }
    }

    /// Sees to it that what could not be sent for too many descriptors in flight is tried again.
    /// Call it after acting.
    pub(super) fn retry_held_up(&mut self) {
        if self.quotas.next_retry.take_if(|due| *due <= Instant::now()).is_some() {
            let trainers = self.trainers.keys();
            self.unflushed
                .extend(trainers.flat_map(|&id| [Token::Trainer(id), Token::Sponsor(id)]));
            self.unflushed.extend(self.workers.ids().into_iter().map(Token::Worker));
            self.act();
        }
        if peer::was_held_up() {
            self.quotas.next_retry.get_or_insert_with(|| Instant::now() + IN_FLIGHT_RETRY);
            if !self.quotas.has_warned {
                tracing::warn!("holding trainers back: {}", LinkError::InFlight);
            }
        }
        self.quotas.has_warned = self.quotas.next_retry.is_some();
    }
}
