//! The disk cache's files of remote bytes.
//!
//! A reader holds a shared lock on a file, which a mapping keeps up without a descriptor, and only a
//! file with no lock is evicted. A file's access time is when it was last opened, or lies in the
//! future while the file is expected.

use std::fs::{File, FileTimes};
use std::sync::Once;
use std::time::{Duration, Instant, SystemTime};
use std::{io, thread};

use super::ledger::{self, Need};
use crate::files::disk::{Claim, Entry};

const KIND: &str = "objects";

/// For so long after a hint, no other hint takes the file's room.
pub const EXPECTED_FOR: Duration = Duration::from_secs(10);

/// Writes all of a file, which has its length already.
pub type Fill<'a> = &'a dyn Fn(&File) -> io::Result<()>;

#[derive(PartialEq, Eq)]
pub enum Outcome {
    Made,
    /// Someone else is making it.
    Busy,
    NoRoom,
}

/// The place of one file.
pub struct Spot(Entry);

impl Spot {
    pub fn new(key: &[u8]) -> Spot {
        Spot(Entry::new(KIND, key))
    }

    /// The file, which stays as it is for as long as it is open or mapped.
    pub fn open(&self) -> Option<File> {
        // The lock is otherwise held for a moment by the one who finishes or evicts the file.
        for pause in [0, 100, 1000, 10_000].map(Duration::from_micros) {
            thread::sleep(pause);
            let file = self.0.open()?;
            if file.try_lock_shared().is_ok() && self.0.holds(&file) {
                stamp(&file, SystemTime::now());
                return Some(file);
            }
        }
        None
    }

    /// Keeps the file for a reader who comes soon, and returns whether there is one.
    pub fn keep(&self) -> bool {
        self.0.open().map(|file| stamp(&file, SystemTime::now() + EXPECTED_FOR)).is_some()
    }

    pub fn is_being_made(&self) -> bool {
        self.0.is_claimed()
    }

    /// Waits a little for the one who has been making the file since `start`.
    pub fn pause(start: Instant) {
        let (least, most) = (Duration::from_millis(1), Duration::from_millis(50));
        thread::sleep((start.elapsed() / 16).clamp(least, most));
    }

    /// The right to make the file. It may have been made just before.
    pub fn claim(&self) -> Result<Claim, Outcome> {
        self.0.claim(false).map_err(|error| self.unusable(error))?.ok_or(Outcome::Busy)
    }

    fn unusable(&self, error: io::Error) -> Outcome {
        static WARN: Once = Once::new();
        let why = self.0.unwritable(&error);
        WARN.call_once(|| tracing::warn!("{why}; until then, nothing is fetched ahead"));
        Outcome::NoRoom
    }

    /// Makes a file of `len` bytes in place of any other. An error is one of `fill`.
    pub fn fill(&self, mut claim: Claim, len: u64, need: Need, fill: Fill) -> io::Result<Outcome> {
        let Some(folder) = self.0.folder() else { return Ok(Outcome::NoRoom) };
        match ledger::reserve(folder, &mut claim, len, need) {
            Ok(true) => fill(&claim.file)?,
            Ok(false) => return Ok(Outcome::NoRoom),
            Err(error) => return Ok(self.unusable(error)),
        }
        let ahead = if need == Need::Soon { EXPECTED_FOR } else { Duration::ZERO };
        let finished = ledger::between_listings(folder, || {
            // ext4 writes out a file that is renamed over another.
            self.0.remove();
            claim.finish(SystemTime::now() + ahead).and_then(|()| claim.file.unlock())
        });
        Ok(finished.map_or_else(|error| self.unusable(error), |()| Outcome::Made))
    }

    /// Makes the file, unless it is there.
    pub fn make(&self, len: u64, need: Need, fill: Fill) -> io::Result<Outcome> {
        match self.claim() {
            Ok(_) if self.0.open().is_some_and(|file| has_len(&file, len)) => Ok(Outcome::Made),
            Ok(claim) => self.fill(claim, len, need, fill),
            Err(outcome) => Ok(outcome),
        }
    }

    /// The file, which is made now if need be. `None` if there is no room, or if its maker takes
    /// longer than `patience`.
    pub fn get(&self, len: u64, patience: Duration, fill: Fill) -> io::Result<Option<File>> {
        let (start, mut makings) = (Instant::now(), 0);
        loop {
            let file = self.open().filter(|file| has_len(file, len));
            // It may be evicted as soon as it is made.
            if file.is_some() || makings == 3 {
                return Ok(file);
            }
            match self.make(len, Need::Now, fill)? {
                Outcome::Made => makings += 1,
                Outcome::Busy if start.elapsed() < patience => Spot::pause(start),
                Outcome::Busy | Outcome::NoRoom => return Ok(None),
            }
        }
    }
}

pub fn has_len(file: &File, len: u64) -> bool {
    file.metadata().is_ok_and(|file| file.len() == len)
}

fn stamp(file: &File, time: SystemTime) {
    // It only decides which file goes first.
    let _ = file.set_times(FileTimes::new().set_accessed(time));
}
