//! What the subcommands share.

pub mod control;
pub mod interrupt;
pub mod log;
mod output;
mod program;
mod scratch;
pub mod signals;

use std::path::PathBuf;

use ringfeed_coordinator::{MAX_WORKERS, check_memory};
use ringfeed_protocol::spec::parse_size;

pub use output::{complain, counted, kind_name, say, with_bar};
pub use program::{HirePython, NO_PYTHON, Program, Workers, pid_of, tie};
pub use scratch::ScratchDaemon;

pub type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error>>;

#[derive(clap::Args)]
pub struct SocketArg {
    /// The daemon's socket [default: $RINGFEED_SOCKET, else one for this user]
    #[arg(long, value_name = "PATH")]
    pub socket: Option<PathBuf>,
}

#[derive(clap::Args, Default)]
pub struct Resources {
    /// Worker processes [default: one for each core]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..=MAX_WORKERS as i64))]
    pub workers: Option<u16>,
    /// The budget for shared memory, such as 4GiB [default: a quarter of the RAM or the cgroup's limit]
    #[arg(long, value_name = "SIZE", value_parser = memory)]
    pub memory: Option<u64>,
}

impl Resources {
    /// The same, for `serve`.
    pub fn flags(&self) -> impl Iterator<Item = String> {
        let workers = self.workers.map(|count| format!("--workers={count}"));
        workers.into_iter().chain(self.memory.map(|bytes| format!("--memory={bytes}")))
    }
}

pub fn memory(text: &str) -> std::result::Result<u64, String> {
    parse_size(text).and_then(check_memory)
}
