//! `ringfeed peek`.

use std::path::PathBuf;

use crate::peeking::{self, Place};
use crate::support::{Program, Result};

#[derive(clap::Args)]
pub struct Args {
    /// A TOML job file
    file: PathBuf,
    /// The stream to look into [default: the only one]
    stream: Option<String>,
    #[arg(long, value_name = "E", default_value_t = 0)]
    epoch: u64,
    /// The step in that epoch, from 0
    #[arg(long, value_name = "N", default_value_t = 0)]
    step: u64,
    /// The rank whose batch it is
    #[arg(long, value_name = "R", default_value_t = 0)]
    rank: u32,
    #[arg(long, value_name = "W", default_value_t = 1)]
    world_size: u32,
    /// Write a contact sheet of the batch's images
    #[arg(long, value_name = "OUT")]
    png: Option<PathBuf>,
}

pub fn run(args: Args, program: &Program) -> Result {
    let Args { file, stream, epoch, step, rank, world_size, png } = args;
    let place = Place { epoch, step, rank, world_size };
    peeking::show(&file, stream.as_deref(), place, png.as_deref(), program)
}
