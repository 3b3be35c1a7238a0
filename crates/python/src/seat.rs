//! A drop-in's worker, as far as it is native: its link, and writing a batch into its slot.

use std::borrow::Cow;
use std::ops::Range;
use std::os::fd::RawFd;

use numpy::{PyArrayDescrMethods, PyUntypedArray, PyUntypedArrayMethods};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::PyBytes;
use ringfeed::internal::{LinkError, Room};

use crate::errors::DaemonError;
use crate::ndarray;
use crate::parcel::{self, ALIGN};
use crate::sponsor::own;

/// The base of every view of a room. It keeps the memory mapped, and nothing more.
#[pyclass(frozen, module = "ringfeed._native")]
struct Mapping {
    _room: Room,
}

#[pyclass(module = "ringfeed._native")]
pub struct Seat {
    link: ringfeed::internal::Seat,
    /// Of the request under way, and how much of it has been handed out.
    room: Option<Room>,
    used: usize,
}

/// `None` if the stream is over.
fn unless_over<T>(result: Result<T, LinkError>) -> PyResult<Option<T>> {
    match result {
        Err(LinkError::Closed) => Ok(None),
        other => other.map(Some).map_err(|error| DaemonError::new_err(error.to_string())),
    }
}

/// Where a C-contiguous array's bytes are, and how many.
fn memory(array: &Bound<'_, PyUntypedArray>) -> Option<(*mut u8, usize)> {
    array.is_c_contiguous().then(|| (ndarray::data(array), array.len() * array.dtype().itemsize()))
}

fn start_of(room: &Room) -> *mut u8 {
    room.segment.pointer(&room.range).expect("a room lies inside its segment")
}

/// Where each buffer goes, and where they end. Those that are `placed` stay.
fn lay_out(
    mut end: usize,
    buffers: impl Iterator<Item = (Option<usize>, usize)>,
) -> (Vec<Range<usize>>, usize) {
    let place = |(placed, len): (Option<usize>, usize)| {
        let start = placed.unwrap_or_else(|| {
            let start = end.next_multiple_of(ALIGN);
            end = start + len;
            start
        });
        start..start + len
    };
    (buffers.map(place).collect(), end)
}

/// A worker frees a batch's samples and at once makes as many again. By default glibc would return
/// their pages to the kernel in between, and each would be faulted in anew.
fn keep_heap() {
    #[cfg(target_env = "gnu")]
    // SAFETY: the calls only set parameters of the allocator, under its lock.
    unsafe {
        nix::libc::mallopt(nix::libc::M_MMAP_THRESHOLD, 32 << 20);
        nix::libc::mallopt(nix::libc::M_TRIM_THRESHOLD, 256 << 20);
    }
}

#[pymethods]
impl Seat {
    /// `None` if the stream is over already.
    #[staticmethod]
    fn take(socket: RawFd) -> PyResult<Option<Seat>> {
        keep_heap();
        let link = unless_over(ringfeed::internal::Seat::new(own(socket)))?;
        Ok(link.map(|link| Seat { link, room: None, used: 0 }))
    }

    /// Waits for the next request. `None` if the stream is over.
    fn request<'py>(&mut self, py: Python<'py>) -> PyResult<Option<Bound<'py, PyBytes>>> {
        let next = unless_over(py.detach(|| self.link.request()))?;
        Ok(next.map(|(payload, room)| {
            (self.room, self.used) = (room, 0);
            PyBytes::new(py, &payload)
        }))
    }

    /// Says that the request is making progress. If the daemon has gone, the process exits.
    fn keep_alive(&mut self) -> PyResult<()> {
        unless_over(self.link.keep_alive())?
            .ok_or_else(|| pyo3::exceptions::PySystemExit::new_err(()))
    }

    /// `len` stale bytes for part of the answer: in its slot if there is room. They must not be
    /// touched after `answer`.
    fn allocate<'py>(&mut self, py: Python<'py>, len: usize) -> PyResult<Bound<'py, PyAny>> {
        let start = self.used.next_multiple_of(ALIGN);
        let room = self.room.as_ref().filter(|room| start.saturating_add(len) <= room.range.len());
        let mut memory = None;
        if let Some(room) = room {
            let owner = Bound::new(py, Mapping { _room: room.clone() })?.into_any();
            (memory, self.used) = (Some((start_of(room).wrapping_add(start), owner)), start + len);
        }
        // SAFETY: the bytes are inside the room, which their owner keeps mapped.
        unsafe { ndarray::new(&numpy::dtype::<u8>(py), &[len], memory) }
    }

    /// The bytes of `arrays` one after another, if all are contiguous and of one shape and dtype.
    fn stack<'py>(
        &mut self,
        py: Python<'py>,
        arrays: Vec<Bound<'py, PyAny>>,
    ) -> PyResult<Option<Bound<'py, PyAny>>> {
        let first = arrays.first().and_then(|first| first.cast::<PyUntypedArray>().ok());
        let Some(first) = first.filter(|first| !first.dtype().has_object()) else {
            return Ok(None);
        };
        let (dtype, shape) = (first.dtype(), first.shape());
        let row = |array: &Bound<'py, PyAny>| {
            let array = array.cast::<PyUntypedArray>().ok()?;
            memory(array).filter(|_| array.shape() == shape && array.dtype().is_equiv_to(&dtype))
        };
        let Some(rows) = arrays.iter().map(row).collect::<Option<Vec<_>>>() else {
            return Ok(None);
        };
        let stacked = self.allocate(py, rows.iter().map(|(_, len)| len).sum())?;
        let Some((mut out, _)) = memory(stacked.cast()?) else { return Ok(None) };
        for (data, len) in rows {
            // SAFETY: `arrays` keeps the rows alive, and `stacked` has room for all of them.
            unsafe { out.copy_from(data, len) };
            out = out.wrapping_add(len);
        }
        Ok(Some(stacked))
    }

    /// Hands the trainer `pickle` and the `buffers` that it refers to, copying those that are not
    /// in the slot yet.
    fn answer(
        &mut self,
        py: Python<'_>,
        pickle: &[u8],
        buffers: Vec<Bound<'_, PyUntypedArray>>,
        samples: u32,
    ) -> PyResult<()> {
        let sources = buffers.iter().map(memory).collect::<Option<Vec<_>>>();
        let sources = sources.ok_or_else(|| PyValueError::new_err("a buffer is not contiguous"))?;
        let start = self.room.as_ref().map(start_of);
        let offset = |&(data, len): &(*mut u8, usize)| {
            data.addr().checked_sub(start?.addr()).filter(|offset| offset + len <= self.used)
        };
        let mut placed: Vec<_> = sources.iter().map(offset).collect();
        let lens = || sources.iter().map(|(_, len)| *len);
        let (mut ranges, mut end) = lay_out(self.used, placed.iter().copied().zip(lens()));
        let mut trailer = parcel::trailer(end, pickle, &ranges);
        let bytes = |&(data, len): &(*mut u8, usize)| {
            // SAFETY: `buffers` keeps the memory alive, and only this worker writes to its room.
            Cow::from(unsafe { std::slice::from_raw_parts(data, len) })
        };
        let mut bytes: Vec<Cow<'_, [u8]>> = sources.iter().map(bytes).collect();

        let mut room = self.room.take().filter(|room| end + trailer.len() <= room.range.len());
        if room.is_none() {
            // Asking for another room gives up this one, with all that is in it.
            for (bytes, placed) in bytes.iter_mut().zip(&mut placed) {
                placed.take().inspect(|_| _ = bytes.to_mut());
            }
            (ranges, end) = lay_out(0, lens().map(|len| (None, len)));
            trailer = parcel::trailer(end, pickle, &ranges);
            let needed = end + trailer.len();
            room = unless_over(py.detach(|| self.link.need(needed)))?.flatten();
        }
        let len = end + trailer.len();
        let Some(room) = room.filter(|room| len <= room.range.len()) else { return Ok(()) };
        let missing = bytes.iter().zip(&ranges).zip(&placed).filter(|(_, placed)| placed.is_none());
        let missing = missing.map(|((bytes, range), _)| (&bytes[..], range.start));
        for (bytes, at) in missing.chain([(&trailer[..], end)]) {
            // SAFETY: the room is this worker's until it answers, and has `len` bytes. What is
            // written lies beyond every buffer that is in it.
            unsafe { start_of(&room).add(at).copy_from(bytes.as_ptr(), bytes.len()) };
        }
        unless_over(self.link.answer(len, samples)).map(drop)
    }
}
