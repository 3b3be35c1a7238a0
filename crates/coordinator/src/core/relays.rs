//! Handing each relay the events that concern it.

use ringfeed_protocol::message::{FromWorker, StreamId};

use super::stream::{Context, Relay};
use super::{Command, Core, Event};

impl Core {
    /// Returns the event, unless it was a relay's alone.
    pub(super) fn relay(&mut self, event: Event) -> Option<Event> {
        let id = match &event {
            Event::Hired { stream, .. } | Event::Allocated { stream, .. } => Some(stream),
            Event::FromTrainer(stream, _) | Event::TrainerLeft(stream) => Some(stream),
            Event::FromWorker(worker, _) | Event::WorkerEnded(worker, _) => {
                self.pools.guests.get(worker)
            }
            _ => None,
        };
        let Some(&id) = id.filter(|id| self.relays.contains_key(id)) else { return Some(event) };
        self.touched.insert(id);
        match event {
            Event::Hired { seat, worker, .. } => {
                self.lend_relay(id, |relay, _| relay.seat(seat, worker));
                return Some(event);
            }
            Event::WorkerEnded(worker, ref end) => {
                self.lend_relay(id, |relay, cx| relay.unseat(worker, end, cx));
                return Some(event);
            }
            Event::FromWorker(worker, FromWorker::Need(len)) => {
                let heeded = self.lend_relay(id, |relay, _| relay.need(worker, len))?;
                self.judge(worker, heeded);
            }
            Event::FromWorker(worker, FromWorker::Answered { len, samples, nanos }) => {
                let answer = |relay: &mut Relay, cx: &mut Context<'_>| {
                    relay.answered(worker, len, samples, nanos, cx)
                };
                match self.lend_relay(id, answer)? {
                    Ok(()) => self.count(worker, samples as usize, nanos),
                    refusal => self.judge(worker, refusal),
                }
            }
            Event::FromTrainer(_, message) => {
                if let Err(why) = self.lend_relay(id, |relay, cx| relay.heed(message, cx))? {
                    self.commands.push(Command::CutOff(id, why));
                }
            }
            Event::TrainerLeft(_) => self.lend_relay(id, Relay::close)?,
            Event::Allocated { segment, result, .. } => {
                self.lend_relay(id, |relay, cx| relay.grown(segment, result, cx));
            }
            other => return Some(other),
        }
        None
    }

    pub(super) fn lend_relay<T>(
        &mut self,
        id: StreamId,
        act: impl FnOnce(&mut Relay, &mut Context<'_>) -> T,
    ) -> Option<T> {
        let relay = self.relays.get_mut(&id)?;
        let (budget, commands) = (&mut self.budget, &mut self.commands);
        Some(act(relay, &mut Context { budget, commands, workers: 1, max_group: 1 }))
    }
}
