//! Whatever a peer can send: bytes into a link, or messages into the core.

#![no_main]

// The daemon's own, since it aborts if this finds a job outside its segments.
#[path = "../../../crates/coordinator/src/daemon/collate.rs"]
mod collate;
mod daemon;
mod frames;
mod peers;

use ringfeed_coordinator::core;

/// What `collate` needs of the daemon.
mod helpers {
    pub struct Shared {
        pub memory: ringfeed_shm::Segment,
    }
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    match bytes.split_first() {
        Some((&kind @ ..32, rest)) => frames::run(kind, rest),
        Some((_, rest)) => daemon::run(&mut ringfeed_fuzz::Input::new(rest)),
        None => {}
    }
});
