//! `ringfeed top`.

use ringfeed_protocol::socket::SocketPath;

use crate::support::{Result, SocketArg};
use crate::watching::{self, is_terminal};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    socket: SocketArg,
}

/// Returns the exit code.
pub fn run(args: Args) -> Result<u8> {
    let socket = SocketPath::find(args.socket.socket)?;
    if is_terminal() { watching::watch(socket) } else { watching::print_once(&socket).map(|()| 0) }
}
