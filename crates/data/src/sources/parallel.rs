//! Doing file system calls on several threads, since on a cold or remote disk each mostly waits.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::{panic, thread};

/// Or as many as there are cores.
const THREADS: usize = 8;

pub fn cores() -> usize {
    thread::available_parallelism().map_or(1, usize::from)
}

/// What `work` makes of each item, in order. The first error ends the work early, and is the one
/// that a plain loop would have met.
pub fn try_map<T: Sync, U: Send, E: Send>(
    items: &[T],
    work: impl Fn(&T) -> Result<U, E> + Sync,
) -> Result<Vec<U>, E> {
    let next = AtomicUsize::new(0);
    let drain = || {
        let mut done = Vec::new();
        loop {
            let position = next.fetch_add(1, Ordering::Relaxed);
            let Some(result) = items.get(position).map(&work) else { return done };
            if result.is_err() {
                next.fetch_max(items.len(), Ordering::Relaxed);
            }
            done.push((position, result));
        }
    };
    let mut done = thread::scope(|scope| {
        // This thread works too, so a limit on threads only slows it down.
        let spawn = |_| thread::Builder::new().spawn_scoped(scope, drain).ok();
        let others: Vec<_> = (1..THREADS.max(cores()).min(items.len())).filter_map(spawn).collect();
        let mut done = drain();
        for other in others {
            done.extend(other.join().unwrap_or_else(|cause| panic::resume_unwind(cause)));
        }
        done
    });
    done.sort_unstable_by_key(|(position, _)| *position);
    done.into_iter().map(|(_, result)| result).collect()
}

#[test]
fn results_keep_their_order_and_the_first_error_wins() {
    let items: Vec<u32> = (0..10_000).collect();
    assert_eq!(try_map(&items, |&n| Ok::<_, ()>(n)).unwrap(), items);
    assert_eq!(try_map(&items, |&n| if n < 7000 { Ok(n) } else { Err(n) }), Err(7000));
}
