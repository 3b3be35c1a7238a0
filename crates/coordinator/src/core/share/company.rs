//! The trainers that have the same batches to come, and who of them reads which feed.

use std::collections::BTreeMap;

use ringfeed_protocol::message::{Delivery, FromTrainer, StreamId};
use ringfeed_protocol::spec::MAX_PREFETCH;

use super::feed::{Feed, is_before};
use super::member::{Held, Member};
use crate::core::stream::{Pace, Stream};
use crate::core::{Command, Core};

/// Each member has brought one feed, under its own id, so there is always one for whoever needs it.
#[derive(Default)]
pub struct Company {
    pub members: BTreeMap<StreamId, Member>,
    pub feeds: BTreeMap<StreamId, Feed>,
}

impl Company {
    fn readers(&self, feed: StreamId) -> impl Iterator<Item = &Member> + Clone {
        self.members.values().filter(move |member| member.feed == Some(feed))
    }

    /// The feeds that have a reader.
    fn in_use(&self) -> Vec<StreamId> {
        let mut feeds = Vec::from_iter(self.members.values().filter_map(|member| member.feed));
        feeds.sort_unstable();
        feeds.dedup();
        feeds
    }

    pub fn heed(
        &mut self,
        id: StreamId,
        message: FromTrainer,
        core: &mut Core,
    ) -> Result<(), &'static str> {
        let member = self.members.get_mut(&id).ok_or("it has no stream")?;
        match message {
            FromTrainer::Release(lease) => {
                let held =
                    member.release(lease).ok_or("it released a slot that it does not hold")?;
                self.release(id, held, core);
            }
            FromTrainer::Seek { from, .. } if !from.mark.is_in_range() => {
                return Err("it asked for a position that is out of range");
            }
            FromTrainer::Seek { epoch, from } => {
                member.seek((epoch, from));
                self.seat(id, None, core);
            }
            FromTrainer::Waiting { seen } => member.seen = seen,
            _ => return Err("it said what has no place in a shared stream"),
        }
        Ok(())
    }

    fn release(&mut self, by: StreamId, Held { feed, number, .. }: Held, core: &mut Core) {
        if let Some(ready) = self.feeds.get_mut(&feed).and_then(|own| own.release(number, by)) {
            core.with_stream(feed, |stream, cx| stream.take_back(ready.lease, cx));
        }
    }

    /// Takes out a member with its feed. Its batches must stay as they are, for it may hold some.
    pub fn remove(&mut self, id: StreamId, core: &mut Core) {
        self.seat(id, None, core);
        self.feeds.remove(&id);
        for held in self.members.remove(&id).iter().flat_map(Member::held) {
            let item = self.feeds.get(&held.feed).and_then(|feed| feed.item(held.number));
            if let Some(Delivery::Batch { slot, .. }) = item.map(|ready| &ready.delivery) {
                core.with_stream(held.feed, |stream, _| stream.retire(slot.segment));
            }
            self.release(id, held, core);
        }
        self.members.values_mut().for_each(|member| _ = member.feed.take_if(|feed| *feed == id));
    }

    /// Gives a member another feed, and stops the one that it leaves if nobody else reads that.
    fn seat(&mut self, id: StreamId, feed: Option<StreamId>, core: &mut Core) {
        let left = self.members.get_mut(&id).and_then(|own| std::mem::replace(&mut own.feed, feed));
        if let Some(left) = left.filter(|&left| self.readers(left).next().is_none()) {
            core.with_stream(left, |stream, _| stream.move_to(Default::default()));
        }
    }

    /// Hands what `feed` has published to all its readers.
    pub fn hand_out(&mut self, feed: StreamId, core: &mut Core) {
        let Some((log, stream)) = self.feeds.get_mut(&feed).zip(core.streams.get_mut(&feed)) else {
            return;
        };
        for (ready, mut header) in stream.take_published() {
            let number = log.push(ready);
            for (&id, member) in self.members.iter_mut().filter(|(_, m)| m.feed == Some(feed)) {
                let told = log.lend(number, id).map(|ready| member.lend(feed, number, ready));
                core.commands.extend(told.map(|ready| Command::Publish(id, ready, header.take())));
            }
        }
    }

    /// Lets every member that can join another's feed do so, and sets each feed's pace.
    pub fn settle(&mut self, core: &mut Core) {
        let is_apart = self.members.values().any(|member| member.feed.is_none());
        if is_apart || self.in_use().len() > 1 {
            for id in Vec::from_iter(self.members.keys().copied()) {
                if self.join(id, core).is_none() && self.members[&id].feed.is_none() {
                    self.go_alone(id, core);
                }
            }
        }
        let in_use = self.in_use();
        for id in Vec::from_iter(self.feeds.keys().copied()) {
            let pace = self.pace(id, &in_use, core);
            if core.streams.get_mut(&id).is_some_and(|stream| stream.set_pace(pace)) {
                core.touched.insert(id);
            }
        }
    }

    /// Moves a member to a feed that has its next item, or will have it next.
    fn join(&mut self, id: StreamId, core: &mut Core) -> Option<()> {
        let paused = Vec::from_iter(self.members.values().filter(|m| m.is_paused).map(|m| m.feed));
        let (in_use, member) = (self.in_use(), self.members.get_mut(&id)?);
        let size = core.lend(id, |stream, cx| stream.ring_size(cx))?;
        member.is_out &= (member.is_paused || member.in_hand() >= size.0) && !member.has_run_out();
        // Of two feeds at one position, the one that has done more goes on.
        let merit = |feed| (core.streams.get(&feed).map(Stream::under_way), feed);
        // A member that has just been detached is at the head of the feed that it left. Whoever
        // followed it to its new one would be held up again.
        let is_better =
            |feed| !paused.contains(&Some(feed)) && member.feed.map(merit) < Some(merit(feed));
        let others = in_use.into_iter().filter(|&feed| member.feed != Some(feed) && !member.is_out);
        let (feed, numbers) = others
            .filter_map(|feed| Some((feed, self.feeds.get(&feed)?.since(member.at)?)))
            .filter(|(feed, due)| !due.is_empty() || is_better(*feed))
            .max_by_key(|(feed, due)| (due.end - due.start, merit(*feed)))?;
        let size = core.lend(feed, |stream, cx| stream.ring_size(cx))?;
        let due = (numbers.end - numbers.start) as usize;
        if member.in_hand() + due > member.limit(size).max(2 * size.0) {
            return None;
        }
        for number in numbers {
            let ready = member.lend(feed, number, self.feeds.get_mut(&feed)?.lend(number, id)?);
            core.commands.push(Command::Publish(id, ready, None));
        }
        self.seat(id, Some(feed), core);
        Some(())
    }

    /// Starts a feed for a member that has none: its own, if nobody else reads that.
    fn go_alone(&mut self, id: StreamId, core: &mut Core) {
        let (in_use, at) = (self.in_use(), self.members[&id].at);
        let mut feeds = std::iter::once(id).chain(self.feeds.keys().copied());
        let Some(feed) = feeds.find(|feed| !in_use.contains(feed)) else { return };
        self.feeds.entry(feed).and_modify(|feed| feed.move_to(at));
        core.with_stream(feed, |stream, _| stream.move_to(at));
        self.seat(id, Some(feed), core);
    }

    /// A feed runs a ring ahead of its fastest reader, and no further than its slowest allows.
    fn pace(&mut self, id: StreamId, in_use: &[StreamId], core: &mut Core) -> Pace {
        let feed = &self.feeds[&id];
        let is_gone = |holder| self.members.get(holder).is_some_and(|m| m.feed != Some(id));
        let lodgers = feed.holders.keys().filter(|&holder| is_gone(holder)).count();
        let size = in_use.contains(&id).then(|| core.lend(id, |stream, cx| stream.ring_size(cx)));
        let Some(size) = size.flatten() else { return Pace { lodgers, ..Pace::default() } };

        let (readers, (epoch, head)) = (self.readers(id), feed.head);
        let leaders = in_use.iter().map(|other| self.feeds[other].head);
        let leader = leaders
            .filter(|&other| is_before(feed.head, other) && other.0 - epoch <= 1)
            .min_by_key(|(epoch, head)| (*epoch, head.mark.step));
        let gap =
            leader.filter(|other| other.0 == epoch).map(|(_, it)| it.mark.step - head.mark.step);
        let wanted = readers.clone().map(|member| {
            // Two jobs at one speed meet only if the later one loads the steps between them.
            let to_meet = gap.map(|gap| member.in_hand().saturating_add(gap as usize));
            let to_meet = to_meet.filter(|&all| all <= member.limit(size) * 3 / 4);
            // Leases never block the trainer that holds them.
            let least = usize::from(member.has_run_out());
            // A feed that has only just woken does not know yet how few of its slots would fit.
            let ahead = if member.is_paused { 0 } else { to_meet.unwrap_or(0).max(size.0) };
            ahead.saturating_sub(member.in_hand()).max(least)
        });
        let allowed = readers.clone().map(|member| {
            let most = if member.has_run_out() { 2 * MAX_PREFETCH } else { member.limit(size) };
            most.saturating_sub(member.lag())
        });
        let room = wanted.max().min(allowed.min()).unwrap_or(0);
        let waiting = Vec::from_iter(readers.filter(|m| m.has_run_out()).map(|m| m.user));
        let mut is_lent = false;
        for (holder, member) in self.members.iter_mut().filter(|(_, m)| m.feed == Some(id)) {
            let is_busy = !member.has_run_out() && member.lag() > 0;
            is_lent |= is_busy && feed.holders.contains_key(holder);
            // Nobody is made to wait for another user's job.
            let is_impatient = |user: &_| !member.is_waited_for || *user != member.user;
            member.is_awaited = is_busy && !waiting.is_empty();
            member.is_envied = is_busy && waiting.iter().any(is_impatient);
            member.is_far_behind = 4 * member.lag() >= 3 * member.limit(size);
        }
        let (is_awaited, is_trailing) = (!waiting.is_empty(), leader.is_some());
        Pace { room, is_awaited, is_lent, lodgers, is_trailing }
    }

    fn is_in_the_way(member: &Member, core: &Core) -> bool {
        let stream = || member.feed.and_then(|feed| core.streams.get(&feed));
        member.is_awaited && (member.is_far_behind || stream().is_some_and(Stream::is_stuck))
    }

    /// Whether a member that is in process `pid` waits for another.
    fn keeps_waiting(&self, pid: u32, core: &Core) -> bool {
        let starved = self.members.values().filter(|it| it.pid == pid && it.has_run_out());
        let mut others = starved.filter_map(|it| it.feed).flat_map(|feed| self.readers(feed));
        others.any(|other| Company::is_in_the_way(other, core))
    }

    /// Whether a member is in the way of one who is not to wait for it. Nobody waits for a process
    /// that itself waits in another company, since two jobs could then wait for each other.
    fn holds_up(&self, id: StreamId, core: &Core) -> bool {
        let (member, all) = (&self.members[&id], core.companies.all.values());
        let mut others = all.filter(|company| !company.members.contains_key(&id));
        Company::is_in_the_way(member, core)
            && (member.is_envied || others.any(|company| company.keeps_waiting(member.pid, core)))
    }

    pub fn needs_ticks(&self, core: &Core) -> bool {
        self.members.iter().any(|(&id, member)| member.debt > 0 || self.holds_up(id, core))
    }

    /// Detaches those who have held the others up for too long.
    pub fn tick(&mut self, core: &mut Core) {
        for id in Vec::from_iter(self.members.keys().copied()) {
            let holds_up = self.holds_up(id, core);
            let Some(member) = self.members.get_mut(&id) else { continue };
            if member.tick(holds_up) {
                (member.debt, member.is_out, member.is_paused) = (0, true, true);
                self.seat(id, None, core);
            }
        }
    }
}
