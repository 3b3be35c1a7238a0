//! `ringfeed serve`.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use ringfeed_coordinator::{Options, parse_address};

use crate::support::{Program, Resources, Result, SocketArg};

#[derive(clap::Args)]
pub struct Args {
    /// A TOML file with a [daemon] table, and streams that trainers may ask for by name; SIGHUP
    /// reloads the streams
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    #[command(flatten)]
    socket: SocketArg,
    #[command(flatten)]
    resources: Resources,
    /// Leave after this long without a trainer [default: never]
    #[arg(long, value_name = "SECONDS", value_parser = seconds)]
    idle: Option<Duration>,
    /// Serve Prometheus metrics on this IP address and port, such as 127.0.0.1:9477 [default: off]
    #[arg(long, value_name = "ADDRESS", value_parser = parse_address)]
    metrics: Option<SocketAddr>,
    /// Standard error is a file opened for reading and appending, to be kept short
    #[arg(long, hide = true)]
    pub trim_log: bool,
}

/// Zero is refused: the daemon would leave before its first trainer could attach.
pub fn seconds(text: &str) -> std::result::Result<Duration, String> {
    let seconds = text.parse().ok().filter(|&seconds| seconds > 0);
    seconds.map(Duration::from_secs).ok_or("give a whole number of seconds, 1 or more".into())
}

pub fn run(args: Args, program: &Program) -> Result {
    let flags = Options {
        config: args.config,
        socket: args.socket.socket,
        workers: args.resources.workers.map(usize::from),
        memory: args.resources.memory,
        idle: args.idle,
        metrics: args.metrics,
    };
    Ok(ringfeed_coordinator::serve(flags, program.words("worker"))?)
}
