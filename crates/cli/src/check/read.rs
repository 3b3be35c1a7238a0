//! Loading every sample once, on all cores.
//!
//! Each worker reads one stretch of the source from its start, so compressed and remote files are
//! read in sequence. A worker with none takes the second half of the longest.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::sync::{Arc, Mutex, PoisonError};
use std::thread;
use std::time::Duration;

use ringfeed_coordinator::Census;
use ringfeed_plan::{Order, Selection};
use ringfeed_protocol::header::ALIGN;
use ringfeed_protocol::message::{
    Description, Done, Failure, FromWorker, Outcome, SegmentId, Target, Task, ToWorker,
};
use ringfeed_protocol::progress::Meter;
use ringfeed_shm::Segment;

use super::report::Bad;
use crate::team::{Death, Hand, MAX_DEATHS, STREAM, Team};

/// What one task should take at the most: in time, in room and in samples.
const GROUP_NANOS: u64 = 20_000_000;
const GROUP_BYTES: u64 = 4 << 20;
const MAX_GROUP: u64 = 4096;

/// A stretch that will be read sooner than this is not worth sharing.
const SHARED_NANOS: f64 = 1e8;

/// The samples that a source hears of beforehand, if it wants to.
const AHEAD: u64 = 128;

/// A reader gives up on a disk or a server after this many slow failures with no sample between.
const MAX_STALLS: u32 = 16;
const STALL_NANOS: u64 = 100_000_000;

/// So few samples are not worth another worker.
const FEW: u64 = 8;

/// The samples that a stream can deliver, in the source's order. They are known by their places here.
pub struct Selected(Vec<(u64, Selection)>);

impl Selected {
    pub fn of(order: &Order) -> Selected {
        let drawn = order.sources().filter(|&(.., weight)| weight > 0.0);
        // One that is too long to be sorted is read in its own order.
        let sorted = |(first, own, _): (u64, &Selection, f64)| {
            (first, own.ascending().unwrap_or_else(|_| own.clone()))
        };
        Selected(drawn.map(sorted).collect())
    }

    pub fn len(&self) -> u64 {
        self.0.iter().map(|(_, selection)| selection.len()).sum()
    }

    fn at(&self, Range { mut start, mut end }: Range<u64>) -> Vec<u64> {
        let mut samples = Vec::new();
        for (first, selection) in &self.0 {
            samples.extend(selection.samples(start..end).into_iter().map(|sample| first + sample));
            [start, end] = [start, end].map(|place| place.saturating_sub(selection.len()));
        }
        samples.dedup();
        samples
    }
}

pub struct Job<'a> {
    pub team: &'a Team<'a>,
    pub index: &'a Arc<OwnedFd>,
    pub description: &'a Description,
    pub hang_limit: Duration,
}

/// What the readers share.
struct Ledger<'a> {
    /// The places that each reader has yet to take, and last those that none has claimed.
    stretches: Vec<Range<u64>>,
    census: &'a mut Census,
    bad: BTreeMap<u64, Bad>,
    /// The samples that were loaded, and the time that took.
    loaded: u64,
    nanos: u64,
}

impl Ledger<'_> {
    /// Whose places `reader` would go on with, and where its part of them starts.
    fn offer(&self, reader: usize) -> Option<(usize, u64)> {
        let len = |whose: &usize| self.stretches[*whose].end - self.stretches[*whose].start;
        if let Some(whose) = [reader, self.stretches.len() - 1].into_iter().find(|at| len(at) > 0) {
            return Some((whose, self.stretches[whose].start));
        }
        let longest = (0..self.stretches.len()).max_by_key(len)?;
        let (count, end) = (len(&longest), self.stretches[longest].end);
        let is_long = self.loaded == 0
            || self.nanos as f64 / self.loaded as f64 * count as f64 > SHARED_NANOS;
        (is_long && count > 1).then_some((longest, end - count / 2))
    }

    fn take(&mut self, reader: usize, most: u64) -> Option<Range<u64>> {
        let (whose, start) = self.offer(reader)?;
        let end = std::mem::replace(&mut self.stretches[whose].end, start);
        self.stretches[reader] = end.min(start + most)..end;
        Some(start..self.stretches[reader].start)
    }
}

/// A worker, and the segment into which it loads.
struct Reader {
    hand: Hand,
    room: usize,
    /// For its next task.
    expected: Vec<u64>,
}

impl Job<'_> {
    /// Fills in `census`, and returns the bad samples. An error says why some were not read.
    pub fn read(
        &self,
        selected: &Selected,
        census: &mut Census,
    ) -> (BTreeMap<u64, Bad>, Result<(), Failure>) {
        let cores = thread::available_parallelism().map_or(1, usize::from);
        let readers = cores.min(selected.len().div_ceil(FEW) as usize);
        let mut stretches = vec![0..0; readers];
        stretches.push(0..selected.len());
        let ledger =
            Mutex::new(Ledger { stretches, census, bad: BTreeMap::new(), loaded: 0, nanos: 0 });
        let meter = Meter::new("reading every sample", selected.len());
        let outcome = thread::scope(|scope| {
            let (ledger, meter) = (&ledger, &meter);
            let start = |reader| scope.spawn(move || self.work(reader, selected, ledger, meter));
            let all = Vec::from_iter((0..readers).map(start));
            let ends = all
                .into_iter()
                .map(|one| one.join().unwrap_or_else(|cause| std::panic::resume_unwind(cause)));
            Vec::from_iter(ends).into_iter().collect()
        });
        (ledger.into_inner().unwrap_or_else(PoisonError::into_inner).bad, outcome)
    }

    fn work(
        &self,
        number: usize,
        selected: &Selected,
        ledger: &Mutex<Ledger<'_>>,
        meter: &Meter,
    ) -> Result<(), Failure> {
        let lock = || ledger.lock().unwrap_or_else(PoisonError::into_inner);
        // The groups to load again, each with the workers that have died on it.
        let mut again: VecDeque<(Vec<u64>, u8)> = VecDeque::new();
        let (mut idle, mut most, mut told, mut stalls) = (None, 1, 0..0, 0);
        loop {
            let is_wanted = || !again.is_empty() || lock().offer(number).is_some();
            let mut reader = match idle.take() {
                Some(reader) => reader,
                None => match self.team.open(self.index, &is_wanted) {
                    Ok((hand, _)) => Reader { hand, room: 0, expected: Vec::new() },
                    Err(failure) => return if is_wanted() { Err(failure) } else { Ok(()) },
                },
            };
            let Some((samples, deaths)) = again.pop_front().or_else(|| {
                let places = lock().take(number, most)?;
                meter.add(places.end - places.start);
                if self.description.lookahead.0 {
                    let start = if told.contains(&places.start) { told.end } else { places.start };
                    told = places.start..(places.end + AHEAD).max(start);
                    reader.expected = selected.at(start..told.end);
                }
                Some((selected.at(places), 0))
            }) else {
                return Ok(());
            };
            let (count, loaded) = (samples.len() as u64, self.load(&mut reader, &samples));
            idle = loaded.is_ok().then_some(reader);
            let deaths = deaths + u8::from(loaded.is_err());
            let bad = match loaded {
                Ok(Done { nanos, outcome: Outcome::Loaded { shapes, skipped } }) => {
                    stalls = 0;
                    let mut ledger = lock();
                    if ledger.census.enter(&samples, &shapes, &skipped).is_none() {
                        return Err(Failure::Daemon(
                            "a worker's answer does not fit its task".into(),
                        ));
                    }
                    (ledger.loaded, ledger.nanos) =
                        (ledger.loaded + count, ledger.nanos.saturating_add(nanos));
                    let (nanos, bytes) =
                        (nanos / count, ledger.census.bytes(samples.into_iter()) as u64 / count);
                    most = (GROUP_NANOS / nanos.max(1))
                        .min(GROUP_BYTES / bytes.max(1))
                        .clamp(1, MAX_GROUP.min(2 * most));
                    continue;
                }
                Ok(Done { outcome: Outcome::Bad { failure, key, in_data }, nanos }) => {
                    stalls = if in_data { 0 } else { stalls + u32::from(nanos > STALL_NANOS) };
                    if stalls == MAX_STALLS {
                        return Err(Failure::Sample(format!(
                            "gave up after {stalls} slow reads in a row had failed; the last: {failure}"
                        )));
                    }
                    Some(Bad { key: Some(key), why: failure.to_string() })
                }
                Ok(Done { outcome: Outcome::Failed(failure), .. }) => {
                    Some(Bad { key: None, why: failure.to_string() })
                }
                Ok(Done { outcome: Outcome::Overflow(_), .. }) => {
                    Some(Bad { key: None, why: "it is larger each time that it is loaded".into() })
                }
                Err(Death(how)) => (deaths >= MAX_DEATHS).then(|| Bad {
                    key: None,
                    why: format!("{deaths} workers died loading it; the last {how}"),
                }),
            };
            match (&samples[..], bad) {
                (&[sample], Some(bad)) => {
                    let mut ledger = lock();
                    ledger.census.fail(sample);
                    ledger.bad.insert(sample, bad);
                }
                // One at a time, to find those that are to blame.
                _ => samples.iter().rev().for_each(|&one| again.push_front((vec![one], deaths))),
            }
        }
    }

    /// Has `samples` loaded, and once more if they need more room than the reader had.
    fn load(&self, reader: &mut Reader, samples: &[u64]) -> Result<Done, Death> {
        let mut end = 0usize;
        let columns = Vec::from_iter(self.description.fields.iter().map(|field| {
            let (start, len) =
                (end, field.fixed_bytes().unwrap_or(0).saturating_mul(samples.len()));
            end = start.saturating_add(len).min(isize::MAX as usize).next_multiple_of(ALIGN);
            start..start.saturating_add(len)
        }));
        let mut attempt = |heap: usize| {
            if let Err(error) = reader.make_room(end.saturating_add(heap)) {
                let failure =
                    Failure::Daemon(format!("there is no memory to load it into: {error}"));
                return Ok(Done { nanos: 0, outcome: Outcome::Failed(failure) });
            }
            let task = Task {
                stream: STREAM,
                epoch: 0,
                samples: samples.into(),
                occurrences: Vec::new(),
                expected: std::mem::take(&mut reader.expected),
                segment: SegmentId(0),
                columns: columns.clone(),
                heap: end..reader.room,
                target: Target::Ring { may_skip: true },
                cache: None,
                is_timed: false,
            };
            reader.hand.tell(&ToWorker::Load(task), None);
            match reader.hand.hear(Some(self.hang_limit))? {
                FromWorker::Done(done) => Ok(done),
                _ => Err(Death::out_of_turn()),
            }
        };
        match attempt(0)? {
            Done { outcome: Outcome::Overflow(heap), .. } => attempt(heap),
            done => Ok(done),
        }
    }
}

impl Reader {
    fn make_room(&mut self, bytes: usize) -> std::io::Result<()> {
        if self.room == 0 || bytes > self.room {
            let room = bytes.saturating_add(bytes / 4).max(2 * GROUP_BYTES as usize);
            let segment = Arc::new(Segment::allocate(c"ringfeed-check", room)?);
            // The worker lets go of the one that had this name.
            self.hand.tell(&ToWorker::Segment(SegmentId(0)), Some(&segment));
            self.room = room;
        }
        Ok(())
    }
}
