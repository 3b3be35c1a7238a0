//! What a trainer asks of a daemon: at the start, and again whenever it has lost one.

use std::time::{Duration, Instant};

use ringfeed_protocol::message::Attach;
use ringfeed_protocol::socket::SocketPath;
use ringfeed_protocol::spec::Origin;

use crate::Error;
use crate::connection::{Connection, Miss, RETRY};
use crate::patience::Patience;

/// A stream is given up when it has lost its daemon this often, and for longer than the timeout,
/// with nothing delivered in between. It may be what kills them.
const MAX_BARREN_LOSSES: u32 = 3;

#[derive(Clone, Debug)]
pub struct Request {
    pub socket: SocketPath,
    pub attach: Attach,
    pub origin: Option<Origin>,
    pub timeout: Duration,
}

impl Request {
    /// Connects, and has `take` read the daemon's answer. Both are done again if the daemon goes
    /// away meanwhile. `lost` is why the connection before this one ended.
    pub fn make<T>(
        &self,
        mut lost: Option<Error>,
        patience: &mut Patience<'_>,
        mut take: impl FnMut(&mut Connection, &mut Patience<'_>) -> Result<T, Error>,
    ) -> Result<(Connection, T), Error> {
        let mut since = lost.is_some().then(Instant::now);
        loop {
            let left = self.timeout.saturating_sub(since.map_or(Duration::ZERO, |at| at.elapsed()));
            let opened = Connection::open(self.socket.clone(), self.attach.clone(), left, patience);
            let error = match (opened, &lost) {
                (Ok(mut connection), _) => {
                    connection.origin = self.origin.clone();
                    match take(&mut connection, patience) {
                        Ok(taken) => return Ok((connection, taken)),
                        Err(error) if connection.loss().is_some() => error,
                        Err(error) => return Err(error),
                    }
                }
                // On the default socket, `open` has tried again by itself.
                (Err(Miss::Left(error)), _) if lost.is_some() || self.socket.named => error,
                (Err(Miss::Failed(error)), Some(cause)) => {
                    return Err(Error::Daemon(format!("{cause}; and {error}")));
                }
                (Err(Miss::Left(error) | Miss::Failed(error)), _) => return Err(error),
            };
            if since.get_or_insert_with(Instant::now).elapsed() >= self.timeout {
                return Err(error);
            }
            lost = Some(error);
            std::thread::sleep(RETRY);
            patience.check()?;
        }
    }
}

/// The daemons that a stream has lost since anything was delivered.
#[derive(Clone, Copy, Debug, Default)]
pub struct Losses(Option<(u32, Instant)>);

impl Losses {
    pub fn clear(&mut self) {
        self.0 = None;
    }

    /// Counts one, and returns whether to attach again.
    pub fn add(&mut self, timeout: Duration) -> bool {
        let (count, since) = self.0.get_or_insert_with(|| (0, Instant::now()));
        *count += 1;
        *count < MAX_BARREN_LOSSES || since.elapsed() < timeout
    }
}
