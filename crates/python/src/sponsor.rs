//! What the template process needs of the daemon and of the kernel.

use std::os::fd::{AsFd, AsRawFd, FromRawFd, IntoRawFd, OwnedFd, RawFd};

use nix::libc::EMFILE;
use nix::sys::{prctl, signal::Signal};
use pyo3::exceptions::PyOSError;
use pyo3::prelude::*;
use ringfeed::internal::LinkError;

/// Takes over a descriptor that Python has let go of.
pub fn own(fd: RawFd) -> OwnedFd {
    // SAFETY: the package passes only open descriptors that no Python object owns, each once.
    unsafe { OwnedFd::from_raw_fd(fd) }
}

#[pyclass(module = "ringfeed._native")]
pub struct Sponsor(Option<ringfeed::internal::Sponsor>);

#[pymethods]
impl Sponsor {
    #[new]
    fn new(link: RawFd) -> Sponsor {
        Sponsor(Some(ringfeed::internal::Sponsor::new(own(link))))
    }

    fn fileno(&self) -> RawFd {
        self.0.as_ref().map_or(-1, |sponsor| sponsor.as_fd().as_raw_fd())
    }

    fn hire(&mut self, seat: u32) -> PyResult<Option<RawFd>> {
        match self.0.as_mut().map(|sponsor| sponsor.hire(seat)) {
            Some(Ok(socket)) => Ok(Some(socket.into_raw_fd())),
            Some(Err(LinkError::NoDescriptors)) => {
                Err(PyOSError::new_err((EMFILE, "too many open files")))
            }
            Some(Err(_)) | None => Ok(None),
        }
    }

    fn hung(&mut self) -> Option<Vec<u32>> {
        self.0.as_mut()?.hung()
    }

    fn ended(&mut self, seat: u32, how: String, at: Option<u64>, stack: String) {
        if let Some(sponsor) = &mut self.0 {
            sponsor.ended(seat, ringfeed::internal::Ending { how, at, stack });
        }
    }

    /// Closes this process's descriptor, and leaves the link to whoever else has one.
    fn close(&mut self) {
        self.0 = None;
    }
}

/// Has the kernel kill this process when the thread that forked it ends.
#[pyfunction]
pub fn die_with_parent() -> std::io::Result<()> {
    Ok(prctl::set_pdeathsig(Signal::SIGKILL)?)
}

/// Makes this process the parent of any descendant whose own has ended.
#[pyfunction]
pub fn adopt_orphans() -> std::io::Result<()> {
    Ok(prctl::set_child_subreaper(true)?)
}
