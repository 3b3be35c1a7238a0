//! What holds a stream's trainers back, and what to try.

use ringfeed_protocol::status::{self, Status};

use super::reading::{COLLATION, Reading, Stream, Trainer, UNDIVIDED, ratio};
use super::text::percent;
use crate::support::counted;

/// A trainer that sleeps for this share of its time is short of data.
pub const WAITING: f64 = 0.05;
/// Workers, or a thread that collates, have no time to spare from here up.
const SATURATED: f64 = 0.75;
/// A ring has this many slots at least, unless the spec or the budget says otherwise.
const USUAL_SLOTS: usize = 4;
/// The budget keeps room for up to this many ranks of a job, and keeps one part in this many free.
const RANKS_PER_NODE: usize = 8;
const RESERVE: u64 = 8;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Bottleneck {
    Opening,
    Paused,
    Trainers,
    Partner,
    Stalled,
    Collation,
    Neighbours,
    Reading,
    Ops,
    OwnWorkers,
    Memory,
    Bursts,
}

pub struct Verdict {
    pub bottleneck: Bottleneck,
    pub why: String,
    /// Empty where there is nothing to gain.
    pub advice: &'static str,
}

/// Whether it is the budget that keeps the ring short.
fn is_cramped(trainer: &status::Trainer, status: &Status) -> bool {
    let status::Memory { budget_bytes: budget, used_bytes: used } = status.memory;
    let trainer = status.trainers.iter().find(|it| it.id == trainer.feed).unwrap_or(trainer);
    let slot = trainer.used_bytes / trainer.slots.max(1) as u64;
    let claimants = status.trainers.len().max(RANKS_PER_NODE.min(trainer.world_size as usize));
    let has_its_part = trainer.used_bytes.saturating_add(slot) > budget / claimants as u64;
    let spare = budget.saturating_sub(used).saturating_sub(slot.max(budget / RESERVE));
    trainer.slots < USUAL_SLOTS && (has_its_part || spare < slot)
}

fn find(stream: &Stream<'_>, reading: &Reading<'_>) -> (Bottleneck, String) {
    let trainer = stream.neediest();
    let pool = trainer.own.unwrap_or(reading.pool);
    let busy = percent(pool.busy);
    let waits = match stream.trainers.iter().filter(|it| it.waits >= WAITING).count() {
        1 => format!("A trainer waits {} of its time", percent(trainer.waits)),
        count => format!("{count} trainers wait up to {} of their time", percent(trainer.waits)),
    };
    let part = ratio(stream.loading, pool.busy * pool.workers as f64);
    let stages = stream.stages.iter().filter(|(name, _)| *name != COLLATION);
    let stage = stages.max_by(|a, b| a.1.total_cmp(&b.1)).filter(|(name, _)| *name != UNDIVIDED);
    let mostly = stage.map_or(String::new(), |(name, time)| {
        let name = if *name == "source" { "reading the source" } else { name };
        format!("; {} of the loading is {name}", percent(ratio(*time, stream.loading)))
    });
    let workers = format!("{waits}, with {} {busy} busy{mostly}.", counted(pool.workers, "worker"));

    let is_in_the_way = |it: &&Trainer<'_>| {
        let is_full = it.status.slots_ready >= it.status.slots.max(1);
        it.status.feed == trainer.status.feed
            && is_full
            && it.waits < WAITING
            && pool.busy < SATURATED
    };

    if trainer.status.path == "opening" {
        (Bottleneck::Opening, "Opening the source. It is being listed and indexed.".into())
    } else if trainer.waits < WAITING && stream.trainers.iter().all(|it| it.rate == 0.0) {
        (Bottleneck::Paused, "Not the data. No batch is being taken or waited for.".into())
    } else if trainer.waits < WAITING {
        (Bottleneck::Trainers, "Not the data. Batches are ready before they are wanted.".into())
    } else if let Some(partner) = stream.trainers.iter().find(is_in_the_way) {
        let pid = partner.status.pid;
        (Bottleneck::Partner, format!("Another job. {waits} for process {pid}, which shares."))
    } else if trainer.own.is_none() && pool.busy >= SATURATED && part < 0.5 {
        let others = percent(1.0 - part);
        (
            Bottleneck::Neighbours,
            format!("Other streams. {waits}, and they take {others} of the workers' time."),
        )
    } else if stream.rate == 0.0 && trainer.rate == 0.0 {
        (Bottleneck::Stalled, format!("Loading has stalled. {waits}, and no sample has arrived."))
    } else if pool.busy >= SATURATED {
        match stage {
            Some(("source", _)) => (Bottleneck::Reading, format!("Reading the data. {workers}")),
            _ if trainer.own.is_some() => {
                (Bottleneck::OwnWorkers, format!("The trainer's own workers. {workers}"))
            }
            _ => (Bottleneck::Ops, format!("The workers. {workers}")),
        }
    } else if is_cramped(trainer.status, reading.status) {
        let slots = counted(trainer.status.slots, "slot");
        (Bottleneck::Memory, format!("Memory. {waits}, and the budget leaves its ring {slots}."))
    } else if stream.collating >= SATURATED && stream.collating > stream.loading {
        (
            Bottleneck::Collation,
            format!(
                "Collation. {waits}, and copying samples into batches takes longer than loading them."
            ),
        )
    } else {
        (
            Bottleneck::Bursts,
            format!("Uneven loading. {waits}, though the workers are only {busy} busy."),
        )
    }
}

impl Verdict {
    pub fn new(stream: &Stream<'_>, reading: &Reading<'_>) -> Verdict {
        let (bottleneck, why) = find(stream, reading);
        let is_drop_in = stream.neediest().status.path == "relayed";
        let advice = match bottleneck {
            Bottleneck::Paused | Bottleneck::Trainers => "",
            Bottleneck::Opening => "`ringfeed check` builds the indexes before a job starts.",
            Bottleneck::Partner => "`on_lag = \"detach\"` in that job, or close its unread loader.",
            Bottleneck::Stalled => {
                "Check the storage, and the daemon's log. A worker that hangs is replaced after \
                 `hang_seconds`."
            }
            Bottleneck::Collation => {
                "Shapes that are known before loading need no copy: a fixed size, or `lengths = \
                 \"index\"` with padding on the first axis."
            }
            Bottleneck::Neighbours => {
                "More cores for --workers, or `share = true` in jobs that have the same spec."
            }
            Bottleneck::Reading => {
                "`cache`, a local copy of the data, or more --workers than cores if they wait for \
                 the storage."
            }
            Bottleneck::Ops => {
                "More cores for --workers, `cache` for the ops before the first random one, or \
                 cheaper ops."
            }
            Bottleneck::OwnWorkers if is_drop_in => {
                "A larger `num_workers` if cores are free, or a spec with built-in ops."
            }
            Bottleneck::OwnWorkers => {
                "More `workers` in the spec if cores are free, or built-in ops."
            }
            Bottleneck::Memory => "A larger --memory, or smaller batches.",
            Bottleneck::Bursts if is_drop_in => {
                "A larger `prefetch_factor`, and `persistent_workers` if epochs are short."
            }
            Bottleneck::Bursts => {
                "A larger `prefetch`, or larger batches. Check that other processes leave cores free."
            }
        };
        Verdict { bottleneck, why, advice }
    }

    /// Whether trainers would be faster with a faster loader.
    pub fn is_bad(&self) -> bool {
        !matches!(self.bottleneck, Bottleneck::Paused | Bottleneck::Trainers)
    }
}
