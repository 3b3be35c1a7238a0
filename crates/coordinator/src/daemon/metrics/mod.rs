//! Prometheus metrics. A thread of its own talks to the clients and writes the text, so all that the
//! event loop does for a scrape is to hand over its status.

mod http;
mod text;

use std::io;
use std::net::{SocketAddr, TcpListener};
use std::os::fd::AsRawFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use crossbeam::channel::{Sender, bounded};
use nix::sys::epoll::Epoll;
use nix::sys::eventfd::EventFd;
use nix::sys::socket::{Shutdown, shutdown};
use ringfeed_protocol::status::Status;

use super::bell::bell;
use super::report::signed;
use super::{Daemon, Token};
use text::Exposition;

/// However many scrapes come, the event loop is asked no more often than this.
const MIN_INTERVAL: Duration = Duration::from_millis(50);
const TIME_TO_ANSWER: Duration = Duration::from_secs(3);

struct Snapshot {
    status: Status,
    reload_failed: bool,
}

pub struct Metrics {
    port: TcpListener,
    bell: Arc<EventFd>,
    snapshots: Sender<Snapshot>,
}

pub fn bind(address: SocketAddr) -> Result<TcpListener, String> {
    TcpListener::bind(address)
        .map_err(|error| format!("cannot serve metrics on {address}: {error}"))
}

impl Metrics {
    pub fn start(port: TcpListener, epoll: &Epoll) -> io::Result<Metrics> {
        let bell = bell()?;
        Token::Scrape.watch(epoll, &*bell)?;
        port.set_nonblocking(true)?;
        let (snapshots, answers) = bounded(1);
        let (listener, rope) = (port.try_clone()?, Arc::clone(&bell));
        let (mut exposition, mut not_before) = (Exposition::default(), Instant::now());
        let page = move || {
            std::thread::sleep(not_before.saturating_duration_since(Instant::now()));
            // One that came too late for its scrape is out of date.
            let _ = answers.try_recv();
            rope.write(1).ok()?;
            let snapshot = answers.recv_timeout(TIME_TO_ANSWER).ok()?;
            not_before = Instant::now() + MIN_INTERVAL;
            Some(exposition.render(&snapshot))
        };
        let thread = std::thread::Builder::new().name("ringfeed-metrics".into());
        thread.spawn(move || http::serve(&listener, page))?;
        tracing::info!("serving metrics at http://{}/metrics", port.local_addr()?);
        Ok(Metrics { port, bell, snapshots })
    }
}

impl Drop for Metrics {
    fn drop(&mut self) {
        // This ends the thread, and frees the port for the next daemon before `stop` returns.
        let _ = shutdown(self.port.as_raw_fd(), Shutdown::Both);
    }
}

impl Daemon {
    pub(super) fn answer_scrape(&self) {
        let Some(metrics) = &self.metrics else { return };
        let _ = metrics.bell.read();
        let reload_failed = self.reloader.as_ref().is_some_and(|reloader| reloader.has_failed);
        let snapshot = Snapshot { status: signed(self.core.status()), reload_failed };
        let _ = metrics.snapshots.try_send(snapshot);
    }
}
