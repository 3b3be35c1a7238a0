//! The keys of a stream.

use std::path::PathBuf;
use std::time::Duration;

use ringfeed_array::{Field, Number};
use ringfeed_plan::{MAX_BLOCKS, Rules};
use serde_json::Value;

use super::fields::FieldKeys;
use super::{Entry, Key, LayoutKeys, LengthsWanted, Recipe, SpecError, Table, batch};

/// The most slots that a ring may have.
pub const MAX_PREFETCH: usize = 1024;

/// With the largest batches, an epoch's positions then still fit in 64 bits.
const MAX_STEPS: u64 = (1 << 40) - 1;

const DEFAULT_HANG_LIMIT: Duration = Duration::from_secs(600);

const KEYS: &[&str] = &[
    "source",
    "ops",
    "batch",
    "shuffle",
    "seed",
    "shuffle_blocks",
    "select",
    "steps_per_epoch",
    "even",
    "shard",
    "prefetch",
    "hang_seconds",
    "on_error",
    "max_errors",
    "share",
    "on_lag",
    "cache",
];

/// A stream's spec, checked as far as is possible without opening its data.
#[derive(Clone, Debug, PartialEq)]
pub struct StreamSpec {
    pub recipe: Recipe,
    pub prefetch: Option<usize>,
    /// A worker that takes longer over one task is replaced.
    pub hang_limit: Duration,
    /// With `on_error = "skip"`: how many samples an epoch may skip.
    pub max_skips: Option<u64>,
    /// `lengths = "on_load"`: take the windowed path even where shapes are known.
    pub on_load: bool,
    pub rules: Rules,
    /// `shard = "rank"`: each rank batches its own part of the source.
    pub shard_by_rank: bool,
    /// `axis = "last"`.
    pub batch_last: bool,
    /// `format = "hf"`.
    pub hf: bool,
    /// `on_lag = "wait"`.
    pub is_waited_for: bool,
    fields: FieldKeys,
}

impl StreamSpec {
    pub fn parse(spec: &Value, base: PathBuf) -> Result<StreamSpec, SpecError> {
        let stream = Entry { key: Key::default(), value: spec }.table()?;
        stream.allow(KEYS)?;
        stream.require("source")?;
        let batch = stream.require("batch")?.table()?;
        let rules = batch::rules(&batch)?;
        let fields = FieldKeys::parse(&batch)?;
        let lengths = [("index", false), ("on_load", true)];
        let on_load = batch.or("lengths", false, |word| word.choice(&lengths))?;
        let wanted = match &fields.key {
            _ if on_load => LengthsWanted::None,
            None if fields.key_needed_by.is_none() => LengthsWanted::IfKnown,
            name => LengthsWanted::Key(name.clone()),
        };
        let recipe = Recipe::parse(&stream, wanted, base)?;
        let rules = Rules {
            even: stream.or("even", true, Entry::bool)?,
            shuffle: stream.or("shuffle", false, Entry::bool)?.then_some(recipe.seed()),
            steps_per_epoch: stream.maybe("steps_per_epoch", |n| n.int(1..=MAX_STEPS))?,
            concat: fields.key_concat(),
            ..rules
        };
        Ok(StreamSpec {
            recipe,
            prefetch: stream.maybe("prefetch", |n| n.int(1..=MAX_PREFETCH))?,
            hang_limit: stream.or("hang_seconds", DEFAULT_HANG_LIMIT, seconds)?,
            max_skips: max_skips(&stream)?,
            on_load,
            shard_by_rank: shard_by_rank(&stream, &rules)?,
            batch_last: batch::is_batch_last(&batch)?,
            hf: batch.or("format", false, |word| word.choice(&[("hf", true)]))?,
            is_waited_for: stream
                .or("on_lag", false, |word| word.choice(&[("detach", false), ("wait", true)]))?,
            rules,
            fields,
        })
    }

    /// What the batch keys mean for `fields`, which are those after the ops.
    pub fn layout_keys(&self, fields: &[Field]) -> Result<LayoutKeys, SpecError> {
        self.fields.resolve(fields, &self.rules, self.hf)
    }
}

fn max_skips(stream: &Table<'_>) -> Result<Option<u64>, SpecError> {
    let skips =
        stream.or("on_error", false, |word| word.choice(&[("fail", false), ("skip", true)]))?;
    match (skips, stream.maybe("max_errors", |count| count.int(0..=u64::MAX))?) {
        (false, Some(1..)) => {
            Err(stream.key.child("max_errors").error("this needs on_error = \"skip\""))
        }
        (_, most) => Ok(skips.then_some(most.unwrap_or(u64::MAX))),
    }
}

fn seconds(entry: &Entry<'_>) -> Result<Duration, SpecError> {
    let seconds = match entry.number() {
        Ok(Number::Int(whole)) if entry.value.is_number() => whole as f64,
        Ok(Number::Float(seconds)) => seconds,
        _ => f64::NAN,
    };
    let time = Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX);
    (seconds > 0.0).then_some(time).ok_or_else(|| entry.expected("more than 0 seconds, or inf"))
}

/// `None` leaves the choice to the source.
pub(super) fn shuffle_blocks(stream: &Table<'_>) -> Result<Option<u64>, SpecError> {
    let run = stream.maybe("shuffle_blocks", |run| run.int(0..=MAX_BLOCKS))?;
    match (stream.or("shuffle", false, Entry::bool)?, run) {
        (true, run) => Ok(run),
        (false, None | Some(0)) => Ok(Some(0)),
        _ => Err(stream.key.child("shuffle_blocks").error("this needs shuffle = true")),
    }
}

fn shard_by_rank(stream: &Table<'_>, rules: &Rules) -> Result<bool, SpecError> {
    if !stream.or("shard", false, |word| word.choice(&[("batch", false), ("rank", true)]))? {
        return Ok(false);
    }
    let why = if rules.steps_per_epoch.is_none() {
        "needs steps_per_epoch, or the ranks would run out at different steps"
    } else if rules.chunks.is_some() {
        "cannot go with batch.sizes or batch.rules: a rank cannot know the others' chunks"
    } else if rules.accumulate > 1 {
        "cannot go with batch.accumulate: a rank cannot know the others' step_elements"
    } else {
        return Ok(true);
    };
    Err(stream.key.child("shard").error(format!("\"rank\" {why}")))
}
