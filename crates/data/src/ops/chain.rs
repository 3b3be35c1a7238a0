//! A source with ops: loads a few samples at a time, and runs each step over them.

use std::path::Path;
use std::rc::Rc;
use std::time::{Duration, Instant};

use ringfeed_array::{Field, FieldKind};
use ringfeed_source::{Cache, Errand, Lookahead, Rows, SampleError, Source};

use super::graph::Work;
use super::named;
use super::op::Fault;
use super::program::{Group, Program, Setting};
use super::store::{Part, SourceRows, Store};

/// Samples are loaded together until their values take about this much, which leaves them in the
/// processor's cache from one step to the next.
const PART_BYTES: usize = 256 << 10;

/// Where shapes vary, a part is sized by the one before, and is at most this many times as long.
const GROWTH: usize = 4;

/// The longest such part, which bounds the scratch memory if long samples follow short ones.
const MAX_VARYING: usize = 256;

pub struct Chain {
    source: Box<dyn Source>,
    program: Program,
    /// Where a cache's cut parts a run of image ops: the same program without the cut, which is
    /// quicker for samples that the cache has no room for. The two change places as needed.
    other: Option<Program>,
    cache: Option<Rc<dyn Cache>>,
    /// The most samples that the next part may have, going by the sizes in the last.
    next_len: usize,
    /// For each sample of the part, whether the source has left it out.
    skipped: Vec<bool>,
    seed: u64,
    epoch: u64,
    /// For the samples of the next call.
    occurrences: Vec<u64>,
    /// On a timed errand, what the source and the cache have taken.
    is_timed: bool,
    source_time: Duration,
    cache_time: Duration,
}

impl Chain {
    pub fn new(
        source: Box<dyn Source>,
        program: Program,
        other: Option<Program>,
        seed: u64,
    ) -> Chain {
        let (cache, skipped, epoch, occurrences, is_timed, source_time, cache_time) =
            Default::default();
        Chain {
            source,
            program,
            other,
            cache,
            next_len: 1,
            skipped,
            seed,
            epoch,
            occurrences,
            is_timed,
            source_time,
            cache_time,
        }
    }

    /// Brings forward the program with the cut, or the one without.
    fn choose(&mut self, is_cut: bool) {
        if let Some(other) = self.other.as_mut().filter(|other| other.cut.is_some() == is_cut) {
            std::mem::swap(&mut self.program, other);
        }
    }

    /// The most samples to load together. The source's fields that go straight into the caller's
    /// rows, if it has any, set no limit.
    fn part_len(&self, has_rows: bool) -> usize {
        if self.cache.is_some() {
            return 1;
        }
        let given = self.program.stores[..self.source.fields().len()].iter();
        let given = given.filter(|store| !has_rows || store.direct.is_none());
        let made = self.program.steps.iter().filter(|_| !self.program.one_by_one);
        let size = |store: &Store| match store.field.kind {
            // Encoded files gain nothing from company, and any of them may be huge.
            FieldKind::Bytes => PART_BYTES,
            _ => store.fixed_bytes.unwrap_or(PART_BYTES / self.next_len),
        };
        let sizes = given.chain(made.map(|step| &self.program.stores[step.output])).map(size);
        (PART_BYTES / sizes.fold(1, usize::saturating_add)).max(1)
    }

    /// Loads `samples` into scratch memory, and returns the name and the time of each stage.
    pub fn profile(&mut self, samples: &[u64]) -> Result<Vec<(String, Duration)>, SampleError> {
        self.set_errand(&Errand { is_timed: true, cache: None });
        self.load_all(samples, None)?;
        Ok(self.stages(Duration::ZERO))
    }

    fn load_all(
        &mut self,
        indices: &[u64],
        rows: Option<&mut dyn Rows>,
    ) -> Result<(), SampleError> {
        let mut occurrences = std::mem::take(&mut self.occurrences);
        occurrences.resize(indices.len(), 0);
        let mut part = Part { rows, first: 0, count: 0 };
        self.choose(false);
        while part.first < indices.len() {
            part.count = self.part_len(part.rows.is_some()).min(indices.len() - part.first);
            let range = part.first..part.first + part.count;
            let group =
                Group { samples: &indices[range.clone()], occurrences: &occurrences[range] };
            let loaded = match self.cache.clone() {
                Some(cache) => self.load_through(&cache, group, part.reborrow()),
                None => self.load(group, part.reborrow()),
            };
            if let Err(fault) = loaded {
                return Err(self.blame(group, fault));
            }
            part.first += part.count;
        }
        occurrences.clear();
        self.occurrences = occurrences;
        Ok(())
    }

    /// Has the source fill its values.
    fn read(&mut self, group: Group<'_>, mut part: Part<'_>) -> Result<(), Fault> {
        let (start, count) = (self.is_timed.then(Instant::now), part.count);
        let stores = &mut self.program.stores[..self.source.fields().len()];
        stores.iter_mut().for_each(|store| store.reset(count));
        self.skipped.clear();
        self.skipped.resize(count, false);
        let mut rows = SourceRows { stores, part: part.reborrow(), skipped: &mut self.skipped };
        self.source.set_occurrences(group.occurrences);
        self.source.get_into(group.samples, &mut rows)?;
        let largest = stores.iter().map(|store| store.used / count).max().unwrap_or(0);
        self.next_len =
            (PART_BYTES / largest.max(1)).clamp(1, MAX_VARYING.min(GROWTH * self.next_len));
        // One who measures the lengths is not told what comes, and would fetch file after file.
        for (load, field) in named::loads(&self.program.steps) {
            for row in (1..count).filter(|&row| !self.skipped[row]) {
                let manifest = self.source.origin(group.samples[row]);
                let path = load.locate(self.program.stores[field].get(row, 1).0, manifest);
                path.inspect(|path| load.expect(path));
            }
        }
        self.source_time += since(start);
        Ok(())
    }

    fn load(&mut self, group: Group<'_>, mut part: Part<'_>) -> Result<(), Fault> {
        self.read(group, part.reborrow())?;
        let together = if self.program.one_by_one { 1 } else { part.count };
        (0..part.count).step_by(together).try_for_each(|first| {
            let some = Part { first: part.first + first, count: together, ..part.reborrow() };
            self.finish(0, !self.skipped[first], (group, first), some)
        })
    }

    /// Runs the steps from `step` on, and writes the result, or that the samples are left out.
    fn finish(
        &mut self,
        step: usize,
        is_kept: bool,
        at: (Group<'_>, usize),
        mut part: Part<'_>,
    ) -> Result<(), Fault> {
        if is_kept && self.run(step..self.program.steps.len(), at, part.reborrow())? {
            return self.program.copy_out(self.source.fields().len(), at.1, part);
        }
        Ok(part.rows.map_or(Ok(()), |rows| rows.skip(part.first))?)
    }

    fn run(
        &mut self,
        steps: std::ops::Range<usize>,
        at: (Group<'_>, usize),
        part: Part<'_>,
    ) -> Result<bool, Fault> {
        let Chain { seed, epoch, is_timed, .. } = *self;
        self.program.run(steps, Setting { source: &*self.source, seed, epoch, is_timed }, at, part)
    }

    /// Loads one sample from the cache, or else into it.
    fn load_through(
        &mut self,
        cache: &Rc<dyn Cache>,
        group: Group<'_>,
        mut part: Part<'_>,
    ) -> Result<(), Fault> {
        self.choose(true);
        let (sample, step) = (group.samples[0], self.program.steps_before_cut());
        let (start, Program { cut, stores, .. }) =
            (self.is_timed.then(Instant::now), &mut self.program);
        let found = cut.as_ref().zip(cache.find(sample));
        let recalled = found.and_then(|(cut, found)| cut.recall(cache, found, stores));
        self.cache_time += since(start);
        let finished =
            recalled.map(|is_kept| self.finish(step, is_kept, (group, 0), part.reborrow()));
        self.program.stores.iter_mut().for_each(|store| store.lent = None);
        if let Some(finished) = finished {
            return finished;
        }
        if self.other.is_some() && !cache.has_room() {
            self.choose(false);
            return self.load(group, part);
        }
        self.read(group, part.reborrow())?;
        let is_kept = !self.skipped[0] && self.run(0..step, (group, 0), part.reborrow())?;
        let (start, Program { cut, stores, .. }) =
            (self.is_timed.then(Instant::now), &self.program);
        cut.iter().for_each(|cut| cut.keep(&**cache, sample, stores, is_kept));
        self.cache_time += since(start);
        self.finish(step, is_kept, (group, 0), part)
    }

    /// Whether the steps load files, and their names can be read ahead: from a manifest, and with no
    /// function of the user's between.
    fn foresees_files(&self) -> bool {
        named::loads(&self.program.steps).next().is_some()
            && !self.source.filters()
            && !self.source.is_empty()
            && self.source.origin(0).is_some()
    }

    /// The error of the first of `group` that cannot be loaded. An earlier sample than the one
    /// behind `fault` may fail in a later step, so they are tried again one by one.
    fn blame(&mut self, group: Group<'_>, fault: Fault) -> SampleError {
        // Only what is loaded afresh tells the file that it is from.
        let (samples, loads_files) =
            (group.samples, named::loads(&self.program.steps).next().is_some());
        let is_retried = samples.len() > 1 || (self.cache.is_some() && loads_files);
        let alone = |row: usize| {
            let part = Part { rows: None, first: 0, count: 1 };
            self.load(group.slice(row..row + 1), part).err().map(|fault| (samples[row], fault))
        };
        let first = if is_retried { (0..samples.len()).find_map(alone) } else { None };
        let is_repeatable = first.is_some() || samples.len() == 1;
        let (sample, fault) = first.unwrap_or((samples[0], fault));
        let say = |verb, why| format!("cannot {verb} {}: {why}", self.source.name(sample));
        let error = match fault {
            Fault::Named(error) => error,
            Fault::Data { verb, why } => SampleError::new(say(verb, why)),
            Fault::Other { verb, why } => SampleError::io(say(verb, why)),
        };
        if is_repeatable || error.is_io() { error } else { SampleError::io(error.to_string()) }
    }
}

fn since(start: Option<Instant>) -> Duration {
    start.map(|start| start.elapsed()).unwrap_or_default()
}

impl Source for Chain {
    fn fields(&self) -> &[Field] {
        &self.program.fields
    }

    fn len(&self) -> u64 {
        self.source.len()
    }

    fn get_into(&mut self, indices: &[u64], rows: &mut dyn Rows) -> Result<(), SampleError> {
        let outcome = self.load_all(indices, Some(rows));
        self.other.iter_mut().chain([&mut self.program]).for_each(Program::trim);
        outcome
    }

    fn set_epoch(&mut self, epoch: u64) {
        self.epoch = epoch;
        self.source.set_epoch(epoch);
    }

    fn set_occurrences(&mut self, occurrences: &[u64]) {
        occurrences.clone_into(&mut self.occurrences);
    }

    fn set_errand(&mut self, Errand { is_timed, cache }: &Errand) {
        let has_cut = self.program.cut.is_some() || self.other.is_some();
        (self.is_timed, self.cache) = (*is_timed, cache.clone().filter(|_| has_cut));
        self.source
            .set_errand(&Errand { is_timed: *is_timed, cache: cache.clone().filter(|_| !has_cut) });
    }

    fn stages(&mut self, _: Duration) -> Vec<(String, Duration)> {
        use std::mem::take;
        let mut stages = self.source.stages(take(&mut self.source_time));
        stages.extend(self.cache.as_ref().map(|_| ("cache".into(), take(&mut self.cache_time))));
        let steps =
            self.program.steps.iter_mut().chain(self.other.iter_mut().flat_map(|it| &mut it.steps));
        let steps = steps.filter(|step| !step.time.is_zero());
        stages.extend(steps.map(|step| (step.name.clone(), take(&mut step.time))));
        stages
    }

    fn filters(&self) -> bool {
        self.source.filters()
            || self.program.steps.iter().any(|step| matches!(step.work, Work::Filter(_)))
    }

    fn name(&self, index: u64) -> String {
        self.source.name(index)
    }

    fn lookahead(&self) -> Lookahead {
        let own = self.source.lookahead();
        Lookahead { each: own.each || self.foresees_files(), ..own }
    }

    fn expect(&mut self, indices: &[u64]) {
        self.source.expect(indices);
        if self.foresees_files() {
            // A sample that cannot be read fails when its turn comes.
            let _ = named::visit(&mut *self.source, &self.program.steps, indices, |load, path| {
                load.expect(&path)
            });
        }
    }

    fn request(&mut self, index: u64) {
        self.source.request(index);
        if self.foresees_files() {
            let steps = &self.program.steps;
            let _ = named::visit(&mut *self.source, steps, &[index], |load, it| load.request(&it));
        }
    }

    fn origin(&self, index: u64) -> Option<&Path> {
        self.source.origin(index)
    }

    fn classes(&self) -> &[String] {
        self.source.classes()
    }

    fn warnings(&self) -> Vec<String> {
        self.source.warnings()
    }
}
