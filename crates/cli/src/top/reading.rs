//! Rates and shares, from two statuses of one daemon.

use std::collections::{BTreeMap, BTreeSet};

use ringfeed_protocol::status::{self, Status};

pub const COLLATION: &str = "collation";
/// The one stage of a stream whose stages are not timed.
pub const UNDIVIDED: &str = "loading";

/// What happened between two statuses, or since the start.
pub struct Reading<'a> {
    pub status: &'a Status,
    /// `None` for averages since the start.
    pub seconds: Option<f64>,
    pub pool: Pool,
    /// Samples loaded in a second.
    pub rate: f64,
    pub streams: Vec<Stream<'a>>,
    /// Each with the share of samples that came from it, if any were asked for.
    pub caches: Vec<(&'a status::Cache, Option<f64>)>,
}

#[derive(Clone, Copy)]
pub struct Pool {
    pub workers: usize,
    /// The share of their time.
    pub busy: f64,
}

pub struct Trainer<'a> {
    pub status: &'a status::Trainer,
    /// Samples sent to it in a second.
    pub rate: f64,
    pub waits: f64,
    /// The workers that it brought.
    pub own: Option<Pool>,
}

/// The trainers that have the same name for their data, and the same path.
#[derive(Default)]
pub struct Stream<'a> {
    pub name: &'a str,
    pub trainers: Vec<Trainer<'a>>,
    /// Samples loaded in a second.
    pub rate: f64,
    /// How many workers it keeps busy, and how many of the coordinator's threads.
    pub loading: f64,
    pub collating: f64,
    /// How those two divide, in the order of the stages.
    pub stages: Vec<(&'a str, f64)>,
}

/// Zero where there is no whole.
pub fn ratio(part: f64, whole: f64) -> f64 {
    if whole > 0.0 { (part / whole).max(0.0) } else { 0.0 }
}

fn gain(before: u64, now: u64) -> f64 {
    now.saturating_sub(before) as f64
}

impl Pool {
    /// A worker that is new has done all its work since `before`.
    fn new(before: &[status::Worker], now: &[status::Worker], seconds: f64) -> Pool {
        let before = BTreeMap::from_iter(before.iter().map(|it| (it.pid, it.busy_seconds)));
        let busy = now.iter().map(|it| it.busy_seconds - before.get(&it.pid).unwrap_or(&0.0));
        // A task counts when it ends, so it may bring time from before.
        let busy = busy.map(|busy| ratio(busy, seconds).min(1.0)).sum();
        Pool { workers: now.len(), busy: ratio(busy, now.len() as f64) }
    }
}

impl<'a> Trainer<'a> {
    fn new(before: &status::Trainer, now: &'a status::Trainer, seconds: f64) -> Trainer<'a> {
        Trainer {
            status: now,
            rate: ratio(gain(before.samples_sent, now.samples_sent), seconds),
            waits: ratio(now.wait_seconds - before.wait_seconds, seconds).min(1.0),
            own: (!now.workers.is_empty())
                .then(|| Pool::new(&before.workers, &now.workers, seconds)),
        }
    }
}

impl<'a> Stream<'a> {
    /// Adds a trainer. Work that it shares is counted only for the one that leads its feed.
    fn add(&mut self, before: &status::Trainer, now: &'a status::Trainer) {
        let seconds = now.attached_seconds - before.attached_seconds;
        let loading = ratio(now.load_seconds - before.load_seconds, seconds);
        self.trainers.push(Trainer::new(before, now, seconds));
        self.rate += ratio(gain(before.samples_loaded, now.samples_loaded), seconds);
        self.loading += loading;
        self.collating += ratio(now.collate_seconds - before.collate_seconds, seconds);

        let gained = |stage: &status::Stage| {
            let earlier = before.stages.iter().find(|earlier| earlier.name == stage.name);
            (stage.seconds - earlier.map_or(0.0, |earlier| earlier.seconds)).max(0.0)
        };
        let mut times = Vec::from_iter(now.stages.iter().map(gained));
        // Only some tasks are timed, and maybe none was just now.
        if times.iter().sum::<f64>() <= 0.0 {
            times = now.stages.iter().map(|stage| stage.seconds).collect();
        }
        let total: f64 = times.iter().sum();
        let mut add = |name: &'a str, part| match self.stages.iter_mut().find(|it| it.0 == name) {
            Some((_, sum)) => *sum += part,
            None => self.stages.push((name, part)),
        };
        if total > 0.0 {
            now.stages
                .iter()
                .zip(times)
                .for_each(|(it, time)| add(&it.name, loading * time / total));
        } else if loading > 0.0 {
            add(UNDIVIDED, loading);
        }
    }

    /// How many times it is loaded: fewer than there are trainers, where they share.
    pub fn feeds(&self) -> usize {
        BTreeSet::from_iter(self.trainers.iter().map(|it| it.status.feed)).len()
    }

    /// The trainer that waits the most.
    pub fn neediest(&self) -> &Trainer<'a> {
        let neediest = self.trainers.iter().max_by(|a, b| a.waits.total_cmp(&b.waits));
        neediest.expect("a stream is made for a trainer")
    }
}

impl<'a> Reading<'a> {
    pub fn new(before: Option<&Status>, now: &'a Status) -> Reading<'a> {
        let (start, newcomer) = (Status::default(), status::Trainer::default());
        let old = before.unwrap_or(&start);
        let seconds = now.uptime_seconds - old.uptime_seconds;
        let old_trainers = BTreeMap::from_iter(old.trainers.iter().map(|it| (it.id, it)));
        let mut trainers = Vec::from_iter(&now.trainers);
        trainers.sort_by_key(|it| (&it.job, it.rank, it.id));
        let mut streams = BTreeMap::<_, Stream<'a>>::new();
        for it in trainers {
            let stream = streams.entry((&it.stream, &it.path, it.workers.is_empty())).or_default();
            stream.name = &it.stream;
            stream.add(old_trainers.get(&it.id).copied().unwrap_or(&newcomer), it);
        }
        for stream in streams.values_mut().filter(|stream| stream.collating > 0.0) {
            stream.stages.push((COLLATION, stream.collating));
        }
        let caches = now.caches.iter().map(|cache| {
            let old = old.caches.iter().find(|old| old.id == cache.id);
            let (hits, misses) = old.map_or((0, 0), |old| (old.hits, old.misses));
            let (hits, misses) = (gain(hits, cache.hits), gain(misses, cache.misses));
            (cache, (hits + misses > 0.0).then(|| hits / (hits + misses)))
        });
        Reading {
            status: now,
            seconds: before.map(|_| seconds),
            pool: Pool::new(&old.workers, &now.workers, seconds),
            rate: ratio(gain(old.samples_loaded, now.samples_loaded), seconds),
            streams: streams.into_values().collect(),
            caches: caches.collect(),
        }
    }
}
