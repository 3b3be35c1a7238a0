//! The event loop around the core: it turns what happens to sockets, processes and threads into
//! events, and carries out the core's commands. It sleeps whenever nothing happens.

mod bell;
mod collate;
mod crews;
mod execute;
mod helpers;
mod idle;
mod listener;
mod manager;
mod metrics;
mod notify;
mod peer;
mod placement;
mod quotas;
mod reload;
mod report;
mod tally;
mod trainers;
mod workers;

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::io;
use std::net::TcpListener;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixListener;
use std::sync::Arc;
use std::time::{Duration, Instant};

use nix::errno::Errno;
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags, EpollTimeout};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::sys::signal::{SigHandler, SigSet, Signal, signal};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use ringfeed_protocol::human_size;
use ringfeed_protocol::link::LinkError;
use ringfeed_protocol::message::{IndexId, SegmentId, StreamId};

use crate::access::Access;
use crate::config::{Config, Options};
use crate::core::{Core, Event, TICK, WorkerId};
use helpers::{Helpers, Shared};
use idle::Idle;
use listener::Listener;
use manager::Handover;
pub use manager::MANAGER_VARIABLES;
use metrics::Metrics;
use notify::Notifier;
use quotas::Quotas;
use reload::Reloader;
use report::Reporter;
use trainers::Trainer;
pub use workers::EXIT_NO_DESCRIPTORS;
use workers::Workers;

/// What a descriptor in the epoll set stands for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Token {
    Listener,
    Signals,
    Helpers,
    Reload,
    Scrape,
    Worker(WorkerId),
    Trainer(StreamId),
    TrainerExit(StreamId),
    Sponsor(StreamId),
}

impl Token {
    fn event(self, flags: EpollFlags) -> EpollEvent {
        let (kind, id) = match self {
            Token::Listener => (0, 0),
            Token::Signals => (0, 1),
            Token::Helpers => (0, 2),
            Token::Reload => (0, 3),
            Token::Scrape => (0, 4),
            Token::Worker(WorkerId(id)) => (3, id),
            Token::Trainer(StreamId(id)) => (4, id),
            Token::TrainerExit(StreamId(id)) => (5, id),
            Token::Sponsor(StreamId(id)) => (6, id),
        };
        EpollEvent::new(flags, id << 3 | kind)
    }

    fn of(event: &EpollEvent) -> Token {
        match (event.data() & 7, event.data() >> 3) {
            (0, 0) => Token::Listener,
            (0, 1) => Token::Signals,
            (0, 2) => Token::Helpers,
            (0, 3) => Token::Reload,
            (0, _) => Token::Scrape,
            (3, id) => Token::Worker(WorkerId(id)),
            (4, id) => Token::Trainer(StreamId(id)),
            (5, id) => Token::TrainerExit(StreamId(id)),
            (_, id) => Token::Sponsor(StreamId(id)),
        }
    }

    fn watch(self, epoll: &Epoll, fd: impl AsFd) -> io::Result<()> {
        Ok(epoll.add(fd, self.event(EpollFlags::EPOLLIN))?)
    }
}

/// The fields drop in order: when `stop` sees its connection close, all the rest is gone.
struct Daemon {
    core: Core,
    access: Access,
    epoll: Epoll,
    signals: SignalFd,
    workers: Workers,
    reporter: Reporter,
    listener: Listener,
    metrics: Option<Metrics>,
    notifier: Notifier,
    /// Set if there is a config file.
    reloader: Option<Reloader>,
    helpers: Helpers,
    segments: BTreeMap<SegmentId, Shared>,
    indexes: BTreeMap<IndexId, Arc<OwnedFd>>,
    trainers: BTreeMap<StreamId, Trainer>,
    connections: u64,
    quotas: Quotas,
    /// Peers that had more messages than one turn takes.
    unread: Vec<Token>,
    /// Peers that have been sent something since their last flush.
    unflushed: Vec<Token>,
    idle: Idle,
    started: Instant,
    /// Set while a worker may hang.
    next_tick: Option<Instant>,
    stopping: bool,
    /// Whether whoever stops it may start another, as a service manager does.
    may_return: bool,
}

/// Runs the daemon until it is told to stop. `worker` is the command that starts a worker, which
/// gets its socket as standard input.
///
/// It takes over the process's signals and changes its environment, so any other thread must have
/// the first blocked and leave the second alone.
pub fn serve(mut flags: Options, worker: Vec<OsString>) -> Result<(), String> {
    let Handover { socket: inherited, notifier } = Handover::take(&mut flags.socket)?;
    let config = Config::new(flags)?;
    let signals = take_signals(config.start.is_some() || notifier.is_heard())
        .map_err(|error| format!("cannot take signals: {error}"))?;
    let listeners = listen(&config, inherited)?;
    let (socket, workers, memory) = (config.socket.clone(), config.workers, config.memory);
    let mut daemon = Daemon::new(config, worker, signals, listeners, notifier)
        .map_err(|error| format!("cannot start the daemon: {}", LinkError::from(error)))?;
    let memory = human_size(memory);
    tracing::info!("listening on {socket} with {workers} workers and a budget of {memory}");
    while !daemon.stopping {
        daemon.turn().map_err(|error| error.to_string())?;
    }
    daemon.notifier.stopping();
    daemon.say_goodbye();
    tracing::info!("stopped");
    Ok(())
}

/// The port comes first, since whoever finds the socket takes the daemon for started.
fn listen(
    config: &Config,
    inherited: Option<UnixListener>,
) -> Result<(Listener, Option<TcpListener>), String> {
    let port = config.metrics.map(metrics::bind).transpose();
    Ok(match (inherited, port) {
        (Some(socket), port) => (Listener::inherit(socket), port?),
        (None, Ok(port)) => (Listener::bind(&config.socket, config.access.is_shared())?, port),
        (None, Err(why)) => return Err(Listener::rival(&config.socket).unwrap_or(why)),
    })
}

/// Unless it `reloads`, SIGHUP stops the daemon as it does any command whose terminal has closed.
fn take_signals(reloads: bool) -> nix::Result<SignalFd> {
    // A parent that ignores SIGCHLD passes that on, and no worker's exit would be reported.
    // SAFETY: the default action runs no code of ours.
    unsafe { signal(Signal::SIGCHLD, SigHandler::SigDfl) }?;
    let mut mask = SigSet::from_iter([Signal::SIGINT, Signal::SIGTERM, Signal::SIGCHLD]);
    // A blocked signal is reported even if it is ignored, as SIGHUP is under `nohup`.
    // SAFETY: ignoring a signal runs no code of ours.
    let before = unsafe { signal(Signal::SIGHUP, SigHandler::SigIgn) }?;
    if reloads || !matches!(before, SigHandler::SigIgn) {
        mask.add(Signal::SIGHUP);
    }
    mask.thread_block()?;
    SignalFd::with_flags(&mask, SfdFlags::SFD_CLOEXEC | SfdFlags::SFD_NONBLOCK)
}

impl Daemon {
    fn new(
        config: Config,
        worker: Vec<OsString>,
        signals: SignalFd,
        (listener, port): (Listener, Option<TcpListener>),
        notifier: Notifier,
    ) -> io::Result<Daemon> {
        // Every segment has a descriptor, and the usual soft limit of 1,024 is soon reached.
        let (_, hard) = getrlimit(Resource::RLIMIT_NOFILE)?;
        if let Err(error) = setrlimit(Resource::RLIMIT_NOFILE, hard, hard) {
            tracing::warn!("cannot raise the limit on open files: {error}");
        }
        let epoll = Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?;
        let helpers = Helpers::start((config.workers / 2).clamp(2, 8))?;
        Token::Listener.watch(&epoll, &listener)?;
        Token::Signals.watch(&epoll, &signals)?;
        Token::Helpers.watch(&epoll, &helpers)?;
        let metrics = port.map(|port| Metrics::start(port, &epoll)).transpose()?;
        let reloader = config.start.zip(config.file.as_ref());
        let reloader =
            reloader.map(|(start, file)| Reloader::new(start, file, &epoll)).transpose()?;
        Ok(Daemon {
            core: Core::new(config.memory, config.max_group, config.file)
                .with_roots(config.access.roots.clone()),
            access: config.access,
            epoll,
            signals,
            workers: Workers::new(worker, config.workers),
            reporter: Reporter::new(config.socket.page_key()),
            listener,
            metrics,
            notifier,
            reloader,
            helpers,
            segments: BTreeMap::new(),
            indexes: BTreeMap::new(),
            trainers: BTreeMap::new(),
            connections: 0,
            quotas: Quotas::default(),
            unread: Vec::new(),
            unflushed: Vec::new(),
            idle: Idle::new(config.idle),
            started: Instant::now(),
            next_tick: None,
            stopping: false,
            may_return: false,
        })
    }

    /// Waits for something to happen, and does all that follows from it.
    fn turn(&mut self) -> io::Result<()> {
        let now = Instant::now();
        self.workers.replenish(&self.epoll, now)?;
        self.listener.resume(&self.epoll, now)?;
        self.reporter.refresh(&self.core, now);
        self.notifier.refresh(&self.core, now);
        let at_once = (!self.unread.is_empty() || self.core.is_busy()).then_some(now);
        let alarms = [
            at_once,
            self.workers.alarm(),
            self.listener.alarm(),
            self.reporter.alarm(),
            self.notifier.alarm(),
            self.reloader.as_ref().and_then(Reloader::alarm),
            self.idle.alarm(),
            self.quotas.alarm(),
            self.next_tick,
        ];
        let timeout = alarms.into_iter().flatten().min().map_or(EpollTimeout::NONE, |alarm| {
            let wait = alarm.saturating_duration_since(now) + Duration::from_nanos(999_999);
            wait.try_into().unwrap_or(EpollTimeout::MAX)
        });
        let mut events = [EpollEvent::empty(); 64];
        let count = match self.epoll.wait(&mut events, timeout) {
            // SIGSTOP and SIGCONT interrupt the wait, even with no handler.
            Err(Errno::EINTR) => 0,
            count => count?,
        };
        self.core.set_time(self.started.elapsed());
        let unread = std::mem::take(&mut self.unread);
        if count > 0 {
            self.reporter.outdate();
            self.notifier.outdate();
        }
        for token in events[..count].iter().map(Token::of).chain(unread) {
            match token {
                Token::Listener => self.accept()?,
                Token::Signals => self.heed_signals()?,
                Token::Helpers => self.collect(),
                Token::Reload => self.finish_reload(),
                Token::Scrape => self.answer_scrape(),
                Token::Worker(id) => self.hear_worker(id),
                Token::Trainer(id) => self.hear_trainer(id),
                Token::TrainerExit(id) => self.disconnect(id, "its process ended"),
                Token::Sponsor(id) => self.hear_sponsor(id),
            }
        }
        if self.next_tick.take_if(|due| *due <= Instant::now()).is_some() {
            // A worker that hangs may not have announced the tasks that it finished before.
            self.workers.ids().into_iter().for_each(|id| self.hear_worker(id));
            self.core.handle(Event::Tick);
        }
        if self.reloader.as_ref().is_some_and(Reloader::is_overdue) {
            self.finish_reload();
        }
        self.enforce_quotas();
        self.core.handle(Event::Turn);
        self.act();
        self.retry_held_up();
        if self.next_tick.is_none() && self.core.needs_ticks() {
            self.next_tick = Some(Instant::now() + TICK);
        }
        self.stopping |= self.idle.is_over(self.trainers.values().any(|trainer| trainer.attached));
        Ok(())
    }

    fn heed_signals(&mut self) -> io::Result<()> {
        while let Some(received) = self.signals.read_signal()? {
            match Signal::try_from(received.ssi_signo as i32)? {
                Signal::SIGCHLD => self.reap(),
                Signal::SIGHUP if self.reloader.is_some() || self.notifier.is_heard() => {
                    self.begin_reload();
                }
                other => (self.stopping, self.may_return) = (true, other != Signal::SIGINT),
            }
        }
        Ok(())
    }
}
