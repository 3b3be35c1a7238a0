//! `ringfeed stop`.

use ringfeed_protocol::socket::SocketPath;

use crate::support::{Result, SocketArg, control};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    socket: SocketArg,
}

pub fn run(args: Args) -> Result {
    control::stop(&SocketPath::find(args.socket.socket)?)
}
