//! An epoch that is planned from the samples themselves. Every rank plans all of it, and keeps its
//! own batches.

use std::ops::Range;

use super::outbox::Outbox;
use super::replay::{ASTRAY, Trail};
use super::step::Step;
use super::{BARREN, Windows};
use crate::form::{Former, Ledger, Occasion, Refusal};
use crate::{
    Batching, Candidate, Content, Item, Last, MAX_WINDOW, Mark, Purpose, Rank, Rules, key,
};

/// Members dealt in one go. An ordinary window is dealt as soon as it is fed, which lets go of other
/// ranks' samples, while the rows of a huge split sample are made only as they are asked for.
const STRIDE: usize = 1 << 16;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum State {
    Hungry,
    /// The former may have more units of the window.
    Dealing,
    Ended,
}

#[derive(Debug)]
pub(super) struct Sighted<T> {
    rules: Rules,
    len: u64,
    epoch: u64,
    rank: Rank,
    state: State,
    unfed: Windows,
    /// The positions that were fed last.
    window: Range<u64>,
    former: Former<T>,
    /// The mark that it started from, and whether it has yet to get back there.
    from: Mark,
    is_behind: bool,
    trail: Trail,
    /// From the mark's offset on.
    ledger: Ledger,
    /// Whether this pass over the source has given a unit.
    is_fruitful: bool,
    /// The samples that the first pass batched, once it is over. They are the first to be dealt.
    first_pass: Option<u64>,
    step: Step<T>,
    /// The steps that were dealt, and their samples over all ranks.
    steps: u64,
    dealt: u64,
    outbox: Outbox<T>,
}

impl<T: Clone> Sighted<T> {
    pub fn new(rules: &Rules, len: u64, epoch: u64, rank: Rank, from: Mark) -> Sighted<T> {
        let cycles = rules.steps_per_epoch.is_some();
        let in_pass = from.offset.checked_rem(len).unwrap_or(0);
        let mut sighted = Sighted {
            rules: rules.clone(),
            len,
            epoch,
            rank,
            state: State::Hungry,
            unfed: Windows::all(rules, len, rank, from.offset),
            window: 0..0,
            former: Former::new(rules.batching, in_pass),
            from,
            is_behind: from.units > 0 && !matches!(rules.batching, Batching::Fixed { .. }),
            trail: Trail::default(),
            ledger: Ledger::default(),
            is_fruitful: in_pass > 0,
            first_pass: (from.offset >= len).then(|| len.saturating_sub(from.left_out)),
            step: Step::new(),
            steps: from.step,
            dealt: from.dealt,
            outbox: Outbox::new(rules, rank, from.elements),
        };
        let per_step = rules.per_step(rank);
        if rules.steps_per_epoch.is_some_and(|steps| from.step >= steps) {
            sighted.end();
        } else if len == 0 || (!cycles && from.offset >= len) {
            sighted.end_pass();
        } else if cycles && per_step > MAX_WINDOW.into() {
            // A step is gathered whole, and a source that starts again puts no bound on it.
            let why = format!(
                "a step has {per_step} rows or batches over all ranks, and with steps_per_epoch it \
                 may have at most {MAX_WINDOW}; lower batch.size or the world size"
            );
            sighted.refuse(Refusal { tag: None, why });
        }
        sighted
    }

    pub fn windows(&self) -> Windows {
        Windows::all(&self.rules, self.len, self.rank, self.from.offset)
    }

    pub fn feed(&mut self, window: Vec<Candidate<T>>) {
        if self.state == State::Ended {
            return;
        }
        assert_eq!(self.state, State::Hungry, "a window was fed before `pop` gave None");
        let Some(positions) = self.unfed.next() else { return };
        if !self.former.carries() {
            if self.is_behind && positions.start != self.from.offset && !self.arrive() {
                return;
            }
            self.trail = Trail::start(positions.start, self.len - self.owed());
        }
        let shuffle = |seed| key(Purpose::Units, &[seed, self.epoch, positions.start]);
        let occasion = Occasion {
            shuffle: self.rules.shuffle.map(shuffle),
            ends_pass: positions.end.is_multiple_of(self.len),
        };
        (self.window, self.state) = (positions, State::Dealing);
        match self.former.feed(window, occasion, &self.rules, &mut self.ledger) {
            Ok(()) => self.advance(),
            Err(refusal) => self.refuse(refusal),
        }
    }

    pub fn interject(&mut self, is_repeatable: bool) -> bool {
        let is_news = self.state != State::Ended && !(self.is_behind && is_repeatable);
        if is_news {
            self.outbox.interject(self.steps);
        }
        is_news
    }

    pub fn catch_up(&mut self) -> bool {
        (self.is_behind && self.state == State::Dealing).then(|| self.advance()).is_some()
    }

    pub fn pop(&mut self) -> Option<Item<T>> {
        loop {
            match self.outbox.pop() {
                None if self.state == State::Dealing => self.advance(),
                item => return item,
            }
        }
    }

    /// Deals the window's units, up to a stride of members.
    fn advance(&mut self) {
        let per_step = self.rules.per_step(self.rank);
        let mut drawn = 0;
        while self.state == State::Dealing && drawn < STRIDE {
            let before = self.step.members.len();
            match self.former.draw(&mut self.step.members, &self.rules, &mut self.ledger) {
                Ok(true) => {
                    drawn += self.step.members.len() - before;
                    self.is_fruitful = true;
                    if self.former.unseen().is_none() {
                        self.trail.add(&self.step.members[before..]);
                    }
                    if self.is_behind {
                        self.step.members.clear();
                        if self.trail.has_reached(&self.from) {
                            self.arrive();
                        }
                        continue;
                    }
                    self.step.close_unit();
                    if self.step.units() == per_step {
                        self.deal();
                    }
                }
                Ok(false) if self.window.end.is_multiple_of(self.len) => self.end_pass(),
                Ok(false) => self.state = State::Hungry,
                Err(refusal) => self.refuse(refusal),
            }
        }
    }

    /// Stops passing over units. Returns false if that is not at the mark, which ends the epoch.
    fn arrive(&mut self) -> bool {
        (self.is_behind, self.outbox.reported) = (false, self.ledger);
        let agrees = self.trail.agrees_with(&self.from);
        if !agrees {
            self.refuse(Refusal { tag: None, why: ASTRAY.into() });
        }
        agrees
    }

    fn mark(&self) -> Mark {
        let (step, dealt, elements) = (self.steps, self.dealt, self.outbox.elements);
        let mark = Mark { step, dealt, elements, ..Mark::default() };
        match self.former.unseen() {
            Some(unseen) => {
                Mark { offset: self.window.end - unseen, left_out: self.len - self.owed(), ..mark }
            }
            None => self.trail.lead_to(mark),
        }
    }

    fn deal(&mut self) {
        self.dealt += self.step.samples();
        self.outbox.add_elements(self.step.elements());
        self.outbox.share_out(self.ledger.dropped, self.steps);
        let mut takes_part = false;
        self.step.deal(&self.rules, self.rank, |chunk| {
            takes_part = true;
            self.outbox.push(Content::Chunk(chunk), self.steps, self.ledger);
        });
        self.steps += 1;
        if self.steps.is_multiple_of(self.rules.accumulate) {
            self.outbox.close_group();
        }
        if takes_part {
            self.outbox.mark(self.mark());
        }
        if self.rules.steps_per_epoch == Some(self.steps) {
            self.end();
        }
    }

    fn end_pass(&mut self) {
        if self.is_behind && !self.arrive() {
            return;
        }
        if self.rules.steps_per_epoch.is_none() {
            self.last_step();
            self.end();
        } else if std::mem::take(&mut self.is_fruitful) {
            self.first_pass = Some(self.owed());
            self.state = State::Hungry;
        } else {
            self.refuse(Refusal { tag: None, why: BARREN.into() });
        }
    }

    /// Deals or drops what is too little for a whole step.
    fn last_step(&mut self) {
        if self.rules.last == Last::Drop {
            self.ledger.dropped.remainder += self.step.samples();
        } else if self.step.units() > 0 {
            if let Batching::Dynamic(_) = self.rules.batching {
                self.step.halve(self.rank.world_size().into());
            }
            self.deal();
        }
    }

    /// The samples of the first pass that nothing but the epoch's end keeps from being dealt.
    fn owed(&self) -> u64 {
        let Ledger { dropped, failed } = self.ledger;
        let left_out = self.from.left_out + dropped.total() + failed;
        self.first_pass.unwrap_or(self.len.saturating_sub(left_out))
    }

    fn refuse(&mut self, Refusal { tag, why }: Refusal<T>) {
        self.outbox.push(Content::Refused { tag, why }, self.steps, self.ledger);
        self.end();
    }

    fn end(&mut self) {
        self.ledger.dropped.unread = self.owed().saturating_sub(self.dealt);
        self.outbox.end(self.from.step, self.ledger);
        self.state = State::Ended;
        // Lets go of the samples that no step took.
        (self.former, self.step) = (Former::new(self.rules.batching, 0), Step::new());
    }
}
