//! `ringfeed._native`: the client and the command, for the Python package to wrap.

mod arrays;
mod command;
mod dlpack;
mod errors;
mod keys;
mod loader;
mod ndarray;
mod op;
mod parcel;
mod patience;
mod relay;
mod rings;
mod seat;
mod sponsor;

use std::ffi::OsString;

use pyo3::prelude::*;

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
        command::main,
        errors::{DaemonError, Error, SampleError, SpecError},
        keys::{key, shuffled},
        loader::{Loop, Spec, Stream},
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
