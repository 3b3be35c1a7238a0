//! `ringfeed worker`, which the daemon starts with a socket for its standard input. `check` does too.

use ringfeed_coordinator::EXIT_NO_DESCRIPTORS;
use ringfeed_protocol::link::LinkError;
use ringfeed_protocol::printable;
use ringfeed_protocol::spec::{Recipe, SpecError};
use ringfeed_worker::Sources;

use crate::support::{Result, say};

#[derive(clap::Args)]
pub struct Args {
    /// Pass over the files that cannot be indexed, and print a line about each
    #[arg(long)]
    bad_files: bool,
}

fn index_good_files(recipe: &Recipe) -> std::result::Result<Vec<u8>, SpecError> {
    ringfeed_data::tolerate_bad_files();
    let index = ringfeed_data::index(recipe);
    let told = ringfeed_data::bad_files().iter().try_for_each(|why| say(printable(why)));
    told.map_err(|error| recipe.source().error(error)).and(index)
}

pub fn run(args: Args) -> Result {
    let index = if args.bad_files { index_good_files } else { ringfeed_data::index };
    let sources = Sources { index, open: ringfeed_data::open };
    let socket = ringfeed_worker::enlist().map_err(LinkError::from);
    match socket.and_then(|socket| ringfeed_worker::run(socket, sources)) {
        Err(LinkError::NoDescriptors) => std::process::exit(EXIT_NO_DESCRIPTORS),
        other => other.map_err(|error| format!("worker: {error}").into()),
    }
}
