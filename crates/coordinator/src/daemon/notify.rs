//! News for a service manager, in systemd's notify protocol. The event loop sends it, so the
//! watchdog's pings stop when that does. A manager that does not read never blocks the loop.

use std::collections::VecDeque;
use std::io;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::time::{Duration, Instant};

use nix::libc;
use ringfeed_protocol::human_size;

use crate::core::Core;

const STATUS_INTERVAL: Duration = Duration::from_secs(1);
const RETRY: Duration = Duration::from_millis(100);
const MAX_UNSENT: usize = 16;

/// systemd drops a message of more than 4 KiB.
const MAX_TROUBLE_CHARS: usize = 500;

/// Does nothing where there is no manager.
#[derive(Default)]
pub struct Notifier(Option<Line>);

struct Line {
    socket: UnixDatagram,
    address: SocketAddr,
    unsent: VecDeque<String>,
    retry_at: Option<Instant>,
    has_warned: bool,
    /// The time between pings, and when the next is due.
    watchdog: Option<(Duration, Instant)>,
    is_ready: bool,
    status: String,
    /// Why the latest reload failed, as the end of the status.
    trouble: String,
    outdated: bool,
    next_status: Instant,
}

fn monotonic_micros() -> u128 {
    // SAFETY: all zeros are a valid time, and the call writes only to it.
    let time = unsafe {
        let mut time: libc::timespec = std::mem::zeroed();
        libc::clock_gettime(libc::CLOCK_MONOTONIC, &raw mut time);
        time
    };
    Duration::new(time.tv_sec as u64, time.tv_nsec as u32).as_micros()
}

impl Line {
    fn send(&mut self, message: String) {
        if self.unsent.len() == MAX_UNSENT {
            self.unsent.pop_front();
        }
        self.unsent.push_back(message);
        self.flush();
    }

    fn flush(&mut self) {
        self.retry_at = None;
        while let Some(message) = self.unsent.front() {
            match self.socket.send_to_addr(message.as_bytes(), &self.address) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                    self.retry_at = Some(Instant::now() + RETRY);
                    return;
                }
                Err(error) if !std::mem::replace(&mut self.has_warned, true) => {
                    tracing::warn!("cannot reach the service manager (NOTIFY_SOCKET): {error}");
                }
                _ => {}
            }
            self.unsent.pop_front();
        }
    }

    fn tell_status(&mut self, core: &Core, now: Instant) {
        let status = core.status();
        self.outdated = false;
        // A daemon whose workers cannot start has not started.
        if !self.is_ready && status.workers.is_empty() {
            return;
        }
        self.next_status = now + STATUS_INTERVAL;
        let text = format!(
            "trainers: {}, workers: {}, memory: {} of {}{}",
            status.trainers.len(),
            status.workers.len(),
            human_size(status.memory.used_bytes),
            human_size(status.memory.budget_bytes),
            self.trouble
        );
        if text != self.status {
            let ready = if std::mem::replace(&mut self.is_ready, true) { "" } else { "READY=1\n" };
            self.send(format!("{ready}STATUS={text}\n"));
            self.status = text;
        }
    }

    /// Pings and statuses wait for an empty queue, so they never push a change of state out of it.
    fn alarm(&self) -> Option<Instant> {
        let (ping, status) = (self.watchdog.map(|(_, due)| due), self.status_due());
        self.retry_at.or(ping.into_iter().chain(status).min())
    }

    fn status_due(&self) -> Option<Instant> {
        self.outdated.then_some(self.next_status)
    }
}

impl Notifier {
    /// `watchdog` is how long the manager waits for a ping.
    pub fn new(address: SocketAddr, watchdog: Option<Duration>) -> io::Result<Notifier> {
        let (socket, now) = (UnixDatagram::unbound()?, Instant::now());
        socket.set_nonblocking(true)?;
        let interval = |limit: Duration| (limit / 3).min(Duration::from_secs(3600));
        Ok(Notifier(Some(Line {
            socket,
            address,
            unsent: VecDeque::new(),
            retry_at: None,
            has_warned: false,
            watchdog: watchdog.map(|limit| (interval(limit), now)),
            is_ready: false,
            status: String::new(),
            trouble: String::new(),
            outdated: false,
            next_status: now,
        })))
    }

    pub fn is_heard(&self) -> bool {
        self.0.is_some()
    }

    pub fn outdate(&mut self) {
        self.0.iter_mut().for_each(|line| line.outdated = true);
    }

    pub fn alarm(&self) -> Option<Instant> {
        self.0.as_ref()?.alarm()
    }

    pub fn refresh(&mut self, core: &Core, now: Instant) {
        let is_due = |time: Option<Instant>| time.is_some_and(|time| time <= now);
        let Some(line) = self.0.as_mut().filter(|line| is_due(line.alarm())) else { return };
        line.flush();
        if line.unsent.is_empty() && is_due(line.status_due()) {
            line.tell_status(core, now);
        }
        if let Some((interval, due)) = line.watchdog
            && line.unsent.is_empty()
            && due <= now
        {
            line.watchdog = Some((interval, now + interval));
            line.send("WATCHDOG=1\n".into());
        }
    }

    pub fn reloading(&mut self) {
        if let Some(line) = self.0.as_mut().filter(|line| line.is_ready) {
            line.send(format!("RELOADING=1\nMONOTONIC_USEC={}\n", monotonic_micros()));
        }
    }

    /// `failure` must be printable.
    pub fn reloaded(&mut self, failure: Option<&str>) {
        let Some(line) = &mut self.0 else { return };
        let words = failure.map(|why| format!("; the last reload failed: {why}"));
        line.trouble = words.unwrap_or_default().chars().take(MAX_TROUBLE_CHARS).collect();
        (line.outdated, line.next_status) = (true, Instant::now());
        if line.is_ready {
            line.send("READY=1\n".into());
        }
    }

    pub fn stopping(&mut self) {
        self.0.iter_mut().for_each(|line| line.send("STOPPING=1\n".into()));
    }
}
