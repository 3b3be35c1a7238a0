//! Samples that cannot be loaded.

use std::collections::VecDeque;

use ringfeed_protocol::message::{Delivery, Failure, Skips};

/// Characters of a key or a reason that are kept for each skipped sample.
const MAX_TEXT: usize = 1000;

/// The status shows this many keys.
const SHOWN: usize = 16;

/// Why some samples do not come.
#[derive(Clone, Debug)]
pub struct Fault {
    pub failure: Failure,
    pub samples: u64,
    /// Of the sample that is to blame, if one is.
    pub key: Option<String>,
    /// Whether that sample fails at every try, and whether it is passed over with no error.
    pub is_in_data: bool,
    pub is_skipped: bool,
}

fn brief(text: &str) -> String {
    text.chars().take(MAX_TEXT).collect()
}

impl Fault {
    /// It costs no sample yet.
    pub fn new(failure: Failure, key: Option<&str>) -> Fault {
        Fault { failure, samples: 0, key: key.map(brief), is_in_data: false, is_skipped: false }
    }

    pub fn costing(self, samples: u64) -> Fault {
        Fault { samples, ..self }
    }

    pub fn into_delivery(self) -> Delivery {
        Delivery::Failed { failure: self.failure, samples: self.samples, key: self.key }
    }

    /// Its key, and a reason that has the key in it.
    pub fn into_notice(self) -> (String, String) {
        let (key, why) = (self.key.unwrap_or_default(), brief(&self.failure.to_string()));
        let why = if why.contains(&key) { why } else { format!("{key}: {why}") };
        (key, why)
    }
}

/// `are_own` is false on the ranks that meet them too, but leave the counting to the first.
pub fn add(skips: &mut Skips, notices: impl Iterator<Item = (String, String)>, are_own: bool) {
    for notice in notices {
        (skips.count, skips.failed) = (skips.count + 1, skips.failed + u64::from(are_own));
        if skips.named.len() < Skips::MAX_NAMED {
            skips.named.push(notice);
        }
    }
}

/// What a stream has published so far, for the status.
#[derive(Default)]
pub struct Faults {
    pub samples: u64,
    pub latest: VecDeque<String>,
}

impl Faults {
    pub fn count(&mut self, skips: &Skips, delivery: &Delivery) {
        let (lost, key) = match delivery {
            Delivery::Failed { samples, key, .. } => (*samples, key.as_ref()),
            _ => (0, None),
        };
        self.samples += skips.failed + lost;
        for key in skips.named.iter().map(|(key, _)| key).chain(key) {
            if !self.latest.contains(key) {
                self.latest.push_back(key.clone());
                self.latest.drain(..self.latest.len().saturating_sub(SHOWN));
            }
        }
    }
}
