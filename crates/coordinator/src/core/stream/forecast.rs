//! What a stream would do in its first epoch, given what loading made of every sample. It is the
//! stream's own plan and layout, run with no worker and no memory. `ringfeed check` shows it.

use std::collections::{BTreeMap, HashMap};

use ringfeed_array::{Field, Shape};
use ringfeed_plan::{
    Candidate, Chunk, Content, Dropped, Epoch, Fate, Mark, Order, Pick, Rank, Rules, Segment,
};
use ringfeed_protocol::message::{Description, Failure, StreamId};
use ringfeed_protocol::outline::Outline;
use ringfeed_protocol::planning::Sight;
use ringfeed_protocol::progress::Meter;
use ringfeed_protocol::spec::StreamSpec;

use super::census::Census;
use super::layout::{Arranged, name};
use super::{Budget, Context, PAGE, Path, Stream, rings};
use crate::config::Means;

/// With `steps_per_epoch`, planning stops this many positions after the first pass over the source.
const BEYOND_ONE_PASS: u64 = 1 << 20;

/// The samples that are looked up at a time.
const GROUP: u64 = 4096;

#[derive(Debug, Default)]
pub struct Forecast {
    /// That were planned. They are the whole epoch, unless it `is_cut_short`.
    pub steps: u64,
    pub is_cut_short: bool,
    pub dropped: Dropped,
    pub elements: u64,
    pub padding: u64,
    /// Bytes: the largest batch, the least with which the epoch can run, and a full prefetch.
    pub batch: usize,
    pub least: usize,
    pub usual: usize,
    /// The samples that load but cannot be batched, which the figures leave out.
    pub refused: BTreeMap<u64, String>,
    /// What else would go wrong.
    pub failures: Vec<String>,
}

/// One stream on one rank.
pub struct Forecaster {
    stream: Stream,
    fields: Vec<Field>,
    means: Means,
}

impl Forecaster {
    /// Refuses, and adds to the warnings, as attaching would.
    pub fn new(
        spec: &StreamSpec,
        description: &mut Description,
        outline: Outline,
        means: Means,
    ) -> Result<Forecaster, Failure> {
        let budget = Budget::new(means.memory);
        let stream = Stream::new(StreamId(0), spec, Rank::ALONE, description, outline, &budget)?;
        Ok(Forecaster { stream, fields: description.fields.clone(), means })
    }

    /// Whether the plan must load samples to learn which batch they join.
    pub fn plans_on_load(&self) -> bool {
        self.stream.path == Path::ByWindow
    }

    pub fn run(mut self, census: &Census) -> Forecast {
        let mut forecast = Forecast::default();
        self.try_each_sample(census, &mut forecast.refused);
        let (batch_loaded, window_loaded) = self.plan_epoch(census, &mut forecast);

        let pages = |bytes: usize| bytes.div_ceil(PAGE).saturating_mul(PAGE);
        let in_ring = if self.stream.path == Path::Planned { 0 } else { batch_loaded };
        forecast.least =
            pages(forecast.batch).saturating_add(pages(in_ring)).max(pages(window_loaded));
        let Means { workers, memory, max_group } = self.means;
        let (budget, commands) = (&mut Budget::new(memory), &mut Vec::new());
        let cx = Context { budget, commands, workers, max_group };
        self.stream.slot_size.saw(forecast.batch, forecast.batch);
        let loads = self.stream.loads_ahead(&cx) + usize::from(self.plans_on_load());
        let slots = forecast.batch.saturating_mul(self.stream.depth(&cx));
        let ring = in_ring.max(window_loaded).saturating_mul(loads);
        forecast.usual = slots.saturating_add(ring).max(forecast.least);
        if forecast.least > cx.budget.total() {
            forecast.failures.push(rings::too_large(forecast.least, memory, 0).to_string());
        }
        forecast
    }

    /// Completes a candidate with what only loading tells.
    fn sight(&self, candidate: &mut Candidate<Pick>, census: &Census) {
        let sample = candidate.tag.sample;
        if self.stream.planner.planning.sight == Sight::OnLoad {
            candidate.fate = census.fate(sample);
            if let Some(key) = self.stream.layout.key.filter(|_| candidate.fate == Fate::Kept) {
                candidate.shape = census.shape(sample, key);
            }
        }
    }

    /// An epoch ends at the first sample that the batch keys refuse, so each shape is planned alone.
    fn try_each_sample(&self, census: &Census, refused: &mut BTreeMap<u64, String>) {
        let own = &self.stream.planner.planning;
        if own.sight == Sight::Blind || !census.tells_samples_apart() {
            return;
        }
        let (len, mut planning) = (own.order.source_len(), own.clone());
        planning.order = Order::of(len);
        let rules = Rules { steps_per_epoch: None, ..own.rules.clone() };
        let refusal = |shape: &Shape| {
            let mut plan = Epoch::new(&rules, 1, 0, Rank::ALONE, true);
            plan.feed(vec![Candidate { tag: (), shape: shape.clone(), fate: Fate::Kept }]);
            match plan.pop()?.content {
                Content::Refused { why, .. } => Some(why),
                _ => None,
            }
        };
        let mut known = HashMap::new();
        for start in (0..len).step_by(GROUP as usize) {
            for mut candidate in planning.window(0, start..len.min(start + GROUP)) {
                let pick = candidate.tag;
                self.sight(&mut candidate, census);
                if candidate.fate == Fate::Kept
                    && census.fate(pick.sample) == Fate::Kept
                    && let Some(why) = known.entry(candidate.shape).or_insert_with_key(refusal)
                {
                    refused.insert(pick.sample, format!("{} {why}", name(&own.order, pick)));
                }
            }
        }
    }

    /// Returns the most bytes that the samples of one batch have, and those of one loaded window.
    fn plan_epoch(&mut self, census: &Census, forecast: &mut Forecast) -> (usize, usize) {
        let planning = self.stream.planner.planning.clone();
        let (mut plan, len) = (planning.epoch(0, Mark::default()), planning.order.len());
        let (mut windows, mut batch_loaded, mut window_loaded) = (plan.windows(), 0, 0);
        let meter = Meter::new("planning an epoch", len);
        loop {
            let Some(item) = plan.pop() else {
                let Some(positions) = windows.next() else { break };
                if positions.start > len.saturating_add(BEYOND_ONE_PASS) && forecast.steps > 0 {
                    forecast.is_cut_short = true;
                    break;
                }
                meter.add(positions.end - positions.start);
                let mut window = planning.window(0, positions);
                for candidate in &mut window {
                    self.sight(candidate, census);
                    if forecast.refused.contains_key(&candidate.tag.sample) {
                        candidate.fate = Fate::Failed;
                    }
                }
                if self.plans_on_load() {
                    let samples = window.iter().map(|candidate| candidate.tag.sample);
                    window_loaded = window_loaded.max(census.bytes(samples));
                }
                plan.feed(window);
                continue;
            };
            forecast.dropped += item.dropped;
            match item.content {
                Content::Chunk(mut chunk) => {
                    forecast.steps += u64::from(chunk.last_chunk);
                    self.lay_out(&mut chunk, census, forecast);
                    self.stream.batch_samples = chunk.samples.len();
                    // Segments repeat a sample that was split.
                    let mut samples = Vec::from_iter(chunk.samples.iter().map(|pick| pick.sample));
                    if self.stream.layout.cuts_samples() {
                        samples.sort_unstable();
                        samples.dedup();
                    }
                    batch_loaded = batch_loaded.max(census.bytes(samples.into_iter()));
                }
                Content::Refused { tag: None, why } => forecast.failures.push(why),
                Content::Refused { tag: Some(pick), why } => {
                    let why = format!("{} {why}", name(&planning.order, pick));
                    forecast.refused.insert(pick.sample, why);
                }
                Content::Interjection | Content::Nothing => {}
            }
            if item.ends_epoch {
                break;
            }
        }
        (batch_loaded, window_loaded)
    }

    /// Takes the bad samples out of `chunk`, as skipping them would, and counts the rest.
    fn lay_out(&self, chunk: &mut Chunk<Pick>, census: &Census, forecast: &mut Forecast) {
        let (planner, rules) = (&self.stream.planner, &self.stream.planner.planning.rules);
        for (row, fault) in planner.without_lengths(&chunk.samples, true) {
            let sample = chunk.samples[row].sample;
            // One that does not load is reported for that.
            if census.fate(sample) != Fate::Failed {
                forecast.refused.insert(sample, fault.failure.to_string());
            }
        }
        if rules.stand_in {
            chunk.remove(rules, |pick| forecast.refused.contains_key(&pick.sample));
        }
        let is_missing = |pick: &Pick| census.fate(pick.sample) != Fate::Kept;
        if chunk.samples.iter().any(is_missing) {
            for pick in
                chunk.samples.iter().filter(|pick| census.fate(pick.sample) == Fate::Filtered)
            {
                if planner.planning.thins_batches {
                    forecast.dropped.filtered += 1;
                    continue;
                }
                let why =
                    "it is filtered out, but source.sizes or the length index says that it is kept";
                forecast.refused.insert(pick.sample, why.into());
            }
            chunk.remove(rules, is_missing);
        }
        let arranged = self.arrange(chunk, census).or_else(|_| {
            for (at, &pick) in chunk.samples.iter().enumerate() {
                let segment = chunk.segments.get(at).map(|&segment| Segment { row: 0, ..segment });
                let (samples, segments) = (vec![pick], Vec::from_iter(segment));
                let alone = Chunk { samples, segments, count: 1, rows: 1, ..*chunk };
                if let Err(failure) = self.arrange(&alone, census) {
                    forecast.refused.insert(pick.sample, failure.to_string());
                }
            }
            chunk.remove(rules, |pick| forecast.refused.contains_key(&pick.sample));
            self.arrange(chunk, census)
        });
        match arranged.map_err(|failure| failure.to_string()) {
            Ok(Arranged { len, elements, padding, .. }) => {
                forecast.batch = forecast.batch.max(len);
                forecast.elements = forecast.elements.saturating_add(elements);
                forecast.padding = forecast.padding.saturating_add(padding);
            }
            Err(why) if !forecast.failures.contains(&why) => forecast.failures.push(why),
            Err(_) => {}
        }
    }

    fn arrange(&self, chunk: &Chunk<Pick>, census: &Census) -> Result<Arranged, Failure> {
        let Stream { layout, planner, .. } = &self.stream;
        let shapes = |(at, field): (usize, &Field)| match field.is_fixed() {
            true => Vec::new(),
            false => chunk.samples.iter().flat_map(|pick| census.shape(pick.sample, at)).collect(),
        };
        let loaded = self.fields.iter().enumerate().map(shapes).collect();
        let planned = layout.look_up(planner.planning.lengths.as_ref(), &chunk.samples);
        layout.confirm_plan(&chunk.samples, &planned, &loaded)?;
        layout.arrange(chunk, loaded)
    }
}
