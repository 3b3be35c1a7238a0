//! `ringfeed serve`.

use std::path::PathBuf;

use ringfeed_coordinator::{Config, Options};

use crate::support::{Program, Resources, Result, SocketArg};

#[derive(clap::Args)]
pub struct Args {
    /// A TOML file with a [daemon] table, and streams that trainers may ask for by name
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    #[command(flatten)]
    socket: SocketArg,
    #[command(flatten)]
    resources: Resources,
}

pub fn run(args: Args, program: &Program) -> Result {
    let config = Config::new(Options {
        config: args.config,
        socket: args.socket.socket,
        workers: args.resources.workers.map(usize::from),
        memory: args.resources.memory,
    })?;
    Ok(ringfeed_coordinator::serve(config, program.words("worker"))?)
}
