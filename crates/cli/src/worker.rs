//! `ringfeed worker`, which the daemon starts with a socket for its standard input.

use ringfeed_coordinator::EXIT_NO_DESCRIPTORS;
use ringfeed_protocol::link::LinkError;
use ringfeed_worker::Sources;

use crate::support::Result;

pub fn run() -> Result {
    let sources = Sources { index: ringfeed_data::index, open: ringfeed_data::open };
    let socket = ringfeed_worker::enlist().map_err(LinkError::from);
    match socket.and_then(|socket| ringfeed_worker::run(socket, sources)) {
        Err(LinkError::NoDescriptors) => std::process::exit(EXIT_NO_DESCRIPTORS),
        other => other.map_err(|error| format!("worker: {error}").into()),
    }
}
