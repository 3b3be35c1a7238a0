//! The core, with its commands carried out as the daemon does. What would panic there panics here.

use std::collections::{BTreeMap, VecDeque};

use ringfeed_array::Field;
use ringfeed_coordinator::core::{Command, Core, Event, User, WorkerId};
use ringfeed_fuzz::Input;
use ringfeed_protocol::message::*;
use ringfeed_shm::Segment;

use crate::helpers::Shared;
use crate::{collate, peers};

#[derive(Default)]
struct Trainer {
    held: Vec<Lease>,
    seen: u64,
}

struct Daemon {
    core: Core,
    /// What honest workers find in every source.
    fields: Vec<Field>,
    budget: usize,
    segments: BTreeMap<SegmentId, Shared>,
    sizes: BTreeMap<SegmentId, usize>,
    trainers: BTreeMap<StreamId, Trainer>,
    /// Each with its trainer, if one brought it, and with what it has to answer.
    workers: BTreeMap<WorkerId, (Option<StreamId>, VecDeque<ToWorker>)>,
    chores: VecDeque<Event>,
    ids: u64,
}

fn any<K: Copy, V>(input: &mut Input<'_>, all: &BTreeMap<K, V>) -> Option<K> {
    all.keys().nth(input.below(all.len().max(1))).copied()
}

pub fn run(input: &mut Input<'_>) {
    let budget = 4096 * input.pick(&[64, 2, 5, 16]);
    let (segments, sizes, trainers, workers, chores, ids) = Default::default();
    let (core, fields) = (Core::new(budget as u64, input.pick(&[512, 2]), None), input.fields());
    let mut daemon =
        Daemon { core, fields, budget, segments, sizes, trainers, workers, chores, ids };
    daemon.start_worker(None);
    daemon.attach(input);
    // When the input runs out, honest peers go on for a while.
    let mut after_the_end = 0..30;
    while !input.is_empty() || after_the_end.next().is_some() {
        daemon.act();
        daemon.step(input);
    }
    while let Some((&id, _)) = daemon.trainers.first_key_value() {
        daemon.disconnect(id);
    }
    daemon.workers.keys().copied().collect::<Vec<_>>().into_iter().for_each(|id| daemon.end(id));
    daemon.act();
    while let Some(chore) = daemon.chores.pop_front() {
        daemon.core.handle(chore);
        daemon.act();
    }
    assert!(daemon.sizes.is_empty() && daemon.core.status().trainers.is_empty());
}

impl Daemon {
    fn step(&mut self, input: &mut Input<'_>) {
        match input.below(32) {
            ..18 => match self.chores.pop_front() {
                Some(chore) => self.core.handle(chore),
                None => self.answer(input),
            },
            18..20 => self.answer(input),
            20..25 => {
                let Some(id) = any(input, &self.trainers) else { return };
                let Trainer { held, seen } = self.trainers.get_mut(&id).unwrap();
                self.core.handle(Event::FromTrainer(id, peers::from_trainer(input, held, *seen)));
            }
            25 => {
                let Some(id) = any(input, &self.workers) else { return };
                self.core.handle(Event::FromWorker(id, peers::from_worker(input)));
            }
            26 if self.trainers.len() < 3 => self.attach(input),
            27 => any(input, &self.workers).into_iter().for_each(|id| self.end(id)),
            28 => any(input, &self.trainers).into_iter().for_each(|id| self.disconnect(id)),
            29 => self.core.handle(Event::Tick),
            30 => self.core.handle(Event::Turn),
            _ => drop(self.core.status()),
        }
    }

    fn attach(&mut self, input: &mut Input<'_>) {
        self.ids += 1;
        let (stream, attach) = (StreamId(self.ids), peers::attach(input));
        self.trainers.insert(stream, Trainer::default());
        self.core.handle(Event::Attach { stream, pid: 1, user: User::Owner, attach });
    }

    fn start_worker(&mut self, crew: Option<StreamId>) {
        self.ids += 1;
        let worker = WorkerId(self.ids);
        self.workers.insert(worker, (crew, VecDeque::new()));
        self.core.handle(match crew {
            Some(stream) => Event::Hired { stream, seat: 0, worker },
            None => Event::WorkerStarted { worker, pid: 1 },
        });
    }

    /// Some worker answers the oldest of its messages.
    fn answer(&mut self, input: &mut Input<'_>) {
        let busy = self.workers.iter_mut().filter(|(_, (_, inbox))| !inbox.is_empty());
        let Some((&id, (_, inbox))) = busy.take(1 + input.below(3)).last() else { return };
        let answer = match inbox.pop_front().unwrap() {
            ToWorker::Index(index, _) => {
                let outline = peers::outline(input, &self.fields);
                return self.core.handle(Event::Indexed(id, index, outline));
            }
            ToWorker::Describe(stream) => {
                FromWorker::Described(stream, Ok(peers::description(input, &self.fields)))
            }
            ToWorker::Load(task) => {
                let outcome = peers::outcome(input, &task, &self.fields);
                FromWorker::Done(Done { nanos: input.number(), outcome })
            }
            ToWorker::Request { .. } | ToWorker::Room { .. } => peers::from_worker(input),
            _ => return,
        };
        self.core.handle(Event::FromWorker(id, answer));
    }

    /// Ends a worker, and starts another in its place.
    fn end(&mut self, id: WorkerId) {
        let Some((crew, _)) = self.workers.remove(&id) else { return };
        self.core.handle(Event::WorkerEnded(id, String::new().into()));
        if crew.is_none_or(|id| self.trainers.contains_key(&id)) {
            self.start_worker(crew);
        }
    }

    fn disconnect(&mut self, id: StreamId) {
        if self.trainers.remove(&id).is_some() {
            let crew = self.workers.iter().filter(|(_, (crew, _))| *crew == Some(id));
            crew.map(|(&id, _)| id).collect::<Vec<_>>().into_iter().for_each(|id| self.end(id));
            self.core.handle(Event::TrainerLeft(id));
        }
    }

    fn act(&mut self) {
        while let commands = self.core.advance().collect::<Vec<_>>()
            && !commands.is_empty()
        {
            commands.into_iter().for_each(|command| self.execute(command));
        }
    }

    fn hand_over(&mut self, id: StreamId, lease: Option<Lease>) {
        self.trainers.entry(id).and_modify(|trainer| {
            trainer.seen += 1;
            trainer.held.extend(lease);
        });
    }

    fn execute(&mut self, command: Command) {
        match command {
            Command::ToWorker(id, message) => {
                if let ToWorker::Load(task) = &message {
                    assert!(task.heap.end <= self.sizes[&task.segment]);
                }
                self.workers.entry(id).and_modify(|(_, inbox)| inbox.push_back(message));
            }
            Command::ToTrainer(id, message) => match message {
                ToTrainer::Invited(_) if self.trainers.contains_key(&id) => {
                    self.start_worker(Some(id))
                }
                ToTrainer::Answer(_, Reply::Slot { lease, slot, len, .. }) => {
                    assert!(len <= slot.len && slot.range().end <= self.sizes[&slot.segment]);
                    self.hand_over(id, Some(lease));
                }
                ToTrainer::Answer(..) | ToTrainer::Evacuate => self.hand_over(id, None),
                _ => {}
            },
            Command::Publish(id, ready, header) => {
                if let (Delivery::Batch { slot, .. }, Some(header)) = (&ready.delivery, header) {
                    let room = header.columns.first().map_or(slot.len, |first| first.offset);
                    assert!(slot.range().end <= self.sizes[&slot.segment] && room <= slot.len);
                    assert!(header.write(&mut vec![0; room]), "a header does not fit its room");
                }
                self.hand_over(id, Some(ready.lease));
            }
            Command::Allocate { stream, segment, len } => {
                self.sizes.insert(segment, len);
                assert!(self.sizes.values().sum::<usize>() <= self.budget);
                let memory = Segment::map(&Segment::allocate(c"ring", len).unwrap()).unwrap();
                self.segments.insert(segment, Shared { memory });
                self.chores.push_back(Event::Allocated { stream, segment, result: Ok(()) });
            }
            Command::Free(segment) => {
                drop((self.segments.remove(&segment), self.sizes.remove(&segment)))
            }
            Command::FreeIndex(_) | Command::Cache(..) => {}
            Command::Run(job) => {
                for fill in &job.fills {
                    collate::write(fill, &self.segments).expect("a job lies outside its segments");
                }
                self.chores.push_back(Event::JobDone {
                    stream: job.stream,
                    batch: job.batch,
                    nanos: 1,
                });
            }
            Command::Kill(id, _) => match self.workers.get(&id) {
                Some(&(Some(trainer), _)) => self.disconnect(trainer),
                _ => self.end(id),
            },
            Command::Hung(id, _) => self.end(id),
            Command::CutOff(id, _) => self.disconnect(id),
        }
    }
}
