//! Loading a tokenizer once for all the streams and threads of a process.

use std::collections::VecDeque;
use std::io;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

use ringfeed_protocol::spec::{Entry, SpecError};
use xxhash_rust::xxh3::xxh3_128;

use super::encoder::Encoder;
use super::memo::Memo;
use super::parse::{CONVERT, parse};
use crate::files;
use crate::ops::inputs;
use crate::sources::gate::Gate;
use crate::sources::report::shown;

/// So many tokenizers stay when no stream uses them, since one attach makes its ops several times.
const KEPT: usize = 2;

pub struct Loaded {
    pub encoder: Encoder,
    /// The memos that no thread is using, with the last one used at the end.
    memos: Mutex<Vec<Memo>>,
}

struct Registry {
    /// Each with the hash of its file.
    all: Vec<(u128, Weak<Loaded>)>,
    latest: VecDeque<Arc<Loaded>>,
}

static REGISTRY: Mutex<Registry> =
    Mutex::new(Registry { all: Vec::new(), latest: VecDeque::new() });

/// The tokenizer that `entry` names. Its file is read every time, so it passes `gate`.
pub fn load(entry: &Entry<'_>, gate: &Gate) -> Result<Arc<Loaded>, SpecError> {
    let name = entry.str()?;
    let (path, bytes) = inputs::read(entry, "tokenizer.json", gate).map_err(|mut error| {
        error.message.extend(advice(name, gate).map(|advice| format!("; {advice}")));
        error
    })?;
    let hash = xxh3_128(&bytes);

    // Held while parsing, so that threads which start together parse once.
    let mut registry = lock(&REGISTRY);
    registry.all.retain(|(_, loaded)| loaded.strong_count() > 0);
    let known = registry.all.iter().find(|(other, _)| *other == hash);
    let loaded = match known.and_then(|(_, loaded)| loaded.upgrade()) {
        Some(loaded) => loaded,
        None => {
            let tokenizer = parse(&bytes).map_err(|why| {
                entry.error(format!("{} is not a usable tokenizer.json: {why}", shown(&path)))
            })?;
            let encoder = Encoder::new(tokenizer);
            let loaded = Arc::new(Loaded { encoder, memos: Mutex::default() });
            registry.all.push((hash, Arc::downgrade(&loaded)));
            loaded
        }
    };
    registry.latest.retain(|other| !Arc::ptr_eq(other, &loaded));
    registry.latest.push_front(Arc::clone(&loaded));
    registry.latest.truncate(KEPT);
    Ok(loaded)
}

/// What may help where no file could be read at `name`.
fn advice(name: &str, gate: &Gate) -> Option<String> {
    if files::is_url(name) {
        return (!name.contains(".json"))
            .then(|| "a URL must name the tokenizer.json itself".into());
    }
    let path = files::from_base(gate.base(), name);
    let is_missing = |path| gate.exists(path).is_ok_and(|exists| !exists);
    let may_be_a_model = name.starts_with(char::is_alphanumeric)
        && name.matches('/').count() <= 1
        && !name.ends_with(".json");
    if may_be_a_model && is_missing(&path) {
        let advice = "nothing is downloaded by a model's name, but \
                      `hf download MODEL tokenizer.json` does it and prints the path";
        return Some(advice.into());
    }
    let is_folder = gate.metadata(&path).is_ok_and(|found| found.is_dir());
    (is_folder && is_missing(&path.join("tokenizer.json"))).then(|| CONVERT.into())
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    // No panic can leave one of these lists half changed.
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Loaded {
    pub fn take_memo(&self) -> io::Result<Memo> {
        let spare = lock(&self.memos).pop();
        spare.map_or_else(Memo::new, Ok)
    }

    pub fn return_memo(&self, memo: Memo) {
        lock(&self.memos).push(memo);
    }

    /// Frees all spare memos but one, which is enough for a worker's loop.
    pub fn shed_memos(&self) {
        let mut memos = lock(&self.memos);
        let surplus = memos.len().saturating_sub(1);
        memos.drain(..surplus);
    }
}
