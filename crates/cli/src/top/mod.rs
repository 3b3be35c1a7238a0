//! `ringfeed top`: asking a daemon for its status, and showing what has changed.

mod reading;
mod terminal;
#[cfg(test)]
mod tests;
mod text;
mod verdict;
mod view;

use std::collections::VecDeque;
use std::io::{self, IsTerminal};
use std::os::fd::AsFd;
use std::sync::mpsc;
use std::time::Duration;

use nix::sys::signal::Signal::*;
use ringfeed_protocol::socket::SocketPath;
use ringfeed_protocol::status::{State, Status};

use crate::support::signals::{Signals, die_of};
use crate::support::{Result, SocketArg, control, say};
use reading::Reading;
use terminal::{Key, Terminal};
use text::Line;

const INTERVAL: Duration = Duration::from_secs(1);
/// A reading spans this many intervals, since a trainer may take a batch only every few seconds.
const SPAN: usize = 5;
/// How soon a new status is on the screen.
const GLANCE: Duration = Duration::from_millis(100);
const PRINTED_WIDTH: usize = 100;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    socket: SocketArg,
}

/// Returns the exit code.
pub fn run(args: Args) -> Result<u8> {
    let socket = SocketPath::find(args.socket.socket)?;
    let is_terminal =
        io::stdout().is_terminal() && std::env::var_os("TERM").is_none_or(|name| name != "dumb");
    if is_terminal { watch(socket) } else { print_once(&socket).map(|()| 0) }
}

/// A status with the cause of its daemon's death, or why there is none.
type Answer = std::result::Result<(Status, Option<&'static str>), String>;

fn ask(socket: &SocketPath) -> Answer {
    control::status(socket).map_err(|error| error.to_string())
}

/// The latest statuses of one daemon.
#[derive(Default)]
struct History {
    statuses: VecDeque<Status>,
    cause: Option<&'static str>,
    trouble: Option<String>,
}

impl History {
    fn add(&mut self, answer: Answer) {
        let (status, cause) = match answer {
            Ok(answer) => answer,
            Err(why) => {
                *self = History { trouble: Some(why), ..History::default() };
                return;
            }
        };
        // In a container, the next daemon may have the same pid.
        let follows = self.statuses.back().is_some_and(|last| {
            [last.state, status.state] == [State::Running; 2]
                && last.pid == status.pid
                && last.uptime_seconds < status.uptime_seconds
        });
        let kept = if follows { SPAN } else { 0 };
        self.statuses.drain(..self.statuses.len().saturating_sub(kept));
        self.statuses.push_back(status);
        (self.cause, self.trouble) = (cause, None);
    }

    fn reading(&self) -> Option<Reading<'_>> {
        let before = self.statuses.front().filter(|_| self.statuses.len() > 1);
        Some(Reading::new(before, self.statuses.back()?))
    }

    fn lines(&self, width: usize) -> Vec<Line> {
        match self.reading() {
            Some(reading) => view::show(&reading, self.cause, width),
            None => view::absent(self.trouble.as_deref().unwrap_or_default(), width),
        }
    }
}

fn print_once(socket: &SocketPath) -> Result {
    let mut history = History::default();
    let state = |history: &History| history.statuses.back().map(|status| status.state);
    history.add(Ok(ask(socket)?));
    if state(&history) == Some(State::Running) {
        std::thread::sleep(INTERVAL);
        history.add(Ok(ask(socket)?));
    }
    history.lines(PRINTED_WIDTH).iter().try_for_each(|line| say(&line.text))?;
    match state(&history) {
        Some(State::Dead) => Err(format!("the daemon at {socket} has died").into()),
        _ => Ok(()),
    }
}

/// Runs until the user quits, and returns the exit code.
fn watch(socket: SocketPath) -> Result<u8> {
    let mut history = History::default();
    history.add(Ok(ask(&socket)?));
    // A daemon that hangs takes a second to give up on, and keys must not wait for that.
    let (answers, answered) = mpsc::channel();
    std::thread::spawn(move || {
        std::thread::sleep(INTERVAL);
        while answers.send(ask(&socket)).is_ok() {
            std::thread::sleep(INTERVAL);
        }
    });
    let ends = [SIGINT, SIGTERM, SIGHUP, SIGQUIT, SIGUSR1, SIGUSR2, SIGALRM];
    let signals = Signals::catch(ends.into_iter().chain([SIGTSTP, SIGCONT, SIGWINCH]))?;
    let terminal = Terminal::enter()?;
    let (stdin, mut first, mut is_stale) = (io::stdin(), 0, true);
    loop {
        if is_stale {
            first = terminal.draw(|width| history.lines(width), first)?;
        }
        let has_keys = signals.wait(Some(GLANCE), terminal.has_keys().then(|| stdin.as_fd()))?;
        let caught = signals.take();
        is_stale = has_keys || !caught.is_empty();
        for signal in caught.iter().map(|caught| caught.signal) {
            match signal {
                SIGWINCH => {}
                SIGCONT => terminal.resume()?,
                _ if signals.ignored.contains(signal) => {}
                SIGTSTP => terminal.suspend()?,
                SIGINT => return Ok(0),
                _ => {
                    drop(terminal);
                    return Ok(die_of(signal as i32));
                }
            }
        }
        // After a suspension, what there was to read may have gone to the shell.
        for key in if has_keys && caught.is_empty() { terminal.keys() } else { Vec::new() } {
            match key {
                Key::Quit => return Ok(0),
                Key::Scroll(lines) => first = first.saturating_add_signed(lines),
            }
        }
        for answer in answered.try_iter() {
            history.add(answer);
            is_stale = true;
        }
    }
}
