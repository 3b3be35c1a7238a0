//! `ringfeed run`.

use std::ffi::OsString;
use std::path::{self, PathBuf};

use crate::running::supervise;
use crate::support::{Program, Resources, Result};

#[derive(clap::Args)]
pub struct Args {
    /// A TOML file with a [daemon] table, and streams that trainers may ask for by name
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// The daemon's socket [default: a new one in /tmp]
    #[arg(long, value_name = "PATH")]
    socket: Option<PathBuf>,
    #[command(flatten)]
    resources: Resources,
    /// Serve Prometheus metrics at this address, such as 127.0.0.1:9477
    #[arg(long, value_name = "ADDRESS")]
    metrics: Option<OsString>,
    /// The program and its arguments. It finds the daemon through RINGFEED_SOCKET
    #[arg(last = true, required = true)]
    command: Vec<OsString>,
}

/// Returns the exit code.
pub fn run(args: Args, program: &Program) -> Result<u8> {
    let flag = |name: &str, value: OsString| OsString::from_iter([name.into(), value]);
    let mut flags = Vec::from_iter(args.resources.flags().map(OsString::from));
    flags.extend(args.config.map(|file| flag("--config=", file.into())));
    flags.extend(args.metrics.map(|address| flag("--metrics=", address)));
    // The command may change its working directory.
    let socket = args.socket.map(path::absolute).transpose()?;
    supervise(program, socket, flags, &args.command)
}
