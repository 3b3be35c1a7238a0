//! What is printed about one stream.

use std::collections::{BTreeMap, HashSet};

use ringfeed_array::{Field, FieldKind};
use ringfeed_coordinator::{Census, Forecast};
use ringfeed_protocol::{human_size, printable};

use crate::support::{Result, kind_name, say};

/// The classes that are named.
const CLASSES: usize = 5;

#[derive(Default)]
pub struct Report {
    facts: Vec<(&'static str, String)>,
    unchecked: Vec<String>,
    faults: Vec<String>,
    /// Samples that share a line with the one before.
    merged: usize,
    said: HashSet<String>,
}

/// A sample that cannot be loaded or batched.
pub struct Bad {
    /// What users call it, once that is known.
    pub key: Option<String>,
    pub why: String,
}

impl Report {
    pub fn fact(&mut self, label: &'static str, text: impl Into<String>) {
        self.facts.push((label, text.into()));
    }

    pub fn unchecked(&mut self, what: String) {
        if self.is_news(&what) {
            self.unchecked.push(what);
        }
    }

    pub fn fault(&mut self, why: String) {
        if self.is_news(&why) {
            self.faults.push(why);
        }
    }

    /// Whether this is the first time that `text` comes up. One fault may be met in several tries.
    pub fn is_news(&mut self, text: &str) -> bool {
        self.said.insert(text.into())
    }

    pub fn faults(&self) -> usize {
        self.faults.len() + self.merged
    }

    pub fn is_partial(&self) -> bool {
        !self.unchecked.is_empty()
    }

    /// Neighbours that fail in the very same words, as when their file is gone, share a line.
    pub fn bad_samples(&mut self, samples: &BTreeMap<u64, Bad>) {
        let samples = Vec::from_iter(samples);
        let key =
            |(sample, bad): (&u64, &Bad)| bad.key.clone().unwrap_or(format!("sample {sample}"));
        for run in samples.chunk_by(|a, b| a.0 + 1 == *b.0 && a.1.why == b.1.why) {
            let (first, why) = (key(run[0]), &run[0].1.why);
            self.merged += run.len() - 1;
            self.faults.push(match run {
                [_, .., last] => format!("{first} to {}, {} samples: {why}", key(*last), run.len()),
                _ if why.contains(&first) => why.clone(),
                _ => format!("{first}: {why}"),
            });
        }
    }

    pub fn fields(&mut self, fields: &[Field], census: &Census) {
        for (at, Field { name, kind, dtype, shape }) in fields.iter().enumerate() {
            let extents = |axis, show: fn(u64) -> String| match census.extents(at, axis) {
                Some(all) if all.start() == all.end() => show(*all.start() as u64),
                Some(all) => {
                    format!("{} to {}", show(*all.start() as u64), show(*all.end() as u64))
                }
                None => "?".into(),
            };
            let form = match kind {
                FieldKind::Array => {
                    let axes = (0..shape.len()).map(|axis| extents(axis, |n| n.to_string()));
                    format!("{dtype} [{}]", Vec::from_iter(axes).join(", "))
                }
                _ => format!("{}, {}", kind_name(*kind), extents(0, human_size)),
            };
            self.fact("field", format!("{name}: {form}"));
        }
    }

    pub fn classes(&mut self, classes: &[String]) {
        if !classes.is_empty() {
            let more = if classes.len() > CLASSES { ", ..." } else { "" };
            let first = classes[..classes.len().min(CLASSES)].join(", ");
            self.fact("classes", format!("{}: {first}{more}", classes.len()));
        }
    }

    /// `steps` is the spec's `steps_per_epoch`.
    pub fn forecast(&mut self, forecast: &Forecast, steps: Option<u64>, budget: u64) {
        let Forecast { dropped, elements, padding, batch, least, usual, .. } = *forecast;
        self.fact(
            "steps",
            match steps.filter(|_| forecast.is_cut_short) {
                Some(all) => format!(
                    "{all} in an epoch on one rank; what follows is about the first {}",
                    forecast.steps
                ),
                None => format!("{} in an epoch on one rank", forecast.steps),
            },
        );
        let reasons = [
            ("remainder", dropped.remainder),
            ("below_minimum", dropped.below_minimum),
            ("outlier", dropped.outlier),
            ("filtered", dropped.filtered),
            ("unread", dropped.unread),
        ];
        let reasons = reasons.iter().filter(|(_, count)| *count > 0);
        let reasons = Vec::from_iter(reasons.map(|(reason, count)| format!("{count} {reason}")));
        self.fact(
            "dropped",
            match dropped.total() {
                0 => "0".into(),
                total => format!("{total}: {}", reasons.join(", ")),
            },
        );
        self.fact("padding", format!("{:.1}%", 100.0 * padding as f64 / elements.max(1) as f64));
        let [batch, least, usual] = [batch, least, usual].map(|bytes| human_size(bytes as u64));
        self.fact("batch", format!("at most {batch}"));
        let budget = human_size(budget);
        self.fact("memory", format!("at least {least} for each rank, and about {usual} with a full prefetch; the budget is {budget}"));
        forecast.failures.iter().for_each(|why| self.fault(why.clone()));
    }

    pub fn print(&self) -> Result {
        let facts = self.facts.iter().map(|(label, text)| (*label, text));
        let unchecked = self.unchecked.iter().map(|text| ("unchecked", text));
        let mut lines =
            facts.chain(unchecked).chain(self.faults.iter().map(|text| ("fault", text)));
        lines.try_for_each(|(label, text)| say(format!("  {label:<10} {}", printable(text))))
    }
}
