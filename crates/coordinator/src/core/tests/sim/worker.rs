//! A worker process: the daemon's own, one of a crew, or a relay's.
//!
//! It takes two steps over a write, and leaves junk in between.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;

use ringfeed_array::fill;
use ringfeed_protocol::message::{
    CacheNews, CacheSpan, Done, Failure, FromWorker, Outcome, StreamId, Target, Task, ToWorker,
};
use ringfeed_protocol::spec::{LengthsWanted, Recipe};

use super::memory::Memory;
use super::promise::Promise::CarriesOn;
use super::source::{Flaw, Form, Source};
use crate::core::{Event, WorkerId};

/// What a read says that fails by bad luck.
pub const IO_ERROR: &str = "the disk timed out";

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Health {
    Well,
    Hung,
    /// It has exited, and has not been reaped yet.
    Dead,
}

pub struct Worker {
    id: WorkerId,
    /// Its stream and its seat, if a trainer brought it.
    pub seat: Option<(StreamId, u32)>,
    pub health: Health,
    /// It has been ordered killed, and goes on until that happens.
    pub is_doomed: bool,
    /// In a storm it takes one in this many of its turns.
    pub sloth: usize,
    pub is_writing: bool,
    /// Whether its next task meets an I/O error.
    pub is_unlucky: bool,
    needs_room: bool,
    pub inbox: VecDeque<ToWorker>,
    pub outbox: VecDeque<Event>,
    /// The tasks whose answers the core has not had.
    pub owed: VecDeque<Task>,
    opened: BTreeMap<StreamId, usize>,
}

fn source_of(recipe: &Recipe) -> usize {
    recipe.source().value["job"].as_u64().unwrap() as usize
}

/// What a relay's worker answers to a request, which is the answer's length and a tag.
pub fn answer_to(payload: &[u8]) -> Vec<u8> {
    let len = usize::from_ne_bytes(*payload.first_chunk().unwrap());
    let mut answer = payload.repeat(len.div_ceil(payload.len()));
    answer.truncate(len);
    answer
}

/// The ranges that are the task's own.
fn ranges(task: &Task, source: &Source) -> Vec<Range<usize>> {
    let mut all: Vec<_> = task.columns.iter().filter(|at| !Range::is_empty(at)).cloned().collect();
    match &task.target {
        Target::Ring { .. } => all.push(task.heap.clone()),
        Target::Slot { cells, .. } => {
            let cells = cells.chunks(2 + source.shape(0).len());
            all.extend(cells.map(|cell| task.heap.start + cell[0]..task.heap.start + cell[1]));
        }
    }
    all
}

impl Worker {
    pub fn new(id: WorkerId, seat: Option<(StreamId, u32)>, sloth: usize) -> Worker {
        let (inbox, outbox, owed, opened) = Default::default();
        Worker {
            id,
            seat,
            health: Health::Well,
            is_doomed: false,
            sloth,
            is_writing: false,
            is_unlucky: false,
            needs_room: false,
            inbox,
            outbox,
            owed,
            opened,
        }
    }

    fn say(&mut self, message: FromWorker) {
        self.outbox.push_back(Event::FromWorker(self.id, message));
    }

    fn source<'a>(&self, stream: StreamId, sources: &'a [Source]) -> &'a Source {
        let at = self.opened.get(&stream);
        &sources[*at.unwrap_or_else(|| CarriesOn.broken("a worker was not told of its stream"))]
    }

    /// Returns false if it has nothing to do.
    pub fn step(&mut self, sources: &[Source], memory: &mut Memory) -> bool {
        if self.health != Health::Well || (self.needs_room && !self.take_room()) {
            return false;
        }
        let Some(message) = self.inbox.pop_front() else { return false };
        match &message {
            ToWorker::Index(index, recipe) => {
                let outline =
                    sources[source_of(recipe)].outline(*recipe.lengths() != LengthsWanted::None);
                self.outbox.push_back(Event::Indexed(self.id, *index, Ok(outline)));
            }
            ToWorker::Open(stream, _, recipe) => _ = self.opened.insert(*stream, source_of(recipe)),
            ToWorker::Close(stream) => _ = self.opened.remove(stream),
            ToWorker::Describe(stream) => {
                let description = self.source(*stream, sources).description();
                self.say(FromWorker::Described(*stream, Ok(description)));
            }
            ToWorker::Load(task) => {
                let source = self.source(task.stream, sources);
                self.is_writing = !self.is_writing;
                if self.is_writing {
                    let spoil = |range| memory.spoil(task.stream, task.segment, range);
                    ranges(task, source).into_iter().for_each(spoil);
                } else if let Some(outcome) = self.load(task, source, memory) {
                    let nanos = source.nanos * task.samples.len() as u64;
                    if let Some(CacheSpan { segment, records }) = task.cache.clone() {
                        let wanted = 1500 * task.samples[0] as usize;
                        let end = (records.start + wanted).min(records.end);
                        let news = CacheNews { segment, end, wanted, hits: 0, misses: 1 };
                        self.say(FromWorker::Cached(news));
                    }
                    self.say(FromWorker::Done(Done { nanos, outcome }));
                }
            }
            ToWorker::Request { payload, room } => {
                let (answer, (stream, _)) = (answer_to(payload), self.seat.unwrap());
                self.is_writing = !self.is_writing;
                match *room {
                    Some(room) if self.is_writing => {
                        memory.spoil(stream, room.segment, room.range())
                    }
                    None if self.is_writing => self.say(FromWorker::Alive),
                    Some(room) if answer.len() <= room.len => {
                        let out = memory.write(stream, room.segment, room.range());
                        out[..answer.len()].copy_from_slice(&answer);
                        self.say(FromWorker::Answered { len: answer.len(), samples: 1, nanos: 1 });
                    }
                    _ => {
                        self.needs_room = true;
                        self.say(FromWorker::Need(answer.len()));
                    }
                }
            }
            other => CarriesOn.broken(format_args!("a worker got {other:?} out of turn")),
        }
        if self.is_writing || self.needs_room {
            self.inbox.push_front(message);
        }
        true
    }

    /// Returns false if the answer to its `Need` has not come.
    fn take_room(&mut self) -> bool {
        let at = self.inbox.iter().position(|message| matches!(message, ToWorker::Room { .. }));
        let Some(at) = at else { return false };
        let Some(ToWorker::Room { room: given, recall }) = self.inbox.remove(at) else {
            return false;
        };
        for (age, message) in self.inbox.range_mut(..at).enumerate() {
            match message {
                ToWorker::Request { room, .. } if age == 0 => *room = given,
                ToWorker::Request { room, .. } if recall => *room = None,
                _ => {}
            }
        }
        if given.is_none() {
            self.inbox.pop_front();
            self.say(FromWorker::Alive);
        }
        self.needs_room = false;
        true
    }

    /// `None` if a sample stops the worker.
    fn load(&mut self, task: &Task, source: &Source, memory: &mut Memory) -> Option<Outcome> {
        let bad = |why: &str, in_data| {
            let key = source.name(task.samples[0]);
            Some(Outcome::Bad { failure: Failure::Sample(why.into()), key, in_data })
        };
        if std::mem::take(&mut self.is_unlucky) {
            return bad(IO_ERROR, false);
        }
        let mut put = |start: usize, bytes: &[u8]| {
            memory
                .write(task.stream, task.segment, start..start + bytes.len())
                .copy_from_slice(bytes);
        };
        let (mut shapes, mut skipped, mut needed) = (Vec::new(), Vec::new(), 0);
        for (row, &sample) in task.samples.iter().enumerate() {
            let shape = source.shape(sample);
            if source.form != Form::Fixed && matches!(task.target, Target::Ring { .. }) {
                shapes.extend([needed].iter().chain(&shape));
            }
            match source.flaws[sample as usize] {
                Flaw::None => {}
                Flaw::Filtered => {
                    skipped.push(row);
                    continue;
                }
                Flaw::Bad => return bad("it is damaged", true),
                flaw @ (Flaw::Kills | Flaw::Hangs) => {
                    self.health = if flaw == Flaw::Kills { Health::Dead } else { Health::Hung };
                    return None;
                }
            }
            let occurrence = task.occurrences.get(row).copied().unwrap_or(0);
            let mut bytes = source.bytes(sample, task.epoch, occurrence);
            put(task.columns[0].start + 8 * row, &sample.to_ne_bytes());
            match &task.target {
                _ if source.form == Form::Fixed => {
                    put(task.columns[1].start + row * bytes.len(), &bytes);
                }
                Target::Slot { cells, pads } => {
                    let (cell, len) = (&cells[row * (2 + shape.len())..], bytes.len());
                    let fits = cell[2..].starts_with(&shape) && cell[0] + len <= cell[1];
                    CarriesOn.needs(fits, format_args!("sample {sample} does not fit its cell"));
                    bytes.resize(cell[1] - cell[0], 0);
                    fill(&mut bytes[len..], &pads[1]);
                    put(task.heap.start + cell[0], &bytes);
                }
                Target::Ring { .. } => {
                    let start = task.heap.start + needed;
                    needed += bytes.len().next_multiple_of(8);
                    if needed <= task.heap.len() {
                        put(start, &bytes);
                    }
                }
            }
        }
        Some(match needed > task.heap.len() {
            true => Outcome::Overflow(needed),
            false => Outcome::Loaded { shapes, skipped },
        })
    }
}
