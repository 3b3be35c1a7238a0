//! Telling how far an index is. The worker passes it on to the trainer that waits.

pub use ringfeed_protocol::progress::Meter;
