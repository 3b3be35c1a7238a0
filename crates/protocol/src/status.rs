//! What a daemon tells of itself. `ringfeed status --json` prints it, so keys are never removed.

use ringfeed_plan::Dropped;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Status {
    pub pid: u32,
    pub version: String,
    pub state: State,
    pub workers: Vec<Worker>,
    pub memory: Memory,
    /// By all workers, the trainers' own too, since the start.
    pub samples_loaded: u64,
    pub trainers: Vec<Trainer>,
    pub caches: Vec<Cache>,
    pub uptime_seconds: f64,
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
    /// Where it is pinned, on a machine with several nodes.
    pub numa_node: Option<u32>,
}

/// The samples that are kept for one source and its leading ops.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Cache {
    /// Never reused by this daemon.
    pub id: u64,
    /// The `stream` of the trainer that made it.
    pub stream: String,
    pub trainers: usize,
    /// Its part of `memory.used_bytes`.
    pub used_bytes: u64,
    /// Samples that came from it, and those that had to be loaded.
    pub hits: u64,
    pub misses: u64,
}

/// Reading from the source, the cache, or one op or fused run of ops.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Stage {
    pub name: String,
    pub seconds: f64,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Memory {
    pub budget_bytes: u64,
    pub used_bytes: u64,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Trainer {
    /// Of this loader's attachment. Never reused by this daemon.
    pub id: u64,
    /// The stream's name in the daemon's config, or else its source's kind and path.
    pub stream: String,
    /// 0 for a process in another pid namespace.
    pub pid: u32,
    pub rank: u32,
    pub world_size: u32,
    pub job: String,
    /// `planned` or `windowed`; `relayed` for the torch drop-in; `opening` while the source is indexed.
    pub path: String,
    /// The workers that it brought.
    pub workers: Vec<Worker>,
    /// The position of the next batch that the trainer will be told of.
    pub epoch: u64,
    pub step: u64,
    /// How many slots its ring has when it is full.
    pub slots: usize,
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
    pub failed: u64,
    pub failed_keys: Vec<String>,
    /// Time that workers spent on this stream.
    pub load_seconds: f64,
    /// Time that the coordinator's threads spent on collation and padding.
    pub collate_seconds: f64,
    /// How `load_seconds` divides, going by timed tasks. It is empty for the torch drop-in.
    pub stages: Vec<Stage>,
    /// Prefetched ones count too.
    pub batches_sent: u64,
    pub samples_sent: u64,
    pub attached_seconds: f64,
    /// Time that it has slept for lack of a batch, a sleep under way included.
    pub wait_seconds: f64,
    /// The `id` under which its batches are loaded, and the workers' time is counted. That is its
    /// own, unless it has `share = true`.
    pub feed: u64,
    /// That of its GPU, on a machine with several nodes.
    pub numa_node: Option<u32>,
}
