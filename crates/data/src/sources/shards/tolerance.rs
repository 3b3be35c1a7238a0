//! Going on past files that cannot be indexed, for a process that only looks for faults.

use std::sync::{Mutex, MutexGuard, PoisonError};

static FOUND: Mutex<Option<Vec<String>>> = Mutex::new(None);

fn found() -> MutexGuard<'static, Option<Vec<String>>> {
    FOUND.lock().unwrap_or_else(PoisonError::into_inner)
}

/// From now on, this process leaves such files out of a source that has others.
pub fn tolerate_bad_files() {
    found().get_or_insert_default();
}

/// Why each was left out, since the last call.
pub fn bad_files() -> Vec<String> {
    found().as_mut().map(std::mem::take).unwrap_or_default()
}

/// Takes `errors`, if they are tolerated.
pub(super) fn excuse(errors: &mut Vec<String>) {
    found().iter_mut().for_each(|found| found.append(errors));
}
