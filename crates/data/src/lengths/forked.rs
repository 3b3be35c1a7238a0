//! Measuring in forked processes, for Python functions, of which a process runs one at a time.
//!
//! A crash then costs only the length index, and is met again at its batch.

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::Duration;
use std::{fs, io, panic, thread};

use memmap2::MmapRaw;
use nix::sys::memfd::{MFdFlags, memfd_create};
use nix::sys::wait::{WaitPidFlag, WaitStatus, waitpid};
use nix::sys::{prctl, signal::Signal};
use nix::unistd::{Pid, getppid};
use ringfeed_array::Field;
use ringfeed_protocol::spec::SpecError;
use ringfeed_source::Source;

use super::measure;
use crate::sources::probe::Probe;

/// The neighbouring samples that go to one process.
const RUN: usize = 16;

/// How often the parent counts what is finished, and looks whether its children have ended.
const TICK: Duration = Duration::from_millis(5);

/// What the first word of a record holds until it is finished.
const WAITING: u32 = 2;
const STARTED: u32 = 3;

pub struct Forked<'a> {
    pub count: usize,
    /// Returns the child's pid, or 0 in it.
    pub fork: &'a dyn Fn() -> io::Result<i32>,
    /// The source with its ops.
    pub open: &'a dyn Fn() -> Result<Box<dyn Source>, SpecError>,
}

impl Forked<'_> {
    /// What [`measure::records`] gives. `source` has no ops.
    pub fn records(&self, source: &dyn Source, fields: &[Field]) -> Result<Vec<u32>, String> {
        let (len, width) = (source.len() as usize, measure::width(fields));
        let memory = shared((2 + len * width) * size_of::<u32>())
            .map_err(|error| format!("there is no memory for it: {error}"))?;
        // SAFETY: the mapping starts on a page, has this many words and outlives the slice. Any bits
        // are a valid atomic, and no process uses them in another way.
        let words = unsafe { std::slice::from_raw_parts(memory.as_ptr().cast(), 2 + len * width) };
        let (has_failed, uncounted, records): (&AtomicU32, _, _) =
            (&words[0], &words[1], &words[2..]);
        records.iter().step_by(width).for_each(|first| first.store(WAITING, Relaxed));

        let count = self.count.min(len.div_ceil(RUN));
        let work = |child: usize| {
            let (mut source, mut probe) = ((self.open)().ok()?, Probe::new(fields));
            let mut record = vec![0; width];
            let runs = (child * RUN..len).step_by(count * RUN);
            for sample in runs.flat_map(|start| start..len.min(start + RUN)) {
                let words = &records[sample * width..][..width];
                (has_failed.load(Relaxed) == 0).then(|| words[0].store(STARTED, Relaxed))?;
                probe.load(&mut *source, &[sample as u64]).ok()?;
                record.fill(0);
                if probe.is_kept(0) {
                    measure::write(&mut record, fields, &probe, 0)?;
                }
                words.iter().zip(&record).rev().for_each(|(word, &own)| word.store(own, Relaxed));
                uncounted.fetch_add(1, Relaxed);
            }
            Some(())
        };
        let start = |child| {
            self.spawn(|| work(child).unwrap_or_else(|| has_failed.store(1, Relaxed)))
                .inspect_err(|_| has_failed.store(1, Relaxed))
        };
        let children: Vec<_> = (0..count).map(start).collect();
        let meter = measure::meter(len);
        for &child in children.iter().flatten() {
            while waitpid(child, Some(WaitPidFlag::WNOHANG)) == Ok(WaitStatus::StillAlive) {
                thread::sleep(TICK);
                meter.add(uncounted.swap(0, Relaxed).into());
            }
        }
        if let Some(error) = children.into_iter().find_map(Result::err) {
            return Err(format!("no process could be started to measure them: {error}"));
        }

        let records: Vec<_> = records.iter().map(|word| word.load(Relaxed)).collect();
        let first = |state| records.iter().step_by(width).position(|&word| word == state);
        match first(STARTED).or(first(WAITING)) {
            Some(sample) => Err(format!("{} could not be loaded", source.name(sample as u64))),
            None => Ok(records),
        }
    }

    /// Does `work` in a child that dies with this thread.
    fn spawn(&self, work: impl FnOnce()) -> io::Result<Pid> {
        let parent = Pid::this();
        match (self.fork)()? {
            0 => {
                if prctl::set_pdeathsig(Signal::SIGKILL).is_ok() && getppid() == parent {
                    // The records show what a panic has left undone.
                    let _ = panic::catch_unwind(panic::AssertUnwindSafe(work));
                }
                // SAFETY: ending the process at once touches no memory. The parent's exit handlers
                // are not the child's to run.
                unsafe { libc::_exit(0) }
            }
            child => Ok(Pid::from_raw(child)),
        }
    }
}

/// Zeros that forked children share.
fn shared(len: usize) -> io::Result<MmapRaw> {
    let file = fs::File::from(memfd_create(c"ringfeed-lengths", MFdFlags::MFD_CLOEXEC)?);
    file.set_len(len as u64)?;
    MmapRaw::map_raw(&file)
}
