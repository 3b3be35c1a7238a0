//! The progress bar of a long wait.

use std::io::IsTerminal;
use std::time::{Duration, Instant};

use indicatif::{ProgressBar, ProgressStyle};
use ringfeed_protocol::printable;
use ringfeed_protocol::progress::Headway;

/// A shorter wait shows nothing.
const QUIET: Duration = Duration::from_millis(500);

/// It draws on standard error if that is a terminal, and leaves nothing behind when it is dropped.
pub struct Bar {
    since: Instant,
    /// With the stage that it shows.
    drawn: Option<(ProgressBar, String, u64)>,
}

impl Bar {
    pub fn can_be_seen() -> bool {
        std::io::stderr().is_terminal()
    }

    /// The wait starts now.
    pub fn start() -> Bar {
        Bar { since: Instant::now(), drawn: None }
    }

    pub fn show(&mut self, headway: Headway) {
        let Headway { what, done, total } = headway.brief();
        if self.since.elapsed() < QUIET {
            return;
        }
        self.drawn.take_if(|(_, shown, length)| (&*shown, *length) != (&what, total));
        let (bar, ..) = self.drawn.get_or_insert_with(|| {
            let template = match total {
                0 => "ringfeed: {msg}, for {elapsed}",
                _ => "ringfeed: {msg} {wide_bar} {percent:>3}%, {eta} left",
            };
            let style = ProgressStyle::with_template(template).expect("both templates are valid");
            let bar = ProgressBar::new(total).with_style(style).with_message(printable(&what));
            (bar, what, total)
        });
        bar.set_position(done.min(total));
        bar.tick();
    }
}
