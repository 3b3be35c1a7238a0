//! `ringfeed worker`, which the daemon starts with a socket for its standard input.

use ringfeed_worker::Sources;

use crate::support::Result;

pub fn run() -> Result {
    let sources = Sources { index: ringfeed_data::index, open: ringfeed_data::open };
    ringfeed_worker::run(ringfeed_worker::enlist()?, sources)
        .map_err(|error| format!("worker: {error}").into())
}
