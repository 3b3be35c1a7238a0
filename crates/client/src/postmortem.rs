//! Why a daemon died, as far as its trainer can tell.

use std::os::unix::net::UnixStream;

use nix::sys::socket::{getsockopt, sockopt::PeerCredentials};
use ringfeed_protocol::cgroup::OomWatch;

/// What must be noted while the daemon lives.
#[derive(Debug, Default)]
pub struct Postmortem(OomWatch);

impl Postmortem {
    /// For the daemon at the other end of `socket`. Of one in another pid namespace, whose cgroup
    /// cannot be found, the whole machine is watched.
    pub fn prepare(socket: &UnixStream) -> Postmortem {
        let pid = getsockopt(socket, PeerCredentials).map_or(0, |daemon| daemon.pid() as u32);
        Postmortem(OomWatch::of(pid))
    }

    /// Words to follow "has died"; none if the cause is not known.
    pub fn cause(&self) -> String {
        self.0.clone().blame().map(|cause| format!(", {cause}")).unwrap_or_default()
    }
}
