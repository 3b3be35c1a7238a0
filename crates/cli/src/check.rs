//! `ringfeed check`.

use std::path::PathBuf;

use crate::checking;
use crate::support::{Program, Result};

#[derive(clap::Args)]
pub struct Args {
    /// A TOML job file
    file: PathBuf,
    /// The stream to check [default: all]
    stream: Option<String>,
}

pub fn run(args: Args, program: &Program) -> Result {
    checking::job(&args.file, args.stream.as_deref(), program)
}
