//! Reading the config again. A thread does it, since a file or a look-up of a user may hang.
//!
//! Only the named streams are replaced. A trainer has its own copy of its spec, so none is disturbed.

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use crossbeam::channel::{Receiver, TryRecvError, bounded};
use nix::sys::epoll::Epoll;
use nix::sys::eventfd::EventFd;
use ringfeed_protocol::printable;
use ringfeed_protocol::spec::JobFile;
use ringfeed_protocol::status::Status;

use super::bell::bell;
use super::{Daemon, Token};
use crate::config::{Revision, Start};

const TIME_TO_READ: Duration = Duration::from_secs(10);

/// A thread that hangs cannot be ended, so there is a limit to them.
const MAX_READERS: usize = 16;

/// Each stream's spec as text, by its name.
type Streams = BTreeMap<String, String>;
type Outcome = Result<(Revision, Streams), String>;

pub struct Reloader {
    /// Each reading thread holds a reference.
    start: Arc<Start>,
    bell: Arc<EventFd>,
    streams: Streams,
    /// The read under way, and when it is given up.
    reading: Option<(Receiver<Outcome>, Instant)>,
    /// Whether a signal came during that read, which may have missed the edit.
    again: bool,
    pub has_failed: bool,
}

fn streams(file: &JobFile) -> Streams {
    let all = file.with_root(|root| {
        let table = root.require("streams")?.table()?;
        Ok(table.entries().map(|(name, spec)| (name.into(), spec.value.to_string())).collect())
    });
    all.unwrap_or_default()
}

fn quoted(name: &str) -> String {
    format!("\"{}\"", printable(&name.replace('"', "\\\"")))
}

impl Reloader {
    pub fn new(start: Start, file: &JobFile, epoll: &Epoll) -> io::Result<Reloader> {
        let bell = bell()?;
        Token::Reload.watch(epoll, &*bell)?;
        Ok(Reloader {
            start: Arc::new(start),
            bell,
            streams: streams(file),
            reading: None,
            again: false,
            has_failed: false,
        })
    }

    pub fn alarm(&self) -> Option<Instant> {
        self.reading.as_ref().map(|(_, deadline)| *deadline)
    }

    pub fn is_overdue(&self) -> bool {
        self.alarm().is_some_and(|deadline| deadline <= Instant::now())
    }

    fn read(&mut self) -> Result<(), String> {
        if Arc::strong_count(&self.start) > MAX_READERS {
            return Err(format!("{MAX_READERS} earlier reads of the file still hang"));
        }
        let (start, bell) = (Arc::clone(&self.start), Arc::clone(&self.bell));
        let (tell, outcome) = bounded(1);
        let read = move || {
            let outcome = start.reread().map(|revision| {
                let streams = streams(&revision.file);
                (revision, streams)
            });
            // The first fails if the read has been given up.
            let _ = (tell.send(outcome), bell.write(1));
        };
        let thread = std::thread::Builder::new().name("ringfeed-reload".into()).spawn(read);
        thread.map_err(|error| format!("cannot start a thread: {error}"))?;
        self.reading = Some((outcome, Instant::now() + TIME_TO_READ));
        Ok(())
    }

    /// How the read has ended, if it has.
    fn outcome(&mut self) -> Option<Outcome> {
        let _ = self.bell.read();
        let outcome = match self.reading.as_ref()?.0.try_recv() {
            Ok(outcome) => outcome,
            Err(TryRecvError::Empty) if !self.is_overdue() => return None,
            Err(_) => {
                let (path, limit) = (self.start.path.display(), TIME_TO_READ.as_secs());
                Err(format!("{path}: it could not be read within {limit} s"))
            }
        };
        self.reading = None;
        Some(outcome)
    }

    /// Takes `new` for the streams, and logs what that changes and what it does not.
    fn adopt(&mut self, new: Streams, pending_keys: &[&str], status: &Status) {
        let old = &self.streams;
        let added: Vec<_> = new.keys().filter(|&name| !old.contains_key(name)).collect();
        let (changed, removed): (Vec<_>, Vec<_>) = old
            .keys()
            .filter(|&name| old.get(name) != new.get(name))
            .partition(|&name| new.contains_key(name));
        for name in changed.iter().chain(&removed) {
            let trainers = status.trainers.iter().filter(|trainer| trainer.stream == **name);
            if let count @ 1.. = trainers.count() {
                tracing::warn!(
                    "the stream {} has trainers ({count}), which go on as they began; if the daemon \
                     restarts, they stop unless its batches are still the same",
                    quoted(name)
                );
            }
        }
        if !pending_keys.is_empty() {
            let keys = pending_keys.join(", ");
            tracing::warn!("these keys of [daemon] have changed, and need a restart: {keys}");
        }
        let lists = [("added", added), ("changed", changed), ("removed", removed)];
        let news = lists.iter().filter(|(_, names)| !names.is_empty()).map(|(verb, names)| {
            format!("{verb} {}", Vec::from_iter(names.iter().map(|name| quoted(name))).join(", "))
        });
        let news = Vec::from_iter(news).join("; ");
        let news = if news.is_empty() { "no stream has changed" } else { &news };
        tracing::info!("reloaded {}: {news}", printable(&self.start.path.to_string_lossy()));
        self.streams = new;
    }
}

impl Daemon {
    pub(super) fn begin_reload(&mut self) {
        self.notifier.reloading();
        match &mut self.reloader {
            None => self.end_reload(Err("the daemon has no --config file".into())),
            Some(reloader) if reloader.reading.is_some() => reloader.again = true,
            Some(reloader) => {
                if let Err(why) = reloader.read() {
                    self.end_reload(Err(why));
                }
            }
        }
    }

    pub(super) fn finish_reload(&mut self) {
        let Some(reloader) = &mut self.reloader else { return };
        let Some(outcome) = reloader.outcome() else { return };
        let mut result = outcome.map(|(Revision { file, pending_keys }, streams)| {
            reloader.adopt(streams, &pending_keys, &self.core.status());
            self.core.set_config(Some(file));
        });
        // The manager hears of the end only after the last read.
        if std::mem::take(&mut reloader.again) {
            log_failure(result);
            result = reloader.read();
            if result.is_ok() {
                return;
            }
        }
        self.end_reload(result);
    }

    fn end_reload(&mut self, result: Result<(), String>) {
        let failure = log_failure(result);
        self.reloader.iter_mut().for_each(|reloader| reloader.has_failed = failure.is_some());
        self.notifier.reloaded(failure.as_deref());
    }
}

fn log_failure(result: Result<(), String>) -> Option<String> {
    let why = printable(&result.err()?);
    tracing::error!("cannot reload, so nothing has changed: {why}");
    Some(why)
}
