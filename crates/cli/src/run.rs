//! `ringfeed run`.

use std::ffi::OsString;
use std::net::SocketAddr;
use std::path::{self, PathBuf};

use ringfeed_coordinator::parse_address;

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
    /// Serve Prometheus metrics on this IP address and port, such as 127.0.0.1:9477 [default: off]
    #[arg(long, value_name = "ADDRESS", value_parser = parse_address)]
    metrics: Option<SocketAddr>,
    /// The program and its arguments. It finds the daemon through RINGFEED_SOCKET
    #[arg(last = true, required = true)]
    command: Vec<OsString>,
}

/// Returns the exit code.
pub fn run(args: Args, program: &Program) -> Result<u8> {
    let mut flags = Vec::from_iter(args.resources.flags().map(OsString::from));
    flags.extend(
        args.config.map(|file| OsString::from_iter(["--config=".into(), file.into_os_string()])),
    );
    flags.extend(args.metrics.map(|address| format!("--metrics={address}").into()));
    // The command may change its working directory.
    let socket = args.socket.map(path::absolute).transpose()?;
    supervise(program, socket, flags, &args.command)
}
