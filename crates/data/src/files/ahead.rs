//! Work that is done in the background before it is needed. None of it has to happen: whoever needs
//! the result makes it, or waits for the one who is making it.

use std::collections::VecDeque;
use std::panic::{self, AssertUnwindSafe};
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::thread;
use std::time::Duration;

use super::per_process::PerProcess;

/// The most jobs that wait in a lane. Further ones are dropped.
const MAX_WAITING: usize = 4096;

/// A thread with nothing to do for this long ends.
const PATIENCE: Duration = Duration::from_secs(2);

/// Jobs of one kind, which start in the order given.
pub struct Lane {
    max_threads: usize,
    queue: PerProcess<Queue>,
}

#[derive(Default)]
struct Queue {
    state: Mutex<State>,
    bell: Condvar,
}

#[derive(Default)]
struct State {
    jobs: VecDeque<Box<dyn FnOnce() + Send>>,
    threads: usize,
    idle: usize,
}

impl Lane {
    pub const fn new(max_threads: usize) -> Lane {
        Lane { max_threads, queue: PerProcess::new() }
    }

    pub fn add(&self, job: impl FnOnce() + Send + 'static) {
        let queue = self.queue.get();
        let mut state = queue.lock();
        if state.jobs.len() == MAX_WAITING {
            return;
        }
        state.jobs.push_back(Box::new(job));
        queue.bell.notify_one();
        if state.jobs.len() > state.idle && state.threads < self.max_threads {
            state.threads += usize::from(thread::Builder::new().spawn(|| queue.serve()).is_ok());
        }
    }
}

impl Queue {
    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn serve(&self) {
        loop {
            let mut state = self.lock();
            state.idle += 1;
            let waited =
                self.bell.wait_timeout_while(state, PATIENCE, |state| state.jobs.is_empty());
            state = waited.unwrap_or_else(PoisonError::into_inner).0;
            state.idle -= 1;
            let Some(job) = state.jobs.pop_front() else {
                state.threads -= 1;
                return;
            };
            drop(state);
            // The one who needs the result meets the same fault, and reports it.
            let _ = panic::catch_unwind(AssertUnwindSafe(job));
        }
    }
}
