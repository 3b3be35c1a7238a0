//! A status in Prometheus's text format.

use std::collections::{BTreeMap, HashMap};
use std::fmt::Display;

use ringfeed_protocol::printable;
use ringfeed_protocol::status::{Cache, Status, Trainer, Worker};

use super::Snapshot;

/// A metric's name after `ringfeed_`, its help, and its value. One that ends in `_total` is a counter.
type Metric<T> = (&'static str, &'static str, fn(&T) -> f64);

const DAEMON: &[Metric<Status>] = &[
    ("uptime_seconds", "Time since the daemon started", |s| s.uptime_seconds),
    ("workers", "The daemon's own workers that are running", |s| s.workers.len() as f64),
    ("trainers", "Loaders that are attached", |s| s.trainers.len() as f64),
    ("memory_budget_bytes", "The budget for rings and caches", |s| s.memory.budget_bytes as f64),
    ("memory_used_bytes", "The part of the budget in use", |s| s.memory.used_bytes as f64),
    ("samples_loaded_total", "Samples that all workers have loaded", |s| s.samples_loaded as f64),
];

const WORKER: &[Metric<Worker>] = &[
    ("worker_samples_loaded_total", "Samples that it has loaded", |w| w.samples_loaded as f64),
    ("worker_busy_seconds_total", "Time that it has spent on tasks", |w| w.busy_seconds),
];

const TRAINER: &[Metric<Trainer>] = &[
    ("trainer_batches_total", "Batches that it was sent", |t| t.batches_sent as f64),
    ("trainer_samples_total", "Samples that it was sent", |t| t.samples_sent as f64),
    ("trainer_wait_seconds_total", "Time that it has waited for batches", |t| t.wait_seconds),
    ("trainer_failed_samples_total", "Samples skipped or lost to an error", |t| t.failed as f64),
    ("trainer_slots", "Slots in its ring when that is full", |t| t.slots as f64),
    ("trainer_slots_ready", "Slots that are ready for it or held by it", |t| t.slots_ready as f64),
    ("trainer_slots_filling", "Slots that are being filled", |t| t.slots_filling as f64),
    ("trainer_epoch", "The epoch of its next batch", |t| t.epoch as f64),
    ("trainer_step", "The step of its next batch", |t| t.step as f64),
    ("trainer_padding_ratio", "Padding's share of its batches so far", |t| t.padding_share),
    ("trainer_workers", "Workers that it has brought", |t| t.workers.len() as f64),
];

const FEED: &[Metric<Trainer>] = &[
    ("feed_samples_loaded_total", "Samples loaded for it", |t| t.samples_loaded as f64),
    ("feed_load_seconds_total", "Time that workers have spent on it", |t| t.load_seconds),
    ("feed_collate_seconds_total", "Time spent on collating for it", |t| t.collate_seconds),
    ("feed_used_bytes", "Its part of the budget", |t| t.used_bytes as f64),
];

const CACHE: &[Metric<Cache>] = &[
    ("cache_hits_total", "Samples that came from it", |c| c.hits as f64),
    ("cache_misses_total", "Samples that it did not have", |c| c.misses as f64),
    ("cache_used_bytes", "Its part of the budget", |c| c.used_bytes as f64),
    ("cache_trainers", "Loaders that use it", |c| c.trainers as f64),
];

fn labels(pairs: &[(&str, &dyn Display)]) -> String {
    let pairs = pairs.iter().map(|(name, value)| {
        let text = printable(&value.to_string()).replace('\\', "\\\\").replace('"', "\\\"");
        format!("{name}=\"{text}\"")
    });
    Vec::from_iter(pairs).join(",")
}

/// Prometheus takes an empty label for one that is absent.
fn node(number: Option<u32>) -> String {
    number.map(|number| number.to_string()).unwrap_or_default()
}

/// Each metric's help and series.
#[derive(Default)]
struct Page(BTreeMap<&'static str, (&'static str, BTreeMap<String, f64>)>);

impl Page {
    /// Values with the same labels, as of two ops of one kind, are summed.
    fn add(&mut self, name: &'static str, help: &'static str, labels: String, value: f64) {
        let (_, series) = self.0.entry(name).or_insert_with(|| (help, BTreeMap::new()));
        *series.entry(labels).or_default() += value;
    }

    fn add_all<T>(&mut self, metrics: &[Metric<T>], labels: &str, item: &T) {
        for (name, help, value) in metrics {
            self.add(name, help, labels.into(), value(item));
        }
    }

    fn add_trainer(&mut self, trainer: &Trainer) {
        let Trainer { id, stream, rank, dropped_by: dropped, .. } = trainer;
        let own = labels(&[("trainer", id), ("stream", stream), ("rank", rank)]);
        self.add_all(TRAINER, &own, trainer);
        // Prometheus has a `job` label of its own.
        let more = labels(&[
            ("pid", &trainer.pid),
            ("job_name", &trainer.job),
            ("world_size", &trainer.world_size),
            ("path", &trainer.path),
            ("feed", &trainer.feed),
            ("numa_node", &node(trainer.numa_node)),
        ]);
        self.add("trainer_info", "Who a trainer is", format!("{own},{more}"), 1.0);
        for (reason, count) in [
            ("remainder", dropped.remainder),
            ("below_minimum", dropped.below_minimum),
            ("outlier", dropped.outlier),
            ("filtered", dropped.filtered),
            ("unread", dropped.unread),
        ] {
            let (name, help) = ("trainer_dropped_samples_total", "Samples left out, by reason");
            self.add(name, help, format!("{own},reason=\"{reason}\""), count as f64);
        }
    }

    /// Trainers that share a feed must not count its work twice.
    fn add_feeds(&mut self, trainers: &[Trainer]) {
        let mut feeds = BTreeMap::new();
        for trainer in trainers {
            let speaker = feeds.entry(trainer.feed).or_insert(trainer);
            if trainer.load_seconds > speaker.load_seconds {
                *speaker = trainer;
            }
        }
        for (feed, trainer) in feeds {
            let own = labels(&[("feed", &feed), ("stream", &trainer.stream)]);
            self.add_all(FEED, &own, trainer);
            for stage in &trainer.stages {
                let (name, help) = ("feed_stage_seconds_total", "The workers' time, by stage");
                let all = format!("{own},{}", labels(&[("stage", &stage.name)]));
                self.add(name, help, all, stage.seconds);
            }
        }
    }

    fn of(Snapshot { status, reload_failed }: &Snapshot) -> Page {
        let mut page = Page::default();
        page.add("build_info", "The release", labels(&[("version", &status.version)]), 1.0);
        let help = "1 if the latest reload of the config failed";
        page.add("reload_failed", help, String::new(), u8::from(*reload_failed).into());
        page.add_all(DAEMON, "", status);
        for worker in &status.workers {
            let own = labels(&[("pid", &worker.pid), ("numa_node", &node(worker.numa_node))]);
            page.add_all(WORKER, &own, worker);
        }
        status.trainers.iter().for_each(|trainer| page.add_trainer(trainer));
        page.add_feeds(&status.trainers);
        for cache in &status.caches {
            page.add_all(CACHE, &labels(&[("cache", &cache.id), ("stream", &cache.stream)]), cache);
        }
        page
    }
}

/// Remembers the latest page's counters, and lets none fall. Stage times are estimates that can be
/// revised downward, and Prometheus would take that for a restart and count the whole value again.
#[derive(Default)]
pub struct Exposition(HashMap<String, f64>);

impl Exposition {
    pub fn render(&mut self, snapshot: &Snapshot) -> String {
        let (mut text, before) = (String::new(), std::mem::take(&mut self.0));
        for (name, (help, series)) in Page::of(snapshot).0 {
            let is_counter = name.ends_with("_total");
            let kind = if is_counter { "counter" } else { "gauge" };
            text += &format!("# HELP ringfeed_{name} {help}.\n# TYPE ringfeed_{name} {kind}\n");
            for (labels, value) in series {
                let key = match labels.as_str() {
                    "" => format!("ringfeed_{name}"),
                    _ => format!("ringfeed_{name}{{{labels}}}"),
                };
                let value = before.get(&key).map_or(value, |before| before.max(value));
                text += &format!("{key} {value}\n");
                if is_counter {
                    self.0.insert(key, value);
                }
            }
        }
        text
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use ringfeed_protocol::status::Stage;

    use super::*;

    const ODD: &str = "a\"} 1\n\x1b[2J\\";
    const ESCAPED: &str = r#"a\"} 1\\n\\u{1b}[2J\\"#;

    /// Trainers 1 and 2 share a feed, and 3 has its own with the same name and rank.
    fn snapshot(read_seconds: f64) -> Snapshot {
        let stages = [("read", read_seconds), ("cast", 1.0), ("cast", 0.5), (ODD, 0.25)];
        let trainer = |(id, feed)| Trainer {
            id,
            feed,
            stream: ODD.into(),
            job: ODD.into(),
            samples_loaded: 100,
            slots_ready: read_seconds as usize,
            stages: stages.map(|(name, seconds)| Stage { name: name.into(), seconds }).into(),
            numa_node: Some(1),
            ..Trainer::default()
        };
        let worker =
            |(pid, numa_node)| Worker { pid, samples_loaded: 7, busy_seconds: 1.5, numa_node };
        let cache = |id| Cache { id, stream: ODD.into(), hits: 9, misses: 3, ..Cache::default() };
        let status = Status {
            workers: [(10, Some(1)), (11, None)].map(worker).into(),
            trainers: [(1, 1), (2, 1), (3, 3)].map(trainer).into(),
            caches: [0, 1].map(cache).into(),
            ..Status::default()
        };
        Snapshot { status, reload_failed: false }
    }

    fn assert_has(text: &str, line: &str) {
        let line = format!("ringfeed_{}", line.replace("ODD", ESCAPED));
        assert!(text.lines().any(|other| other == line), "no {line} in\n{text}");
    }

    #[test]
    fn every_series_is_unique_and_names_stay_text() {
        let text = Exposition::default().render(&snapshot(4.0));
        let lines = Vec::from_iter(text.lines().filter(|line| !line.starts_with("# ")));
        let series = BTreeSet::from_iter(lines.iter().map(|line| line.rsplit_once(' ').unwrap().0));
        assert_eq!(series.len(), lines.len());
        assert!(lines.iter().all(|line| line.starts_with("ringfeed_") && printable(line) == *line));
        assert_has(&text, r#"worker_busy_seconds_total{pid="10",numa_node="1"} 1.5"#);
        assert_has(&text, r#"cache_hits_total{cache="1",stream="ODD"} 9"#);
        assert_has(&text, r#"feed_stage_seconds_total{feed="1",stream="ODD",stage="cast"} 1.5"#);
        assert_has(&text, r#"feed_stage_seconds_total{feed="3",stream="ODD",stage="ODD"} 0.25"#);
    }

    #[test]
    fn a_shared_feed_counts_once() {
        let text = Exposition::default().render(&snapshot(4.0));
        assert_eq!(text.matches("\nringfeed_feed_samples_loaded_total{").count(), 2);
        assert_has(&text, r#"feed_samples_loaded_total{feed="1",stream="ODD"} 100"#);
    }

    #[test]
    fn a_gauge_falls_and_a_counter_does_not_and_what_has_left_is_forgotten() {
        let mut exposition = Exposition::default();
        let read = r#"feed_stage_seconds_total{feed="1",stream="ODD",stage="read"}"#;
        for (seconds, shown) in [(4.0, 4), (3.0, 4), (2.0, 4), (5.0, 5)] {
            let text = exposition.render(&snapshot(seconds));
            assert_has(&text, &format!("{read} {shown}"));
            let ready = r#"trainer_slots_ready{trainer="1",stream="ODD",rank="0"}"#;
            assert_has(&text, &format!("{ready} {seconds}"));
        }
        exposition.render(&Snapshot { status: Status::default(), reload_failed: true });
        assert_eq!(Vec::from_iter(exposition.0.keys()), ["ringfeed_samples_loaded_total"]);
    }
}
