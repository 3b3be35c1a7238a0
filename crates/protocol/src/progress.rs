//! Telling how far slow work, such as indexing, has got. The work counts on a [`Meter`], and knows
//! nothing of whoever may [`watch`] it.

use std::cell::RefCell;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Arc, Mutex, PoisonError, Weak};
use std::thread;
use std::time::Duration;

use serde::{Deserialize, Serialize};

/// The time between two reports, and before the first.
pub const REPORT_EVERY: Duration = Duration::from_millis(200);

/// One report. A peer may say anything in it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Headway {
    pub what: String,
    pub done: u64,
    /// 0 where it is not known.
    pub total: u64,
}

impl Headway {
    /// With no more of `what` than a line has room for.
    pub fn brief(self) -> Headway {
        Headway { what: self.what.chars().take(60).collect(), ..self }
    }
}

struct Count {
    what: String,
    done: AtomicU64,
    total: u64,
}

thread_local! {
    /// Where a watched thread leaves its newest meter.
    static WATCHED: RefCell<Option<Arc<Mutex<Weak<Count>>>>> = const { RefCell::new(None) };
}

/// Counts one stage of the work. Make it on the thread that was given the work; any may add to it.
pub struct Meter(Arc<Count>);

impl Meter {
    /// `what` is shown to the user, as in "measuring lengths". `total` may be in any unit.
    pub fn new(what: impl Into<String>, total: u64) -> Meter {
        let count = Arc::new(Count { what: what.into(), done: AtomicU64::new(0), total });
        WATCHED.with_borrow(|newest| {
            if let Some(newest) = newest {
                *newest.lock().unwrap_or_else(PoisonError::into_inner) = Arc::downgrade(&count);
            }
        });
        Meter(count)
    }

    pub fn add(&self, count: u64) {
        self.0.done.fetch_add(count, Relaxed);
    }
}

/// Does `work` on this thread, while another passes its newest meter to `report`. Between meters it
/// reports `otherwise`. No report comes after the return.
pub fn watch<T>(
    otherwise: &str,
    mut report: impl FnMut(Headway) + Send,
    work: impl FnOnce() -> T,
) -> T {
    let newest = Arc::new(Mutex::new(Weak::<Count>::new()));
    let read = || match newest.lock().unwrap_or_else(PoisonError::into_inner).upgrade() {
        Some(count) => {
            Headway { what: count.what.clone(), done: count.done.load(Relaxed), total: count.total }
        }
        None => Headway { what: otherwise.into(), done: 0, total: 0 },
    };
    thread::scope(|scope| {
        let (_working, finished) = mpsc::channel::<()>();
        // A limit on threads costs only the reports.
        let _ = thread::Builder::new().spawn_scoped(scope, move || {
            while finished.recv_timeout(REPORT_EVERY) == Err(RecvTimeoutError::Timeout) {
                report(read().brief());
            }
        });
        let outer = WATCHED.replace(Some(Arc::clone(&newest)));
        let outcome = work();
        WATCHED.set(outer);
        outcome
    })
}

#[test]
fn a_watcher_sees_the_newest_meter_while_it_lives() {
    let (report, reports) = mpsc::channel();
    let wait_for = |what: &str, done, total| {
        let wanted = Headway { what: what.into(), done, total };
        assert!(reports.iter().take(50).any(|seen| seen == wanted));
    };
    let work = || {
        let meter = Meter::new("counting", 9);
        thread::scope(|scope| drop(scope.spawn(|| meter.add(4))));
        wait_for("counting", 4, 9);
        drop(meter);
        wait_for("working", 0, 0);
    };
    watch("working", move |headway| report.send(headway).unwrap(), work);
}
