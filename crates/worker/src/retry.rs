//! Trying a task again after an I/O error.

use std::time::{Duration, Instant};

/// Before the second try, and before the third.
const PAUSES: [Duration; 2] = [Duration::from_millis(20), Duration::from_millis(200)];

/// Once waiting has not helped, it is not tried for this long. Otherwise a folder that is gone
/// would hold the worker up at each of its files.
const REST: Duration = Duration::from_secs(10);

#[derive(Default)]
pub struct Retry {
    gave_up: Option<Instant>,
}

impl Retry {
    /// Counts a failure among a task's `tries`, and returns whether to try again now.
    pub fn wait(&mut self, tries: &mut usize) -> bool {
        self.gave_up.take_if(|time| time.elapsed() > REST);
        let Some(&pause) = PAUSES.get(*tries) else {
            self.gave_up.get_or_insert_with(Instant::now);
            return false;
        };
        if self.gave_up.is_none() {
            std::thread::sleep(pause);
        }
        *tries += 1;
        true
    }
}
