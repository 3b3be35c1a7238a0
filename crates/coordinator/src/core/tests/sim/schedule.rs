//! One schedule: a storm in which anything may happen, and then a calm in which all must finish.

use std::rc::Rc;

use super::asker::Asker;
use super::chance::Chance;
use super::job::{EPOCHS, Job};
use super::node::{Bug, Counts, Node, ROOMY, Setup};
use super::promise::Promise::NoEndlessWait;
use super::promise::{Broken, watch};
use super::quiet::point;
use super::source::Source;
use super::trainer::Trainer;
use super::worker::Health;
use crate::core::budget::PAGE;

/// Far more than any calm takes.
pub const MAX_ROUNDS: usize = 200_000;

/// A trainer gives up when it has had this many errors in a row for lack of memory.
const MAX_SETBACKS: u32 = 6;

#[derive(Clone, Copy)]
enum Move {
    Turn,
    HearTrainer,
    HearWorker,
    Work,
    Chore,
    Train,
    Ask,
    StartWorker,
    Reap,
    Tick,
    KillWorker,
    HangWorker,
    FailRead,
    FailAllocation,
    Stall,
    Rewind,
    KillTrainer,
    ChangeSize,
    KillDaemon,
}

/// Each schedule scales these in its own way, so that in some a link crawls, and in some one kind
/// of fault is frequent and the others absent.
const USUAL: [(Move, usize); 10] = [
    (Move::Turn, 100),
    (Move::HearTrainer, 60),
    (Move::HearWorker, 80),
    (Move::Work, 240),
    (Move::Chore, 80),
    (Move::Train, 80),
    (Move::Ask, 40),
    (Move::StartWorker, 30),
    (Move::Reap, 8),
    (Move::Tick, 8),
];
const FAULTS: [(Move, usize); 9] = [
    (Move::KillWorker, 6),
    (Move::HangWorker, 2),
    (Move::FailRead, 2),
    (Move::FailAllocation, 10),
    (Move::Stall, 2),
    (Move::Rewind, 3),
    (Move::KillTrainer, 1),
    (Move::ChangeSize, 2),
    (Move::KillDaemon, 1),
];

struct Schedule {
    node: Node,
    jobs: Vec<Job>,
    trainers: Vec<Trainer>,
    askers: Vec<Asker>,
    /// A trainer that takes no step for now.
    stalled: Option<usize>,
}

/// With `traces` it prints every event and every command.
pub fn run(seed: u64, bug: Option<Bug>, traces: bool) -> Result<Counts, Broken> {
    watch(|| {
        let mut chance = Chance::new(seed);
        let mut schedule = Schedule::new(&mut chance, bug, traces);
        schedule.storm(&mut chance);
        schedule.calm();
        schedule.audit();
        schedule.node.counts
    })
}

impl Schedule {
    fn new(chance: &mut Chance, bug: Option<Bug>, traces: bool) -> Schedule {
        let sources: Rc<[_]> = (0..chance.within(1..=3)).map(|_| Source::new(chance)).collect();
        let mut jobs: Vec<_> =
            sources.iter().enumerate().map(|(at, source)| Job::new(at, source, chance)).collect();
        for at in Vec::from_iter((0..jobs.len()).filter(|&at| jobs[at].shares())) {
            (0..chance.within(0..=3)).for_each(|_| jobs.push(jobs[at].twin(jobs.len())));
        }
        let budgets = [PAGE * chance.within(4..=24), PAGE * chance.within(16..=120), ROOMY];
        let (workers, budget) = (chance.within(1..=4), chance.pick(&budgets));
        let setup =
            Setup { sources, workers, budget, max_group: chance.pick(&[2, 512]), bug, traces };
        let mut node = Node::new(setup, chance.word());
        node.trace(format_args!("{:?}\n{jobs:?}", node.setup));
        let ranks = jobs.iter().flat_map(|job| (0..job.world_size).map(|rank| (job.id, rank)));
        let trainers = ranks.map(|(job, rank)| Trainer::new(job, rank, &mut node)).collect();
        let askers = (0..chance.pick(&[0, 0, 1, 2])).map(|_| Asker::new(&mut node)).collect();
        Schedule { node, jobs, trainers, askers, stalled: None }
    }

    fn storm(&mut self, chance: &mut Chance) {
        let mut deck = Vec::new();
        for (kinds, scales) in [(&USUAL[..], [1, 4, 4, 8]), (&FAULTS[..], [0, 1, 2, 8])] {
            for &(kind, weight) in kinds {
                deck.extend(std::iter::repeat_n(kind, weight * chance.pick(&scales)));
            }
        }
        for _ in 0..chance.within(200..=6000) {
            self.make(chance.pick(&deck), chance);
        }
    }

    fn make(&mut self, kind: Move, chance: &mut Chance) {
        let (node, at) = (&mut self.node, chance.within(0..=self.trainers.len() - 1));
        let trainer = &mut self.trainers[at];
        let job = &self.jobs[trainer.job];
        match kind {
            Move::Turn => _ = node.turn(),
            Move::HearTrainer => _ = node.hear_trainer(),
            Move::HearWorker => _ = node.hear_worker(),
            Move::Chore => _ = node.do_chore(false),
            Move::FailAllocation => _ = node.do_chore(true),
            Move::StartWorker => _ = node.start_worker(),
            Move::Reap => _ = node.reap(),
            Move::Tick => _ = node.tick(),
            Move::Work | Move::KillWorker | Move::HangWorker | Move::FailRead => {
                let alive = node.workers.iter_mut().filter(|(_, w)| w.health == Health::Well);
                let Some((&id, worker)) = chance.among(alive) else { return };
                match kind {
                    Move::KillWorker => {
                        worker.health = Health::Dead;
                        if worker.is_writing {
                            node.count("workers killed in mid-write");
                        }
                        node.count("workers killed");
                    }
                    // Only a worker that loads has a time limit: opening a source may take long.
                    Move::HangWorker if worker.is_writing => worker.health = Health::Hung,
                    Move::FailRead if worker.is_writing => worker.is_unlucky = true,
                    Move::Work if chance.one_in(worker.sloth) => _ = node.work(id),
                    _ => {}
                }
            }
            Move::Train => _ = self.stalled != Some(at) && trainer.step(job, node),
            Move::Ask => _ = chance.among(self.askers.iter_mut()).map(|asker| asker.step(node)),
            Move::Stall => self.stalled = chance.one_in(2).then_some(at),
            Move::Rewind => trainer.rewind(job, node),
            Move::KillTrainer => {
                node.count("trainers killed");
                match chance.among(self.askers.iter_mut()).filter(|_| chance.one_in(3)) {
                    Some(asker) => asker.leave(node),
                    None => {
                        trainer.leave(node);
                        trainer.rewind(job, node);
                    }
                }
            }
            Move::ChangeSize => self.change_size(self.trainers[at].job, chance),
            Move::KillDaemon => {
                node.count("daemons killed");
                node.trace(format_args!("the daemon dies"));
                let counts = std::mem::take(&mut node.counts);
                *node = Node::new(node.setup.clone(), chance.word());
                node.counts = counts;
                self.trainers.iter_mut().for_each(Trainer::lose_daemon);
                self.askers.iter_mut().for_each(Asker::lose_daemon);
            }
        }
    }

    /// Starts a job again with other ranks, from the latest step that all of its ranks have taken.
    fn change_size(&mut self, at: usize, chance: &mut Chance) {
        let (job, node) = (&mut self.jobs[at], &mut self.node);
        let ranks: Vec<_> = self.trainers.iter().filter(|trainer| trainer.job == at).collect();
        let length_at = |trainer: &Trainer, (epoch, progress): (u64, _)| {
            let mut passed =
                trainer.history.iter().map(|entry| (entry.next.0, point(entry.next.1)));
            passed.position(|place| place == (epoch, point(progress))).map(|last| last + 1)
        };
        let mut saved = ranks[0].history.iter().rev().map(|entry| entry.next);
        let shared = saved.find(|&next| {
            next.1.chunks == 0 && ranks.iter().all(|rank| length_at(rank, next).is_some())
        });
        let Some(origin) = shared.filter(|_| job.can_change_size()) else { return };
        for mut trainer in self.trainers.extract_if(.., |trainer| trainer.job == at) {
            trainer.leave(node);
            trainer.history.truncate(length_at(&trainer, origin).unwrap());
            job.past.append(&mut trainer.history);
        }
        job.origin = origin;
        job.world_size = (job.world_size + chance.within(0..=2) as u32) % 4 + 1;
        self.trainers.extend((0..job.world_size).map(|rank| Trainer::new(at, rank, node)));
        node.trace(format_args!("job {at} goes on with {} ranks from {origin:?}", job.world_size));
        node.count("resumes at another world size");
    }

    /// Whoever has finished stays attached and keeps its batches, unless another lacks the memory.
    fn calm(&mut self) {
        let Schedule { node, jobs, trainers, askers, .. } = self;
        node.trace(format_args!("the storm is over"));
        trainers.iter_mut().for_each(|trainer| trainer.setbacks = 0);
        let may_give_up = node.setup.budget < ROOMY;
        let has_given_up = |trainer: &Trainer| may_give_up && trainer.setbacks >= MAX_SETBACKS;
        let is_over =
            |trainer: &Trainer| trainer.has_finished(&jobs[trainer.job]) || has_given_up(trainer);
        for round in 0.. {
            if trainers.iter().all(is_over) && askers.iter().all(Asker::has_finished) {
                break;
            }
            let (mut moved, is_short) = (node.round(), trainers.iter().any(|t| t.setbacks > 1));
            for trainer in trainers.iter_mut() {
                match is_over(trainer) {
                    false => moved |= trainer.step(&jobs[trainer.job], node),
                    true if is_short => trainer.leave(node),
                    true => {}
                }
            }
            for asker in askers.iter_mut() {
                moved |= asker.step(node);
                if is_short && asker.has_finished() {
                    asker.leave(node);
                }
            }
            let may_move = moved || node.round() || node.pass_time();
            NoEndlessWait.needs(may_move, format_args!("a trainer waits, and nothing happens"));
            NoEndlessWait
                .needs(round < MAX_ROUNDS, format_args!("a trainer never gets to its end"));
        }
    }

    fn audit(&mut self) {
        let Schedule { node, jobs, trainers, askers, .. } = self;
        for (job, epoch) in jobs.iter().flat_map(|job| (0..EPOCHS).map(move |epoch| (job, epoch))) {
            let ranks = trainers.iter().filter(|trainer| trainer.job == job.id);
            if ranks.clone().all(|rank| rank.position(job).0 > epoch) {
                job.audit(epoch, &node.setup.sources[job.source], ranks.flat_map(|r| &r.history));
                node.count("epochs audited");
            } else {
                node.count("epochs given up for lack of memory");
            }
        }
        trainers.iter_mut().for_each(|trainer| trainer.leave(node));
        askers.iter_mut().for_each(|asker| asker.leave(node));
        let is_at_rest = (0..MAX_ROUNDS).any(|_| !node.round() && !node.pass_time());
        NoEndlessWait.needs(is_at_rest, format_args!("the daemon never comes to rest"));
        node.check_empty();
    }
}
