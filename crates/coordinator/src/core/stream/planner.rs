//! Runs the plan, epoch after epoch, feeding it windows from a table or from the sample ring.

use std::collections::VecDeque;
use std::rc::{Rc, Weak};

use ringfeed_array::Shape;
use ringfeed_plan::{Candidate, Chunk, Content, Dropped, Epoch, Fate, Item, Pick, Windows};
use ringfeed_protocol::message::Failure;
use ringfeed_protocol::planning::{Planning, Sight};

use super::layout::{Held, Layout, Piece, name};
use super::load::Load;

/// An item of the plan, with its samples if they are loaded already.
pub struct Planned {
    pub epoch: u64,
    pub step: u64,
    pub ends_epoch: bool,
    pub dropped: Dropped,
    pub content: Yield,
}

pub enum Yield {
    Chunk(Chunk<Pick>, Vec<Held>),
    Failed(Failure, u64),
    Nothing,
}

enum Plan {
    Known(Epoch<Pick>),
    OnLoad(Epoch<(Pick, Option<Held>)>),
}

pub struct Planner {
    pub planning: Planning,
    /// The epoch being planned, and the step that its next batch has at the least.
    pub epoch: u64,
    pub step: u64,
    plan: Plan,
    /// The epoch being read, which is this one or the next, and its unread windows.
    reading: (u64, Windows),
    /// Samples that could not be loaded, and how many each failure cost. The plan has an
    /// interjection for each.
    failures: VecDeque<(Failure, usize)>,
    /// Whether they come at once instead, and the last ends the epoch.
    is_given_up: bool,
    /// The pieces that the plan has been fed, and may still have samples of.
    pieces: Vec<Weak<Piece>>,
}

fn plan(planning: &Planning, epoch: u64) -> (Plan, Windows) {
    let known = planning.epoch(epoch);
    let windows = known.windows();
    match planning.sight {
        Sight::OnLoad => (Plan::OnLoad(planning.epoch(epoch)), windows),
        Sight::Blind | Sight::Beforehand => (Plan::Known(known), windows),
    }
}

impl Planner {
    pub fn new(planning: Planning) -> Planner {
        let (plan, windows) = plan(&planning, 0);
        Planner {
            planning,
            epoch: 0,
            step: 0,
            plan,
            reading: (0, windows),
            failures: [].into(),
            is_given_up: false,
            pieces: Vec::new(),
        }
    }

    pub fn seek(&mut self, epoch: u64) {
        let (plan, windows) = plan(&self.planning, epoch);
        (self.epoch, self.step, self.plan, self.reading) = (epoch, 0, plan, (epoch, windows));
        self.failures.clear();
        self.is_given_up = false;
    }

    /// The next item, if the windows so far tell it. Known windows are read while there is `fuel`,
    /// which counts samples, so that a plan which yields little cannot hold up the event loop.
    pub fn pop(&mut self, fuel: &mut usize) -> Option<Planned> {
        let (epoch, step) = (self.epoch, self.step);
        if let Some((failure, samples)) = self.failures.pop_front_if(|_| self.is_given_up) {
            let (content, dropped) = (self.failed(failure, samples), Dropped::default());
            let ends_epoch = self.failures.is_empty();
            if ends_epoch {
                self.is_given_up = false;
                self.start_next_epoch();
            }
            return Some(Planned { epoch, step, ends_epoch, dropped, content });
        }
        let planned = match &mut self.plan {
            Plan::OnLoad(plan) => {
                let item = plan.pop()?;
                self.convert(item, |tags| {
                    let picks = tags.iter().map(|(pick, _)| *pick).collect();
                    (picks, tags.into_iter().filter_map(|(_, held)| held).collect())
                })
            }
            Plan::Known(plan) => loop {
                if let Some(item) = plan.pop() {
                    break self.convert(item, |picks| (picks, Vec::new()));
                }
                let positions = if *fuel > 0 { self.reading.1.next()? } else { return None };
                *fuel = fuel.saturating_sub((positions.end - positions.start).max(1) as usize);
                plan.feed(self.planning.window(epoch, positions));
            },
        };
        let is_over = matches!(&planned.content, Yield::Chunk(chunk, _) if chunk.last_chunk);
        self.step = planned.step + u64::from(is_over);
        if planned.ends_epoch {
            self.start_next_epoch();
        }
        Some(planned)
    }

    fn start_next_epoch(&mut self) {
        let next = self.epoch.wrapping_add(1);
        let (plan, windows) = plan(&self.planning, next);
        if self.reading.0 == self.epoch {
            self.reading = (next, windows);
        }
        (self.epoch, self.step, self.plan) = (next, 0, plan);
    }

    /// Every rank meets such a failure, and the first counts its samples.
    fn failed(&self, failure: Failure, samples: usize) -> Yield {
        Yield::Failed(failure, if self.planning.rank.index() == 0 { samples as u64 } else { 0 })
    }

    fn convert<T>(
        &mut self,
        item: Item<T>,
        split: impl Fn(Vec<T>) -> (Vec<Pick>, Vec<Held>),
    ) -> Planned {
        let content = match item.content {
            Content::Chunk(chunk) => {
                let Chunk { samples, segments, count, rows, length, last_chunk, step_elements } =
                    chunk;
                let (samples, held) = split(samples);
                Yield::Chunk(
                    Chunk { samples, segments, count, rows, length, last_chunk, step_elements },
                    held,
                )
            }
            Content::Refused { tag: None, why } => self.failed(Failure::Sample(why), 0),
            Content::Refused { tag: Some(tag), why } => {
                let name = name(&self.planning.order, split(vec![tag]).0[0]);
                self.failed(Failure::Sample(format!("{name} {why}")), 1)
            }
            Content::Interjection => match self.failures.pop_front() {
                Some((failure, samples)) => self.failed(failure, samples),
                None => Yield::Nothing,
            },
            Content::Nothing => Yield::Nothing,
        };
        let Item { step, ends_epoch, dropped, .. } = item;
        Planned { epoch: self.epoch, step, ends_epoch, dropped, content }
    }

    /// The next window to load, and its epoch. Reading runs at most one epoch ahead of the plan.
    pub fn next_window(&mut self) -> Option<(u64, Vec<Pick>)> {
        let mut positions = self.reading.1.next();
        if positions.is_none() && self.reading.0 == self.epoch {
            let next = self.epoch.wrapping_add(1);
            self.reading = (next, plan(&self.planning, next).1);
            positions = self.reading.1.next();
        }
        Some((self.reading.0, self.planning.picks(self.reading.0, positions?)))
    }

    /// Feeds the plan a window that has been loaded, after `pop` gave nothing.
    pub fn feed(&mut self, window: Load, layout: &Layout) {
        // Memory differs between ranks, so to go on without the window would make their plans differ.
        if window.given_up {
            self.is_given_up = true;
            return self.failures.extend(window.failures.into_values());
        }
        let Plan::OnLoad(plan) = &mut self.plan else { return };
        let candidate = |(&pick, held): (&Pick, Option<Held>)| {
            let (fate, held) = match held {
                None => (Fate::Failed, None),
                Some(held) if held.piece.skipped[held.row] => (Fate::Filtered, None),
                Some(held) => (Fate::Kept, Some(held)),
            };
            let key = held.as_ref().zip(layout.key);
            let shape = key.map_or_else(Shape::new, |(held, key)| {
                Shape::from_slice(layout.locate(held, key).1)
            });
            Candidate { tag: (pick, held), shape, fate }
        };
        window.failures.iter().for_each(|_| plan.interject());
        plan.feed(window.picks.iter().zip(window.held()).map(candidate).collect());
        self.failures.extend(window.failures.into_values());
        self.pieces.retain(|piece| piece.strong_count() > 0);
        self.pieces.extend(window.pieces.values().map(Rc::downgrade));
    }

    /// Frees the room of every sample that the plan has. One carried sample keeps its whole group's.
    pub fn evict(&mut self) {
        self.pieces.drain(..).filter_map(|piece| piece.upgrade()).for_each(|piece| piece.evict());
    }
}
