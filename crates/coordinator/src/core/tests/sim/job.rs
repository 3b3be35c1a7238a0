//! A training job: its spec, and the account of its samples over all ranks and world sizes.

use std::collections::BTreeSet;

use ringfeed_protocol::message::{Attach, Progress, SpecText};
use serde_json::{Value, json};

use super::chance::Chance;
use super::promise::Promise::Accounted;
use super::source::{Form, LONGEST, Source};

/// A job trains for this many.
pub const EPOCHS: u64 = 2;

/// An epoch, and a place in it.
pub type Position = (u64, Progress);

/// What one item of an epoch did with its samples.
#[derive(Debug)]
pub struct Entry {
    pub epoch: u64,
    pub next: Position,
    pub rows: Vec<(u32, u64)>,
    /// Delivered, dropped, skipped, or lost with a batch.
    pub counted: u64,
    /// A sample that failed in a window. A resume that reads it again raises its error again.
    pub raised: Option<String>,
}

#[derive(Debug)]
pub struct Job {
    pub id: usize,
    pub source: usize,
    spec: Value,
    pub world_size: u32,
    /// Where it took its present world size, and its ranks' items before that.
    pub origin: Position,
    pub past: Vec<Entry>,
}

fn batch(source: &Source, chance: &mut Chance) -> Value {
    let (unit, is_flat) = (source.unit, source.form != Form::Inner);
    let (size, window) = (chance.within(1..=6), chance.within(3..=20));
    let mut batch = match chance.within(0..=3) {
        0 => json!({
            "max_elements": unit * chance.within(8..=50),
            "min_elements": chance.one_in(2).then(|| unit * chance.within(1..=8)),
            "outliers": chance.pick(&["keep", "drop"]),
            "last": chance.pick(&["keep", "drop"]),
            "window": window,
            "key": "x",
        }),
        1 if is_flat => {
            let overlong = chance.pick(&["error", "split", "truncate"]);
            let least = if overlong == "error" { LONGEST } else { 4 };
            json!({
                "pack": unit * chance.within(least..=20),
                "size": size.div_ceil(2),
                "overlong": overlong,
                "last": chance.pick(&["keep", "drop", "pad"]),
                "window": window,
                "key": "x",
            })
        }
        _ => json!({
            "size": size,
            "last": chance.pick(&["keep", "drop", "pad"]),
            "key": chance.one_in(3).then_some("x"),
            "axis": chance.one_in(8).then_some("last"),
        }),
    };
    batch["pad"] = json!({ "x": -1 });
    batch["lengths"] = chance.pick(&["index", "index", "on_load"]).into();
    batch["sizes"] = json!(chance.one_in(4).then_some([1, 2]));
    batch["accumulate"] = json!(chance.one_in(4).then_some(3));
    if is_flat && batch["axis"].is_null() && chance.one_in(10) {
        (batch["format"], batch["key"]) = ("hf".into(), "x".into());
    }
    batch
}

impl Job {
    pub fn new(at: usize, source: &Source, chance: &mut Chance) -> Job {
        let batch = batch(source, chance);
        let steps = chance.one_in(4).then(|| chance.within(1..=12));
        let may_shard =
            steps.is_some() && batch["sizes"].is_null() && batch["accumulate"].is_null();
        let spec = json!({
            "source": { "job": at },
            "ops": chance.one_in(4).then(|| json!([{ "op": "python" }])),
            "shuffle": !chance.one_in(3),
            "seed": chance.word(),
            "steps_per_epoch": steps,
            "shard": (may_shard && chance.one_in(3)).then_some("rank"),
            "even": !chance.one_in(4),
            "prefetch": (!chance.one_in(12)).then(|| chance.within(1..=5)),
            "hang_seconds": chance.pick(&[0.2, 1.0]),
            "on_error": chance.pick(&["fail", "skip"]),
            "share": chance.one_in(2),
            "on_lag": chance.pick(&["detach", "detach", "wait"]),
            "cache": chance.pick(&[0, 0, 40_000, 1 << 30]),
            "batch": batch,
        });
        let world_size = chance.pick(&[1, 1, 2, 3]);
        Job { id: at, source: at, spec, world_size, origin: Position::default(), past: Vec::new() }
    }

    /// Another job with the same spec.
    pub fn twin(&self, id: usize) -> Job {
        Job { id, spec: self.spec.clone(), past: Vec::new(), ..*self }
    }

    pub fn shares(&self) -> bool {
        self.spec["share"] == true
    }

    pub fn skips(&self) -> bool {
        self.spec["on_error"] == "skip"
    }

    pub fn can_change_size(&self) -> bool {
        self.spec["shard"].is_null()
    }

    pub fn attach(&self, rank: u32) -> Attach {
        self.attach_with(&self.spec, rank)
    }

    /// The same for a quiet run. Where no sample fails, the path must make no difference either.
    pub fn attach_quietly(&self, rank: u32, source: &Source) -> Attach {
        let mut spec = self.spec.clone();
        (spec["prefetch"], spec["share"], spec["cache"]) = (1.into(), false.into(), 0.into());
        if !source.can_fail() {
            spec["batch"]["lengths"] = "index".into();
        }
        self.attach_with(&spec, rank)
    }

    fn attach_with(&self, spec: &Value, rank: u32) -> Attach {
        let spec = SpecText::Json { text: spec.to_string(), base: "/".into() };
        Attach {
            spec,
            rank,
            world_size: self.world_size,
            job: self.id.to_string(),
            numa_node: None,
        }
    }

    /// `present` are the items of all its ranks, which have finished `epoch`.
    pub fn audit<'a>(
        &'a self,
        epoch: u64,
        source: &Source,
        present: impl Iterator<Item = &'a Entry>,
    ) {
        let entries: Vec<_> =
            self.past.iter().chain(present).filter(|e| e.epoch == epoch).collect();
        let counted: u64 = entries.iter().map(|entry| entry.counted).sum();
        let raised: Vec<_> = entries.iter().filter_map(|entry| entry.raised.as_ref()).collect();
        let least = counted + BTreeSet::from_iter(&raised).len() as u64;
        let (cycles, len) = (!self.spec["steps_per_epoch"].is_null(), source.len());
        // A mix and a source that starts again may use a sample more than once.
        let repeats = cycles || source.second.is_some();
        let most = if repeats { counted + raised.len() as u64 } else { least };
        Accounted.needs(
            len <= most && (least <= len || cycles),
            format_args!("epoch {epoch} of job {} counts {least} of {len} samples", self.id),
        );
        if !repeats && self.spec["batch"]["overlong"] != "split" {
            let mut seen = BTreeSet::new();
            for row in entries.iter().flat_map(|entry| &entry.rows) {
                Accounted
                    .needs(seen.insert(row), format_args!("{row:?} came twice in epoch {epoch}"));
            }
        }
    }
}
