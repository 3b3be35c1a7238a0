//! Runs the plan, epoch after epoch, feeding it windows from a table or from the sample ring.

use std::collections::VecDeque;
use std::rc::{Rc, Weak};

use ringfeed_array::Shape;
use ringfeed_plan::{Candidate, Chunk, Content, Dropped, Epoch, Fate, Item, Mark, Pick, Windows};
use ringfeed_protocol::message::{Failure, Progress, Skips};
use ringfeed_protocol::outline::Flaw;
use ringfeed_protocol::planning::{Planning, Sight};

use super::fault::{self, Fault};
use super::layout::{Held, Layout, Piece, name};
use super::load::Load;

/// So many skips do not wait for a batch to be reported with, which bad data may never give.
const MAX_UNREPORTED: usize = 1024;

/// Where an item stands in its epoch, and what was left out before it.
pub struct Heading {
    pub epoch: u64,
    pub step: u64,
    pub ends_epoch: bool,
    pub dropped: Dropped,
    pub skips: Skips,
    pub after: Progress,
}

/// An item of the plan, with its samples if they are loaded already.
pub struct Planned {
    pub heading: Heading,
    pub content: Yield,
}

pub enum Yield {
    Chunk(Chunk<Pick>, Vec<Held>),
    Failed(Fault),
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
    /// The epoch and the end of the latest window that was read, until someone takes it.
    pub reached: Option<(u64, u64)>,
    /// After the latest item, and how many more chunks the trainer has had already.
    progress: Progress,
    had: u64,
    /// One for each of the plan's interjections: an error, or `None` to report skips.
    failures: VecDeque<Option<Fault>>,
    /// The failed samples that the plan has been fed. Those to be reported as skipped, by number.
    failed: u64,
    notices: VecDeque<(u64, (String, String))>,
    /// Whether they come at once instead, and the last ends the epoch.
    is_given_up: bool,
    /// The pieces that the plan has been fed, and may still have samples of.
    pieces: Vec<Weak<Piece>>,
}

fn plan(planning: &Planning, epoch: u64, from: Mark) -> (Plan, Windows) {
    let known = planning.epoch(epoch, from);
    let windows = known.windows();
    match planning.sight {
        Sight::OnLoad => (Plan::OnLoad(planning.epoch(epoch, from)), windows),
        Sight::Blind | Sight::Beforehand => (Plan::Known(known), windows),
    }
}

/// `None` if the way to the plan's mark has taken the fuel of this turn.
fn catch_up<T: Clone>(plan: &mut Epoch<T>, fuel: &mut usize) -> Option<()> {
    if plan.catch_up() {
        *fuel = 0;
        return None;
    }
    Some(())
}

impl Planner {
    pub fn new(planning: Planning) -> Planner {
        let (plan, windows) = plan(&planning, 0, Mark::default());
        Planner {
            planning,
            epoch: 0,
            step: 0,
            plan,
            reading: (0, windows),
            reached: None,
            progress: Progress::default(),
            had: 0,
            failures: [].into(),
            failed: 0,
            notices: [].into(),
            is_given_up: false,
            pieces: Vec::new(),
        }
    }

    pub fn seek(&mut self, epoch: u64, from: Progress) {
        self.reading = (epoch, self.start(epoch, from));
    }

    /// Returns the epoch's windows.
    fn start(&mut self, epoch: u64, from: Progress) -> Windows {
        let (plan, windows) = plan(&self.planning, epoch, from.mark);
        (self.epoch, self.step, self.plan) = (epoch, from.mark.step, plan);
        (self.progress, self.had) = (Progress { chunks: 0, ..from }, from.chunks);
        (self.failures, self.failed, self.notices, self.is_given_up) = Default::default();
        windows
    }

    /// The next item, if the windows so far tell it. Known windows are read while there is `fuel`,
    /// which counts samples, so that a plan which yields little cannot hold up the event loop.
    pub fn pop(&mut self, fuel: &mut usize) -> Option<Planned> {
        loop {
            let mut planned = self.next(fuel)?;
            let is_had = self.had > 0
                && matches!(&planned.content, Yield::Chunk(chunk, _) if !chunk.last_chunk);
            if !is_had {
                self.had *= u64::from(!matches!(planned.content, Yield::Chunk(..)));
                // An error that comes before those chunks does not take the trainer back to them.
                let after = &mut planned.heading.after;
                after.chunks = after.chunks.saturating_add(self.had);
                return Some(planned);
            }
            self.had -= 1;
        }
    }

    fn next(&mut self, fuel: &mut usize) -> Option<Planned> {
        let (epoch, step, after) = (self.epoch, self.step, self.progress);
        if let Some(fault) = self.failures.pop_front_if(|_| self.is_given_up) {
            let content = fault.map_or(Yield::Nothing, |fault| self.failed(fault));
            let ((dropped, skips), ends_epoch) = (Default::default(), self.failures.is_empty());
            if ends_epoch {
                self.start_next_epoch();
            }
            let heading = Heading { epoch, step, ends_epoch, dropped, skips, after };
            return Some(Planned { heading, content });
        }
        let planned = match &mut self.plan {
            Plan::OnLoad(plan) => {
                catch_up(plan, fuel)?;
                let item = plan.pop()?;
                self.convert(item, |tags| {
                    let picks = tags.iter().map(|(pick, _)| *pick).collect();
                    (picks, tags.into_iter().filter_map(|(_, held)| held).collect())
                })
            }
            Plan::Known(plan) => loop {
                catch_up(plan, fuel)?;
                if let Some(item) = plan.pop() {
                    break self.convert(item, |picks| (picks, Vec::new()));
                }
                let positions = if *fuel > 0 { self.reading.1.next()? } else { return None };
                *fuel = fuel.saturating_sub((positions.end - positions.start).max(1) as usize);
                self.reached = Some((epoch, positions.end));
                plan.feed(self.planning.window(epoch, positions));
            },
        };
        let is_over = matches!(&planned.content, Yield::Chunk(chunk, _) if chunk.last_chunk);
        self.step = planned.heading.step + u64::from(is_over);
        if planned.heading.ends_epoch {
            self.start_next_epoch();
        }
        Some(planned)
    }

    fn start_next_epoch(&mut self) {
        let next = self.epoch.wrapping_add(1);
        let windows = self.start(next, Progress::default());
        if self.reading.0 != next {
            self.reading = (next, windows);
        }
    }

    /// Every rank meets the plan's failures, and the first counts their samples.
    fn counts(&self) -> bool {
        self.planning.rank.index() == 0
    }

    fn failed(&self, fault: Fault) -> Yield {
        Yield::Failed(if self.counts() { fault } else { fault.costing(0) })
    }

    fn convert<T>(
        &mut self,
        item: Item<T>,
        split: impl Fn(Vec<T>) -> (Vec<Pick>, Vec<Held>),
    ) -> Planned {
        let mut reported = item.failed;
        let content = match item.content {
            Content::Chunk(chunk) => {
                self.progress = match item.after {
                    Some(mark) => Progress { mark, chunks: 0 },
                    None => Progress { chunks: self.progress.chunks + 1, ..self.progress },
                };
                let Chunk { samples, segments, count, rows, length, last_chunk, step_elements } =
                    chunk;
                let (samples, held) = split(samples);
                Yield::Chunk(
                    Chunk { samples, segments, count, rows, length, last_chunk, step_elements },
                    held,
                )
            }
            Content::Refused { tag: None, why } => {
                self.failed(Fault::new(Failure::Sample(why), None))
            }
            Content::Refused { tag: Some(tag), why } => {
                let name = name(&self.planning.order, split(vec![tag]).0[0]);
                let failure = Failure::Sample(format!("{name} {why}"));
                self.failed(Fault::new(failure, Some(&name)).costing(1))
            }
            Content::Interjection => match self.failures.pop_front().flatten() {
                Some(fault) => self.failed(fault),
                None => {
                    reported = 0..self.failed;
                    Yield::Nothing
                }
            },
            Content::Nothing => Yield::Nothing,
        };
        // Those before the range are from before the mark that the plan started at.
        let (counts, mut skips) = (self.counts(), Skips::default());
        let due = self.notices.drain(..self.notices.partition_point(|(at, _)| *at < reported.end));
        fault::add(
            &mut skips,
            due.filter(|(at, _)| reported.contains(at)).map(|due| due.1),
            counts,
        );
        let Item { step, ends_epoch, dropped, .. } = item;
        let (epoch, after) = (self.epoch, self.progress);
        Planned { heading: Heading { epoch, step, ends_epoch, dropped, skips, after }, content }
    }

    /// The next window to load, and its epoch. Reading runs at most one epoch ahead of the plan.
    pub fn next_window(&mut self) -> Option<(u64, Vec<Pick>)> {
        let mut positions = self.reading.1.next();
        if positions.is_none() && self.reading.0 == self.epoch {
            let next = self.epoch.wrapping_add(1);
            self.reading = (next, plan(&self.planning, next, Mark::default()).1);
            positions = self.reading.1.next();
        }
        let (epoch, positions) = (self.reading.0, positions?);
        self.reached = Some((epoch, positions.end));
        Some((epoch, self.planning.order.at(epoch, positions)))
    }

    /// Feeds the plan a window that has been loaded, after `pop` gave nothing.
    pub fn feed(&mut self, mut window: Load, layout: &Layout) {
        // Memory differs between ranks, so to go on without the window would make their plans differ.
        if window.given_up {
            self.is_given_up = true;
            return self.failures.extend(window.faults.into_values().map(Some));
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
        for fault in std::mem::take(&mut window.faults).into_values() {
            if fault.is_skipped {
                self.notices.push_back((self.failed, fault.into_notice()));
            } else if plan.interject(fault.is_in_data) {
                self.failures.push_back(Some(fault));
            }
            self.failed += 1;
        }
        if self.notices.len() > MAX_UNREPORTED && plan.interject(true) {
            self.failures.push_back(None);
        }
        plan.feed(window.picks.iter().zip(window.held()).map(candidate).collect());
        self.pieces.retain(|piece| piece.strong_count() > 0);
        self.pieces.extend(window.pieces.values().map(Rc::downgrade));
    }

    /// The rows of `picks` that have no value of `batch.length_field`, each with its fault.
    pub fn without_lengths(&self, picks: &[Pick], is_skipped: bool) -> Vec<(usize, Fault)> {
        let Planning { rules, order, lengths, .. } = &self.planning;
        let Some(table) = lengths.as_ref().filter(|_| rules.stand_in) else { return Vec::new() };
        let fault = |(row, &pick): (usize, &Pick)| {
            let Flaw { name, why, .. } = table.flaw(pick.sample).cloned().unwrap_or_else(|| {
                let name = name(order, pick);
                Flaw::new(pick.sample, &name, &format!("{name} has no usable batch.length_field"))
            });
            let fault = Fault::new(Failure::Sample(why), Some(&name));
            (row, Fault { is_in_data: true, is_skipped, ..fault })
        };
        let rows = picks.iter().enumerate();
        rows.filter(|(_, pick)| table.stand_in(pick.sample).is_none()).map(fault).collect()
    }

    /// Frees the room of every sample that the plan has. One carried sample keeps its whole group's.
    pub fn evict(&mut self) {
        self.pieces.drain(..).filter_map(|piece| piece.upgrade()).for_each(|piece| piece.evict());
    }
}
