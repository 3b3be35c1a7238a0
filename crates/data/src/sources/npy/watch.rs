//! Telling from a descriptor that a file is untouched.
//!
//! A shuffled group reads from most of a field's files, and looking each up by its path would take
//! many times longer than copying short rows.

use std::fs::File;
use std::sync::{Arc, LazyLock};

use nix::sys::resource::{Resource, getrlimit};
use nix::sys::stat::fstat;

/// Every watch holds a clone, so the count of clones is the count of descriptors.
static TICKETS: LazyLock<Arc<()>> = LazyLock::new(Arc::default);

/// The size, the count of links, and both times. Removing, replacing or renaming a file moves its
/// change time.
type State = (i64, libc::nlink_t, [i64; 4]);

pub struct Watch {
    file: File,
    state: State,
    _ticket: Arc<()>,
}

impl Watch {
    /// Starts watching, unless watches already have a quarter of the process's descriptors.
    pub fn new(file: File) -> Option<Watch> {
        let (limit, _) = getrlimit(Resource::RLIMIT_NOFILE).ok()?;
        let has_room = (Arc::strong_count(&TICKETS) as u64) < limit / 4;
        let state = state(&file).filter(|_| has_room)?;
        Some(Watch { file, state, _ticket: TICKETS.clone() })
    }

    /// Whether nothing at all has happened to the file since the watch began.
    pub fn is_quiet(&self) -> bool {
        state(&self.file) == Some(self.state)
    }
}

fn state(file: &File) -> Option<State> {
    let stat = fstat(file).ok()?;
    let times = [stat.st_mtime, stat.st_mtime_nsec, stat.st_ctime, stat.st_ctime_nsec];
    Some((stat.st_size, stat.st_nlink, times))
}
