//! A static that a forked child makes anew, since the parent's threads and locks are no use to it.

use std::marker::PhantomData;
use std::ptr;
use std::sync::atomic::{AtomicPtr, Ordering};

pub struct PerProcess<T> {
    /// Null, or a leaked value with the id of the process that made it.
    latest: AtomicPtr<(u32, T)>,
    shared: PhantomData<T>,
}

impl<T: Default + 'static> PerProcess<T> {
    pub const fn new() -> PerProcess<T> {
        PerProcess { latest: AtomicPtr::new(ptr::null_mut()), shared: PhantomData }
    }

    pub fn get(&self) -> &'static T {
        let pid = std::process::id();
        loop {
            let latest = self.latest.load(Ordering::Acquire);
            // SAFETY: the pointer is null or comes from a box that is never freed.
            if let Some((_, value)) = unsafe { latest.as_ref() }.filter(|(owner, _)| *owner == pid)
            {
                return value;
            }
            // A thread that loses the race leaks one default value.
            let new = Box::into_raw(Box::new((pid, T::default())));
            let _ = self.latest.compare_exchange(latest, new, Ordering::AcqRel, Ordering::Acquire);
        }
    }
}
