//! `ringfeed._native`: the client and the command, for the Python package to wrap.

mod arrays;
mod dlpack;
mod errors;
mod keys;
mod loader;
mod op;
mod parcel;
mod patience;
mod relay;
mod rings;
mod seat;
mod sponsor;

use std::ffi::OsString;

use pyo3::prelude::*;

/// Runs the `ringfeed` command, and returns its exit code.
#[pyfunction]
fn main(py: Python<'_>, args: Vec<OsString>, program: Vec<OsString>) -> u8 {
    py.detach(|| ringfeed_cli::main(args, program))
}

/// Sets the words with which loaders run the `ringfeed` command to start a daemon.
#[pyfunction]
fn set_program(words: Vec<OsString>) {
    ringfeed::internal::set_program(words);
}

#[pymodule]
mod _native {
    #[pymodule_export]
    use super::{
        arrays::{to_dlpack, token_mask},
        errors::{DaemonError, Error, SampleError, SpecError},
        keys::{key, shuffled},
        loader::{Loop, Spec, Stream},
        main,
        op::run_ops,
        relay::{Lost, Relay},
        rings::{Ring, ring_at},
        seat::Seat,
        set_program,
        sponsor::{Sponsor, adopt_orphans, die_with_parent},
    };

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");
}
