//! What a rank gets with one worker, plenty of memory and no bad luck.

use std::collections::{BTreeMap, BTreeSet};

use ringfeed_protocol::message::{Attach, Delivery, FromTrainer, Progress, ToTrainer};

use super::node::{Node, ROOMY, Setup, View};
use super::promise::Promise::{NoEndlessWait, SameBytes};
use super::schedule::MAX_ROUNDS;

/// A step, and a chunk of it.
pub type Point = (u64, u64);

pub fn point(progress: Progress) -> Point {
    (progress.mark.step, progress.chunks)
}

/// One epoch.
#[derive(Default)]
pub struct Quiet {
    pub batches: BTreeMap<Point, View>,
    pub errors: BTreeSet<String>,
}

impl Quiet {
    pub fn run(setup: &Setup, attach: Attach, source: usize, epoch: u64, from: Progress) -> Quiet {
        let (sources, mut quiet, mut at) = (setup.sources.clone(), Quiet::default(), from);
        let setup =
            Setup { sources, workers: 1, budget: ROOMY, max_group: 512, bug: None, traces: false };
        let mut node = Node::new(setup, 0);
        let id = node.connect(attach, Some(source));
        for _ in 0..MAX_ROUNDS {
            let _ = node.round() || node.tick();
            let (ready, view) = match node.receive(id) {
                Some((ToTrainer::Ready(ready), view)) => (ready, view),
                Some((ToTrainer::Attached { .. }, _)) => {
                    node.send(id, FromTrainer::Seek { epoch, from });
                    continue;
                }
                Some((ToTrainer::Refused(why), _)) => {
                    SameBytes.broken(format_args!("quiet: {why}"))
                }
                _ => continue,
            };
            node.send(id, FromTrainer::Release(ready.lease));
            if ready.seeks == 0 {
                continue;
            }
            if let Delivery::Failed { failure, .. } = ready.delivery {
                quiet.errors.insert(failure.to_string());
            }
            quiet.batches.extend(view.map(|view| (point(at), view)));
            if ready.ends_epoch {
                return quiet;
            }
            at = ready.after;
        }
        NoEndlessWait.broken("a quiet run does not end")
    }
}
