//! One trainer of a company: where it is, and what it has in hand.

use std::collections::BTreeMap;

use ringfeed_protocol::message::{Lease, Ready, SlotId, StreamId};

use super::feed::Position;
use crate::access::User;

/// A member that detaches may be this many rings behind before it holds anyone up.
const SLACK: usize = 8;

/// A tick in which it holds another up adds this to its debt, and any other tick takes one off. So
/// it detaches after a second on end, or if it costs the others over a tenth of their time.
const DEBT_OF_A_TICK: u32 = 9;
const MAX_DEBT: u32 = 10 * DEBT_OF_A_TICK;

pub struct Member {
    pub user: User,
    pub pid: u32,
    /// `on_lag = "wait"`.
    pub is_waited_for: bool,
    /// `None` while it needs one.
    pub feed: Option<StreamId>,
    /// Of the next item that it is to be sent.
    pub at: Position,
    seeks: u64,
    /// Items from before its latest seek: those sent in all, and those that it has not released.
    sent_before: u64,
    stale: usize,
    /// Items sent, and how many it had seen when it last ran out.
    sent: u64,
    pub seen: u64,
    /// Sent and not released. A sent item cannot be taken back.
    held: BTreeMap<SlotId, Held>,
    /// The largest ring that it has been told of. It may keep most of that without copying.
    most_slots: usize,
    pub debt: u32,
    /// It has been detached, and has not yet worked through what it had in hand.
    pub is_out: bool,
    /// It has released nothing since it was detached.
    pub is_paused: bool,
    /// Whether another reader of its feed has run out, and whether one will not wait for it for ever.
    pub is_awaited: bool,
    pub is_envied: bool,
    /// Whether it has so much in hand that its feed is slowed.
    pub is_far_behind: bool,
}

/// An item of a feed, by its number there.
#[derive(Clone, Copy)]
pub struct Held {
    pub feed: StreamId,
    pub number: u64,
    generation: u64,
}

impl Member {
    pub fn new(user: User, pid: u32, is_waited_for: bool) -> Member {
        Member {
            user,
            pid,
            is_waited_for,
            feed: None,
            at: Position::default(),
            seeks: 0,
            sent_before: 0,
            stale: 0,
            sent: 0,
            seen: 0,
            held: BTreeMap::new(),
            most_slots: 0,
            debt: 0,
            is_out: false,
            is_paused: false,
            is_awaited: false,
            is_envied: false,
            is_far_behind: false,
        }
    }

    pub fn has_run_out(&self) -> bool {
        self.seen == self.sent
    }

    pub fn in_hand(&self) -> usize {
        self.held.len()
    }

    /// How far it is behind its feed. It drops stale items only when it next asks for a batch.
    pub fn lag(&self) -> usize {
        self.held.len() - self.stale
    }

    pub fn seek(&mut self, to: Position) {
        (self.at, self.seeks, self.is_out) = (to, self.seeks + 1, false);
        (self.sent_before, self.stale) = (self.sent, self.held.len());
    }

    pub fn held(&self) -> impl Iterator<Item = Held> {
        self.held.values().copied()
    }

    /// The most that it may have in hand, where a ring has `slots` and the budget has room to `fit`.
    pub fn limit(&self, (slots, fit): (usize, usize)) -> usize {
        match self.is_waited_for {
            true => slots.max(self.most_slots),
            false => (slots * SLACK).min(fit).min(ringfeed_protocol::spec::MAX_PREFETCH),
        }
    }

    /// Lends it an item, and returns what it is to be told. Its leases have numbers of its own,
    /// since it may have items of several feeds.
    pub fn lend(&mut self, feed: StreamId, number: u64, ready: &Ready) -> Ready {
        let lease = Lease { slot: SlotId(self.sent), ..ready.lease };
        self.held.insert(lease.slot, Held { feed, number, generation: lease.generation });
        (self.sent, self.at) = (self.sent + 1, ready.next());
        self.most_slots = self.most_slots.max(ready.slots);
        Ready { lease, seeks: self.seeks, ..ready.clone() }
    }

    pub fn release(&mut self, lease: Lease) -> Option<Held> {
        let is_own = self.held.get(&lease.slot)?.generation == lease.generation;
        self.stale -= usize::from(is_own && lease.slot.0 < self.sent_before);
        self.is_paused = false;
        is_own.then(|| self.held.remove(&lease.slot))?
    }

    /// Counts a tick, and returns whether it must now go on alone.
    pub fn tick(&mut self, holds_up: bool) -> bool {
        self.debt = if holds_up { self.debt + DEBT_OF_A_TICK } else { self.debt.saturating_sub(1) };
        self.debt >= MAX_DEBT
    }
}
