//! Letting a caller end a wait for the daemon.

use std::time::Duration;

use crate::Error;

/// Decides whether a wait goes on, so that Python can run its signal handlers.
pub struct Patience<'a>(Option<&'a mut dyn FnMut() -> bool>);

impl<'a> Patience<'a> {
    /// How often it is asked at the least. A signal that interrupts a wait has it asked at once.
    pub const INTERVAL: Duration = Duration::from_millis(100);

    pub fn endless() -> Patience<'a> {
        Patience(None)
    }

    pub fn asking(go_on: &'a mut dyn FnMut() -> bool) -> Patience<'a> {
        Patience(Some(go_on))
    }

    pub(crate) fn check(&mut self) -> Result<(), Error> {
        match self.0.as_mut().is_none_or(|go_on| go_on()) {
            true => Ok(()),
            false => Err(Error::Daemon("the wait for the daemon was interrupted".into())),
        }
    }
}
