//! Which ring an address lies in, so that a device can pin the whole ring once.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

use pyo3::prelude::*;
use ringfeed_shm::Segment;

/// It is locked only under the GIL, so a forked child never finds it locked.
fn noted(_: Python<'_>) -> MutexGuard<'static, Vec<Weak<Segment>>> {
    static NOTED: Mutex<Vec<Weak<Segment>>> = Mutex::new(Vec::new());
    NOTED.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Lets `ring_at` find `segment` for as long as it is mapped. This does not keep it mapped.
pub fn note(py: Python<'_>, segment: &Arc<Segment>) {
    let mut noted = noted(py);
    if !noted.iter().any(|known| known.as_ptr() == Arc::as_ptr(segment)) {
        noted.retain(|known| known.strong_count() > 0);
        noted.push(Arc::downgrade(segment));
    }
}

/// One segment of a ring. It stays mapped while this lives, so that it can be unpinned first.
#[pyclass(frozen, module = "ringfeed._native")]
pub struct Ring(Arc<Segment>);

#[pymethods]
impl Ring {
    #[getter]
    fn start(&self) -> usize {
        self.0.addresses().start
    }

    #[getter]
    fn size(&self) -> usize {
        self.0.addresses().len()
    }

    /// Whether its stream and all batches have let go of it.
    fn is_abandoned(&self) -> bool {
        Arc::strong_count(&self.0) == 1
    }
}

#[pyfunction]
pub fn ring_at(py: Python<'_>, address: usize) -> Option<Ring> {
    let noted = noted(py);
    let mut mapped = noted.iter().filter_map(Weak::upgrade);
    mapped.find(|segment| segment.addresses().contains(&address)).map(Ring)
}
