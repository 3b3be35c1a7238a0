//! The whole screen of a terminal, and its keys. It is put back as it was when this is dropped.

use std::io::{self, Write};

use nix::errno::Errno;
use nix::sys::signal::{SaFlags, SigAction, SigHandler, SigSet, Signal, raise, sigaction};

use super::text::{Line, Tone, clip};

/// The second screen, with no cursor. Lines do not wrap, in case the terminal finds a character
/// wider than Unicode's tables do.
const ENTER: &str = "\x1b[?1049h\x1b[?25l\x1b[?7l";
const LEAVE: &str = "\x1b[0m\x1b[?7h\x1b[?25h\x1b[?1049l";

#[derive(Clone, Copy)]
pub enum Key {
    Quit,
    Scroll(isize),
}

pub struct Terminal {
    /// The settings of standard input, if that is a terminal.
    saved: Option<libc::termios>,
    has_colour: bool,
}

fn write(text: &str) -> io::Result<()> {
    let mut out = io::stdout().lock();
    out.write_all(text.as_bytes()).and_then(|()| out.flush())
}

// nix has these calls behind a feature that nothing else needs.
fn settings() -> Option<libc::termios> {
    // SAFETY: all zeros are a valid `termios`, and the call writes only that.
    unsafe {
        let mut settings = std::mem::zeroed();
        (libc::tcgetattr(libc::STDIN_FILENO, &mut settings) == 0).then_some(settings)
    }
}

fn apply(settings: &libc::termios) -> io::Result<()> {
    // SAFETY: the call only reads `settings`.
    Errno::result(unsafe { libc::tcsetattr(libc::STDIN_FILENO, libc::TCSANOW, settings) })?;
    Ok(())
}

/// Columns and rows. A serial line, or a terminal that is only being set up, tells zero.
fn size() -> (usize, usize) {
    let mut size = libc::winsize { ws_row: 0, ws_col: 0, ws_xpixel: 0, ws_ypixel: 0 };
    // SAFETY: this request writes one `winsize`.
    unsafe { libc::ioctl(libc::STDOUT_FILENO, libc::TIOCGWINSZ, &mut size) };
    let or = |told: u16, usual| if told == 0 { usual } else { usize::from(told) };
    (or(size.ws_col, 80), or(size.ws_row, 24))
}

impl Terminal {
    pub fn enter() -> io::Result<Terminal> {
        let has_colour = std::env::var_os("NO_COLOR").is_none_or(|value| value.is_empty());
        let terminal = Terminal { saved: settings(), has_colour };
        terminal.resume().map(|()| terminal)
    }

    /// Takes the terminal over. Ctrl-C and Ctrl-Z still send their signals.
    pub fn resume(&self) -> io::Result<()> {
        if let Some(mut settings) = self.saved {
            settings.c_lflag &= !(libc::ICANON | libc::ECHO);
            // A read never waits.
            (settings.c_cc[libc::VMIN], settings.c_cc[libc::VTIME]) = (0, 0);
            apply(&settings)?;
        }
        write(ENTER)
    }

    fn leave(&self) {
        let _ = (write(LEAVE), self.saved.as_ref().map(apply));
    }

    /// Gives the terminal back and stops, as Ctrl-Z would, until the process is continued.
    pub fn suspend(&self) -> io::Result<()> {
        self.leave();
        let stop = SigAction::new(SigHandler::SigDfl, SaFlags::empty(), SigSet::empty());
        // SAFETY: the default action runs no code of ours. The handler that is put back is one
        // that `Signals` has set.
        unsafe {
            let caught = sigaction(Signal::SIGTSTP, &stop)?;
            raise(Signal::SIGTSTP)?;
            sigaction(Signal::SIGTSTP, &caught)?;
        }
        self.resume()
    }

    pub fn has_keys(&self) -> bool {
        self.saved.is_some()
    }

    /// Those that have been pressed. A terminal that has gone counts as `q`.
    pub fn keys(&self) -> Vec<Key> {
        let mut bytes = [0; 256];
        let Ok(count @ 1..) = nix::unistd::read(io::stdin(), &mut bytes) else {
            return if settings().is_some() { Vec::new() } else { vec![Key::Quit] };
        };
        let page = size().1.saturating_sub(2).max(1) as isize;
        let key = |at: usize| match bytes[at..count] {
            [b'q' | b'Q', ..] if !matches!(bytes[..at], [.., 0x1b, b'O']) => Some(Key::Quit),
            [b'k', ..] | [0x1b, b'[' | b'O', b'A', ..] => Some(Key::Scroll(-1)),
            [b'j', ..] | [0x1b, b'[' | b'O', b'B', ..] => Some(Key::Scroll(1)),
            [0x1b, b'[', b'5', b'~', ..] => Some(Key::Scroll(-page)),
            [b' ', ..] | [0x1b, b'[', b'6', b'~', ..] => Some(Key::Scroll(page)),
            [b'g', ..] | [0x1b, b'[' | b'O', b'H', ..] | [0x1b, b'[', b'1', b'~', ..] => {
                Some(Key::Scroll(isize::MIN))
            }
            [b'G', ..] | [0x1b, b'[' | b'O', b'F', ..] | [0x1b, b'[', b'4', b'~', ..] => {
                Some(Key::Scroll(i32::MAX as isize))
            }
            _ => None,
        };
        (0..count).filter_map(key).collect()
    }

    /// Shows the lines that `layout` makes for this width, from `first` or as near to it as fills
    /// the screen. Returns where it began.
    pub fn draw(&self, layout: impl Fn(usize) -> Vec<Line>, first: usize) -> io::Result<usize> {
        let (width, height) = size();
        let lines = layout(width);
        let room = (height - 1).max(1);
        let first = first.min(lines.len().saturating_sub(room));
        let footer = match lines.len() {
            count if count <= room => "q quits".into(),
            count => {
                format!("{}-{} of {count} lines; arrows scroll, q quits", first + 1, first + room)
            }
        };
        let footer = Line::new(Tone::Faint, footer);
        let mut screen = String::new();
        for row in 0..height {
            screen += &format!("\x1b[{};1H\x1b[K", row + 1);
            if let Some(line) = if row == room { Some(&footer) } else { lines.get(first + row) } {
                let style = match line.tone {
                    Tone::Plain => "0",
                    Tone::Faint => "2",
                    Tone::Good if self.has_colour => "32",
                    Tone::Bad if self.has_colour => "31",
                    Tone::Heading | Tone::Good | Tone::Bad => "1",
                };
                screen += &format!("\x1b[{style}m{}\x1b[0m", clip(&line.text, width));
            }
        }
        write(&screen).map(|()| first)
    }
}

impl Drop for Terminal {
    fn drop(&mut self) {
        self.leave();
    }
}
