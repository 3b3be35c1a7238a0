//! File mappings that outlive their file being cut short.
//!
//! Touching a mapped page that the file no longer has, or that the disk cannot deliver, raises
//! SIGBUS, and no check beforehand can rule that out. Inside [`guarded`], the handler puts zeros in
//! the mapping's place and marks it as failed, so the copy ends and its caller reports an error.

use std::cell::Cell;
use std::ffi::{c_int, c_void};
use std::fs::File;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering, compiler_fence};
use std::{io, ptr};

use memmap2::{Advice, Mmap, MmapOptions};
use nix::sys::signal::{SaFlags, SigAction, SigHandler, SigSet, Signal, sigaction};

pub struct Mapping {
    map: Mmap,
    failed: AtomicBool,
}

thread_local! {
    /// The mappings that this thread is reading. A fault is delivered to the thread that made it.
    static GUARDED: Cell<*const [Option<Mapping>]> = const { Cell::new(&[]) };
}

/// The action that SIGBUS had before, for faults that are not about a guarded mapping.
static PREVIOUS: OnceLock<nix::Result<SigAction>> = OnceLock::new();

impl Mapping {
    /// Maps the first `len` bytes of `file`. Nothing is read until it is touched.
    pub fn new(file: &File, len: usize) -> io::Result<Mapping> {
        let handler = SigHandler::SigAction(on_bus_error);
        let action = SigAction::new(handler, SaFlags::SA_ONSTACK, SigSet::empty());
        // SAFETY: the handler takes no lock and allocates nothing.
        (*PREVIOUS.get_or_init(|| unsafe { sigaction(Signal::SIGBUS, &action) }))?;
        // SAFETY: another process may change the file. Its bytes are only ever copied, never used
        // as an index or a length, and the copy is discarded if the file's stamp has moved.
        let map = unsafe { MmapOptions::new().len(len).map(file) }?;
        Ok(Mapping { map, failed: AtomicBool::new(false) })
    }

    /// Read these inside [`guarded`] only.
    pub fn bytes(&self) -> &[u8] {
        &self.map
    }

    /// Starts reading `len` bytes at `offset` from the disk, and does not wait.
    pub fn request(&self, offset: usize, len: usize) {
        // The kernel cuts a request to the device's readahead, which by default is this much.
        const PIECE: usize = 128 << 10;
        for done in (0..len).step_by(PIECE) {
            // If the hint fails, the bytes are read when they are touched.
            let _ = self.map.advise_range(Advice::WillNeed, offset + done, PIECE.min(len - done));
        }
    }

    /// Whether the mapping holds zeros in place of the file.
    pub fn has_failed(&self) -> bool {
        self.failed.load(Ordering::Relaxed)
    }

    /// Returns whether it worked.
    fn replace_with_zeros(&self) -> bool {
        self.failed.store(true, Ordering::Relaxed);
        let (start, len) = (self.map.as_ptr().cast_mut().cast(), self.map.len());
        let flags = libc::MAP_FIXED | libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;
        // SAFETY: the range is exactly this mapping's, and it stays readable until it is dropped.
        unsafe { libc::mmap(start, len, libc::PROT_READ, flags, -1, 0) != libc::MAP_FAILED }
    }
}

/// Runs `read`, during which a fault in one of `mappings` marks it as failed.
pub fn guarded(mappings: &[Option<Mapping>], read: impl FnOnce()) {
    struct Restore(*const [Option<Mapping>]);
    impl Drop for Restore {
        fn drop(&mut self) {
            compiler_fence(Ordering::SeqCst);
            GUARDED.set(self.0);
        }
    }
    let _restore = Restore(GUARDED.replace(ptr::from_ref(mappings)));
    // The fences keep the reads between the two stores, which only the handler looks at.
    compiler_fence(Ordering::SeqCst);
    read();
}

extern "C" fn on_bus_error(_: c_int, info: *mut libc::siginfo_t, _: *mut c_void) {
    // SAFETY: the kernel passes a valid `info` to a handler of this kind. `GUARDED` is empty, or
    // was set by a call of `guarded` on this thread that still borrows the mappings.
    let (code, address, mappings) =
        unsafe { ((*info).si_code, (*info).si_addr(), &*GUARDED.get()) };
    let holds =
        |mapping: &&Mapping| mapping.map.as_ptr_range().contains(&address.cast_const().cast());
    let mapping = mappings.iter().flatten().find(holds);
    if code == libc::BUS_ADRERR && mapping.is_some_and(Mapping::replace_with_zeros) {
        return;
    }
    let default = SigAction::new(SigHandler::SigDfl, SaFlags::empty(), SigSet::empty());
    let previous = PREVIOUS.get().and_then(|action| action.ok()).unwrap_or(default);
    // SAFETY: this puts back an action that the process had, and hands the signal on to it.
    unsafe {
        let _ = sigaction(Signal::SIGBUS, &previous);
        libc::raise(libc::SIGBUS);
    }
}
