//! A daemon of a command's own, which leaves any other daemon alone.

use std::path::Path;
use std::process::{Child, Command};
use std::time::Duration;

use nix::sys::signal::{Signal, kill};
use ringfeed_protocol::socket::SocketPath;
use ringfeed_protocol::status::Status;
use tempfile::TempDir;

use super::{Program, Resources, Result, control, interrupt, pid_of};

/// Stops when it is dropped.
pub struct ScratchDaemon {
    process: Child,
    socket: SocketPath,
    _folder: TempDir,
}

impl ScratchDaemon {
    /// Returns when the daemon listens. `adjust` may add to its command.
    pub fn start(
        program: &Program,
        resources: &Resources,
        adjust: impl FnOnce(&mut Command),
    ) -> Result<ScratchDaemon> {
        // Not under TMPDIR, which on clusters is often too long for a socket's path.
        let folder = tempfile::Builder::new().prefix("ringfeed-").tempdir_in("/tmp")?;
        let socket = SocketPath::find(Some(folder.path().join("socket")))?;
        let mut command = program.child("serve");
        command.arg("--socket").arg(socket.path()).args(resources.flags());
        command.env("RINGFEED_LOG", std::env::var_os("RINGFEED_LOG").unwrap_or("error".into()));
        adjust(&mut command);
        let mut daemon = ScratchDaemon { process: command.spawn()?, socket, _folder: folder };
        while daemon.socket.connect().is_err() {
            interrupt::check()?;
            if let Some(end) = daemon.process.try_wait()? {
                return Err(format!("the daemon did not start ({end})").into());
            }
            std::thread::sleep(Duration::from_millis(2));
        }
        Ok(daemon)
    }

    pub fn socket(&self) -> &Path {
        self.socket.path()
    }

    pub fn status(&self) -> Result<Status> {
        Ok(control::status(&self.socket)?.0)
    }
}

impl Drop for ScratchDaemon {
    fn drop(&mut self) {
        // Once the process has been reaped, its pid may be another's.
        if matches!(self.process.try_wait(), Ok(None)) {
            let _ = kill(pid_of(&self.process), Signal::SIGTERM);
            let _ = self.process.wait();
        }
    }
}
