//! What a daemon tells of itself. `ringfeed status --json` prints it, so keys are never removed.

use ringfeed_plan::Dropped;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Status {
    pub pid: u32,
    pub version: String,
    pub state: State,
    pub workers: Vec<Worker>,
    pub memory: Memory,
    /// By all workers, the trainers' own too, since the start.
    pub samples_loaded: u64,
    pub trainers: Vec<Trainer>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum State {
    /// The daemon itself answered.
    #[default]
    Running,
    /// It is alive but did not answer; the rest is from its status page.
    Unresponsive,
    /// It has died; the rest is from its status page.
    Dead,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Worker {
    pub pid: u32,
    pub samples_loaded: u64,
    pub busy_seconds: f64,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Memory {
    pub budget_bytes: u64,
    pub used_bytes: u64,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Trainer {
    /// 0 for a process in another pid namespace.
    pub pid: u32,
    pub rank: u32,
    pub world_size: u32,
    pub job: String,
    /// `planned` or `windowed`; `relayed` for the torch drop-in; `opening` while the source is indexed.
    pub path: String,
    /// The workers that it brought.
    #[serde(default)]
    pub workers: Vec<Worker>,
    /// The position of the next batch that the trainer will be told of.
    pub epoch: u64,
    pub step: u64,
    pub slots_filling: usize,
    /// Ready for the trainer, or leased by it.
    pub slots_ready: usize,
    pub used_bytes: u64,
    pub samples_loaded: u64,
    /// Of the batches finished so far, prefetched ones too: the part of their elements that is
    /// padding, and this rank's share of the samples left out, by reason.
    pub padding_share: f64,
    pub dropped_by: Dropped,
    /// Samples that were skipped or lost to an error, and the keys of the latest bad ones.
    #[serde(default)]
    pub failed: u64,
    #[serde(default)]
    pub failed_keys: Vec<String>,
    /// Time that workers spent on this stream.
    pub load_seconds: f64,
    /// Time that the coordinator's threads spent on collation and padding.
    pub collate_seconds: f64,
}
