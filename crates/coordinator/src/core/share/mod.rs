//! `share = true`: trainers with the same batches to come read the same slots.
//!
//! Every trainer has a stream, as it would alone, and those at one position all read one of theirs:
//! their feed. Its other members' streams sleep. A position decides all that follows it, so a trainer
//! can change feeds between any two items, and is never told.

mod company;
mod feed;
mod member;

use std::collections::{BTreeMap, BTreeSet};

use company::Company;
pub use member::Member;
use ringfeed_plan::Rank;
use ringfeed_protocol::message::{FromTrainer, StreamId};
use ringfeed_protocol::outline::Digests;
use ringfeed_protocol::spec::{Crew, StreamSpec};
use ringfeed_protocol::status;

use super::{Command, Core};
use crate::access::User;

/// What trainers must have in common.
#[derive(PartialEq)]
pub struct Kin {
    spec: StreamSpec,
    rank: Rank,
    data: (u64, u128),
    /// Set if the workers are a trainer's, which no other user need trust.
    user: Option<User>,
}

impl Kin {
    /// `None` if nothing tells whether another trainer's functions are the same.
    pub fn of(spec: &StreamSpec, rank: Rank, digests: Digests, user: User) -> Option<Kin> {
        let (crew, stamp) = (spec.recipe.crew(), digests.stamps.share);
        let mut spec = spec.clone();
        spec.is_waited_for = false;
        // A stamp tells the very files, from whichever folder they were named.
        if stamp != 0 {
            spec.recipe.forget_base();
        }
        let kin = Kin { spec, rank, data: (digests.data, stamp), user: crew.map(|_| user) };
        (stamp != 0 || crew != Some(Crew::Python)).then_some(kin)
    }
}

/// A company goes by the id of its first member.
#[derive(Default)]
pub struct Companies {
    kins: Vec<(Kin, StreamId)>,
    all: BTreeMap<StreamId, Company>,
    of: BTreeMap<StreamId, StreamId>,
    /// Those to which something has happened since they were last settled.
    unsettled: BTreeSet<StreamId>,
}

impl Companies {
    pub fn add(&mut self, id: StreamId, kin: Option<Kin>, member: Member) {
        let known = self.kins.iter().find(|(other, _)| Some(other) == kin.as_ref());
        let name = known.map_or(id, |(_, name)| *name);
        self.kins.extend(kin.filter(|_| name == id).map(|kin| (kin, id)));
        let company = self.all.entry(name).or_default();
        company.members.insert(id, member);
        company.feeds.insert(id, Default::default());
        self.of.insert(id, name);
        self.unsettled.insert(name);
    }

    pub fn has(&self, id: StreamId) -> bool {
        self.of.contains_key(&id)
    }

    #[cfg(test)]
    pub fn is_empty(&self) -> bool {
        self.kins.is_empty() && self.all.is_empty() && self.of.is_empty()
    }

    fn member(&self, id: StreamId) -> Option<&Member> {
        self.all.get(self.of.get(&id)?)?.members.get(&id)
    }

    /// The stream that a trainer reads.
    pub fn feed_of(&self, id: StreamId) -> StreamId {
        self.member(id).and_then(|member| member.feed).unwrap_or(id)
    }

    pub fn report(&self, id: StreamId, status: &mut status::Trainer) {
        if let Some(member) = self.member(id) {
            (status.feed, status.slots_ready) = (self.feed_of(id).0, member.in_hand());
        }
    }
}

impl Core {
    /// Lets `act` use the rest of the core.
    fn with_company<T>(
        &mut self,
        name: StreamId,
        act: impl FnOnce(&mut Company, &mut Core) -> T,
    ) -> Option<T> {
        let mut company = std::mem::take(self.companies.all.get_mut(&name)?);
        let outcome = act(&mut company, self);
        if company.members.is_empty() {
            self.companies.all.remove(&name);
            self.companies.kins.retain(|(_, other)| *other != name);
        } else {
            self.companies.all.insert(name, company);
        }
        Some(outcome)
    }

    /// The same for a member's company, which is then due to be settled.
    fn stir<T>(
        &mut self,
        id: StreamId,
        act: impl FnOnce(&mut Company, &mut Core) -> T,
    ) -> Option<T> {
        let name = *self.companies.of.get(&id)?;
        self.companies.unsettled.insert(name);
        self.with_company(name, act)
    }

    pub(super) fn heed_member(&mut self, id: StreamId, message: FromTrainer) {
        if let Some(Err(why)) = self.stir(id, |company, core| company.heed(id, message, core)) {
            self.commands.push(Command::CutOff(id, why));
        }
    }

    pub(super) fn leave_company(&mut self, id: StreamId) {
        self.stir(id, |company, core| company.remove(id, core));
        self.companies.of.remove(&id);
    }

    /// Call it whenever a stream has been advanced.
    pub(super) fn hand_out(&mut self, id: StreamId) {
        self.stir(id, |company, core| company.hand_out(id, core));
    }

    /// Call it before any stream is advanced.
    pub(super) fn settle_companies(&mut self) {
        while let Some(name) = self.companies.unsettled.pop_first() {
            self.with_company(name, Company::settle);
        }
    }

    pub(super) fn companies_need_ticks(&self) -> bool {
        self.companies.all.values().any(|company| company.needs_ticks(self))
    }

    pub(super) fn tick_companies(&mut self) {
        for name in Vec::from_iter(self.companies.all.keys().copied()) {
            self.companies.unsettled.insert(name);
            self.with_company(name, Company::tick);
        }
    }
}
