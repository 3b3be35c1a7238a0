//! One of the demo's trainers: an ordinary user of the `ringfeed` crate, which reports what it gets
//! as lines of JSON.

use std::path::PathBuf;

use ringfeed::{Loader, Spec};
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::support::{Result, say};

pub const WORLD_SIZE: u32 = 2;

/// Keeps the demo short on a whole dataset.
const MAX_STEPS: u64 = 100;

#[derive(clap::Args)]
pub struct Args {
    rank: u32,
    epochs: u64,
    socket: PathBuf,
    folder: String,
}

#[derive(Serialize, Deserialize)]
pub enum Report {
    Refused(String),
    Note(String),
    Started { batches: u64, whole: bool },
    Batch { epoch: u64, indices: Vec<u64> },
    Failed(String),
    Finished { copied: u64 },
}

fn report(report: &Report) -> Result {
    say(serde_json::to_string(report)?)
}

pub fn run(args: Args) -> Result {
    let spec = Spec::from_value(&json!({
        "source": { "kind": "image_folder", "path": args.folder },
        "shuffle": true,
        "ops": [
            { "op": "decode_image" },
            { "op": "random_resized_crop", "size": 224 },
            { "op": "random_hflip" },
        ],
        "batch": { "size": 32 },
    }))?;
    let builder = Loader::builder(spec).rank(args.rank, WORLD_SIZE).socket(args.socket);
    let mut loader = match builder.connect() {
        Ok(loader) => loader,
        Err(error) => return report(&Report::Refused(error.to_string())),
    };
    if args.rank == 0 {
        loader.warnings().iter().try_for_each(|note| report(&Report::Note(note.clone())))?;
    }
    let steps = loader.steps(0).unwrap_or(u64::MAX);
    report(&Report::Started {
        batches: args.epochs * steps.min(MAX_STEPS),
        whole: steps <= MAX_STEPS,
    })?;
    for _ in 0..args.epochs {
        for batch in loader.next_epoch().take(MAX_STEPS as usize) {
            match batch {
                Ok(batch) => {
                    // A model would run on this view of shared memory.
                    batch.array::<u8>("image")?;
                    report(&Report::Batch {
                        epoch: batch.epoch(),
                        indices: batch.indices().into(),
                    })?;
                }
                Err(error) => report(&Report::Failed(error.to_string()))?,
            }
        }
    }
    report(&Report::Finished { copied: loader.stats().copied_batches })
}
